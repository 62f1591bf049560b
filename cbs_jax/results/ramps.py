"""A scan's ramps, each beside the constant sizes of its optimizer. Nothing here needs JAX."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cbs_jax.analysis.ramps.comparing import Ending, Goal, RampComparison, compare
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Run, Status, digest
from cbs_jax.results.summary import series_label, series_of


def comparisons_of(runs: Iterable[Run], settings: dict[str, Any]) -> Iterator[RampComparison]:
    """One comparison for each optimizer and ramp, from the runs that have ended.

    A ramp that `find_ramp` chose was lucky on the seeds that chose it, so those do not count. On
    its fresh seeds it is compared as `find_ramp` compared it.
    """
    fresh, tried = settings.get("fresh_seeds", ()), set(settings.get("tried_ramps", ()))
    ended = [run for run in runs if run.status != Status.RUNNING]
    found = {_kind(run) for run in ended if run.ramp and try_key(run) in tried}
    others = [run for run in ended if not (run.ramp and try_key(run) in tried)]
    chosen = [x for x in others if x.seed in fresh and (not x.ramp or _kind(x) in found)]
    given = [x for x in others if not (x.seed in fresh and _kind(x) in found)]
    for part in (x for x in (chosen, given) if any(run.ramp for run in x)):
        for series in series_of(part):
            by_size = {cell.batch_size: endings_of(cell.runs) for cell in series.cells}
            for ramp, own in series.ramps.items():
                goal = Goal(own[0].fixed_examples, settings["options"]["target"])
                comparison = compare(series.label, ramp, endings_of(own), by_size, goal)
                rates = {run.learning_rate for run in own if run.rate_rule == "tuned"}
                rate = rates.pop() if len(rates) == 1 else None
                yield dataclasses.replace(comparison, learning_rate=rate)


def try_key(run: Run) -> str:
    """What the settings list for a run by which `find_ramp` chose, whatever its rate."""
    return digest([*_kind(run), run.seed])


def _kind(run: Run) -> tuple[str, Ramp | None]:
    return series_label(run), run.ramp


def endings_of(runs: Sequence[Run]) -> Sequence[Ending]:
    return [Ending(run.seed, _cost(run)) for run in runs]


def _cost(run: Run) -> float:
    if run.status == Status.REACHED:
        return math.log(run.sfo)
    is_known = run.status == Status.COMPLETED and run.final_loss is not None
    return run.final_loss or 0 if is_known else math.inf
