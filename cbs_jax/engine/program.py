"""A task, compiled for one shape of the plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.engine.bank import Choice
from cbs_jax.engine.lane import TRAINING, Lane, Task, Width
from cbs_jax.engine.model import PyTree
from cbs_jax.engine.plan import Shape
from cbs_jax.engine.stopping import Data


class Start(NamedTuple):
    """What starts a run."""

    seed: Any
    choice: Choice
    stream: Any = TRAINING


class Program:
    """Starts and advances `shape.lanes` runs at a time. A lone run has no lane axis."""

    def __init__(self, task: Task, shape: Shape, data: Data) -> None:
        self.shape, self._data = shape, data

        def start(seed: jax.Array, choice: Choice, stream: jax.Array) -> Lane:
            return task.start(jax.random.key(seed), choice, stream)

        def advance(lanes: Lane, data: Data, *how: jax.Array) -> Lane:
            return self._each(lambda lane: task.advance(lane, data, shape.widths, *how))(lanes)

        arguments = self._stack([Start(0, Choice(0, 0.0, 1, 0))])
        self.traced_start = jax.jit(self._each(start)).trace(*arguments)
        lanes = self.traced_start.out_info
        how = np.int32(0), np.int32(0), np.False_
        self.traced = jax.jit(advance, donate_argnums=0).trace(lanes, data, *how)

    @functools.cached_property
    def compiled(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        """The executables that start lanes and advance them."""
        return self.traced_start.lower().compile(), self.traced.lower().compile()

    def start(self, runs: Sequence[Start]) -> Lane:
        """Fresh lanes for these seeds and choices. Spare lanes are stopped from the start."""
        lanes: Lane = self.compiled[0](*self._stack(runs))
        return lanes

    def advance(self, lanes: Lane, width: Width, steps: int, *, rehearse: bool = False) -> Lane:
        """Consumes `lanes`, and returns them up to `steps` steps on."""
        how = np.int32(self.shape.widths.index(width)), np.int32(steps), np.bool_(rehearse)
        lanes = self.compiled[1](lanes, self._data, *how)
        lanes.training.step.block_until_ready()
        return lanes

    def pick(self, tree: PyTree, lane: int) -> PyTree:
        """One lane's part of `tree`, copied to the host."""
        return jax.tree.map(lambda x: np.array(x)[lane if self.shape.lanes > 1 else ...], tree)

    def _each(self, fun: Callable[..., Lane]) -> Callable[..., Lane]:
        return jax.vmap(fun) if self.shape.lanes > 1 else fun

    def _stack(self, runs: Sequence[Start]) -> Any:
        filler = runs[0]._replace(choice=runs[0].choice._replace(total_steps=0))
        runs = [*runs, *[filler] * (self.shape.lanes - len(runs))]
        dtypes = Start(
            np.uint32, Choice(np.int32, jnp.result_type(float), np.int32, np.int32), np.uint32
        )
        lanes = (self.shape.lanes,) if self.shape.lanes > 1 else ()
        return jax.tree.map(lambda dtype, *xs: np.array(xs, dtype).reshape(lanes), dtypes, *runs)
