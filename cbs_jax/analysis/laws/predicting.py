"""From the sweeps of one optimizer to its prediction at a larger scale."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from cbs_jax.analysis.critical import overhead_rule
from cbs_jax.analysis.laws import text
from cbs_jax.analysis.laws.backtest import REACH, backtest
from cbs_jax.analysis.laws.law import SIZES, Law, Normal
from cbs_jax.analysis.laws.rates import RateLaw, rate_law
from cbs_jax.analysis.laws.results import Band, FormWeight, GroupExtrapolation, ScalingLaw
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.sweeps import Cell, Scale, Sweep, largest
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import Estimate
from cbs_jax.analysis.tradeoff import Doubling, doubling_starts
from cbs_jax.analysis.use import Use, practical_size, setting_at
from cbs_jax.core.run import Floats
from cbs_jax.errors import InputError

_BAND_POINTS = 7
_FEWEST_STEPS, _LARGEST = 5, 1e15


def predict(
    sweeps: Sequence[Sweep],
    parameters: float | None,
    data: float | None,
    question: Question,
    reference_batch: int,
) -> GroupExtrapolation:
    """The prediction for that scale, with `data` in the sweeps' unit. Raises if there is none."""
    Span.of(sweeps).locate(parameters, data)  # A refusal should not wait for the fit.
    law, rates, doubts = _fit_sound_runs(sweeps)
    span, scale = law.span, law.span.locate(parameters, data)
    unknown = {name: reason for name in SIZES if (reason := _why_unknown(law, name))}
    if {"recommended", "b_star"} <= unknown.keys():
        raise InputError(". ".join([unknown["recommended"], *doubts]).rstrip("."))
    _check_stable(law)
    known = [name for name in SIZES if name not in unknown]
    tested = backtest(law, known, rates)

    def estimate(name: str, log_value: Normal, where: Scale) -> Estimate:
        """Beyond the sweeps, an exponent may drift as it usually does and as the backtest shows."""
        drift = tested.drift(name) * span.distance(where) ** 2
        return _exponential(log_value._replace(variance=log_value.variance + drift))

    def size_at(name: str, where: Scale) -> Estimate:
        return estimate(name, law.log_size(name, span.point(where)), where)

    sizes = {name: Estimate() if name in unknown else size_at(name, scale) for name in SIZES}
    if limit := sizes["recommended"].value:
        sizes["recommended"] = _whole(sizes["recommended"])
    limit = limit or sizes["b_star"].value or 1
    _check_steps(limit, scale, law.sweeps[0])
    use, rate = None, Estimate()
    size = practical_size(int(limit), lambda _: True, (), question.multiple_of)
    if text.is_unknown(sizes["b_star" if "recommended" in unknown else "recommended"]):
        size = None
    if size:
        if rates:
            rate = estimate("learning_rate", rates.log_rate(span.point(scale), size), scale)
        use = _setting(size, rate.value, law.sweeps)
        if rates and not rates.holds:
            use["learning_rate"] = None
            doubts.append(text.NO_RATE)
    rates = rates if rates and rates.is_tuned and use else None
    group = GroupExtrapolation(
        label=sweeps[0].name or "all runs",
        recommendation="",
        unit=span.unit,
        tokens_per_example=sweeps[0].tokens_per_example,
        scale=scale,
        recommended=sizes["recommended"],
        b_star=sizes["b_star"],
        b_crit=sizes["b_crit"],
        b_overhead=overhead_rule(sizes["b_crit"], question.overhead, reference_batch),
        learning_rate=rate if rates else Estimate(),
        use=use,
        doublings=tuple(_doublings(law, scale, size)) if size else (),
        law=_scaling_law(law, known, rates, scale, size or 1, data is None),
        backtest=tested,
        sweeps=tuple(law.sweeps),
        bands={name: _band(span, scale, functools.partial(size_at, name)) for name in known},
        curve=_curve(law, scale, sizes["b_star"].value or limit / 4, limit),
    )
    if group.b_overhead.value and limit < reference_batch:
        doubts.append(
            f"b_overhead takes b = {reference_batch} to be cheap, and it is not; lower "
            "--reference-batch to use that answer."
        )
    if "recommended" in unknown:
        doubts.append(
            f"The limit is unknown, so this is the cheapest size: {unknown['recommended']}."
        )
    return dataclasses.replace(
        group,
        recommendation=text.recommend(
            group, span.distance(scale), question.of_runs(largest(sweeps).runs)
        ),
        doubts=[*doubts, *text.doubts(group, span)],
    )


