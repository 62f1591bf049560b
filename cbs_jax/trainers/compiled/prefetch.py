"""Keeps the prefetch buffers of a row of runs filled with examples that the host reads.

A row is the runs that one call advances, each in a lane. A run takes a batch for each of its steps,
and some more, in between, for its gradient-noise samples. The `Prefetcher` reads the next buffers
while the device trains on the last, and the `Feeder` swaps them in.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping
from concurrent import futures
from typing import NamedTuple

import jax
import numpy as np

from cbs_jax import hosts
from cbs_jax.engine.lane import Lane, PrefetchBuffer
from cbs_jax.engine.sampling import Sampler
from cbs_jax.engine.timetable import GRID, coming_gradients, noise_gradients_taken
from cbs_jax.errors import SourceError
from cbs_jax.problem.model import PyTree
from cbs_jax.problem.sources import batch_shapes, count_examples, example_bytes
from cbs_jax.trainers.compiled.program import Program
from cbs_jax.trainers.compiled.reading import Order, Reader
from cbs_jax.trainers.compiled.threads import POLL_SECONDS, in_thread
from cbs_jax.trainers.protocol import Stop

# The room in one run's prefetch buffer, unless a single batch needs more.
CPU_BYTES = 2**23
ACCELERATOR_BYTES = 2**26
MOST_EXAMPLES = 2**18
# A run may end soon, so its first buffer has only so many examples, and each next one twice that.
FIRST_EXAMPLES = 1024
# How long a scan that has ended waits for a source that is still being read.
_CLOSING_SECONDS = 2


class Delivery(NamedTuple):
    """A buffer for each lane of a row, with no spare room. `errors` has what cut any short."""

    buffer: PrefetchBuffer
    errors: dict[int, SourceError]


def buffer_shapes(data: PyTree, width: int, memory: int) -> PrefetchBuffer:
    """The shapes of one run's buffer, for batches of `data` up to `width` and that `memory`."""
    room = min(CPU_BYTES if jax.default_backend() == "cpu" else ACCELERATOR_BYTES, memory // 32)
    examples = max(min(room // example_bytes(data), MOST_EXAMPLES), width)
    number = jax.ShapeDtypeStruct((), np.int32)
    return PrefetchBuffer(batch_shapes(data, examples), number, number)


@dataclasses.dataclass(eq=False)
class _ReadPosition:
    """How far the reading has come for one run."""

    order: Order
    batch_size: int
    position: int  # In the run's order of examples.
    steps: int
    noise_gradients: int | None  # The gradients for noise samples, if it has any.
    last_step: int

    @classmethod
    def of(cls, lane: Lane, seed: int, is_twin: bool, sampler: Sampler) -> "_ReadPosition":
        now, samples = lane.training, lane.noise_samples
        pause = GRID[np.searchsorted(GRID, lane.limit)]
        return cls(
            Order(seed, is_twin, int(lane.draws.salt), int(lane.noise_draws.salt)),
            int(lane.choice.batch_size),
            int(now.cursor.epoch) * sampler.n + int(now.cursor.offset),
            int(now.step),
            samples and int(noise_gradients_taken(samples.done, samples.taken)),
            int(min(lane.choice.total_steps, pause, int(now.step) + int(lane.steps_in_stage))),
        )


class Prefetcher:
    """Keeps a delivery ahead of a row. Its lanes get equally many gradients, to stay in step."""

    def __init__(
        self,
        reader: Reader,
        sampler: Sampler,
        shapes: PrefetchBuffer,
        runs: Mapping[int, tuple[Lane, int]],
        *,
        is_twin: bool,
    ) -> None:
        """`shapes` are those of the row's buffers, and `runs` has each lane's state and seed."""
        self._reader = reader
        self._sampler = sampler
        self._shapes = shapes
        self._runs = {i: _ReadPosition.of(*run, is_twin, sampler) for i, run in runs.items()}
        self._widest = widest = max(run.batch_size for run in self._runs.values())
        self._most = jax.tree.leaves(shapes.examples)[0].shape[1] // widest
        self._gradients = min(max(FIRST_EXAMPLES // widest, 1), self._most)
        _, self._next = in_thread(self._read, daemon=True)

    def is_ready(self) -> bool:
        """Whether `take` would return at once. This waits a moment for that."""
        return bool(futures.wait([self._next], POLL_SECONDS).done)

    def take(self) -> Delivery:
        """The next delivery. The one after it is begun."""
        delivery = self._next.result()
        self._gradients = min(2 * self._gradients, self._most)
        _, self._next = in_thread(self._read, daemon=True)
        return delivery

    def keep(self, lanes: Collection[int]) -> None:
        """Reads no more for any other lanes."""
        for lane in set(self._runs).difference(lanes):
            self._runs.pop(lane, None)

    def close(self) -> None:
        """Reads no more, and lets a reading that has begun come to its end."""
        self._runs.clear()
        futures.wait([self._next], _CLOSING_SECONDS)

    def _read(self) -> Delivery:
        room = self._gradients * self._widest
        buffer = jax.tree.map(
            lambda x: np.zeros(
                (x.shape[0], room, *x.shape[2:]) if x.shape[1:] else x.shape, x.dtype
            ),
            self._shapes,
        )
        arrays = jax.tree.leaves(buffer.examples)
        errors = {}
        for lane, run in list(self._runs.items()):
            buffer.first[lane] = run.steps + (run.noise_gradients or 0)
            filled = 0
            try:
                for part in self._examples(run):
                    if lane not in self._runs:
                        break
                    for array, values in zip(arrays, jax.tree.leaves(part), strict=True):
                        array[lane, filled : filled + len(values)] = values
                    filled += count_examples(part)
            except SourceError as error:
                errors[lane] = error
                self._runs.pop(lane, None)
            buffer.end[lane] = buffer.first[lane] + filled // run.batch_size
        return Delivery(buffer, errors)

    def _examples(self, run: _ReadPosition) -> Iterator[PyTree]:
        """The batches of the run's next gradients, end to end."""
        left = self._gradients
        for for_noise, coming in coming_gradients(run.steps, run.noise_gradients, run.last_step):
            count = min(coming, left)
            if for_noise and run.noise_gradients is not None:
                numbers = range(run.noise_gradients, run.noise_gradients + count)
                run.noise_gradients += count
                yield from self._reader.for_noise_samples(run.order, numbers, run.batch_size)
            else:
                run.steps += count
                yield from self._steps(run, count)
            left -= count
            if not left:
                return

    def _steps(self, run: _ReadPosition, steps: int) -> Iterator[PyTree]:
        n = self._sampler.n
        size = run.batch_size
        while steps:
            start = run.position
            count = steps * size
            count = min(count, n - start % n) if self._sampler.mode == "epochs" else count
            batches = math.ceil(count / size)
            run.position = start + count
            steps -= batches
            yield from self._reader.for_steps(run.order, start, start + count)
            # An epoch's short batch takes up a whole one's room, with examples that are not used.
            yield from self._reader.for_steps(run.order, start, start + batches * size - count)


class Feeder:
    """Of the processes that share a row, only the first has a `prefetcher`, and reads for all."""

    def __init__(
        self, program: Program, row: int, prefetcher: Prefetcher | None, stop: Stop
    ) -> None:
        self._program = program
        self._row = row
        self._prefetcher = prefetcher
        self._stop = stop
        self._errors: dict[int, SourceError] = {}

    def refill(self, lanes: Lane, running: Collection[int]) -> tuple[Lane, int]:
        """The row, with new examples if it needs them, and how many gradients it has examples for.

        Raises if one of the `running` lanes has come to a fault in the source.
        """
        if left := self._gradients_left(lanes, running):
            return lanes, left
        for lane in running:
            if lane in self._errors:
                raise self._errors[lane]
        if self._prefetcher:
            self._prefetcher.keep(running)
        delivery = hosts.decide(self._receive) if self._program.shape.split else self._receive()
        if delivery:
            self._errors |= delivery.errors
            buffer = jax.tree.map(_padded, delivery.buffer, self._program.buffer)
            lanes = lanes._replace(buffer=self._program.place.put(buffer, self._row))
        return lanes, self._gradients_left(lanes, running)

    def close(self) -> None:
        if self._prefetcher:
            self._prefetcher.close()

    def _receive(self) -> Delivery | None:
        """The next delivery, unless the scan is stopped while it waits for that."""
        assert self._prefetcher
        while not self._prefetcher.is_ready():
            if self._stop.is_set():
                return None
        return self._prefetcher.take()

    def _gradients_left(self, lanes: Lane, running: Collection[int]) -> int:
        assert lanes.buffer
        get = self._program.place.get
        left = get(lanes.buffer.end) - get(lanes.training.step)
        if samples := lanes.noise_samples:
            left -= noise_gradients_taken(get(samples.done), get(samples.taken))
        return max(0, *(int(left[lane]) for lane in running))


def _padded(array: np.ndarray, like: jax.ShapeDtypeStruct) -> np.ndarray:
    lacking = np.subtract(like.shape, array.shape)
    return np.pad(array, [(0, x) for x in lacking]) if lacking.any() else array
