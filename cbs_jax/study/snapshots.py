"""A lane as a checkpoint keeps it: free of its neighbours, its place in the plan and its budget."""

from typing import Any

import jax
import numpy as np

from cbs_jax.engine.bank import Bank
from cbs_jax.engine.lane import Lane
from cbs_jax.engine.stopping import GRID, Status
from cbs_jax.study.checkpoints import Arrays


def snapshot(bank: Bank, lane: Lane) -> Arrays:
    return jax.tree.leaves(_own_parts(bank, lane))


def restore(bank: Bank, fresh: Lane, arrays: Arrays) -> Lane:
    """The lane `fresh`, moved on to a snapshot of the same run."""
    now, probed, checks = jax.tree.unflatten(jax.tree.structure(_own_parts(bank, fresh)), arrays)
    pool = bank.store(int(fresh.choice.optimizer), now.pool, fresh.training.pool)
    lane = fresh._replace(training=now._replace(pool=pool), probes=probed, checks=checks)
    raised = now.status == Status.EXHAUSTED and now.step < fresh.choice.total_steps
    return _reopen(lane) if raised else lane


def without_weights(lane: Lane) -> Lane:
    """What a run's record is made from."""
    now = lane.training._replace(params=[], model_state=(), pool=[], trajectory=None)
    return lane._replace(training=now, probes=None)


def _own_parts(bank: Bank, lane: Lane) -> Any:
    state = bank.state(int(lane.choice.optimizer), lane.training.pool)
    return lane.training._replace(pool=state), lane.probes, lane.checks


def _reopen(lane: Lane) -> Lane:
    """Lets a run go on, as if its old budget had never called for a check."""
    now: Any = lane.training._replace(status=np.int32(Status.RUNNING))  # type: ignore[arg-type]
    checks: Any = lane.checks
    last = int(checks.done) - 1
    if now.step < GRID[last]:
        before = GRID[last - 1]
        total = (checks.curve[last, 2] * (now.step - before)).astype(checks.curve.dtype)
        now = now._replace(tally=now.tally._replace(since_check=total))
        checks = checks._replace(done=np.int32(last), last_step=before)
    return lane._replace(training=now, checks=checks)
