"""The places that examples are kept in, and how to take a batch from each.

Data is a tree of arrays on the device, a `HostData` with arrays on the host, or a `Source` that is
read as it is needed: a data set with random access, or a stream.
"""

import abc
import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.errors import InputError, SourceError, blaming
from cbs_jax.problem.arrays import Fields, Where, as_arrays
from cbs_jax.problem.model import PyTree

# A source is recognised by so many of its examples.
SAMPLE_SIZE = 256
# The seed that a stream gets for examples that are evaluated, and not trained on.
SAMPLE_SEED = 2**31 - 1
_END = object()
_LONGEST = 2**31 - 1
# Examples are gathered so many at a time, which bounds what they take as Python's own objects.
_GATHERED = 1024
_STREAM = "a function from a seed to an iterable of chunks, such as lambda seed: dataset.batch(256)"


class Source(abc.ABC):
    """Gives trees of NumPy arrays with the examples along axis 0. One thread at a time may read."""

    length: int | None = None

    def __init__(self, name: str, arrange: Callable[[PyTree], PyTree]) -> None:
        """`name` is what errors call the source, and `arrange` is applied to all that it gives."""
        self.name = name
        self._arrange = arrange
        # Whoever knows what the examples must hold can have this raise `SourceError`.
        self.check: Callable[[PyTree, Where], None] = lambda examples, where: None
        self.sample = self._read_sample()

    @functools.cached_property
    def random_fields(self) -> dict[int, str]:
        """The names of the arrays that differ from one reading to the next, by their places."""
        first, second = self._two_readings()
        pairs = zip(jax.tree.leaves_with_path(first), jax.tree.leaves(second), strict=True)
        return {
            place: self.name + jax.tree_util.keystr(path)
            for place, ((path, leaf), again) in enumerate(pairs)
            if not np.array_equal(leaf, again)
        }

    @abc.abstractmethod
    def _read_sample(self) -> PyTree: ...

    def _two_readings(self) -> tuple[PyTree, PyTree]:
        return self.sample, self._read_sample()

    def _join(self, fields: Fields, arrays: Sequence[np.ndarray], where: Where) -> PyTree:
        examples = self._arrange(fields.join(arrays, where))
        self.check(examples, lambda row: f"{where(row)} of {self.name}")
        return examples


class IndexedSource(Source):
    """An object with `__len__` and `__getitem__`."""

    length: int

    def __init__(self, items: Any, name: str, arrange: Callable[[PyTree], PyTree]) -> None:
        with blaming(f"reading {name}", SourceError):
            self._items = items
            self.length = len(items)
            if not 0 < self.length <= _LONGEST:
                raise InputError(
                    f"{name} must hold from 1 to {_LONGEST:,} examples, not {self.length:,}; if it "
                    "repeats, drop that, since a scan shuffles and repeats it"
                )
            self._fields = Fields(name, items[0], is_chunk=False)
        super().__init__(name, arrange)

    @functools.cached_property
    def varies_by_epoch(self) -> bool:
        """Whether it draws anew in each epoch, as Grain's `random_map` does."""
        if not (self._is_of_grain or hasattr(self._items, "set_epoch")):
            return False
        later = self._read_sample(epoch=1)
        return not all(map(np.array_equal, *map(jax.tree.leaves, (self.sample, later))))

    def read(self, indices: np.ndarray, epochs: np.ndarray | int = 0) -> PyTree:
        """The examples at `indices`, each as it is in its epoch."""
        epochs = np.broadcast_to(epochs, indices.shape)
        cuts = {*range(_GATHERED, len(indices), _GATHERED), *(np.flatnonzero(np.diff(epochs)) + 1)}
        parts = zip(np.split(indices, sorted(cuts)), np.split(epochs, sorted(cuts)), strict=True)
        return concatenate([self._gather(part.tolist(), int(own[0])) for part, own in parts])

    @property
    def _is_of_grain(self) -> bool:
        return any(
            kind.__module__.startswith("grain.") and kind.__name__ == "MapDataset"
            for kind in type(self._items).__mro__
        )

    def _gather(self, indices: list[int], epoch: int) -> PyTree:
        with blaming(f"reading {self.name}", SourceError):
            source = self._items
            places = indices
            if self._is_of_grain and epoch:
                source = source.repeat()
                places = [epoch * self.length + i for i in indices]
            elif hasattr(source, "set_epoch"):
                source.set_epoch(epoch)
            # Hugging Face's and tensorflow-datasets' are many times faster at several at once.
            several = getattr(source, "__getitems__", None)
            items = several(places) if several else (source[i] for i in places)
            pairs = zip(indices, items, strict=True)
            rows = [self._fields.split(item, f"example {i}") for i, item in pairs]
            arrays = [np.array(column) for column in zip(*rows, strict=True)]
        return self._join(self._fields, arrays, lambda row: f"example {indices[row]}")

    def _read_sample(self, epoch: int = 0) -> PyTree:
        count = min(SAMPLE_SIZE, self.length)
        return self.read(np.linspace(0, self.length - 1, count, dtype=int), epoch)