def _fit_sound_runs(sweeps: Sequence[Sweep]) -> tuple[Law, RateLaw | None, list[str]]:
    """The laws without the sizes that were not tuned or that went wrong, and sentences on those."""
    doubts = []
    if rates := rate_law(sweeps):
        untuned = [(index, x) for index, own in enumerate(sweeps) for x in rates.untuned(own)]
        doubts += text.left_out(sweeps, untuned, "whose rates were all far from the best")
        sweeps = _without(sweeps, untuned)
    law = Law(sweeps)
    if wild := list(law.wild_cells()):
        doubts += text.left_out(sweeps, wild, "that lay far off the surface")
        law = Law(_without(sweeps, wild))
    return law, rate_law(law.sweeps), doubts


def _without(sweeps: Sequence[Sweep], cells: Sequence[tuple[int, Cell]]) -> list[Sweep]:
    kept = (x.without([cell for i, cell in cells if i == index]) for index, x in enumerate(sweeps))
    if not (left := [sweep for sweep in kept if sweep.runs and sweep.has_shape]):
        raise InputError("the runs fit no smooth curve in the batch size; check them with fit")
    return left


def _why_unknown(law: Law, name: str) -> str | None:
    """Why the sweeps cannot tell an answer, with the cure."""
    if name != "b_star" and not law.prices_data:
        return (
            "no model's loss is seen to fall with more data, so no size can be priced in data; "
            "add a second budget for one of the models, or if there is one, check for overfitting"
        )
    if side := law.beyond_sizes(name):
        where, cure = (
            ("above the largest", "larger") if side > 0 else ("below the smallest", "smaller")
        )
        return f"in most sweeps the limit lies {where} batch size that was run; add {cure} sizes"
    return None


def _check_stable(law: Law) -> None:
    """Raises if the largest sweep diverged at sizes that the law takes to be within its limit."""
    sweep, name = largest(law.sweeps), "recommended" if law.prices_data else "b_star"
    first = sweep.unstable_from
    if math.log(first) < law.log_size(name, law.span.point(sweep.scale)).mean:
        raise InputError(
            f"with {sweep.scale.describe(sweep.unit)} every size from {first} on diverged or "
            "failed, which no smooth law predicts; run those sizes at lower rates"
        )


def _check_steps(limit: float, scale: Scale, sweep: Sweep) -> None:
    """A law that was followed too far can leave a run only a few steps."""
    length = sweep.tokens_per_example if sweep.unit == "tokens" else 1
    if limit > _LARGEST or (length and limit * length * _FEWEST_STEPS > scale.data):
        raise InputError(
            f"at {scale.describe(sweep.unit)} the law leaves a run under {_FEWEST_STEPS} steps, so "
            "it cannot hold there; check the units, or add sweeps nearer to that scale"
        )


def _setting(size: int, rate: float | None, sweeps: Sequence[Sweep]) -> Use:
    """The other hyperparameters are those of the largest sweep, under its rule of scaling."""
    sweep = largest(sweeps)
    suited = {(cell.batch_size, cell.learning_rate) for cell in sweep.measured}
    runs = [run for run in sweep.runs if (run.batch_size, run.learning_rate) in suited]
    rule = sweep.question.hyper_scaling
    use = setting_at(size, runs, rule, rate and float(f"{rate:.3g}"))
    if rule == "sde" and min(use["hyperparameters"][name] for name in ("b1", "b2")) <= 0:
        raise InputError(
            f"the rule sde ends below the predicted size, {size:,}, where a decay would fall to 0; "
            "sweep under another hyper_scaling"
        )
    return use


