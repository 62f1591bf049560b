"""What can happen to a run: a gradient, an update, the end of a noise sample and an evaluation.

Each is a pure function of a lane. `loop.py` and `blocks.py` put them in order.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from cbs_jax.core.run import Status
from cbs_jax.engine import noise_samples
from cbs_jax.engine.control import cast_like, when
from cbs_jax.engine.evaluation import Data
from cbs_jax.engine.gradient import (
    Indices,
    Width,
    batch_gradient,
    loss_and_gradient,
    training_examples,
)
from cbs_jax.engine.lane import Lane, Task, TrainState
from cbs_jax.engine.noise_samples import NoiseSamples
from cbs_jax.engine.optimizer_set import PackedOptimizer, Pool
from cbs_jax.engine.sampling import Cursor
from cbs_jax.engine.timetable import GRID
from cbs_jax.optim.trees import select
from cbs_jax.problem.model import PyTree
from cbs_jax.problem.sources import count_examples
from cbs_jax.stats.trajectory import Trajectory, observe_chosen_step, observe_step
from cbs_jax.stats.view import Leaves, View, widen


class Batch(NamedTuple):
    """A batch of `size` examples. `key` is the data of a random key."""

    indices: Indices
    size: jax.Array
    key: jax.Array


class Gradient(NamedTuple):
    """What a batch gives. `grads` are packed."""

    loss: jax.Array
    model_state: PyTree
    grads: Leaves


def choose_batch(
    task: Task, lane: Lane, for_noise: jax.Array | None, ahead: jax.Array | None = None
) -> Batch:
    """The run's next batch, for a step or else `for_noise`; or the one `ahead` batches later."""
    now = lane.training
    size = lane.choice.batch_size
    cursor = now.cursor if ahead is None else task.sampler.skip(now.cursor, size, ahead)
    later = 0 if ahead is None else ahead
    # Where the batch comes from: its draws, cursor, size, and the number that makes its key.
    source = lane.draws, cursor, task.sampler.count(cursor, size), now.step + later
    if lane.noise_samples is not None and for_noise is not None:
        number = noise_samples.gradients_taken(lane.noise_samples) + later
        noise_source = lane.noise_draws, Cursor(number, jnp.int32(0)), size, number
        source = optax.tree.where(for_noise, noise_source, source)
    draws, cursor, count, number = source
    key = jax.random.key_data(jax.random.fold_in(jax.random.wrap_key_data(draws.key), number))

    def indices(first: Any, width: int) -> jax.Array:
        if lane.buffer is None:
            return task.sampler.indices(draws.salt, cursor, count, width, for_noise, first)
        before = (lane.gradients_taken + later - lane.buffer.first) * size
        places = before + jnp.minimum(first + jnp.arange(width, dtype=jnp.int32), count - 1)
        # A step that is only timed, or is not wanted, may lie beyond the prefetch buffer.
        return jnp.remainder(places, count_examples(lane.buffer.examples))

    return Batch(indices, count, key)


def gradient(task: Task, lane: Lane, data: PyTree, batch: Batch, width: Width) -> Gradient:
    """The loss and gradient on `batch`, at the run's present weights."""
    packing = task.optimizer_set.packing
    key = jax.random.wrap_key_data(batch.key)
    now = lane.training
    data = data if lane.buffer is None else lane.buffer.examples
    outputs, grads = batch_gradient(
        task,
        packing.unpack(now.params),
        now.model_state,
        key,
        data,
        batch.indices,
        batch.size,
        width,
    )
    return Gradient(*outputs, packing.pack(grads))


def update(
    task: Task,
    lane: Lane,
    found: Gradient,
    wanted: jax.Array | None,
    among: Sequence[int] | None = None,
) -> TrainState:
    """The run after a step on `found`, if that is `wanted`.

    If the run's optimizer is known to be `among` some, they all compute their step and one is
    kept, which takes no branch. Otherwise only its own does.
    """
    now = lane.training
    if among is None:
        own = functools.partial(_apply, found)
        pool, (params, trajectory) = task.optimizer_set.step(
            lane.choice, own, now.pool, (now.params, now.trajectory), wanted
        )
    else:
        pool, params, trajectory = _apply_among(task, lane, found, wanted, among)
    cursor = task.sampler.move(now.cursor, task.sampler.count(now.cursor, lane.choice.batch_size))
    step = now.step + 1
    tally, status = task.rule.count(now.tally, found.loss, step, cursor.epoch > now.cursor.epoch)
    # The optimizer has already left the large arrays alone if no step is wanted.
    moved = TrainState([], found.model_state, [], cursor, step, status, tally, None)
    if wanted is not None:
        moved = optax.tree.where(wanted, moved, now._replace(params=[], pool=[], trajectory=None))
    return moved._replace(params=params, pool=pool, trajectory=trajectory)