class Stream(Source):
    """A function from a seed to an iterable of chunks."""

    def __init__(
        self,
        start: Callable[[int], Iterable[PyTree]],
        name: str,
        arrange: Callable[[PyTree], PyTree],
    ) -> None:
        self._start = start
        self._fields: Fields | None = None
        with blaming(f"calling {name} with a seed"):
            one, other = start(SAMPLE_SEED), start(SAMPLE_SEED)
        if one is other and isinstance(one, Iterator):
            raise InputError(
                f"{name} must return a new iterator at each call, since runs restart it"
            )
        if isinstance(one, dict | np.ndarray | jax.Array):
            raise InputError(f"{name} returned arrays, but a stream is {_STREAM}")
        super().__init__(name, arrange)
        leaves = enumerate(jax.tree.leaves(self.sample))
        # An array that is the same in every example, as a mask may be, repeats whatever the order.
        repeats = any((x != x[0]).any() for i, x in leaves if i not in self.random_fields)
        if self.random_fields and not repeats:
            raise InputError(
                f"{name} gave other examples when it was started again with one seed, so a run "
                "could not resume; draw its random numbers from that seed, with a generator of its "
                "own such as np.random.default_rng(seed)"
            )

    def chunks(self, seed: int) -> Iterator[PyTree]:
        """The chunks that the stream gives for `seed`, until it ends."""
        first = 0

        def where(row: int = 0) -> str:
            return f"example {first + row:,} (seed {seed})"

        with blaming(f"starting {self.name} with the seed {seed}", SourceError):
            chunks = iter(self._start(seed))
        while True:
            with blaming(f"reading {where()} of {self.name}", SourceError):
                chunk = next(chunks, _END)
                if chunk is _END:
                    return
                self._fields = self._fields or Fields(self.name, chunk, is_chunk=True)
                arrays = self._fields.split(chunk, where())
            yield self._join(self._fields, arrays, where)
            first += len(arrays[0])

    def head(self, count: int, seed: int = SAMPLE_SEED) -> PyTree:
        """The first `count` examples for `seed`, or all if there are fewer."""
        chunks, held = [], 0
        for chunk in self.chunks(seed):
            chunks.append(chunk)
            held += len(jax.tree.leaves(chunk)[0])
            if held >= count:
                break
        if not held:
            raise SourceError(f"the stream {self.name} (seed {seed}) holds no examples")
        return jax.tree.map(lambda x: x[:count].copy(), concatenate(chunks))

    def endless_chunks(self, seed: int) -> Iterator[PyTree]:
        """The chunks for `seed`, then those for the next seed, and so on."""
        for later in itertools.count(seed):
            self.head(1, later % 2**32)  # An empty stream would be restarted for ever.
            yield from self.chunks(later % 2**32)

    @functools.cached_property
    def ignores_seed(self) -> bool:
        """Whether another seed gives the same examples."""
        pairs = zip(*map(jax.tree.leaves, (self.sample, self.head(SAMPLE_SIZE, 0))), strict=True)
        return all(np.array_equal(*x) for i, x in enumerate(pairs) if i not in self.random_fields)

    def _read_sample(self) -> PyTree:
        return self.head(SAMPLE_SIZE)

    def _two_readings(self) -> tuple[PyTree, PyTree]:
        """Runs read side by side, so the second is made in turns with another seed's."""
        alone: list[PyTree] = []
        for chunk in self.chunks(SAMPLE_SEED):
            alone.append(chunk)
            if sum(len(jax.tree.leaves(x)[0]) for x in alone[2:]) >= SAMPLE_SIZE:
                break
        turns = itertools.zip_longest(self.chunks(SAMPLE_SEED), self.chunks(SAMPLE_SEED - 1))
        again = [chunk for chunk, _ in itertools.islice(turns, len(alone)) if chunk is not None]
        return concatenate(alone), concatenate(
            again or [jax.tree.map(lambda x: x[:0], self.sample)]
        )


@jax.tree_util.register_static
class HostData:
    """Arrays that stay in the host's memory, or in the files that they map."""

    def __init__(self, arrays: PyTree) -> None:
        self.arrays = arrays

    def read(self, indices: jax.Array | np.ndarray) -> PyTree:
        return jax.tree.map(
            lambda x: np.asarray(x[np.asarray(indices)], jnp.result_type(x)), self.arrays
        )


def as_data(data: Any, name: str, arrange: Callable[[PyTree], PyTree] = lambda x: x) -> PyTree:
    """`data` as a `Source` or a tree of arrays. `arrange` is applied to the arrays of either."""
    if isinstance(data, Source):
        return copy.copy(data)  # Each problem has its own check.
    is_standard = type(data).__module__ in ("builtins", "collections", "array")
    if jax.tree_util.all_leaves([data]) and not hasattr(data, "__array__"):
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            if not is_standard:
                return IndexedSource(data, name, arrange)
        elif callable(data):
            return Stream(data, name, arrange)
        elif isinstance(data, Iterable):
            raise InputError(f"each run reads {name} from its start, so give it as {_STREAM}")
    return arrange(as_arrays(data, name))


def sample_of(data: PyTree) -> PyTree:
    """Arrays like those of `data`: a source's sample, or else the arrays themselves."""
    return data.sample if isinstance(data, Source) else data


def concatenate(chunks: Sequence[PyTree]) -> PyTree:
    if len(chunks) == 1:
        return chunks[0]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *chunks)


def count_examples(data: PyTree) -> int:
    return int(jax.tree.leaves(data.arrays if isinstance(data, HostData) else data)[0].shape[0])


def batch_shapes(data: PyTree, size: int) -> PyTree:
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), jnp.result_type(x)), sample_of(data)
    )


def example_bytes(data: PyTree) -> int:
    return max(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(batch_shapes(data, 1))), 1)


def take(data: PyTree, indices: jax.Array) -> PyTree:
    """The examples at `indices`, which must be in range."""
    if isinstance(data, HostData):
        shapes = batch_shapes(data.arrays, len(indices))
        return jax.pure_callback(data.read, shapes, indices, vmap_method="expand_dims")
    return jax.tree.map(lambda x: x.at[indices].get(mode="promise_in_bounds"), data)
