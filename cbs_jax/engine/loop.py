"""Advances a run in one compiled loop, for a device that takes a branch at no cost."""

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
from cbs_jax.engine.lane import Lane, Task, Training
from cbs_jax.problem.model import PyTree

# An example costs a check about this share of what it costs a gradient.
CHECK_COST = 1 / 3


class Slice(NamedTuple):
    """So many `gradients` of a run. With `steps_only`, for timing, it checks and probes nothing."""

    gradients: jax.Array
    steps_only: jax.Array
    # What the run had done when the slice began.
    taken: jax.Array
    checked: jax.Array

    @classmethod
    def begin(cls, lane: Lane, gradients: jax.Array | int, steps_only: jax.Array | bool) -> Self:
        wanted = jnp.asarray(gradients, jnp.int32), jnp.asarray(steps_only, bool)
        return cls(*wanted, lane.gradients_taken, lane.checks.examples)

    def left(self, lane: Lane) -> jax.Array:
        """The gradients that the run may still take: none once it has ended or paused."""
        running = self.steps_only | (lane.training.status == Status.RUNNING.code)
        checked = CHECK_COST * (lane.checks.examples - self.checked) / lane.choice.batch_size
        goes_on = running & (checked < self.gradients) & (lane.checks.last_step < lane.limit)
        left = self.gradients - (lane.gradients_taken - self.taken)
        if lane.choice.stage is not None:
            left = jnp.where(self.steps_only, left, jnp.minimum(left, lane.steps_in_stage))
        if lane.supply is not None:
            supplied = jnp.minimum(left, lane.supply.end - lane.gradients_taken)
            left = jnp.where(self.steps_only, left, supplied)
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
    """Takes up to so many `gradients` at `widths[which]`, with the checks that fall due."""
    work, supply = Slice.begin(lane, gradients, steps_only), lane.supply

    # The supply stays out of the loops' carries, which vmap would copy at each turn.
    def has_work(lane: Lane) -> jax.Array:
        return work.left(lane._replace(supply=supply)) > 0

    def train_and_check(lane: Lane) -> Lane:
        def at(state: tuple[Training, noise_samples.Probes | None]) -> Lane:
            return lane._replace(training=state[0], probes=state[1], supply=supply)

        due = step.next_check(lane)
        state = lax.while_loop(
            lambda x: has_work(at(x)) & (work.steps_only | (x[0].step < due)),
            lambda x: _take_gradient(task, at(x), data.train, widths, which, work.steps_only),
            (lane.training, lane.probes),
        )
        lane = at(state)._replace(supply=None)
        return step.check(task, lane, data, step.check_is_due(lane) & ~work.steps_only)

    with matmul_precision(task.precision):
        lane = lax.while_loop(has_work, train_and_check, lane._replace(supply=None))
    return lane._replace(supply=supply)


def _take_gradient(
    task: Task,
    lane: Lane,
    data: PyTree,
    widths: Sequence[Width],
    which: jax.Array | int,
    steps_only: jax.Array,
) -> tuple[Training, noise_samples.Probes | None]:
    """Takes one gradient, for a step or for a probe, so that the model is compiled once."""
    probing = None
    if lane.probes is not None:
        probing = noise_samples.is_due(lane.probes, lane.training.step) & ~steps_only

    def at(width: Width) -> step.Gradient:
        batch = step.choose_batch(task, lane, width.size, probing)
        return step.gradient(task, lane, data, batch, width)

    # Only the gradient depends on the width, so the rest of the program is compiled once.
    found = lax.switch(which, [functools.partial(at, width) for width in widths])
    now = step.update(task, lane, found, None if probing is None else ~probing)
    if lane.probes is None or probing is None:
        return now, None

    def conclude(probed: noise_samples.Probes) -> noise_samples.Probes:
        return step.conclude_probe(task, lane._replace(training=now, probes=probed), found.loss)

    def add(probed: noise_samples.Probes) -> noise_samples.Probes:
        probed = noise_samples.add_gradient(probed, found.grads)
        return when(noise_samples.is_complete(probed), conclude, probed)

    return now, when(probing, add, lane.probes)