def _apply(
    found: Gradient,
    optimizer: PackedOptimizer,
    state: optax.OptState,
    carry: tuple[Leaves, Trajectory | None],
) -> tuple[optax.OptState, tuple[Leaves, Trajectory | None]]:
    params, trajectory = carry
    grads = found.grads
    updates, state = optimizer.update(grads, state, params, found.loss)
    params = optax.apply_updates(params, updates)
    if trajectory is not None:
        # The statistics read only what the step wrote, so the step can stay in place.
        params, state = lax.optimization_barrier((params, state))
        view = optimizer.view(grads, state)
        trajectory, _ = observe_step(trajectory, grads, params, view.updates or updates, view)
    return state, (params, trajectory)


def _apply_among(
    task: Task, lane: Lane, found: Gradient, wanted: jax.Array | None, among: Sequence[int]
) -> tuple[Pool, Leaves, Trajectory | None]:
    now = lane.training
    optimizers = task.optimizer_set
    grads = found.grads
    counts = jnp.bool(True) if wanted is None else wanted
    members = {index: optimizers.optimizer(index, lane.choice) for index in among}
    chosen = [lane.choice.optimizer == index for index in among]
    outcomes, changes = [], []
    for index, optimizer in members.items():
        before = optimizers.state(index, now.pool)
        updates, state = optimizer.update(grads, before, now.params, found.loss)
        changes.append(updates)
        outcomes.append(
            (optimizers.store(index, state, now.pool), optax.apply_updates(now.params, updates))
        )
    pool, params = optax.tree.where(counts, select(chosen, outcomes), (now.pool, now.params))
    if now.trajectory is None:
        return pool, params, None
    pool, params = lax.optimization_barrier((pool, params))
    views = [x.view(grads, optimizers.state(index, pool)) for index, x in members.items()]
    views = [x._replace(updates=x.updates or u) for x, u in zip(views, changes, strict=True)]
    return pool, params, observe_chosen_step(now.trajectory, grads, params, views, chosen, counts)


def conclude_sample(task: Task, lane: Lane, loss: jax.Array) -> NoiseSamples:
    """Ends the run's noise sample, which has all its gradients. `loss` is that of the last."""
    now, samples = lane.training, lane.noise_samples
    assert now.trajectory is not None
    assert samples is not None
    typical = noise_samples.typical_gradient(samples)
    pairs = zip(now.params, now.trajectory.start, strict=True)
    travelled = [widen(x) - first for x, first in pairs]

    # H as it would be after a step on these batches. Without them it is 0 wherever no gradient has
    # come yet.
    def preconditioner(optimizer: PackedOptimizer, state: optax.OptState) -> Any:
        updates, state = optimizer.update(typical, state, now.params, loss)
        view = optimizer.view(typical, state)
        squares = view.h_squared or [jnp.ones_like(x) for x in typical]
        eps = jnp.asarray(view.eps if view.h_squared else 0, float)
        trained = optimizer.trained(updates, travelled) if task.optimizer_set.may_freeze else None
        return View(h_squared=cast_like(squares, typical), eps=eps), trained

    view, trained = task.optimizer_set.read(lane.choice, preconditioner, now.pool)
    return noise_samples.conclude(samples, travelled, view, lane.choice.batch_size, trained)


def next_evaluation(lane: Lane) -> jax.Array:
    """The step after which the run is next evaluated."""
    return jnp.minimum(jnp.asarray(GRID)[lane.evaluations.done], lane.choice.total_steps)


def evaluation_is_due(lane: Lane) -> jax.Array:
    """Whether the run has just come to an evaluation's step, or has just ended on a step's loss."""
    now = lane.training
    is_at_step = (now.step == next_evaluation(lane)) | (now.status != Status.RUNNING.code)
    return is_at_step & (lane.evaluations.last_step < now.step)


def evaluate(task: Task, lane: Lane, data: Data, wanted: jax.Array) -> Lane:
    """The run after an evaluation of its loss, if that is `wanted`."""
    now = lane.training

    def run(before: Any) -> Any:
        params = task.optimizer_set.eval_params(lane.choice, now.pool, now.params)
        last = now.step >= lane.choice.total_steps
        tally, evaluations, status = before
        arguments = task.model, params, now.model_state, data, tally, evaluations
        return task.rule.evaluate(
            *arguments, status=status, step=now.step, last=last, wanted=wanted
        )

    tally, evaluations, status = when(wanted, run, (now.tally, lane.evaluations, now.status))
    return lane._replace(training=now._replace(tally=tally, status=status), evaluations=evaluations)


def debug_step(task: Task, lane: Lane, data: Data, optimizer: int) -> None:
    """Runs the user's code of a lane's next step outside any loop, where JAX can check it."""
    now = lane.training
    optimizers = task.optimizer_set
    count = int(task.sampler.count(now.cursor, lane.choice.batch_size))
    indices, _, key = choose_batch(task, lane, None)
    key = jax.random.wrap_key_data(key)
    params = optimizers.packing.unpack(now.params)
    batch = training_examples(task.model, data.train, indices(0, count), key)
    (loss, state), grads = loss_and_gradient(task.model, params, now.model_state, batch, key, None)
    updates, _ = optimizers.optimizer(optimizer, lane.choice).update(
        optimizers.packing.pack(grads), optimizers.state(optimizer, now.pool), now.params, loss
    )
    params = optimizers.packing.unpack(optax.apply_updates(now.params, updates))
    task.model.evaluate(params, state, batch)
