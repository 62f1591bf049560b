"""A scan's ramps, each beside the constant sizes of its optimizer. Nothing here needs JAX."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cbs_jax.analysis.ramps.comparing import Ending, Goal, RampComparison, compare
from cbs_jax.results.run import Run, digest
from cbs_jax.results.summary import series_of
from cbs_jax.status import Status


def comparisons_of(runs: Iterable[Run], settings: dict[str, Any]) -> Iterator[RampComparison]:
    """One comparison for each optimizer and ramp, from the runs that have ended.

    A ramp that `find_ramp` chose was lucky on the seeds that chose it, so only fresh ones count.
    """
    ended = [run for run in runs if run.status.has_ended]
    fresh = [run for run in ended if run.seed in settings.get("fresh_seeds", ())]
    tried = settings.get("tried_ramps", ())
    given = [run for run in ended if not (run.ramp and digest(run.ramp) in tried)]
    chosen = [run for run in fresh if not run.ramp or digest(run.ramp) in tried]
    for part in (x for x in (chosen, given) if any(run.ramp for run in x)):
        for series in series_of(part):
            by_size = {cell.batch_size: endings_of(cell.runs) for cell in series.cells}
            for ramp, own in series.ramps.items():
                goal = Goal(own[0].fixed_examples, settings["options"]["target"])
                yield compare(series.label, ramp, endings_of(own), by_size, goal)


def endings_of(runs: Sequence[Run]) -> Sequence[Ending]:
    return [Ending(run.seed, _cost(run)) for run in runs]


def _cost(run: Run) -> float:
    if run.status == Status.REACHED:
        return math.log(run.sfo)
    is_known = run.status == Status.COMPLETED and run.final_loss is not None
    return run.final_loss or 0 if is_known else math.inf
