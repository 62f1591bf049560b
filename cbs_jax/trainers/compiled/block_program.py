"""The program of a GPU: the host reads what is due, and queues blocks of steps without waiting.

Its calls are the functions of `engine/blocks.py`, traced for the lanes of one row. Each takes first
what all lanes share, and then arguments with an axis for the lanes. `state` is what a step changes,
in its joined form, and `rest` is the lane without that. Joining spares each scalar a kernel of its
own.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cbs_jax.engine import blocks, step
from cbs_jax.engine.blocks import PLANNED_GRADIENTS
from cbs_jax.engine.control import unchecked
from cbs_jax.engine.evaluation import Data
from cbs_jax.engine.gradient import Width, matmul_precision
from cbs_jax.engine.lane import Lane, Task, TrainState
from cbs_jax.engine.loop import Slice
from cbs_jax.problem.model import PyTree, same_structure
from cbs_jax.stats.view import Leaves
from cbs_jax.trainers.compiled.placement import JOINED_SIZE, Rows, put_everywhere
from cbs_jax.trainers.compiled.program import (
    Program,
    device_bytes,
    memory_of,
    over_lanes,
    with_keys,
    without_keys,
)

# The steps of a block. What is left before an evaluation or a noise sample goes one step at a time.
BLOCK_STEPS = 8
_JOINED_TYPES = (bool, np.int32, np.uint32, np.float32)


class Calls(NamedTuple):
    """The functions that drive one row, traced, lowered or compiled."""

    begin: Any
    end: Any
    evaluate: Any
    plan: dict[Width, Any]
    single: dict[Width, Any]
    block: dict[Width, Any]
    add_to_sample: Any = None
    conclude_sample: Any = None


class StateLayout:
    """Parts a `TrainState` into its small arrays, which are to be joined, and the others."""

    def __init__(self, one_lane: TrainState) -> None:
        leaves, self._structure = jax.tree.flatten(one_lane)
        self._is_small = [x.size <= JOINED_SIZE and x.dtype in _JOINED_TYPES for x in leaves]
        self._small = self.split(one_lane)[0]

    def join(self, small: Leaves) -> jax.Array:
        """The bits of the small arrays, as one array."""
        words = (x.astype(np.uint32) if x.dtype == bool else x.view(np.uint32) for x in small)
        return jnp.concatenate([x.ravel() for x in words])

    def unjoin(self, joined: jax.Array) -> Leaves:
        parts = jnp.split(joined, np.cumsum([x.size for x in self._small])[:-1])
        return [
            (part != 0 if like.dtype == bool else part.view(like.dtype)).reshape(like.shape)
            for part, like in zip(parts, self._small, strict=True)
        ]

    def split(self, training: TrainState) -> tuple[Leaves, Leaves]:
        pairs = list(zip(jax.tree.leaves(training), self._is_small, strict=True))
        return [x for x, small in pairs if small], [x for x, small in pairs if not small]

    def merge(self, small: Leaves, large: Leaves) -> TrainState:
        sources = {True: iter(small), False: iter(large)}
        training: TrainState = jax.tree.unflatten(
            self._structure, [next(sources[x]) for x in self._is_small]
        )
        return training


class BlockProgram(Program):
    """Has its own calls for each row, and drives each row from a thread."""

    calls: list[Calls]

    def trace(self, place: Rows) -> Calls:
        shapes = self._data_shapes(place), self._lane_shapes(place)
        with matmul_precision(self._task.precision):
            return trace_calls(
                self._task, self.shape.widths, place, *shapes, self._layout, self._types
            )

    def lower(self) -> PyTree:
        rows = [self.trace(place) for place in self.place.each()]
        return jax.tree.map(lambda traced: traced.lower(), (self._start, rows))

    def compile(self, lowered: PyTree) -> None:
        def compile_all(tree: PyTree) -> PyTree:
            leaves, structure = jax.tree.flatten(tree)
            # Processes that share a row must compile in one order, since they autotune together.
            with ThreadPoolExecutor(1 if self.shape.split else None) as pool:
                tries = [(x, pool.submit(x.compile)) for x in leaves]
            # Programs that autotune together can run out of memory where each alone would not.
            done = [x.compile() if tried.exception() else tried.result() for x, tried in tries]
            return jax.tree.unflatten(structure, done)

        # The other rows then find the first one's programs in the cache.
        start, (first, *others) = lowered
        self._starter, first = compile_all((start, first))
        self.calls = [first, *compile_all(others)]
        self._numbers = [self._count_on(place) for place in self.place.each()]

    @functools.cached_property
    def bytes_needed(self) -> int:
        lanes = self._lane_shapes(self.place)
        # A gradient is still held while the next is computed.
        held = device_bytes((self._data_shapes(self.place), lanes, lanes.training.params))
        return int(held + max(memory_of(x)[1] for x in jax.tree.leaves(self.calls[0])))

    def advance(
        self,
        data: Data,
        rows: Sequence[Lane],
        work: Sequence[tuple[Width, int]],
        *,
        steps_only: bool = False,
    ) -> list[Lane]:
        x64 = jax.enable_x64.value

        def advance_row(row: int) -> Lane:
            own = jax.tree.map(lambda x: self.place.part(x, row), data)
            with jax.enable_x64(x64), unchecked():
                return self._drive(row, own, rows[row], *work[row], steps_only)

        with ThreadPoolExecutor(len(rows)) as pool:
            return list(pool.map(advance_row, range(len(rows))))

    @functools.cached_property
    def _layout(self) -> StateLayout:
        one = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self._start.out_info
        )
        return StateLayout(one.training)

    def _count_on(self, place: Rows) -> list[jax.Array]:
        """The numbers of a plan's gradients, kept on the device so that no call uploads one."""
        return [put_everywhere(place.everywhere, np.int32(x)) for x in range(PLANNED_GRADIENTS)]

    def _drive(
        self, place: int, data: Data, row: Lane, width: Width, gradients: int, steps_only: bool
    ) -> Lane:
        """Takes one row through a slice. The host waits for the device only to read each agenda."""
        calls = self.calls[place]
        numbers = self._numbers[place]
        small, large = self._layout.split(row.training)
        rest = without(row, "training")
        joined, work = calls.begin((np.int32(gradients), np.int32(steps_only)), small, large, rest)
        state = joined, large
        while True:
            planned, agendas = calls.plan[width](None, state, rest, work)
            counts, for_noise, evaluating = np.asarray(agendas).T
            if not (counts.any() or evaluating.any()):
                return rest._replace(
                    training=self._layout.merge(calls.end(None, state[0]), state[1])
                )
            number = 0
            noise_gradients = (counts * for_noise).max()
            most = counts.max()
            while number < most:
                arguments = (data.train, numbers[number]), state, rest, planned
                if noise_gradients <= number <= most - BLOCK_STEPS:
                    state = calls.block[width](*arguments)
                    number += BLOCK_STEPS
                    continue
                state, found = calls.single[width](*arguments)
                if number < noise_gradients:
                    samples = calls.add_to_sample(
                        numbers[number], rest.noise_samples, planned.agenda, found
                    )
                    if number == noise_gradients - 1:
                        others = state, without(rest, "noise_samples"), found.loss
                        samples = calls.conclude_sample(None, samples, *others)
                    rest = rest._replace(noise_samples=samples)
                number += 1
            if evaluating.any():
                state, evaluations = calls.evaluate(data, state, rest)
                rest = rest._replace(evaluations=evaluations)


