"""Advances a run in blocks of steps that take no branch, for a GPU, whose host takes every branch.

`plan` looks as far as the run's next check or probe, and chooses the batches on the way. The host
reads its agenda, and then calls the other functions here without waiting. Each of them leaves a run
alone if it has no such work, so runs that are vmapped together need not be in step.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbs_jax.core.run import Status
from cbs_jax.engine import noise_samples, step
from cbs_jax.engine.gradient import Width
from cbs_jax.engine.lane import Lane, Task, Training
from cbs_jax.engine.loop import Slice
from cbs_jax.engine.timetable import GRADIENTS, MIDDLES
from cbs_jax.problem.model import PyTree

# A plan has the batches of at most so many gradients, and so many examples if it can.
PLANNED_GRADIENTS, PLANNED_EXAMPLES = 128, 2**18


class Agenda(NamedTuple):
    """So many `gradients`, for steps or else for a probe, and whether a check then follows."""

    gradients: jax.Array
    probing: jax.Array
    checking: jax.Array


class PlannedBatches(NamedTuple):
    """An agenda with its batches, which have a leading axis for the gradients."""

    agenda: Agenda
    batches: step.Batch
    steps_only: jax.Array


def plan(task: Task, lane: Lane, work: Slice, width: int) -> PlannedBatches:
    """What the run does next, within the slice `work`."""
    now, probed = lane.training, lane.probes
    to_check = step.next_check(lane) - now.step
    gradients, probing = to_check, jnp.zeros((), bool)
    if probed is not None:
        to_probe = jnp.asarray(MIDDLES)[probed.done] - 1 - now.step
        probing = noise_samples.is_due(probed, now.step) & ~work.steps_only
        lacking = jnp.asarray(GRADIENTS)[probed.done] - probed.taken
        gradients = jnp.where(probing, lacking, jnp.minimum(to_check, to_probe))
    most = planned_gradients(width)
    gradients = jnp.minimum(
        jnp.where(work.steps_only, most, gradients), jnp.clip(work.left(lane), 0, most)
    )
    checking = step.check_is_due(lane) | (~probing & (gradients > 0) & (gradients == to_check))
    agenda = Agenda(gradients, probing & (gradients > 0), checking & ~work.steps_only)
    batches = jax.vmap(functools.partial(step.choose_batch, task, lane, width, probing))
    return PlannedBatches(agenda, batches(jnp.arange(most, dtype=jnp.int32)), work.steps_only)


def planned_gradients(width: int) -> int:
    """The most gradients that one plan covers."""
    return min(PLANNED_GRADIENTS, max(PLANNED_EXAMPLES // width, 1))


def take_gradient(
    task: Task,
    lane: Lane,
    data: PyTree,
    planned: PlannedBatches,
    number: jax.Array,
    width: Width,
    among: Sequence[int] | None,
) -> tuple[Training, step.Gradient]:
    """Takes the plan's gradient of that `number`, and a step on it unless it is for a probe."""
    batch = jax.tree.map(lambda x: x.at[number].get(mode="clip"), planned.batches)
    found = step.gradient(task, lane, data, batch, width)
    running = planned.steps_only | (lane.training.status == Status.RUNNING.code)
    wanted = running & (number < planned.agenda.gradients) & ~planned.agenda.probing
    return step.update(task, lane, found, wanted, among), found


def add_to_probe(
    probed: noise_samples.Probes, agenda: Agenda, number: jax.Array, found: step.Gradient
) -> noise_samples.Probes:
    """Takes in the agenda's gradient of that `number`, if it is for a probe."""
    wanted = agenda.probing & (number < agenda.gradients)
    result: noise_samples.Probes = optax.tree.where(
        wanted, noise_samples.add_gradient(probed, found.grads), probed
    )
    return result


def conclude_probe(task: Task, lane: Lane, loss: jax.Array) -> Lane:
    """Ends the run's probe, if that has all its gradients."""
    assert lane.probes is not None
    ended = step.conclude_probe(task, lane, loss)
    return lane._replace(
        probes=optax.tree.where(noise_samples.is_complete(lane.probes), ended, lane.probes)
    )
