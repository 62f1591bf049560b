"""Advances a run in one compiled loop, for a device that takes a branch at no cost.

The batch size, rate, budget and optimizer are fields of the lane, and not constants of the program.
So one function serves every run: alone, under `vmap` and under `shard_map`. Only the gradient is
repeated, once for each padded width.

- A branch is a loop that runs at most once. Under `vmap` a `cond` would run both sides, and on a
  CPU it copies the arrays that pass through it.
- A noise sample is one more turn of the training loop, so the model is compiled once for both.
- A slice of work only bounds the loop. Where a run is cut changes no bit, so resuming is exact.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from cbs_jax.core.run import Status
from cbs_jax.engine import noise_samples, step
from cbs_jax.engine.control import when
from cbs_jax.engine.evaluation import Data
from cbs_jax.engine.gradient import Width, matmul_precision
from cbs_jax.engine.lane import Lane, Task, TrainState
from cbs_jax.engine.noise_samples import NoiseSamples
from cbs_jax.problem.model import PyTree

# An example costs an evaluation about this share of what it costs a gradient.
EVAL_COST = 1 / 3


class Slice(NamedTuple):
    """The work of one call: a number of `gradients` of a run.

    With `steps_only`, which is for timing, there are no evaluations and no noise samples.
    """

    gradients: jax.Array
    steps_only: jax.Array
    # What the run had done when the slice began.
    taken: jax.Array
    evaluated: jax.Array

    @classmethod
    def begin(cls, lane: Lane, gradients: jax.Array | int, steps_only: jax.Array | bool) -> Self:
        wanted = jnp.asarray(gradients, jnp.int32), jnp.asarray(steps_only, bool)
        return cls(*wanted, lane.gradients_taken, lane.evaluations.examples)

    def left(self, lane: Lane) -> jax.Array:
        """The gradients that the run may still take: none once it has ended or paused."""
        running = self.steps_only | (lane.training.status == Status.RUNNING.code)
        evaluated = (
            EVAL_COST * (lane.evaluations.examples - self.evaluated) / lane.choice.batch_size
        )
        goes_on = running & (evaluated < self.gradients) & (lane.evaluations.last_step < lane.limit)
        left = self.gradients - (lane.gradients_taken - self.taken)
        if lane.choice.stage is not None:
            left = jnp.where(self.steps_only, left, jnp.minimum(left, lane.steps_in_stage))
        if lane.buffer is not None:
            buffered = jnp.minimum(left, lane.buffer.end - lane.gradients_taken)
            left = jnp.where(self.steps_only, left, buffered)
        return jnp.where(goes_on, left, 0)


def advance(
    task: Task,
    lane: Lane,
    data: Data,
    widths: Sequence[Width],
    which: jax.Array | int,
    gradients: jax.Array | int,
    steps_only: jax.Array | bool = False,
) -> Lane:
    """Takes up to so many `gradients` at `widths[which]`, with the evaluations that fall due."""
    work = Slice.begin(lane, gradients, steps_only)
    buffer = lane.buffer

    # The prefetch buffer stays out of the loops' carries, which vmap would copy at each turn.
    def has_work(lane: Lane) -> jax.Array:
        return work.left(lane._replace(buffer=buffer)) > 0

    def train_and_evaluate(lane: Lane) -> Lane:
        def at(state: tuple[TrainState, NoiseSamples | None]) -> Lane:
            return lane._replace(training=state[0], noise_samples=state[1], buffer=buffer)

        due = step.next_evaluation(lane)
        state = lax.while_loop(
            lambda x: has_work(at(x)) & (work.steps_only | (x[0].step < due)),
            lambda x: _take_gradient(task, at(x), data.train, widths, which, work.steps_only),
            (lane.training, lane.noise_samples),
        )
        lane = at(state)._replace(buffer=None)
        return step.evaluate(task, lane, data, step.evaluation_is_due(lane) & ~work.steps_only)

    with matmul_precision(task.precision):
        lane = lax.while_loop(has_work, train_and_evaluate, lane._replace(buffer=None))
    return lane._replace(buffer=buffer)


def _take_gradient(
    task: Task,
    lane: Lane,
    data: PyTree,
    widths: Sequence[Width],
    which: jax.Array | int,
    steps_only: jax.Array,
) -> tuple[TrainState, NoiseSamples | None]:
    """Takes one gradient, for a step or for a noise sample, so that the model is compiled once."""
    for_noise = None
    if lane.noise_samples is not None:
        for_noise = noise_samples.is_due(lane.noise_samples, lane.training.step) & ~steps_only

    # Only the gradient depends on the width, so the rest of the program is compiled once.
    gradient = functools.partial(step.gradient, task, lane, data)
    batch = step.choose_batch(task, lane, for_noise)
    found = lax.switch(which, [functools.partial(gradient, batch, width) for width in widths])
    now = step.update(task, lane, found, None if for_noise is None else ~for_noise)
    if lane.noise_samples is None or for_noise is None:
        return now, None

    def conclude(samples: NoiseSamples) -> NoiseSamples:
        return step.conclude_sample(
            task, lane._replace(training=now, noise_samples=samples), found.loss
        )

    def add(samples: NoiseSamples) -> NoiseSamples:
        samples = noise_samples.add_gradient(samples, found.grads)
        return when(noise_samples.is_complete(samples), conclude, samples)

    return now, when(for_noise, add, lane.noise_samples)