def _doublings(law: Law, scale: Scale, size: int) -> Iterator[Doubling]:
    """Only those within a doubling of the size, since the sweeps seldom reach much further."""
    for start in doubling_starts(size, [1, 4 * size]):
        rise = float(np.diff(law.values(law.span.point(scale), start * np.array([1.0, 2.0])))[0])
        if law.has_final_losses:
            yield Doubling(start, 0.5, loss_added=rise)
        else:
            yield Doubling(start, 1 - math.exp(rise) / 2, math.expm1(rise))


def _scaling_law(
    law: Law,
    names: Sequence[str],
    rates: RateLaw | None,
    scale: Scale,
    size: int,
    by_parameters: bool,
) -> ScalingLaw:
    """Along a line of scales the law is in the data, unless it is asked for `by_parameters`."""
    span, point = law.span, law.span.point(scale)
    directions = dict(zip(("parameters", span.unit), np.eye(2), strict=True))
    if span.line is not None:
        axis = 0 if span.varies[0] and (by_parameters or not span.varies[1]) else 1
        directions = {list(directions)[axis]: span.line / span.line[axis]}
    exponents = {
        name: {key: _interval(law.exponent(name, x)) for key, x in directions.items()}
        for name in names
    }
    if rates:
        slopes = {key: rates.exponent(point, size, x) for key, x in directions.items()}
        slopes["batch_size"] = rates.exponent(point, size, np.zeros(2), in_size=1)
        exponents["learning_rate"] = {key: _interval(x) for key, x in slopes.items()}
    forms = tuple(
        FormWeight(
            x.surface.name,
            x.surface.formula,
            x.weight,
            law.unit * float(np.median(np.abs(x.regression.residuals))),
        )
        for x in law.fitted
    )
    return ScalingLaw(forms, exponents, span.is_confounded, text.verdict(forms))


def _band(span: Span, scale: Scale, answer: Callable[[Scale], Estimate]) -> Band:
    """An answer at each scale up to the predicted one: along the sweeps' line, or at its model."""
    end, axis = span.point(scale), int(span.varies[1])
    direction = np.eye(2)[axis] if span.line is None else span.line / span.line[axis]
    reach = np.append(span.points[:, axis], end[axis]) - end[axis]
    steps = np.union1d(np.linspace(reach.min(), reach.max(), _BAND_POINTS), [0])
    scales = [span.scale(end + step * direction) for step in steps]
    rows = [(x.value, *(x.interval or ())) for x in map(answer, scales)]
    return Band(scales, *np.transpose(np.array(rows, float)))


def _curve(law: Law, scale: Scale, cheap: float, limit: float) -> tuple[Floats, Floats]:
    sizes = np.geomspace(max(cheap / 4, 1), 4 * limit)
    values = law.values(law.span.point(scale), sizes)
    return sizes, values - values.min()


def _interval(normal: Normal) -> Estimate:
    mean, reach = float(normal.mean), REACH * math.sqrt(normal.variance)
    return Estimate(mean, (mean - reach, mean + reach))


def _exponential(log_value: Normal) -> Estimate:
    mean, reach = log_value.mean, REACH * math.sqrt(log_value.variance)
    low, value, high = np.exp(np.minimum([mean - reach, mean, mean + reach], 700)).tolist()
    return Estimate(value, (low, high))


def _whole(size: Estimate) -> Estimate:
    """Rounded to sizes that one can train with: the limit down, and its interval outwards."""
    low, high = size.interval or (1, 1)
    return Estimate(int(size.value or 1), (max(int(low), 1), math.ceil(high or 1)))
