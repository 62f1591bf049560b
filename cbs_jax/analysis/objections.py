"""Finds runs that only look like measurements. Their optimizer gets a question, and no size."""

import itertools
import math
from collections.abc import Iterator, Sequence

from cbs_jax.analysis.points import summarise
from cbs_jax.core.answer import Caveat, Point
from cbs_jax.core.run import REPORTED, Run, Status
from cbs_jax.core.sweep import Sweep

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

BySize = dict[int, list[Run]]


def objection_to(sweep: Sweep, overhead: float) -> Caveat | None:
    """Why a sweep gives no answer, if it does not."""
    if not any(run.schedule_end or run.stopping_rule == REPORTED for run in sweep.runs):
        return None
    return next((x for own in sweep.by_rate() for x in _objections(own, overhead)), None)


def _objections(sweep: Sweep, overhead: float) -> Iterator[Caveat]:
    measured = {
        size: runs
        for size, runs in sweep.best_runs.items()
        if any(run.status != Status.FAILED for run in runs)
    }
    if not measured:
        return
    points = summarise(measured).points
    yield from _outlasted_schedule(measured, points, overhead)
    if sweep.runs[0].stopping_rule == REPORTED:
        needed = _steps_needed(measured, points)
        yield from _spaced_by_size(measured)
        yield from _steps_do_not_fall(points)
        yield from _steps_turn_upwards(needed)
        yield from _steps_plunge(needed)


def _outlasted_schedule(
    measured: BySize, points: Sequence[Point], overhead: float
) -> Iterator[Caveat]:
    """A schedule of so many steps gives small sizes too few examples."""
    reached = [point for point in points if point.steps]
    allowed = (1 + overhead) * min((x.examples_at_least for x in reached), default=math.inf)
    largest = max((point.batch_size for point in reached), default=math.inf)

    def matters(run: Run, end: int) -> bool:
        if run.fixed_examples:
            return end < (1 - _IDLE) * run.max_steps
        return run.batch_size < largest and end * run.batch_size < allowed

    runs = [run for own in measured.values() for run in own]
    ends = {
        x.batch_size: x.schedule_end for x in runs if x.schedule_end and matters(x, x.schedule_end)
    }
    if ends:
        kind = "loss froze" if runs[0].stopping_rule == REPORTED else "schedule ended"
        yield Caveat(kind, {"sizes": list(ends), "step": max(ends.values())})


def _spaced_by_size(measured: BySize) -> Iterator[Caveat]:
    """Updates between two reports never grow with the batch, but micro-batches do."""
    reports = {size: runs[0].curve.get("steps", ()) for size, runs in measured.items()}
    # Only the first ones, since later ones may thin out, and the last is wherever the run ends.
    gaps = {size: math.gcd(*map(int, x[:3])) for size, x in reports.items() if len(x) > 3}
    for (small, gap), (large, wider) in itertools.pairwise(gaps.items()):
        if wider * small == gap * large:
            values = {"small": small, "gap": gap, "large": large, "wider": wider}
            yield Caveat("reports spaced by size", values)


def _steps_do_not_fall(points: Sequence[Point]) -> Iterator[Caveat]:
    if not points[0].steps or points[0].steps == 1:
        return
    # A run that was stopped sooner might still take fewer steps, and so says nothing.
    floor = (1 - _NO_FALL) * points[0].steps
    if any((point.steps or math.inf) < floor for point in points):
        return
    slow = [x.batch_size for x in points if (x.steps or x.at_least or 0) >= floor]
    if slow[-1] >= _SPAN * slow[0]:
        yield Caveat("steps do not fall", {"small": slow[0], "large": slow[-1]})


def _steps_needed(measured: BySize, points: Sequence[Point]) -> list[tuple[int, float]]:
    """Each size with its steps to the target, or on a budget to the worst final loss."""
    firsts = [runs[0] for runs in measured.values()]
    # A rate that is scaled by a rule can overshoot, or escape a plateau.
    if firsts[0].rate_rule not in (None, "tuned"):
        return []
    if not firsts[0].fixed_examples:
        return [(point.batch_size, point.steps) for point in points if point.steps]
    ended = [run for run in firsts if run.status == Status.COMPLETED]
    curves = {x.batch_size: x.curve for x in ended if len(x.curve.get("steps", ())) > 3}
    if any(curve["error"].any() for curve in curves.values()):  # Noise dips to any loss early.
        return []
    worst = max((curve["value"][-1] for curve in curves.values()), default=0)
    return [(size, x["steps"][x["value"] <= worst][0] or 1) for size, x in curves.items()]


def _steps_turn_upwards(needed: Sequence[tuple[int, float]]) -> Iterator[Caveat]:
    """Counted in micro-batches, steps scale perfectly until accumulation begins, and then rise."""
    turn = min(range(len(needed)), key=lambda place: needed[place][1], default=0)
    later = [steps for _, steps in needed[turn:]]
    if not turn or len(later) < 4 or later != sorted(later):
        return
    (smaller, more), (size, fewest) = needed[turn - 1 : turn + 1]
    if more / fewest >= (size / smaller) ** _PERFECT and fewest <= (1 - _NO_FALL) * later[-1]:
        yield Caveat("steps turn upwards", {"size": size})


def _steps_plunge(needed: Sequence[tuple[int, float]]) -> Iterator[Caveat]:
    """A loss that is divided for accumulation meets its target far too soon."""
    examples = [size * steps for size, steps in needed]
    for place in range(3, len(needed)):
        earlier = examples[place - 3 : place]
        if earlier == sorted(earlier) and _PLUNGE * examples[place] < earlier[0]:
            yield Caveat("examples plunge", {"size": needed[place][0]})
