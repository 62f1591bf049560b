"""From the final losses of fixed budgets to a batch size; `docs/budget.md` has the method."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from cbs_jax.analysis import budget_text, loss_curve
from cbs_jax.analysis.budget_results import BudgetGroup, FinalLoss, LossPoint
from cbs_jax.analysis.fit import BudgetFit
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import Caveat, Estimate
from cbs_jax.analysis.tradeoff import Doubling, doubling_starts
from cbs_jax.analysis.use import practical_size, setting_at
from cbs_jax.core.run import Floats
from cbs_jax.text import counted

# The assumed relative error of a limit that comes from other budgets, whose curve is smooth.
CURVE_ERROR = 0.2
FEW_STEPS = 20
# Sizes within this factor of each other end at much the same loss.
_ALIKE = 1.25
# An interval's ends. Redrawn means scatter around the measured ones and not the true, so it takes
# a little over 90% of them to hold the truth that often.
_QUANTILES = 0.03, 0.97
Cell = list[FinalLoss]


def fit_final_losses(
    runs: Iterable[FinalLoss], question: Question, notes: Sequence[str]
) -> BudgetFit:
    """The answers for each setting. Settings that differ only in their budget inform each other."""
    groups = []
    for family in _by(runs, lambda x: (x.setting.name, x.setting.tokens_per_example)).values():
        by_setting = _by(family, lambda x: x.setting)
        least = least_losses(family)
        for setting in sorted(by_setting, key=lambda x: x.budget or 0):
            groups.append(fit_budget(by_setting[setting], question, least))
    return BudgetFit(tuple(groups), None, question.overhead, 256, tuple(notes))


def least_losses(runs: Iterable[FinalLoss]) -> dict[int, float]:
    """For each budget of one optimizer and model, the loss of its best size."""
    return {
        budget: loss
        for budget, own in _by(runs, lambda x: x.setting.budget or 1).items()
        if (loss := min(map(_mean, _at_best_rates(own)), default=math.inf)) < math.inf
    }


def fit_budget(
    runs: Sequence[FinalLoss], question: Question, least: dict[int, float] | None = None
) -> BudgetGroup:
    """The answers for the runs of one setting. `least` has the least loss at each known budget."""
    setting, cells, overhead = runs[0].setting, _at_best_rates(runs), question.overhead
    sizes = np.array([cell[0].batch_size for cell in cells], float)
    finite = np.isfinite([_mean(cell) for cell in cells])
    if not finite.any():
        points = _points(cells, np.full(len(cells), np.inf))
        return BudgetGroup(setting=setting, points=points, recommendation=budget_text.NO_LOSS)

    usable = [cell for cell, kept in zip(cells, finite, strict=True) if kept]
    parent, shorter = _shorter_run(runs, usable, 1 + overhead)
    deciding = [*loss_curve.around_best(np.array(list(map(_mean, usable)))), len(usable)]
    means = loss_curve.means_of([*usable, *filter(None, [shorter])], deciding)
    from_seeds = means.degrees > 0

    def rise_of(rows: Floats, factor: float) -> Floats | None:
        """For each row of means, what dividing the budget by `factor` adds to the loss."""
        if shorter:
            lost: Floats = rows[:, -1] - rows[:, parent]
            return lost * math.log(factor, shorter[0].shortened_by or 0)
        if not (setting.budget and least and max(least) >= min(least) * (1 + overhead)):
            return None
        errors = np.append(0, CURVE_ERROR * rng.standard_normal(len(rows) - 1))
        rises: Floats = loss_curve.rise_on_less_data(least, setting.budget, factor) * np.exp(errors)
        return rises

    rng = np.random.default_rng(0)
    rises = rise_of(means.values[None], 1.2)
    usual = None if rises is None else float(rises[0])
    means = loss_curve.with_scatter(means, sizes[finite], usual or 0)
    contrast = np.eye(len(means.values))[-1] - np.eye(len(means.values))[parent]
    noises = loss_curve.plausible_noises(
        means, usual, contrast @ means.spread @ contrast if shorter else 0
    )
    # The first row is what was measured, and the others are what it might as well have been.
    rows = np.vstack([means.values, loss_curve.redrawn(means, noises, rng)])
    losses = np.full((len(rows), len(cells)), np.inf)
    losses[:, finite] = rows[:, : len(usable)]
    rise, best = rise_of(rows, 1 + overhead), int(losses[0].argmin())

    answers: dict[str, Any] = {}
    if len(usable) > 1:
        answers["b_star"] = _estimate(loss_curve.least_at(sizes, losses), sizes)
    if len(usable) > 1 and rise is not None and rise[0] > 0:
        limits = losses[:, best] + rise
        # A size between those that were run may do better than the best of them.
        limits[1:] -= rng.uniform(size=len(noises)) * loss_curve.depth_between(sizes, losses[:1])
        chances = np.append(0, rng.uniform(-0.3, 1, len(noises)).clip(min=0))
        between, measured = loss_curve.largest_within(sizes, losses, limits, chances)
        answers["recommended"] = _estimate(np.floor(between + 1e-9), sizes)
        answers["recommended_measured"] = _estimate(measured, sizes)
        answers["limit"] = float(limits[0])
    group = BudgetGroup(
        setting=setting,
        points=_points(cells, losses[0]),
        noise=float(np.median(noises)) if noises.size else None,
        b_star_measured=_estimate(sizes[losses.argmin(1)], sizes),
        **answers,
    )
    group = _with_setting(group, [cell[0] for cell in usable], question)
    source = None if rise is None else "run" if shorter else "curve"
    return dataclasses.replace(
        group,
        verdict=budget_text.verdict(group, source, from_seeds, overhead),
        caveats=tuple(map(Caveat, _caveats(group, runs, from_seeds))),
        next_batch_sizes=tuple(_next_sizes(group)),
        recommendation=budget_text.recommend(group, source, question.of_runs(runs)),
    )


def _with_setting(group: BudgetGroup, runs: Sequence[FinalLoss], question: Question) -> BudgetGroup:
    """Adds the setting to use. Without a limit, only the best size is known to be cheap."""
    if group.b_star.value is None:
        return group
    sizes = [point.batch_size for point in group.points]
    losses = [math.inf if x.above_least is None else x.above_least for x in group.points]
    best = max(size for size, loss in zip(sizes, losses, strict=True) if loss == 0)
    limit = int(group.recommended.value or best)
    least = min(x.final_loss for x in group.points if x.final_loss is not None)

    def loss(size: int) -> float:
        return float(np.interp(math.log(size), np.log(sizes), losses, left=math.inf))

    def is_cheap(size: int) -> bool:
        is_alike = best <= _ALIKE * size and size <= best
        return is_alike or (group.limit is not None and least + loss(size) <= group.limit + 1e-12)

    size = practical_size(limit, is_cheap, [run.batch_size for run in runs], question.multiple_of)
    rises = {b: loss(2 * b) - loss(b) for b in doubling_starts(size or best, sizes)}
    return dataclasses.replace(
        group,
        use=setting_at(size, runs, question.hyper_scaling) if size else None,
        doublings=tuple(Doubling(b, 0.5, None, x) for b, x in rises.items() if math.isfinite(x)),
    )


def _at_best_rates(runs: Iterable[FinalLoss]) -> list[Cell]:
    """For each size in order, the full runs of its best rate."""

    def better(*pair: Cell) -> Cell:
        shared = set.intersection(*({run.seed for run in cell} for cell in pair))
        return min(pair, key=lambda cell: _mean([x for x in cell if x.seed in shared] or cell))

    def best(rates: Sequence[Cell]) -> Cell:
        # Two rates are compared on the seeds that both have, and those with the most meet last.
        return functools.reduce(better, sorted(rates, key=len))

    by_size = _by((run for run in runs if not run.shortened_by), lambda x: x.batch_size)
    return [best([*_by(by_size[b], lambda x: x.learning_rate).values()]) for b in sorted(by_size)]


def _shorter_run(
    runs: Iterable[FinalLoss], cells: Sequence[Cell], factor: float
) -> tuple[int, Cell]:
    """The place of the best of the `cells` with the most shorter runs, and those, if any."""
    shorter = _by(
        (run for run in runs if run.shortened_by and run.loss < math.inf),
        lambda x: (x.batch_size, x.learning_rate),
    )
    found = [shorter.get((cell[0].batch_size, cell[0].learning_rate), []) for cell in cells]
    if not any(found):
        return 0, []
    place = min(range(len(cells)), key=lambda x: (-len(found[x]), _mean(cells[x])))
    by_factor = _by(found[place], lambda x: x.shortened_by)
    return place, by_factor[min(by_factor, key=lambda x: abs(x - factor))]


def _points(cells: Sequence[Cell], losses: Floats) -> tuple[LossPoint, ...]:
    def point(cell: Cell, loss: float) -> LossPoint:
        mean, above = (loss, loss - float(losses.min())) if loss < math.inf else (None, None)
        own, first = tuple(run.loss for run in cell if run.loss < math.inf), cell[0]
        setup = first.batch_size, len(cell), first.steps, first.learning_rate
        return LossPoint(*setup, mean, above, own)

    return tuple(map(point, cells, losses.tolist()))


def _estimate(rows: Floats, sizes: Floats) -> Estimate:
    """The first of `rows`, with the interval of the others, which is open at an end of `sizes`."""
    value = float(rows[0])
    edge: Literal["lower", "upper"] | None = None
    if value in (sizes[0], sizes[-1]):
        edge = "lower" if value == sizes[0] else "upper"
    if len(rows) == 1:
        return Estimate(value, None, edge)
    low, high = map(float, np.quantile(rows[1:], _QUANTILES, method="nearest"))
    low, high = min(low, value), max(high, value)
    return Estimate(value, (low if low > sizes[0] else 1, high if high < sizes[-1] else None), edge)


def _caveats(group: BudgetGroup, runs: Sequence[FinalLoss], from_seeds: bool) -> Iterator[str]:
    if group.b_star.edge == "lower" and group.points[0].batch_size > 1:
        yield "The loss is least at the smallest size run; a smaller one may lower every answer."
    if group.b_star.value and not from_seeds:
        yield "No size has two seeds, so the noise is " + (
            "only judged, and not measured." if group.noise is not None else "unknown."
        )
    deciding = group.b_star_measured.value, group.recommended_measured.value
    for point in (point for point in group.points if point.batch_size in deciding):
        if (point.steps or FEW_STEPS) < FEW_STEPS:
            yield (
                f"b = {point.batch_size} takes only {counted(point.steps or 0, 'step')}, too few "
                "to anneal or to use the whole budget; raise the budget."
            )
        rates = {x.learning_rate or 0 for x in runs if x.batch_size == point.batch_size}
        if len(rates) > 1 and point.learning_rate in (min(rates), max(rates)):
            yield f"At b = {point.batch_size} the best rate is at an end of those that were tried."
    if diverged := [str(x.batch_size) for x in group.points if x.final_loss is None]:
        yield f"Runs diverged at b = {', '.join(diverged)}."


def _next_sizes(group: BudgetGroup) -> Iterator[int]:
    if group.b_star.edge == "lower" and (smallest := group.points[0].batch_size) > 1:
        yield smallest // 2
    if "upper" in (group.b_star.edge, group.recommended.edge):
        yield 2 * group.points[-1].batch_size


def _mean(cell: Cell) -> float:
    return statistics.fmean(run.loss for run in cell)


def _by(runs: Iterable[FinalLoss], key: Callable[[FinalLoss], Any]) -> dict[Any, Cell]:
    grouped = collections.defaultdict(list)
    for run in runs:
        grouped[key(run)].append(run)
    return grouped
