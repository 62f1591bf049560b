"""Which figures a report has, and what their captions say."""

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from cbs_jax.analysis.fit import BudgetFit, Fit
from cbs_jax.analysis.results import CONFIDENCE
from cbs_jax.core.run import Status, describe, digest
from cbs_jax.report.final_loss import plot_final_loss
from cbs_jax.report.ramps import plot_against_constants, plot_stages
from cbs_jax.report.scaling import plot_sfo, plot_steps, plot_targets, plot_time, plot_tradeoff
from cbs_jax.report.sheet import Panel
from cbs_jax.report.theorem import HYPERPARAMETERS, plot_bound, plot_theory
from cbs_jax.report.training import STATISTICS, best_of, plot_loss, plot_statistic
from cbs_jax.results.scan import ScanResult, has_fixed_budget
from cbs_jax.results.summary import Series, series_of

# Figures that take a panel or more for each optimizer stop at this many.
MOST_SERIES = 12
_SHOWN_STATISTICS = list(STATISTICS)[:6]

Section = Literal["answer", "costs", "training", "theory"]


@dataclasses.dataclass(frozen=True)
class Sheet:
    name: str
    section: Section | None  # None for one that the page does not show.
    panels: Sequence[Panel]
    caption: str = ""


def scaling_sheet(fit: Fit) -> Sheet:
    if isinstance(fit, BudgetFit):
        return _final_loss_sheet(fit)
    caption = (
        "Steps K and examples N needed to reach the target. Points are geometric means over the "
        "seeds, bands span the seeds, and thick lines are fits. Along a dashed line, doubling the "
        "batch halves the steps. N is least at b⋆. The bar through the limit is its "
        f"{CONFIDENCE:.0%} interval."
    )
    return Sheet("scaling", "answer", [partial(plot_steps, fit), partial(plot_sfo, fit)], caption)


def _final_loss_sheet(fit: BudgetFit) -> Sheet:
    budgets = sorted({x.setting.budget for x in fit.groups}, key=lambda x: x or 0)[-MOST_SERIES:]
    caption = (
        "The loss at the end of the budget, at each size's best rate. Points are means over the "
        "seeds, and upright lines span the seeds. A size below the dashed line needs at most "
        f"{100 * fit.overhead:g}% more data than the best one."
    )
    panels = [partial(plot_final_loss, fit, budget=budget) for budget in budgets or [None]]
    return Sheet("scaling", "answer", panels, caption)


def ramp_sheets(fit: Fit) -> Iterator[Sheet]:
    """The figure of a fit's ramps, if it has any."""
    if fit.ramps:
        cost = "loss" if isinstance(fit, BudgetFit) else "examples"
        panels = [partial(plot_against_constants, fit.ramps, cost), partial(plot_stages, fit.ramps)]
        caption = (
            "Each ramp beside the constant sizes, which the numbers name, as means over the seeds. "
            "A ramp below their line takes fewer steps to the same loss on the same data."
        )
        yield Sheet("ramps", "answer", panels, caption)


def further_sheets(result: ScanResult, fit: Fit) -> Iterator[Sheet]:
    """All the other figures for which there is something to draw."""
    if not isinstance(fit, BudgetFit):
        yield Sheet("steps", None, [partial(plot_steps, fit)])
        yield Sheet("sfo", None, [partial(plot_sfo, fit)])
        yield from _costs(fit)
    result = dataclasses.replace(result, runs=[x for x in result.runs if not x.shortened_by])
    shown, everything = _featured(result), series_of(result.runs)
    which = ""
    if len(shown) < len(everything):
        which = (
            f" Shown: {len(shown)} of {len(everything)} settings, each optimizer at its best rate."
        )
    yield from _training(result, shown, which)
    yield from _theory(result, shown, which)