class _Functions:
    """The functions themselves, for one lane. `types` are those of a lane, keys included."""

    def __init__(self, task: Task, layout: StateLayout, types: Lane) -> None:
        self._task = task
        self._layout = layout
        self._types = types
        self._among = task.optimizer_set.without_branches()

    def begin(self, asked: Any, small: Leaves, large: Leaves, rest: Lane) -> Any:
        lane = rest._replace(training=self._layout.merge(small, large))
        return self._layout.join(small), Slice.begin(lane, *asked)

    def end(self, _: None, joined: jax.Array) -> Any:
        return self._layout.unjoin(joined)

    def plan(self, width: Width, _: None, state: PyTree, rest: Lane, work: Slice) -> Any:
        planned = blocks.plan(self._task, self._lane(state, rest), work, width.size)
        return planned, jnp.array(planned.agenda, jnp.int32)

    def single(self, width: Width, shared: Any, state: PyTree, rest: Lane, planned: Any) -> Any:
        data, number = shared
        lane = self._lane(state, rest)
        now, found = blocks.take_gradient(
            self._task, lane, data, planned, number, width, self._among
        )
        return self._state(now), found._replace(model_state=()) if self._task.statistics else None

    def block(self, width: Width, shared: Any, state: PyTree, rest: Lane, planned: Any) -> Any:
        data, first = shared

        def one(ahead: jax.Array, state: PyTree) -> PyTree:
            return self.single(width, (data, first + ahead), state, rest, planned)[0]

        return lax.fori_loop(np.int32(0), np.int32(BLOCK_STEPS), one, state)

    def add_to_sample(self, number: jax.Array, samples: Any, agenda: Any, found: Any) -> Any:
        return blocks.add_to_sample(samples, agenda, number, found)

    def conclude_sample(self, _: None, samples: Any, state: PyTree, rest: Lane, loss: Any) -> Any:
        lane = self._lane(state, rest._replace(noise_samples=samples))
        return blocks.conclude_sample(self._task, lane, loss).noise_samples

    def evaluate(self, data: Data, state: PyTree, rest: Lane) -> Any:
        lane = self._lane(state, rest)
        lane = step.evaluate(self._task, lane, data, step.evaluation_is_due(lane))
        return self._state(lane.training), lane.evaluations

    def _lane(self, state: PyTree, rest: Lane) -> Lane:
        training = self._layout.merge(self._layout.unjoin(state[0]), state[1])
        return with_keys(rest._replace(training=training), self._types)

    def _state(self, training: TrainState) -> PyTree:
        small, large = self._layout.split(without_keys(training))
        return self._layout.join(small), large


