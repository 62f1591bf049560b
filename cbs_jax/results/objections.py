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
from cbs_jax.core.options import REPORTED
from cbs_jax.core.run import Run, Status, describe
from cbs_jax.results.summary import Cell, series_of

# Steps that change by less than this share have neither fallen nor risen.
_NO_FALL = 0.2
# Over sizes that span this factor, steps should fall.
_SPAN = 4
# Steps that fall with at least this power of the size are close to perfect scaling.
_PERFECT = 0.8
# No larger batch needs this many times fewer examples, once they have begun to rise.
_PLUNGE = 3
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
            needed = _steps_needed(cells)
            found = found or _steps_turn_upwards(needed) or _steps_plunge(needed)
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


def _steps_needed(cells: Sequence[Cell]) -> list[tuple[int, float]]:
    """Each size with its steps to the target, or on a budget to the worst final loss."""
    first = cells[0].runs[0]
    if first.rate_rule in ("linear", "sqrt"):  # A scaled rate can overshoot, or escape a plateau.
        return []
    if not first.fixed_examples:
        return [(cell.batch_size, cell.point.steps) for cell in cells if cell.point.steps]
    ended = [x for cell in cells for x in cell.runs[:1] if x.status == Status.COMPLETED]
    curves = {x.batch_size: x.curve for x in ended if len(x.curve.get("steps", ())) > 3}
    if any(curve["error"].any() for curve in curves.values()):  # Noise dips to any loss early.
        return []
    worst = max((curve["value"][-1] for curve in curves.values()), default=0)
    return [(size, x["steps"][x["value"] <= worst][0] or 1) for size, x in curves.items()]


def _steps_turn_upwards(needed: Sequence[tuple[int, float]]) -> str | None:
    """Counted in micro-batches, steps scale perfectly until accumulation begins, and then rise."""
    turn = min(range(len(needed)), key=lambda place: needed[place][1], default=0)
    later = [steps for _, steps in needed[turn:]]
    if not turn or len(later) < 4 or later != sorted(later):
        return None
    (smaller, more), (size, fewest) = needed[turn - 1 : turn + 1]
    if more / fewest < (size / smaller) ** _PERFECT or fewest > (1 - _NO_FALL) * later[-1]:
        return None
    return f"the steps fall in proportion up to b = {size}, and rise after it. {_WHAT_IS_A_STEP}"


def _steps_plunge(needed: Sequence[tuple[int, float]]) -> str | None:
    """A loss that is divided for accumulation meets its target far too soon."""
    examples = [size * steps for size, steps in needed]
    for place in range(3, len(needed)):
        earlier = examples[place - 3 : place]
        if earlier == sorted(earlier) and _PLUNGE * examples[place] < earlier[0]:
            return (
                f"b = {needed[place][0]} needs far fewer examples than the smaller sizes. Is its "
                "loss divided by the number of micro-batches? Report the mean over the batch."
            )
    return None