def _costs(fit: Fit) -> Iterator[Sheet]:
    points = [point for group in fit.groups for point in group.points]
    if any(point.steps for point in points):
        caption = "What fewer steps cost in examples. The batch size grows towards the lower right."
        yield Sheet("tradeoff", "costs", [partial(plot_tradeoff, fit)], caption)
    if any(point.seconds for point in points):
        caption = "The time that each run would take alone, on the machine that ran the scan."
        yield Sheet("time", "costs", [partial(plot_time, fit)], caption)
    if any(group.looser_targets for group in fit.groups if group.is_headline):
        caption = "The answers at looser targets, read from the same runs' curves."
        yield Sheet("targets", "costs", [partial(plot_targets, fit)], caption)
    for envelope in [group for group in fit.groups if group.is_envelope][:MOST_SERIES]:
        family = tuple(group for group in fit.groups if group.group == envelope.group)
        if len(family) > 1:
            part = dataclasses.replace(fit, groups=family)
            panels = [partial(plot, part, rates=True) for plot in (plot_steps, plot_sfo)]
            name = _file_name(str(envelope.group["optimizer"]), envelope.label)
            caption = "Each learning rate, and in black the best rate at each batch size."
            yield Sheet(f"rates-{name}", "costs", panels, caption)


def _training(result: ScanResult, shown: Sequence[Series], which: str) -> Iterator[Sheet]:
    what = "What the stopping rule watched, smoothed,"
    if has_fixed_budget(result):
        is_own = "trainer" in result.settings.get("problem", {})
        what = "The reported loss" if is_own else "The mini-batch loss"
    if curved := [series for series in shown if any(run.curve for run in series.runs)]:
        for against in "steps", "examples":
            panels = [partial(plot_loss, _only(result, s), against=against) for s in curved]
            caption = f"{what} against {against}.{which}"
            yield Sheet(f"loss-{against}", "training", panels, caption)
    for series in shown:
        if any(run.statistics and run.status != Status.DIVERGED for run in series.runs):
            panels = [partial(plot_statistic, _only(result, series), n) for n in _SHOWN_STATISTICS]
            caption = (
                f"Statistics of {series.label}, for the runs that did not diverge. A gap is where "
                "‖∇f‖² could not be told from 0."
            )
            name = _file_name(series.runs[0].optimizer, series.label)
            yield Sheet(f"statistics-{name}", "training", panels, caption)


def _theory(result: ScanResult, shown: Sequence[Series], which: str) -> Iterator[Sheet]:
    parts = [_only(result, series) for series in shown]
    if parts := [p for p in parts if any(each.bound or each.vi for each in p.theory())]:
        caption = (
            "The measured VI of each run, beside the theorem's bound on it. The tight estimate is "
            f"ours, not the paper's, and is not a bound. A VI of 0 or less is not drawn.{which}"
        )
        yield Sheet("theory", "theory", [partial(plot_theory, part) for part in parts], caption)
    adams = [
        (run, measured, assessment.inputs)
        for run, assessment in zip(result.runs, result.theory(), strict=True)
        if (measured := run.statistics)
        and measured.rule in ("adam", "adam-monotone")
        and measured.learning_rate
        and 0 < (assessment.bound or 0) < math.inf
    ]
    if adams:
        run, measured, inputs = min(adams, key=lambda x: (x[0].status != Status.REACHED, x[0].sfo))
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


def _featured(result: ScanResult) -> list[Series]:
    """Every optimizer and rate if they are few, or else each optimizer at its best rate."""
    everything = series_of(result.runs)
    if len(everything) <= MOST_SERIES // 2:
        return everything
    families: dict[str, list[Series]] = {}
    for series in everything:
        run = series.runs[0]
        families.setdefault(describe(run.optimizer, run.hyperparameters, None), []).append(series)
    return [best_of(family) for family in families.values()][:MOST_SERIES]


def _only(result: ScanResult, series: Series) -> ScanResult:
    return dataclasses.replace(result, runs=series.runs)


def _file_name(optimizer: str, label: str) -> str:
    """Safe whatever the label, and the same from one report to the next."""
    return (
        f"{re.sub('[^a-z0-9]+', '-', optimizer.lower()).strip('-')[:24] or 'run'}-{digest(label)}"
    )
