"""Which figures a report has, and what their captions say."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from cbs_jax.analysis.steps import StepsFit
from cbs_jax.core.curves import CONFIDENCE
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import REPORTED, digest
from cbs_jax.core.sweep import Sweep
from cbs_jax.report.assessments import assess
from cbs_jax.report.decisions import time_unit
from cbs_jax.report.final_loss import budget_of, plot_final_loss
from cbs_jax.report.frontier import draw_frontier
from cbs_jax.report.law import draw_law, draw_sweeps, predictions_of
from cbs_jax.report.ramps import plot_against_constants, plot_stages
from cbs_jax.report.result import Result
from cbs_jax.report.scaling import plot_sfo, plot_steps, plot_targets, plot_time, plot_tradeoff
from cbs_jax.report.sheet import Panel
from cbs_jax.report.theorem import HYPERPARAMETERS, draw_theory, plot_bound
from cbs_jax.report.training import STATISTICS, best_of, draw_loss, draw_statistic, series_of

# Figures that take a panel or more for each optimizer stop at this many.
MOST_SERIES = 12
_SHOWN_STATISTICS = list(STATISTICS)[:6]

Section = Literal["plan", "answer", "law", "costs", "training", "theory"]


@dataclasses.dataclass(frozen=True)
class Sheet:
    name: str
    section: Section | None  # None for one that the page does not show.
    panels: Sequence[Panel]
    caption: str = ""


def main_sheets(result: Result) -> Iterator[Sheet]:
    """The figures that show the answers themselves."""
    timed = [own for own in result.decisions if own.frontier] if result.is_plan else []
    if timed:
        unit = time_unit(result.decisions)
        caption = "Time against cost, to the same loss. The numbers count the devices."
        panels = [partial(draw_frontier, own, unit) for own in timed[-MOST_SERIES:]]
        yield Sheet("plan", "plan", panels, caption)
    if _is_of_a_law(result):
        yield from _laws(result)
        return
    on_budgets, to_targets = _by_objective(result)
    if to_targets:
        yield _scaling(to_targets)
    if on_budgets:
        yield _final_losses(on_budgets, "losses" if to_targets else "scaling")
    if result.ramps:
        cost = "examples" if result.target is not None else "loss"
        panels = [partial(plot_against_constants, result.ramps, cost)]
        caption = (
            "Each ramp beside the constant sizes, which the numbers name, as means over the seeds. "
            "A ramp below their line takes fewer steps to the same loss on the same data."
        )
        yield Sheet("ramps", "answer", [*panels, partial(plot_stages, result.ramps)], caption)


def further_sheets(result: Result) -> Iterator[Sheet]:
    """All the other figures for which there is something to draw."""
    if _is_of_a_law(result):
        return
    if to_targets := _by_objective(result)[1]:
        yield Sheet("steps", None, [partial(plot_steps, to_targets)])
        yield Sheet("sfo", None, [partial(plot_sfo, to_targets)])
        yield from _costs(to_targets)
    everything = series_of(result)
    shown, which = _featured(everything), ""
    if len(shown) < len(everything):
        which = (
            f" Shown: {len(shown)} of {len(everything)} settings, each optimizer at its best rate."
        )
    yield from _training(result, shown, which)
    yield from _theory(everything, shown, which)


def _is_of_a_law(result: Result) -> bool:
    return result.question.names_a_run


def _by_objective(result: Result) -> tuple[Result | None, Result | None]:
    """The parts of a result that have fixed budgets, and targets. Most have only one kind."""
    sweeps = result.evidence.sweeps
    budgets = [sweep for sweep in sweeps if isinstance(sweep.objective, FixedData)]
    targets = [sweep for sweep in sweeps if sweep not in budgets]
    if budgets and targets:
        return _part(result, budgets), _part(result, targets)
    has_budget = budgets or result.evidence.options.get("fixed_examples")
    return (result, None) if has_budget else (None, result)


def _part(result: Result, sweeps: Sequence[Sweep]) -> Result:
    question = dataclasses.replace(result.question, hardware=None)
    return dataclasses.replace(result, evidence=Evidence.of_sweeps(sweeps), question=question)


def _scaling(result: Result) -> Sheet:
    caption = (
        "Steps K and examples N needed to reach the target. Points are geometric means over the "
        "seeds, bands span the seeds, and thick lines are fits. Along a dashed line, doubling the "
        "batch halves the steps. N is least at b⋆. The bar through the largest efficient size is "
        f"its {CONFIDENCE:.0%} interval."
    )
    panels = [partial(plot_steps, result), partial(plot_sfo, result)]
    return Sheet("scaling", "answer", panels, caption)


def _final_losses(result: Result, name: str) -> Sheet:
    budgets = sorted(set(map(budget_of, result.groups)), key=lambda x: x or 0)[-MOST_SERIES:]
    caption = (
        "The loss at the end of the budget, at each size's best rate. Points are means over the "
        "seeds, and upright lines span the seeds. A size below the dashed line needs at most "
        f"{100 * result.overhead:g}% more data than the best one."
    )
    panels = [partial(plot_final_loss, result, budget=budget) for budget in budgets or [None]]
    return Sheet(name, "answer", panels, caption)


def _laws(result: Result) -> Iterator[Sheet]:
    caption = (
        "First each sweep, with every size at its best rate, and the curve that is predicted. Then "
        f"the law, with its {CONFIDENCE:.0%} band. Small marks are the answers of each sweep "
        "alone; where the law has an exponent for both parameters and data, they are moved to the "
        "predicted model."
    )
    for number, group in enumerate(predictions_of(result)[:MOST_SERIES], 1):
        name = "extrapolation" if number == 1 else f"extrapolation.{number}"
        yield Sheet(name, "law", [partial(draw_sweeps, group), partial(draw_law, group)], caption)


def _costs(result: Result) -> Iterator[Sheet]:
    points = [point for group in result.groups for point in group.points]
    fitted = [group for group in result.groups if group.basis_of(StepsFit)]
    if any(point.steps for point in points):
        caption = "What fewer steps cost in examples. The batch size grows towards the lower right."
        yield Sheet("tradeoff", "costs", [partial(plot_tradeoff, result)], caption)
    if any(point.seconds for point in points):
        caption = "The time that each run would take alone, on the machine that ran the scan."
        yield Sheet("time", "costs", [partial(plot_time, result)], caption)
    if any(group.looser_targets for group in fitted if group.is_headline):
        caption = "The answers at looser targets, read from the same runs' curves."
        yield Sheet("targets", "costs", [partial(plot_targets, result)], caption)
    for envelope in [group for group in fitted if group.is_envelope][:MOST_SERIES]:
        family = [group for group in fitted if group.group == envelope.group]
        if len(family) > 1:
            part = _part(result, [x for x in result.evidence.sweeps if x.labels == envelope.group])
            panels = [partial(plot, part, rates=True) for plot in (plot_steps, plot_sfo)]
            name = _file_name(envelope.group.get("optimizer", ""), envelope.label)
            caption = "Each learning rate, and in black the best rate at each batch size."
            yield Sheet(f"rates-{name}", "costs", panels, caption)


def _training(result: Result, shown: Sequence[Sweep], which: str) -> Iterator[Sheet]:
    if curved := [series for series in shown if any(run.curve for run in series.runs)]:
        first, what = curved[0].runs[0], "What the stopping rule watched, smoothed,"
        if first.fixed_examples:
            what = "The reported loss" if first.stopping_rule == REPORTED else "The mini-batch loss"
        for against in "steps", "examples":
            panels = [partial(draw_loss, result, series, against) for series in curved]
            yield Sheet(f"loss-{against}", "training", panels, f"{what} against {against}.{which}")
    for series in shown:
        if any(run.statistics and not run.diverged for run in series.runs):
            panels = [partial(draw_statistic, series, name, "steps") for name in _SHOWN_STATISTICS]
            caption = (
                f"Statistics of {series.label}, for the runs that did not diverge. A gap is where "
                "‖∇f‖² could not be told from 0."
            )
            name = _file_name(series.runs[0].optimizer, series.label)
            yield Sheet(f"statistics-{name}", "training", panels, caption)


def _theory(everything: Sequence[Sweep], shown: Sequence[Sweep], which: str) -> Iterator[Sheet]:
    assessed = [x for x in shown if any(own.bound or own.vi for own in map(assess, x.runs))]
    if assessed:
        caption = (
            "The measured VI of each run, beside the theorem's bound on it. The tight estimate is "
            f"ours, not the paper's, and is not a bound. A VI of 0 or less is not drawn.{which}"
        )
        yield Sheet("theory", "theory", [partial(draw_theory, x) for x in assessed], caption)
    adams = [
        run
        for series in everything
        for run in series.runs
        if run.statistics
        and run.statistics.rule in ("adam", "adam-monotone")
        and run.statistics.learning_rate
        and 0 < (assess(run).bound or 0) < math.inf
    ]
    if adams:
        run = min(adams, key=lambda run: (not run.reached, run.sfo))
        measured, inputs = run.statistics, assess(run).inputs
        assert measured
        # As in the assessment: a weight that never had a gradient adds nothing to the bound.
        floor = inputs.v_star or (measured.b2 and measured.v_star_positive) or 0.0
        names = "learning_rate", "steps", "batch_size", "b1", "b2", "eps"
        given = {name: getattr(measured, name) for name in names}
        plot = partial(plot_bound, dataclasses.replace(inputs, v_star=floor), **given)
        caption = (
            f"Equation (7) and its terms against α, β₁ and β₂, for {run.label} at "
            f"b = {run.batch_size}, seed {run.seed}, K = {measured.steps:,}. That run's measured "
            "constants are held fixed."
        )
        if math.sqrt(floor) < (measured.eps or 0):
            caption += " The noise term hardly moves with β₂ here, because eps exceeds √v*."
        yield Sheet("bound", "theory", [partial(plot, against=x) for x in HYPERPARAMETERS], caption)


def _featured(everything: Sequence[Sweep]) -> Sequence[Sweep]:
    """Every optimizer and rate if they are few, or else each optimizer at its best rate."""
    if len(everything) <= MOST_SERIES // 2:
        return everything
    families: dict[object, list[Sweep]] = {}
    for series in everything:
        name = series.runs[0].optimizer_name or str(series.labels)
        families.setdefault(name, []).append(series)
    return [best_of(family) for family in families.values()][:MOST_SERIES]


def _file_name(optimizer: str, label: str) -> str:
    """Safe whatever the label, and the same from one report to the next."""
    return (
        f"{re.sub('[^a-z0-9]+', '-', optimizer.lower()).strip('-')[:24] or 'run'}-{digest(label)}"
    )
