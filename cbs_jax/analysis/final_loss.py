"""From the final losses of a fixed budget to the batch size.

What the best size loses on less data prices a loss in data. That turns a curve of final losses
into a curve of the examples needed.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from cbs_jax.analysis import loss_noise, reading
from cbs_jax.core.answer import Answer, Caveat, Point, Question
from cbs_jax.core.curves import Calibration, CostCurves, Losses, least_at
from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import Floats, Run, grouped
from cbs_jax.core.sweep import Sweep

# The assumed relative error of a price that comes from other budgets, whose curve is smooth.
CURVE_ERROR = 0.2
FEW_STEPS = 20
# Redrawn means scatter around the measured ones and not the true, so it takes a little over 90% of
# them to hold the truth that often.
_TAIL = 0.03
# The exponent of the loss in the data, where two budgets cannot tell it (Hoffmann et al. 2022).
_EXPONENT = 0.28
_EXPONENTS = np.linspace(0.05, 1, 96)

_score = FixedData().score


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossFit:
    """The basis of an answer from final losses.

    Attributes:
        limit: The loss of the best size on the budget divided by 1 + overhead.
        priced_by: Whether that is known from a shorter run, or from a curve through other budgets.
        noise: The standard deviation of one run's final loss.
        has_repeats: Whether seeds show that, and not only the scatter between sizes.
    """

    fixed_examples: int | None
    fixed_tokens: int | None
    tokens_per_example: int | None
    limit: float | None = None
    noise: float | None = None
    priced_by: Literal["run", "curve"] | None = None
    has_repeats: bool = False

    def withdrawn(self) -> "LossFit":
        """Without the levels that it found, for runs that prove to be no measurements."""
        return dataclasses.replace(self, limit=None, noise=None)


def least_losses(sweep: Sweep, others: Iterable[Sweep]) -> dict[int, float]:
    """The least loss on each budget among `others` that has this optimizer and model."""

    def model(sweep: Sweep) -> tuple[object, ...]:
        return sweep.name, sweep.parameters, sweep.tokens_per_example

    least = {
        other.objective.amount: min(map(_mean, other.best_runs.values()), default=math.inf)
        for other in others
        if isinstance(other.objective, FixedData) and model(other) == model(sweep)
    }
    return {amount: loss for amount, loss in least.items() if amount and loss < math.inf}


def fit_final_losses(
    sweep: Sweep, question: Question, least: Mapping[int, float] | None = None
) -> Answer:
    """The answer for one budget. `least` has the least loss on each budget that is known."""
    budget, cells = sweep.objective, list(sweep.best_runs.values())
    assert isinstance(budget, FixedData)
    basis = LossFit(
        fixed_examples=budget.examples,
        fixed_tokens=budget.tokens,
        tokens_per_example=sweep.tokens_per_example,
    )
    answer = Answer(label=sweep.label, sweep=sweep, question=question, basis=(basis,))
    usable = [cell for cell in cells if _mean(cell) < math.inf]
    if not usable:
        points = tuple(_point(cell, math.inf, 0) for cell in cells)
        return dataclasses.replace(answer, points=points, refusal=Caveat("no final loss"))

    curves, losses, basis = _curves(sweep, question.overhead, least or {}, basis)
    fields: dict[str, Any] = {
        "points": tuple(_point(*pair, losses.min()) for pair in zip(cells, losses, strict=True)),
        "basis": (basis,),
        **reading.among_sizes_run(curves, question.overhead, curves.estimate),
    }
    if len(usable) == 1:
        answer = dataclasses.replace(answer, refusal=Caveat("one final loss"), **fields)
    else:
        answer = reading.read_answer(curves, sweep, question, **fields)
        runs = [cell[0] for cell in usable]
        setting = functools.partial(
            reading.setting_at, runs=runs, hyper_scaling=sweep.hyper_scaling
        )
        sizes = [run.batch_size for run in runs]
        answer = reading.with_setting(answer, setting, sizes, _spikes(answer))
    return dataclasses.replace(answer, warnings=(*answer.warnings, *_caveats(answer)))


def _curves(
    sweep: Sweep, overhead: float, least: Mapping[int, float], basis: LossFit
) -> tuple[CostCurves, Floats, LossFit]:
    """The cost curves, each size's mean loss, and `basis` with the price and the noise."""
    cells, rng = list(sweep.best_runs.values()), np.random.default_rng(0)
    sizes = np.array(list(sweep.best_runs), float)
    is_finite = np.isfinite([_mean(cell) for cell in cells])
    usable = [cell for cell in cells if _mean(cell) < math.inf]
    parent, shorter = _shorter_runs(sweep.runs, usable, 1 + overhead)
    amount = basis.fixed_tokens or basis.fixed_examples
    has_curve = bool(amount and least and max(least) >= min(least) * (1 + overhead))

    def rise_of(rows: Floats, factor: float) -> Floats:
        """For each row of means, what dividing the budget by `factor` adds to the loss."""
        if shorter:
            lost: Floats = rows[:, -1] - rows[:, parent]
            return lost * math.log(factor, shorter[0].shortened_by or 0)
        if not (amount and has_curve):
            return np.zeros(len(rows))
        errors = np.append(0, CURVE_ERROR * rng.standard_normal(len(rows) - 1))
        return np.asarray(rise_on_less_data(least, amount, factor) * np.exp(errors))

    deciding = [*loss_noise.around_best(np.array(list(map(_mean, usable)))), len(usable)]
    means = loss_noise.mean_scores([*usable, *filter(None, [shorter])], _score, deciding)
    has_repeats = means.degrees > 0
    usual_rise = float(rise_of(means.values[None], 1.2)[0])
    means = loss_noise.with_scatter(means, sizes[is_finite], usual_rise)
    contrast = np.eye(len(means.values))[-1] - np.eye(len(means.values))[parent]
    rise_spread = contrast @ means.spread @ contrast if shorter else 0
    noises = loss_noise.plausible_noises(means, usual_rise, rise_spread)

    # The first row is what was measured, and the others are what it might as well have been.
    rows = np.vstack([means.values, loss_noise.redrawn(means, noises, rng)])
    losses = np.full((len(rows), len(cells)), np.inf)
    losses[:, is_finite] = rows[:, : len(usable)]
    rises = rise_of(rows, 1 + overhead)
    is_priced = len(usable) > 1 and bool(rises[0] > 0)
    allowed = losses[:, losses[0].argmin()] + rises
    # A size between those that were run may do better than the best of them.
    allowed[1:] -= rng.uniform(size=len(noises)) * _depth_between(sizes, losses[:1])

    lowest, prices = losses.min(axis=1), np.ones(len(rows))
    if is_priced:
        prices = np.maximum(allowed - lowest, 1e-6 * rises[0]) / math.log1p(overhead)
    costs = (losses - lowest[:, None]) / prices[:, None]
    curves = CostCurves(
        sizes=sizes,
        centre=costs[0],
        draws=costs[1:],
        bow=rng.uniform(-0.3, 1, len(noises)).clip(min=0),
        is_smooth=True,
        losses=Losses(lowest, prices),
        is_priced=is_priced,
        calibration=Calibration(_TAIL, _TAIL, open_below=sizes[0] + 1e-6, open_from=sizes[-1]),
    )
    basis = dataclasses.replace(
        basis,
        limit=float(allowed[0]) if is_priced else None,
        priced_by="run" if shorter else "curve" if has_curve else None,
        noise=float(np.median(noises)) if noises.size else None,
        has_repeats=has_repeats,
    )
    return curves, losses[0], basis


