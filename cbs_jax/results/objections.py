"""Finds runs that only look like measurements. Their optimizer gets a question, and no size."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from cbs_jax.analysis.budget_results import BudgetGroup
from cbs_jax.analysis.fit import Fit
from cbs_jax.analysis.limits import Limits
from cbs_jax.analysis.results import Estimate
from cbs_jax.config import REPORTED
from cbs_jax.results.run import Run, describe
from cbs_jax.results.summary import Cell, series_of
from cbs_jax.status import Status

# Steps that fall by less than this share, over sizes that span that factor, have not fallen.
_NO_FALL, _SPAN = 0.2, 4
# A run on a fixed budget may spend this last share of it at the end of its schedule.
_IDLE = 0.25
_WHAT_IS_A_STEP = (
    "Does a step count optimizer updates? If it counts micro-batches or examples, report updates."
)


def objection_to(runs: Sequence[Run], overhead: float) -> str | None:
    """Why these runs of one optimizer give no answer, if they do not."""
    for series in series_of(run for run in runs if not run.shortened_by):
        cells = [cell for cell in series.cells if cell.outcome != Status.FAILED]
        found = _outlasted_schedule(cells, overhead)
        if cells and cells[0].runs[0].stopping_rule == REPORTED:
            found = found or _spaced_by_size(cells) or _steps_do_not_fall(cells)
        if found:
            return found
    return None


def without_doubtful_answers(fit: Fit, runs: Sequence[Run]) -> Fit:
    """`fit` of these `runs`, in which an objection takes the place of a group's answers."""

    def checked(group: Any) -> Any:
        objection = objection_to([x for x in runs if _is_of(group, x)], fit.overhead)
        if objection is None:
            return group
        unknown = {name: Estimate() for name in group.answers if hasattr(group, name)}
        if isinstance(group, BudgetGroup):
            others: dict[str, Any] = {"limit": None, "verdict": ""}
        else:
            others = Limits()._asdict() | {"looser_targets": ()}
        return dataclasses.replace(
            group,
            recommendation=f"No recommendation: {objection}",
            use=None,
            doublings=(),
            caveats=(),
            next_batch_sizes=(),
            **unknown | others,
        )

    return dataclasses.replace(fit, groups=tuple(map(checked, fit.groups)))


def _is_of(group: Any, run: Run) -> bool:
    name = describe(run.optimizer, run.hyperparameters, run.rate_rule)
    if isinstance(group, BudgetGroup):
        return (name, run.fixed_examples) == (group.setting.name, group.setting.examples)
    has_rate = group.is_envelope or group.learning_rate == run.learning_rate
    return bool(name == group.group["optimizer"] and has_rate)


def _outlasted_schedule(cells: Sequence[Cell], overhead: float) -> str | None:
    """A schedule of so many steps gives small sizes too few examples."""
    reached = [cell for cell in cells if cell.point.steps]
    allowed = (1 + overhead) * min((x.point.examples or 0 for x in reached), default=math.inf)
    largest = max((cell.batch_size for cell in reached), default=math.inf)

    def matters(cell: Cell, run: Run) -> bool:
        if run.schedule_end is None:
            return False
        if run.fixed_examples:
            return run.schedule_end < (1 - _IDLE) * run.steps
        return cell.batch_size < largest and run.schedule_end * run.batch_size < allowed

    ends = {x.batch_size: run.schedule_end for x in cells for run in x.runs if matters(x, run)}
    if not ends:
        return None
    seen = (
        "loss stopped moving" if cells[0].runs[0].stopping_rule == REPORTED else "rate had decayed"
    )
    sizes, latest = ", ".join(map(str, ends)), max(filter(None, ends.values()))
    return (
        f"at b = {sizes} the {seen} by step {latest:,}, long before the run ended. Is the schedule "
        "too short for those sizes? Let it span each run, by total_steps in a factory or "
        "{max_steps} in a command."
    )


def _spaced_by_size(cells: Sequence[Cell]) -> str | None:
    """Updates between two reports never grow with the batch, but micro-batches do."""
    gaps = {
        cell.batch_size: math.gcd(*run.curve["steps"].tolist())
        for cell in cells
        for run in cell.runs[:1]
        if len(run.curve.get("steps", ())) > 3
    }
    for (small, gap), (large, wider) in itertools.pairwise(gaps.items()):
        if wider * small == gap * large:
            return (
                f"reports come every {gap:,} steps at b = {small}, and every {wider:,} at b = "
                f"{large}. {_WHAT_IS_A_STEP}"
            )
    return None


def _steps_do_not_fall(cells: Sequence[Cell]) -> str | None:
    points = [cell.point for cell in cells]
    if not points[0].steps or points[0].steps == 1:
        return None
    # A run that was stopped sooner might still take fewer steps, and so says nothing.
    floor = (1 - _NO_FALL) * points[0].steps
    if any((point.steps or math.inf) < floor for point in points):
        return None
    slow = [x.batch_size for x in points if (x.steps or x.at_least or 0) >= floor]
    if slow[-1] < _SPAN * slow[0]:
        return None
    return (
        f"the steps do not fall from b = {slow[0]} to {slow[-1]}. {_WHAT_IS_A_STEP} If it does, "
        "these sizes are all too large to gain anything; try smaller ones."
    )