def trace_calls(
    task: Task,
    widths: Sequence[Width],
    place: Rows,
    data: Data,
    lanes: Lane,
    layout: StateLayout,
    types: Lane,
) -> Calls:
    """The calls for `data` and `lanes`, which are shapes with their shardings on `place`."""

    def trace(
        fun: Callable[..., Any], *arguments: Any, width: Any = None, donate: bool = False
    ) -> Any:
        """With `donate`, the new value of the second argument takes the old one's memory."""
        bound = fun if width is None else functools.partial(fun, width)

        def call(shared: Any, *own: Any) -> PyTree:
            return over_lanes(functools.partial(bound, shared), lanes.limit.shape[0])(*own)

        call.__name__ = fun.__name__
        inner = jax.jit(call)
        shardings = place.shardings(inner.eval_shape(*arguments))
        if donate:
            kept = jax.tree.map(lambda x: x.sharding, arguments[1])
            shardings = kept if same_structure(shardings, kept) else (kept, shardings[1])
        jitted = jax.jit(inner, out_shardings=shardings, donate_argnums=1 if donate else ())
        return jitted.trace(*arguments)

    own = _Functions(task, layout, types)
    number = jax.ShapeDtypeStruct((), np.int32, sharding=place.everywhere)
    small, large = layout.split(lanes.training)
    rest = without(lanes, "training")
    begin = trace(own.begin, (number, number), small, large, rest)
    joined, work = begin.out_info
    state = joined, large
    evaluate = trace(own.evaluate, data, state, rest, donate=True)
    calls = Calls(begin, trace(own.end, None, joined), evaluate, {}, {}, {})
    for width in widths:
        calls.plan[width] = trace(own.plan, None, state, rest, work, width=width)
        planned, _ = calls.plan[width].out_info
        arguments = (data.train, number), state, rest, planned
        calls.single[width] = trace(own.single, *arguments, width=width, donate=True)
        calls.block[width] = trace(own.block, *arguments, width=width, donate=True)
    if not task.statistics:
        return calls
    _, found = calls.single[width].out_info
    samples = lanes.noise_samples
    others = state, without(rest, "noise_samples"), found.loss
    return calls._replace(
        add_to_sample=trace(own.add_to_sample, number, samples, planned.agenda, found, donate=True),
        conclude_sample=trace(own.conclude_sample, None, samples, *others, donate=True),
    )


def without(lane: Lane, part: str) -> Lane:
    """The lane with None for one of its parts, which a call takes as an argument of its own."""
    nothing: dict[str, Any] = {part: None}
    return lane._replace(**nothing)