def _shorter_runs(
    runs: Iterable[Run], cells: Sequence[Sequence[Run]], factor: float
) -> tuple[int, list[Run]]:
    """The place of the best of the `cells` with the most shorter runs, and those, if any."""
    shorter = grouped(
        (run for run in runs if run.shortened_by and _score(run) < math.inf),
        lambda run: (run.batch_size, run.learning_rate),
    )
    found = [shorter.get((cell[0].batch_size, cell[0].learning_rate), []) for cell in cells]
    if not any(found):
        return 0, []
    place = min(range(len(cells)), key=lambda x: (-len(found[x]), _mean(cells[x])))
    by_factor = grouped(found[place], lambda run: run.shortened_by or 1)
    return place, by_factor[min(by_factor, key=lambda x: abs(x - factor))]


def rise_on_less_data(least: Mapping[int, float], budget: int, factor: float) -> float:
    """What dividing `budget` by `factor` adds to the loss, given the `least` loss of several.

    The curve is E + A / D^β in the data D.
    """
    shares, losses = np.array(list(least)) / budget, np.array(list(least.values()))

    def fit(exponent: float) -> tuple[float, float]:
        powers = shares**-exponent
        slope, constant = np.polyfit(powers, losses, 1)
        misfit = float(np.linalg.norm(losses - constant - slope * powers))
        return misfit, slope * (factor**exponent - 1)

    return float(min(map(fit, _EXPONENTS if len(least) > 2 else [_EXPONENT]))[1])


