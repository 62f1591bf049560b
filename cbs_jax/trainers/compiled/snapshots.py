"""A lane as a checkpoint keeps it: free of its neighbours, its place in the plan and its budget."""

import re
from typing import Any, NamedTuple

import jax
import numpy as np

from cbs_jax.core.run import Status
from cbs_jax.engine.evaluation import CURVE
from cbs_jax.engine.lane import Lane
from cbs_jax.engine.optimizer_set import OptimizerSet
from cbs_jax.engine.timetable import GRID
from cbs_jax.stats.view import find_moment
from cbs_jax.store.checkpoints import State


def snapshot(optimizers: OptimizerSet, lane: Lane) -> State:
    """The lane's own arrays, each named by its path, such as `training.cursor.epoch`."""
    state: State = {}
    for path, array in jax.tree.leaves_with_path(_own_parts(optimizers, lane)):
        # The keys of a user's tree can be any text, which Orbax would take for a path.
        name = re.sub(
            r"[^\w.]|(?<=\.)\.", "_", jax.tree_util.keystr(path, simple=True, separator=".")
        )
        state[f"{name}-{len(state)}" if name in state else name] = array
    return state


def restore(optimizers: OptimizerSet, fresh: Lane, state: State) -> Lane:
    """The lane `fresh`, moved on to a snapshot of the same run."""
    parts = jax.tree.unflatten(jax.tree.structure(_own_parts(optimizers, fresh)), state.values())
    now = parts.training
    pool = optimizers.store(int(fresh.choice.optimizer), now.pool, fresh.training.pool)
    lane = fresh._replace(
        training=now._replace(pool=pool), noise_samples=parts.probes, evaluations=parts.checks
    )
    has_larger_budget = now.status == Status.EXHAUSTED.code and now.step < fresh.choice.total_steps
    return _reopen(lane) if has_larger_budget else lane


def branch_from(optimizers: OptimizerSet, fresh: Lane, state: State, speed: float) -> Lane:
    """The lane `fresh`, moved on to a snapshot of a run at another batch size.

    Left alone, v would take a thousand steps to adapt, so it is divided by `speed`².
    """
    lane = restore(optimizers, fresh, state)
    now = lane.training
    squares = set[int]()
    own = optimizers.state(int(lane.choice.optimizer), now.pool)
    tree = jax.eval_shape(optimizers.packing.unpack, now.params)
    for names in ("v", "nu"), ("v_max", "nu_max"):
        found = find_moment(own, now.params, names) or find_moment(own, tree, names)
        squares.update(map(id, jax.tree.leaves(found)))
    pool = [(x / speed**2).astype(x.dtype) if id(x) in squares else x for x in now.pool]
    evaluations = lane.evaluations._replace(examples=fresh.evaluations.examples)
    return lane._replace(training=now._replace(pool=pool), evaluations=evaluations)


def without_weights(lane: Lane) -> Lane:
    """What a run's record is made from."""
    now = lane.training._replace(params=[], model_state=(), pool=[], trajectory=None)
    return lane._replace(training=now, noise_samples=None)


class _OwnParts(NamedTuple):
    """These fields name the arrays of every checkpoint on disk, so they cannot be renamed."""

    training: Any
    probes: Any  # The lane's `noise_samples`.
    checks: Any  # Its `evaluations`.


def _own_parts(optimizers: OptimizerSet, lane: Lane) -> _OwnParts:
    state = optimizers.state(int(lane.choice.optimizer), lane.training.pool)
    return _OwnParts(lane.training._replace(pool=state), lane.noise_samples, lane.evaluations)


def _reopen(lane: Lane) -> Lane:
    """Lets a run go on, as if its old budget had never called for an evaluation."""
    now: Any = lane.training._replace(status=np.int32(Status.RUNNING.code))  # type: ignore[arg-type]
    evaluations: Any = lane.evaluations
    last = int(evaluations.done) - 1
    if now.step < GRID[last]:
        before = GRID[last - 1]
        batch_loss = evaluations.curve[last, CURVE.index("batch_loss")]
        total = (batch_loss * (now.step - before)).astype(evaluations.curve.dtype)
        now = now._replace(tally=now.tally._replace(since_check=total))
        evaluations = evaluations._replace(done=np.int32(last), last_step=before)
    return lane._replace(training=now, evaluations=evaluations)
