"""Runs that nobody trained, and their fits."""

import math

import numpy as np

from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.run import Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.study.kind import result_of


def took(size, steps, status="reached", **fields):
    """A run to a target. It has failed if its steps are unknown."""
    known = steps is not None or status == "diverged"
    status = Status(status) if known else Status.FAILED
    return Run(batch_size=int(size), steps=steps or 0, status=status, **fields)


def ended_at(size, loss, rate=None, seed=0, shortened_by=None):
    """A run on a fixed budget. It has diverged if its loss is infinite."""
    return Run(
        batch_size=size,
        final_loss=loss if loss < math.inf else None,
        status=Status.COMPLETED if loss < math.inf else Status.DIVERGED,
        learning_rate=rate,
        seed=seed,
        shortened_by=shortened_by,
    )


def curve(steps, values, errors=None):
    columns = {"steps": steps, "value": values, "error": errors}
    return {name: np.asarray(x, float) for name, x in columns.items() if x is not None}


def fit_runs(runs, objective=None, name="", **question):
    sweep = Sweep(objective or Target(), list(runs), name)
    return result_of(Evidence.of_sweeps([sweep])).fit(**question)


def with_runs(result, runs):
    """What a study's settings make of other runs."""
    return result_of(Evidence(list(runs), result.settings))


def answer_of(runs, objective=None, **question):
    (answer,) = fit_runs(runs, objective, **question).groups
    return answer


def answer_on_a_budget(runs, **question):
    return answer_of(runs, FixedData(), **question)
