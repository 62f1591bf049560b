"""A task, compiled for one shape of the plan and placed on devices.

`LoopProgram` is the program of a CPU or a TPU. That of a GPU is in `block_program.py`.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.engine import loop
from cbs_jax.engine.cpu import compile_tuned
from cbs_jax.engine.evaluation import Data
from cbs_jax.engine.gradient import Width
from cbs_jax.engine.lane import TRAINING, Lane, PrefetchBuffer, Task
from cbs_jax.engine.optimizer_set import Choice
from cbs_jax.hosts import is_sharded
from cbs_jax.optim.schedules import StagePosition
from cbs_jax.problem.model import PyTree
from cbs_jax.trainers.compiled.placement import Rows
from cbs_jax.trainers.compiled.plan import ProgramShape

# A CPU keeps each operation of a model with fewer weights than this on one thread.
SMALL_MODEL = 2**16


class Start(NamedTuple):
    """What starts a run."""

    seed: Any
    choice: Choice
    stream: Any = TRAINING


_FILLER = Start(0, Choice(0, 0.0, 1, 0, StagePosition(0, 1, 1.0, 1, 0.0, 1, 1)))


class Program(abc.ABC):
    """Advances rows of `shape.lanes` runs. On the host, a lane is a tree of NumPy arrays."""

    _starter: jax.stages.Compiled

    def __init__(
        self,
        task: Task,
        shape: ProgramShape,
        place: Rows,
        data: Data,
        buffer: PrefetchBuffer | None = None,
    ) -> None:
        """`data` may be shapes alone. `buffer` has those of a run's, if the host reads for it."""
        self.shape = shape
        self.place = place
        self.buffer: PrefetchBuffer | None = jax.tree.map(
            lambda x: x.update(shape=(shape.lanes, *x.shape)), buffer
        )
        self._task = task = dataclasses.replace(task, batch_sharding=place.batch_sharding)
        self._data = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.result_type(x)), data)

        def start(seed: jax.Array, choice: Choice, stream: jax.Array) -> Lane:
            lane = task.start(jax.random.key(seed), choice, stream)
            self._types = jax.tree.map(jax.typeof, lane)  # Keys included.
            result: Lane = without_keys(lane)
            return result

        starter = jax.jit(over_lanes(start, 1))
        arguments = self._as_arrays(_FILLER)
        self._start = starter.trace(*arguments)
        shapes = self._lane_shapes(place)._replace(buffer=None)
        if shape.split:
            shardings = jax.tree.map(lambda x: x.sharding, shapes)
            self._start = jax.jit(starter, out_shardings=shardings).trace(*arguments)
        self.lane_bytes = device_bytes(shapes) // shape.lanes  # On each device that holds some.

    @abc.abstractmethod
    def lower(self) -> PyTree:
        """Runs the user's code, so it belongs in the thread that has the user's JAX settings."""

    @abc.abstractmethod
    def compile(self, lowered: PyTree) -> None:
        """Compiles what `lower` gave. Any thread can do this."""

    @property
    @abc.abstractmethod
    def bytes_needed(self) -> int:
        """On each device, data included, by XLA's own account."""

    @abc.abstractmethod
    def advance(
        self,
        data: Data,
        rows: Sequence[Lane],
        work: Sequence[tuple[Width, int]],
        *,
        steps_only: bool = False,
    ) -> list[Lane]:
        """Consumes `rows`, and returns each after up to so many gradients at its width.

        With `steps_only`, which is for timing, it takes exactly that many steps and nothing else.
        """

    def start(self, start: Start = _FILLER) -> Lane:
        """A fresh lane on the host. The default one is a filler, which never takes a step."""
        (lane,) = self.get(self._starter(*self._as_arrays(start)))
        return lane

    def put(self, lanes: Sequence[Lane], row: int) -> Lane:
        """A row on its device. Spare lanes get fillers."""
        spare = self.shape.lanes - len(lanes)
        if spare > 0:
            lanes = [*lanes, *[self.start()] * spare]
        empty = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.buffer)
        result: Lane = self.place.put(jax.tree.map(_stack, *lanes)._replace(buffer=empty), row)
        return result

    def get(self, row: Lane) -> list[Lane]:
        """A row's lanes, copied to the host, but for any shards that stay on their devices."""
        row = row._replace(buffer=None)
        # One wait for the device, not one for each array.
        jax.copy_to_host_async([x for x in jax.tree.leaves(row) if not is_sharded(x)])
        leaves, structure = jax.tree.flatten(jax.tree.map(self.place.get, row))
        return [
            jax.tree.unflatten(structure, [x[lane, ...] for x in leaves])
            for lane in range(len(leaves[0]))
        ]

    def _as_arrays(self, start: Start) -> Any:
        real = jnp.result_type(float)
        whole = np.int32
        stage = StagePosition(whole, whole, real, whole, real, whole, whole)
        dtypes = Start(np.uint32, Choice(whole, real, whole, whole, stage), np.uint32)
        if not self._task.has_ramps:
            dtypes, start = (
                x._replace(choice=x.choice._replace(stage=None)) for x in (dtypes, start)
            )
        return jax.tree.map(lambda dtype, value: np.array([value], dtype), dtypes, start)

    def _lane_shapes(self, place: Rows) -> Lane:
        """The shapes and shardings of all the lanes of `place` together."""

        def joined(row: Any, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
            sizes = (place.count * self.shape.lanes, *row.shape[1:])
            return jax.ShapeDtypeStruct(sizes, row.dtype, sharding=sharding)

        rows = self._start.out_info._replace(buffer=self.buffer)
        lanes: Lane = jax.tree.map(joined, rows, place.shardings(rows))
        return lanes

    def _data_shapes(self, place: Rows) -> Data:
        data: Data = jax.tree.map(lambda x: x.update(sharding=place.everywhere), self._data)
        return data


class LoopProgram(Program):
    """Compiles `loop.advance`. Each row is told its width, its gradients and `steps_only`."""

    @property
    def executables(self) -> Sequence[jax.stages.Compiled]:
        """Setting these takes the place of `lower` and `compile`."""
        return self._starter, self._advance

    @executables.setter
    def executables(self, both: Sequence[jax.stages.Compiled]) -> None:
        self._starter, self._advance = both

    def trace(self) -> jax.stages.Traced:
        def advance(data: Data, lanes: Lane, how: jax.Array) -> PyTree:
            def one(lane: Lane) -> PyTree:
                lane = with_keys(lane, self._types)
                widths = self.shape.widths
                return without_keys(loop.advance(self._task, lane, data, widths, *how[0]))

            return over_lanes(one, self.shape.lanes)(lanes)

        lanes = self._lane_shapes(self.place)
        how = jax.ShapeDtypeStruct((self.place.count, 3), np.int32, sharding=self._how)
        shardings = jax.tree.map(lambda x: x.sharding, lanes)
        jitted = jax.jit(self.place.spread(advance), donate_argnums=1, out_shardings=shardings)
        return jitted.trace(self._data_shapes(self.place), lanes, how)

    def lower(self) -> PyTree:
        return self._start.lower(), self.trace().lower()

    def compile(self, lowered: PyTree) -> None:
        # With a run on each core, handing a small array to another thread only costs time.
        weights = sum(x.size for x in self._start.out_info.training.params)
        first, *others = self.shape.widths
        serial = (bool(others) or first.pieces > 1) and weights < SMALL_MODEL
        with ThreadPoolExecutor() as pool:
            starter = pool.submit(compile_tuned, lowered[0], serial=serial, runs_once=True)
            self._advance = compile_tuned(lowered[1], serial=serial)
            self._starter = starter.result()

    @functools.cached_property
    def bytes_needed(self) -> int:
        return sum(memory_of(self._advance))

    def advance(
        self,
        data: Data,
        rows: Sequence[Lane],
        work: Sequence[tuple[Width, int]],
        *,
        steps_only: bool = False,
    ) -> list[Lane]:
        how = np.array([(self.shape.widths.index(w), n, steps_only) for w, n in work], np.int32)
        placed = jax.make_array_from_callback(how.shape, self._how, how.__getitem__)
        lanes = self._advance(data, jax.tree.map(self.place.join, *rows), placed)
        lanes.training.step.block_until_ready()
        return [
            jax.tree.map(lambda x, row=row: self.place.part(x, row), lanes)
            for row in range(len(rows))
        ]

    @functools.cached_property
    def _how(self) -> jax.NamedSharding:
        return self.place.sharding(jax.ShapeDtypeStruct((1, 3), np.int32))


def over_lanes(fun: Callable[..., PyTree], lanes: int) -> Callable[..., PyTree]:
    """Maps over the leading axis. A lone lane skips vmap, and so keeps its real branches."""

    def alone(*args: Any) -> PyTree:
        return jax.tree.map(lambda x: x[None], fun(*jax.tree.map(lambda x: x[0], args)))

    return jax.vmap(fun) if lanes > 1 else alone


def without_keys(tree: PyTree) -> PyTree:
    """A model's or optimizer's state may hold random keys, which NumPy cannot."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, tree)


def with_keys(lane: Lane, types: Lane) -> Lane:
    """Undoes `without_keys`, for a lane that had those `types`."""

    def wrap(x: jax.Array, like: Any) -> jax.Array:
        return jax.random.wrap_key_data(x, dtype=like.dtype) if _is_key(like) else x

    result: Lane = jax.tree.map(wrap, lane._replace(buffer=None), types)
    return result._replace(buffer=lane.buffer)


def device_bytes(shapes: PyTree) -> int:
    """What arrays of these shapes and shardings take on one device."""
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def memory_of(executable: jax.stages.Compiled) -> tuple[int, int]:
    """The bytes of a call's arguments on each device, and those that it needs besides."""
    memory = executable.memory_analysis()
    if memory is None:
        return 0, 0
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return int(memory.argument_size_in_bytes), int(memory.temp_size_in_bytes + results)


def _stack(*arrays: Any) -> Any:
    return (jnp if is_sharded(arrays[0]) else np).stack(arrays)


def _is_key(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
