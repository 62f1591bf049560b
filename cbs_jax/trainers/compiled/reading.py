"""Reads examples on the host, by their position in the order of a run's seed.

All the runs of a seed take their examples in one order. It is read in segments, and the latest are
kept, so that runs which go side by side read each example once.
"""

import abc
import collections
import dataclasses
import threading
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from cbs_jax.engine.sampling import Sampler
from cbs_jax.errors import SourceError
from cbs_jax.problem.model import PyTree
from cbs_jax.problem.sources import (
    HostData,
    IndexedSource,
    Stream,
    batch_shapes,
    concatenate,
    count_examples,
    example_bytes,
)

SEGMENT_EXAMPLES = 1024
SEGMENT_BYTES = 2**20
KEPT_BYTES = 2**26
# So many iterators of a stream stay open for paused runs, beside two for each run in training.
SPARE_ITERATORS = 16
# A stream gets the run's seed for its steps, and that with these bits flipped for other uses.
_NOISE_SAMPLING = 0x6A09E667
_TWIN = 0x3C6EF372


class Order(NamedTuple):
    """What decides the examples of a run: its seed, and salts for steps and noise samples."""

    seed: int
    is_twin: bool
    salt: int
    noise_salt: int


class _Segment(NamedTuple):
    """Consecutive examples. If they are fewer than a segment should have, `error` says why."""

    examples: PyTree
    error: SourceError | None = None


