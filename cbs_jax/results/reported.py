"""What the losses that a user's own trainer reported can tell of a run's steps."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from cbs_jax.analysis.observations import Observation
from cbs_jax.core.options import REPORTED
from cbs_jax.core.run import Run, Status

# Reports are rare if the last two are more than this share of the steps apart.
_RARE = 0.2


def is_untimed(run: Run) -> bool:
    """Whether it met the target at its first report, and so at any step before that."""
    is_reported = run.stopping_rule == REPORTED and run.status == Status.REACHED
    return is_reported and run.steps > 1 and np.count_nonzero(run.curve["steps"]) == 1


def is_coarse(run: Run) -> bool:
    """Whether it met the target somewhere in a long stretch between two reports."""
    if run.stopping_rule != REPORTED or run.status != Status.REACHED:
        return False
    steps = run.curve["steps"]
    return bool(steps[-1] == run.steps and 0 < steps[:-1].max(initial=0) < (1 - _RARE) * run.steps)


def refined(
    observations: Sequence[Observation], runs: Sequence[Run], target: float
) -> list[Observation]:
    """The observations of `runs`, without the steps that rare reports would overstate."""
    untimed = {(run.label, run.batch_size) for run in runs if is_untimed(run)}

    def refine(seen: Observation, run: Run) -> Observation:
        if (run.label, run.batch_size) in untimed:
            return dataclasses.replace(seen, steps=None, reached=False, curve=None, seconds=None)
        if not is_coarse(run):
            return seen
        # On log axes a curve is nearly straight.
        steps, losses = (run.curve[name][:-3:-1] for name in ("steps", "value"))
        scale = np.log if min(*losses, target) > 0 else np.asarray
        crossing = math.exp(np.interp(scale(target), scale(losses), np.log(steps)))
        return dataclasses.replace(seen, steps=crossing)

    return list(map(refine, observations, runs))
