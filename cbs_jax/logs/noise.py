"""Checks that noise in a logged metric, or its smoothing, does not decide the steps to a target."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from cbs_jax.analysis.crossings import at_target
from cbs_jax.core.objective import Target
from cbs_jax.core.run import Run
from cbs_jax.logs.names import quoted
from cbs_jax.logs.series import LoggedCurve
from cbs_jax.logs.table import Table

# So many values after a crossing tell whether it was noise.
_FEWEST_LATER = 8
_DELAY = 0.2


def _only_dips(run: Run, target: Target) -> bool:
    """Whether a run that met the target goes on to stay, noisily, on the wrong side of it."""
    sign = -1 if target.higher_is_better else 1
    first, end = np.searchsorted(run.curve["steps"], np.array([1, 1.5]) * run.steps, "right")
    later = sign * run.curve["value"][first : max(end, first + _FEWEST_LATER)]
    is_uneven = len(later) >= _FEWEST_LATER and 0.25 < np.mean(np.diff(later) > 0) < 0.75
    return bool(is_uneven and np.median(later) > sign * (target.value or 0))


def check_dips(table: Table, metric: str, runs: Sequence[Run], target: Target) -> None:
    """Noise brings a small batch to the target first, which would make it look the cheapest."""
    reached = [run for run in runs if run.reached]
    dipping = [run for run in reached if _only_dips(run, target)]
    if not dipping:
        return
    fault = (
        f"{quoted(metric)} only dips to the target by noise at b = {_sizes(dipping)}, which "
        "understates the steps there"
    )
    if len(dipping) >= max(len(reached) / 4, 2):
        raise table.error(
            f"{fault}; name a steadier metric, such as a validation loss, with --loss-column. "
            "Failing that, give a larger --smooth, or accept the dips with --smooth 1"
        )
    table.notes.append(f"{fault}.")


def note_delays(
    table: Table, smoothed: Sequence[Run], series: Sequence[LoggedCurve], target: Target
) -> None:
    """Smoothing that suits the longest runs may blur the whole descent of the shortest."""
    raw = [
        dataclasses.replace(run, curve={"steps": own.counts, "value": own.values})
        for run, own in zip(smoothed, series, strict=True)
    ]
    delayed = [
        before
        for before, after in zip(at_target(raw, target), smoothed, strict=True)
        if before.reached
        and before.steps < (1 - _DELAY) * after.steps
        and not _only_dips(before, target)
    ]
    if delayed:
        table.notes.append(
            f"At b = {_sizes(delayed)}, smoothing adds over {_DELAY:.0%} to steps that needed "
            "none, and so counts against those sizes; smooth less, or name a steadier metric."
        )


def _sizes(runs: Sequence[Run]) -> str:
    return ", ".join(map(str, sorted({run.batch_size for run in runs})))
