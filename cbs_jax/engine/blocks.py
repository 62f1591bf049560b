"""Advances a run in blocks of steps that take no branch, for a GPU, whose host takes every branch.

`plan` looks as far as the run's next evaluation or noise sample, and chooses the batches on the
way. The host reads its agenda, and then calls the other functions here without waiting. Each of
them leaves a run alone if it has no such work, so runs that are vmapped need not be in step.

- A block has one width and a fixed length, so XLA launches its steps without reading anything back.
- Every optimizer computes its update, and a lane keeps its own. The updates fuse into one kernel,
  where a branch would make the host wait.
- An evaluation takes many batches at once, and drops those after the one that decides it. So it
  finds what a CPU's would, and BatchNorm still sees one batch at a time.

A CPU keeps to `loop.py`, since its branches are free and it maps its memory afresh at each call.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbs_jax.core.run import Status
from cbs_jax.engine import noise_samples, step
from cbs_jax.engine.gradient import Width, listed
from cbs_jax.engine.lane import Lane, Task, TrainState
from cbs_jax.engine.loop import Slice
from cbs_jax.engine.noise_samples import NoiseSamples
from cbs_jax.engine.timetable import GRADIENTS, MIDDLES
from cbs_jax.problem.model import PyTree

# A plan has the batches of at most so many gradients, and so many examples if it can.
PLANNED_GRADIENTS = 128
PLANNED_EXAMPLES = 2**18


class Agenda(NamedTuple):
    """How many `gradients` are due, for steps or a noise sample, and if an evaluation follows."""

    gradients: jax.Array
    for_noise: jax.Array
    evaluating: jax.Array


class PlannedBatches(NamedTuple):
    """An agenda with the indices, size and key of each gradient's batch."""

    agenda: Agenda
    batches: tuple[jax.Array, jax.Array, jax.Array]
    steps_only: jax.Array


def plan(task: Task, lane: Lane, work: Slice, width: int) -> PlannedBatches:
    """What the run does next, within the slice `work`."""
    now, samples = lane.training, lane.noise_samples
    to_evaluation = step.next_evaluation(lane) - now.step
    gradients = to_evaluation
    for_noise = jnp.zeros((), bool)
    if samples is not None:
        to_sample = jnp.asarray(MIDDLES)[samples.done] - 1 - now.step
        for_noise = noise_samples.is_due(samples, now.step) & ~work.steps_only
        lacking = jnp.asarray(GRADIENTS)[samples.done] - samples.taken
        gradients = jnp.where(for_noise, lacking, jnp.minimum(to_evaluation, to_sample))
    most = planned_gradients(width)
    gradients = jnp.minimum(
        jnp.where(work.steps_only, most, gradients), jnp.clip(work.left(lane), 0, most)
    )
    evaluating = step.evaluation_is_due(lane) | (
        ~for_noise & (gradients > 0) & (gradients == to_evaluation)
    )
    agenda = Agenda(gradients, for_noise & (gradients > 0), evaluating & ~work.steps_only)

    def batch(ahead: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        indices, size, key = step.choose_batch(task, lane, for_noise, ahead)
        return indices(0, width), size, key

    batches = jax.vmap(batch)(jnp.arange(most, dtype=jnp.int32))
    return PlannedBatches(agenda, batches, work.steps_only)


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
) -> tuple[TrainState, step.Gradient]:
    """Takes the plan's gradient `number`, and a step on it unless it is for a noise sample."""
    indices, size, key = (x.at[number].get(mode="clip") for x in planned.batches)
    found = step.gradient(task, lane, data, step.Batch(listed(indices), size, key), width)
    running = planned.steps_only | (lane.training.status == Status.RUNNING.code)
    wanted = running & (number < planned.agenda.gradients) & ~planned.agenda.for_noise
    return step.update(task, lane, found, wanted, among), found


def add_to_sample(
    samples: NoiseSamples, agenda: Agenda, number: jax.Array, found: step.Gradient
) -> NoiseSamples:
    """Takes in the agenda's gradient of that `number`, if it is for a noise sample."""
    wanted = agenda.for_noise & (number < agenda.gradients)
    result: NoiseSamples = optax.tree.where(
        wanted, noise_samples.add_gradient(samples, found.grads), samples
    )
    return result


def conclude_sample(task: Task, lane: Lane, loss: jax.Array) -> Lane:
    """Ends the run's noise sample, if that has all its gradients."""
    assert lane.noise_samples is not None
    ended = step.conclude_sample(task, lane, loss)
    return lane._replace(
        noise_samples=optax.tree.where(
            noise_samples.is_complete(lane.noise_samples), ended, lane.noise_samples
        )
    )