def _depth_between(sizes: Floats, losses: Floats) -> Floats:
    """For each row, how far below the best size's loss the parabola of `least_at` goes."""
    x, rows, best = np.log(sizes), np.arange(len(losses)), losses.argmin(1)
    vertex = np.log(least_at(sizes, losses))
    beside = np.clip(best + np.sign(vertex - x[best]).astype(int), 0, len(sizes) - 1)
    near, far = (x[best] - vertex) ** 2, (x[beside] - vertex) ** 2
    with np.errstate(all="ignore"):
        depth = (losses[rows, beside] - losses[rows, best]) * near / (far - near)
    return np.asarray(np.nan_to_num(depth, nan=0, posinf=0, neginf=0))


def _mean(cell: Sequence[Run]) -> float:
    return statistics.fmean(map(_score, cell))


def _point(cell: Sequence[Run], loss: float, least: float) -> Point:
    losses = tuple(_score(run) for run in cell if _score(run) < math.inf)
    paces = [run.seconds_per_step for run in cell if run.seconds_per_step]
    steps = cell[0].max_steps or None
    return Point(
        batch_size=cell[0].batch_size,
        runs=len(cell),
        reached=len(losses),
        diverged=len(cell) - len(losses),
        learning_rate=cell[0].learning_rate,
        steps=steps,
        seconds=steps * statistics.geometric_mean(paces) if steps and paces else None,
        final_loss=float(loss) if loss < math.inf else None,
        above_least=float(loss - least) if loss < math.inf else None,
        losses=losses,
    )


def _spikes(answer: Answer) -> list[int]:
    """The sizes that diverged, or that did too badly though a larger one did well enough."""
    start, end = answer.b_star_measured.value or 0, answer.recommended_measured.value or 0
    return [
        point.batch_size
        for point in answer.points
        if point.final_loss is None
        or (start < point.batch_size < end and point.final_loss > answer.limit)
    ]


def _caveats(answer: Answer) -> Iterator[Caveat]:
    smallest, largest = answer.points[0].batch_size, answer.points[-1].batch_size
    if answer.b_star.edge == "lower" and smallest > 1:
        yield Caveat("least loss at the smallest", next_sizes=[smallest // 2])
    if "upper" in (answer.b_star.edge, answer.recommended.edge):
        yield Caveat("good at the largest", {"size": largest}, next_sizes=[2 * largest])
    if answer.b_star.value and not answer.has_repeats:
        yield Caveat("noise unknown" if answer.noise is None else "noise judged")
    deciding = answer.b_star_measured.value, answer.recommended_measured.value
    for point in (point for point in answer.points if point.batch_size in deciding):
        if point.steps and point.steps < FEW_STEPS:
            yield Caveat("few steps", {"size": point.batch_size, "steps": point.steps})
        rates = answer.sweep.rates_tried(point.batch_size)
        if len(rates) > 1 and point.learning_rate in (rates[0], rates[-1]):
            side = "lowest" if point.learning_rate == rates[0] else "highest"
            yield Caveat("best rate at an end", {"sizes": [point.batch_size], "side": side})
    diverged = [point.batch_size for point in answer.points if point.final_loss is None]
    if diverged:
        yield Caveat("diverged", {"sizes": diverged})