class Reader(abc.ABC):
    """Any thread may read. Each method yields trees of arrays, until it is done or has to raise."""

    def __init__(self, like: PyTree) -> None:
        """`like` is data with the shapes of the examples."""
        each = example_bytes(like)
        self._none = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), batch_shapes(like, 0))
        self._size = max(min(SEGMENT_EXAMPLES, SEGMENT_BYTES // each), 1)
        self._most = max(KEPT_BYTES // (self._size * each), 1)
        self._kept: collections.OrderedDict[Hashable, _Segment] = collections.OrderedDict()
        self._lock = threading.Lock()

    @abc.abstractmethod
    def for_steps(self, order: Order, start: int, stop: int) -> Iterator[PyTree]:
        """The examples at the positions from `start` to `stop`."""

    @abc.abstractmethod
    def for_noise_samples(self, order: Order, numbers: range, batch_size: int) -> Iterator[PyTree]:
        """The batches of the noise samples' gradients of those `numbers`."""

    @abc.abstractmethod
    def _read(self, key: Any, number: int) -> _Segment | None:
        """That segment; or None, after some of the work on the way to it."""

    def _span(self, key: Hashable, start: int, stop: int) -> Iterator[PyTree]:
        while start < stop:
            number, first = divmod(start, self._size)
            with self._lock:
                if segment := self._kept.get((key, number)) or self._read(key, number):
                    self._keep(key, number, segment)
            # A far segment takes several turns, so that others can read and the caller can give up.
            segment = segment or _Segment(self._none)
            part = _rows(segment.examples, first, first + stop - start)
            start += count_examples(part)
            yield part
            if segment.error and start < stop:
                raise segment.error

    def _keep(self, key: Hashable, number: int, segment: _Segment) -> None:
        self._kept[key, number] = segment
        self._kept.move_to_end((key, number))
        if len(self._kept) > self._most:
            self._kept.popitem(last=False)


class IndexReader(Reader):
    """Reads the very examples that `sampler` would choose from arrays on the device."""

    def __init__(self, data: IndexedSource | HostData, sampler: Sampler) -> None:
        super().__init__(data.arrays if isinstance(data, HostData) else data)
        self._data = data
        self._sampler = sampler

    def for_steps(self, order: Order, start: int, stop: int) -> Iterator[PyTree]:
        return self._span(order.salt, start, stop)

    def for_noise_samples(self, order: Order, numbers: range, batch_size: int) -> Iterator[PyTree]:
        for first in (number * self._sampler.n for number in numbers):
            indices = self._sampler.indices_on_host(order.noise_salt, first, batch_size, True)
            with self._lock:
                batch = self._examples(indices, first)
            yield batch

    def _read(self, key: int, number: int) -> _Segment:
        indices = self._sampler.indices_on_host(key, number * self._size, self._size)
        return _Segment(self._examples(indices, number * self._size))

    def _examples(self, indices: np.ndarray, first: int) -> PyTree:
        """Those at `indices`, which follow so many others."""
        if isinstance(self._data, IndexedSource) and self._data.varies_by_epoch:
            return self._data.read(indices, (first + np.arange(len(indices))) // self._sampler.n)
        return self._data.read(indices)


@dataclasses.dataclass(eq=False)
class _Open:
    """An iterator over a stream's segments, with the last that it gave and that one's number."""

    key: tuple[int, bool]
    segments: Iterator[_Segment]
    number: int = -1
    last: _Segment | None = None


class StreamReader(Reader):
    """Reaches a position from the nearest iterator before it, or else from the stream's start."""

    def __init__(self, stream: Stream, runs: int) -> None:
        """At most so many `runs` are trained at once."""
        super().__init__(stream)
        self._stream = stream
        self._most_open = SPARE_ITERATORS + 2 * runs
        self._open: list[_Open] = []

    def for_steps(self, order: Order, start: int, stop: int) -> Iterator[PyTree]:
        seed = order.seed ^ _TWIN if order.is_twin else order.seed
        return self._span((seed, False), start, stop)

    def for_noise_samples(self, order: Order, numbers: range, batch_size: int) -> Iterator[PyTree]:
        key = order.seed ^ _NOISE_SAMPLING, True
        return self._span(key, numbers.start * batch_size, numbers.stop * batch_size)

    def _read(self, key: tuple[int, bool], number: int) -> _Segment | None:
        before = (x for x in self._open if x.key == key and x.number <= number)
        nearest = max(before, key=lambda x: x.number, default=_Open(key, self._segments(*key)))
        self._open = [*(x for x in self._open if x is not nearest), nearest][-self._most_open :]
        if nearest.number < number:
            nearest.last = next(nearest.segments)
            nearest.number += 1
            self._keep(key, nearest.number, nearest.last)
        return nearest.last if nearest.number == number else None

    def _segments(self, seed: int, endless: bool) -> Iterator[_Segment]:
        """The stream cut into segments. After its end come empty ones."""
        held = [self._none]
        count = 0
        given = 0
        try:
            for chunk in (self._stream.endless_chunks if endless else self._stream.chunks)(seed):
                held.append(chunk)
                count += count_examples(chunk)
                if count >= self._size:
                    joined = concatenate(held)
                    whole = count - count % self._size
                    for first in range(0, whole, self._size):
                        yield _Segment(_rows(joined, first, first + self._size))
                    held = [_rows(joined, whole, count)]
                    count -= whole
                    given += whole
            error = SourceError(
                f"the stream {self._stream.name} (seed {seed}) ended after {given + count:,} "
                "examples, and a run needs more; make it repeat, or lower the budget"
            )
        except SourceError as raised:
            error = raised
        yield _Segment(concatenate(held), error)
        while True:
            yield _Segment(self._none, error)


def reader_for(given: PyTree, held: PyTree, sampler: Sampler, runs: int) -> Reader | None:
    """Who reads the training data that was `given`, for so many `runs` at once, if anyone must.

    `held` is what the programs have of it.
    """
    if isinstance(given, Stream):
        return StreamReader(given, runs)
    if isinstance(given, IndexedSource):
        return IndexReader(given, sampler)
    return IndexReader(held, sampler) if isinstance(held, HostData) else None


def _rows(examples: PyTree, start: int, stop: int) -> PyTree:
    return jax.tree.map(lambda x: x[start:stop], examples)
