"""From the sweeps of each optimizer to its batch size at a larger scale."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cbs_jax.analysis import reading
from cbs_jax.analysis.fit import at_asked_target
from cbs_jax.analysis.laws.backtest import REACH, Backtest, backtest
from cbs_jax.analysis.laws.law import SIZES, Law
from cbs_jax.analysis.laws.rates import RateLaw, rate_law
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.sweeps import FEWEST_SIZES, Measurement, ScaledSweep, joined, largest
from cbs_jax.analysis.laws.trend import Normal
from cbs_jax.analysis.objections import objection_to
from cbs_jax.core.answer import Answer, Caveat, NoAnswer, Question, Use
from cbs_jax.core.curves import UNKNOWN, CostCurves, Estimate
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.sweep import MAX_SWEEPS, Scale

# Too large a size wastes data and too high a rate can ruin a run, while too low ones cost little.
# So those to use lie this share of the way from the prediction to the lower end of its interval.
LEAN = 0.2
_BAND_POINTS = 7
_FEWEST_STEPS, _LARGEST = 5, 1e15
_VAGUE_RATIO, _USELESS_RATIO, _POOR_ERROR = 4, 1000, 2

Unsound = tuple[int, Measurement]  # With the index of its sweep.


class FormWeight(NamedTuple):
    """A surface's share in the answers, and its median miss in the loss or in log examples."""

    name: str
    formula: str
    weight: float
    residual: float


@dataclasses.dataclass(frozen=True)
class ScalingLaw:
    """How the answers change with the scale.

    Attributes:
        forms: The surfaces that were fitted, the likeliest first.
        exponents: For each answer, its exponent in `parameters`, in `tokens` or `examples`, and for
            the rate in `batch_size`. Along a line of scales there is only one of the first two.
        is_confounded: Whether parameters and data grew together, so that it stands for both.
    """

    forms: tuple[FormWeight, ...]
    exponents: dict[str, dict[str, Estimate]]
    is_confounded: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class LawFit:
    """The basis of an answer from a law across scales. Without a `law`, there is no prediction.

    Attributes:
        scale: The parameters and data that it is for.
        distance: The log of the factor by which that lies beyond the sweeps.
        learning_rate: The best rate at the size to use, where rates were swept.
        sweeps: Those that the law was fitted to, less the runs that it left out.
        band: Gives the answers along a straight path, from the smallest sweep to `scale`.
    """

    tokens_per_example: int | None = None
    scale: Scale | None = None
    distance: float = dataclasses.field(default=0.0, repr=False)
    learning_rate: Estimate = UNKNOWN
    law: ScalingLaw | None = None
    backtest: Backtest | None = None
    sweeps: tuple[ScaledSweep, ...] = dataclasses.field(default=(), compare=False)
    band: Callable[[], dict[Scale, dict[str, Estimate]]] = dataclasses.field(
        default=dict, repr=False, compare=False
    )


def extrapolate(evidence: Evidence, question: Question) -> list[Answer]:
    """An answer for each name among the sweeps. An unfinished ladder has none yet."""
    if not evidence.finished:
        return []
    parts = (part for part in evidence.parts or [evidence] if not part.study.get("is_probe"))
    begun = (sweep for part in parts for sweep in part.sweeps if sweep.by_size)
    sweeps = joined(at_asked_target(sweep, question) for sweep in begun)
    if len(sweeps) > MAX_SWEEPS:
        raise NoAnswer("too many sweeps", count=len(sweeps), most=MAX_SWEEPS)
    names = dict.fromkeys(sweep.name for sweep in sweeps)
    by_name = (
        [ScaledSweep(x, question, sweeps) for x in sweeps if x.name == name] for name in names
    )
    return [_answer(own, question) for own in by_name]


def data_asked_for(question: Question, unit: str, tokens_per_example: int | None) -> float | None:
    """The larger run's data, converted to `unit` if it was given in the other one."""
    amounts = question.tokens, question.examples
    own, other = amounts if unit == "tokens" else reversed(amounts)
    if other is None:
        return own
    if tokens_per_example is None:
        raise NoAnswer("other unit", unit=unit)
    return other * tokens_per_example if unit == "tokens" else other / tokens_per_example


def _answer(sweeps: Sequence[ScaledSweep], question: Question) -> Answer:
    """The prediction for one optimizer, or the reason why there is none."""
    first, warnings = sweeps[0].sweep, list[Caveat]()
    try:
        _check_alike(sweeps)
        usable = [sweep for sweep in sweeps if sweep.has_shape]
        if not usable:
            raise NoAnswer("no sweep has a shape", sizes=FEWEST_SIZES)
        if len(usable) < len(sweeps):
            values = {"count": len(sweeps) - len(usable), "sizes": FEWEST_SIZES}
            warnings.append(Caveat("scales left out", values))
        usable.sort(key=lambda own: (own.scale.parameters or 0, own.scale.data))
        answer = _predict(usable, question, warnings)
    except NoAnswer as reason:
        answer = Answer(
            label="", sweep=first, question=question, refusal=reason.caveat, basis=(LawFit(),)
        )
    if any(own.sweep.is_per_device for own in sweeps):
        warnings.append(Caveat("per device"))
    return dataclasses.replace(answer, label=first.name or "all runs", warnings=tuple(warnings))


def _check_alike(sweeps: Sequence[ScaledSweep]) -> None:
    traits: dict[str, Callable[[ScaledSweep], object]] = {
        "mixed objectives": lambda x: x.has_final_losses,
        "mixed parameters": lambda x: x.sweep.parameters is None,
        "mixed lengths": lambda x: (x.unit, x.sweep.tokens_per_example),
        "mixed hyper_scaling": lambda x: x.sweep.hyper_scaling,
    }
    for kind, trait in traits.items():
        if len(set(map(trait, sweeps))) > 1:
            raise NoAnswer(kind)
    for own in sweeps:
        if objection := objection_to(own.sweep, own.question.overhead):
            raise NoAnswer(objection.kind, **objection.values)


def _predict(sweeps: Sequence[ScaledSweep], question: Question, warnings: list[Caveat]) -> Answer:
    """Adds to `warnings` as it goes, since they may explain a refusal too."""
    length = sweeps[0].sweep.tokens_per_example
    wanted = question.parameters, data_asked_for(question, sweeps[0].unit, length)
    Span.of(sweeps).locate(*wanted)  # A refusal should not wait for the fit.
    law, rates = _fit_sound_runs(sweeps, warnings)
    scale = law.span.locate(*wanted)
    unknown = {name: reason for name in SIZES if (reason := _why_unknown(law, name))}
    if {"recommended", "b_star"} <= unknown.keys():
        raise NoAnswer(unknown["recommended"])
    _check_stable(law)
    known = [name for name in SIZES if name not in unknown]
    tested = backtest(law, known, rates)

    answer = _sizes_at(scale, law, tested, known)
    headline = answer.estimates[known[0]]
    _check_steps(headline.value or 1, scale, length)
    rate = UNKNOWN
    if not _is_useless(headline):
        rate_at = functools.partial(_rate_at, rates, tested, law.span, scale)

        def setting(size: int) -> Use:
            best, lean = rate_at(size), LEAN if rates and rates.is_tuned else 0
            use = _setting(size, best.leaning(lean), law.sweeps)
            return use | {"learning_rate": None} if rates and not rates.holds else use

        answer = reading.with_setting(answer, setting, lean=LEAN)
    if answer.use and rates:
        rate = rate_at(answer.use["batch_size"]) if rates.is_tuned else UNKNOWN
        if not rates.holds:
            warnings.append(Caveat("no law of rates"))
    size = answer.use["batch_size"] if answer.use else 0
    basis = LawFit(
        tokens_per_example=length,
        scale=scale,
        distance=law.span.distance(scale),
        learning_rate=rate,
        law=_scaling_law(law, known, rates if rate.value else None, scale, size, wanted[1] is None),
        backtest=tested,
        sweeps=tuple(law.sweeps),
        band=functools.partial(_band, scale, law, tested, known),
    )
    # The sweeps seldom reach much further than a doubling beyond the size to use.
    doublings = tuple(x for x in answer.doublings if x.batch_size <= 2 * size)
    answer = dataclasses.replace(answer, basis=(basis,), doublings=doublings)
    if "recommended" in unknown:
        warnings.append(Caveat("only the cheapest", {"reason": Caveat(unknown["recommended"])}))
    if law.assumes_price:
        warnings.append(Caveat("price assumed"))
    warnings += _caveats(answer, basis, known[0])
    return answer


def _sizes_at(scale: Scale, law: Law, tested: Backtest, known: Sequence[str]) -> Answer:
    """The `known` sizes at one scale."""
    own, point = largest(law.sweeps), law.span.point(scale)

    def curves(name: str) -> CostCurves:
        return law.curves(point, name, tested.drift(name) * law.span.distance(scale) ** 2)

    headline = known[0]
    answer = reading.read_answer(curves(headline), own.sweep, own.question)
    changes: dict[str, Any] = {name: UNKNOWN for name in SIZES if name not in known}
    if "b_star" in known and headline != "b_star":
        changes["b_star"] = curves("b_star").cheapest()
    if "b_crit" in known:
        b_crit = curves("b_crit").largest_efficient(law.overhead_of("b_crit"))
        changes |= {"b_crit": b_crit, "b_overhead": reading.overhead_rule(b_crit, own.question)}
    return dataclasses.replace(answer, **changes)


def _is_useless(estimate: Estimate) -> bool:
    """Whether its interval is too wide for any size to be drawn from it."""
    low, high = estimate.interval or (1, 1)
    return (high or math.inf) > _USELESS_RATIO * low


def _fit_sound_runs(
    sweeps: Sequence[ScaledSweep], warnings: list[Caveat]
) -> tuple[Law, RateLaw | None]:
    """The laws without the sizes that were not tuned or that went wrong."""

    def without(unsound: Sequence[Unsound], kind: str) -> Sequence[ScaledSweep]:
        if not unsound:
            return sweeps
        places = [(x.batch_size, sweeps[index].scale) for index, x in unsound]
        warnings.append(Caveat(kind, {"count": len(places), "places": places}))
        kept = (
            own.without([x for i, x in unsound if i == index]) for index, own in enumerate(sweeps)
        )
        left = [own for own in kept if own.sweep.by_size and own.has_shape]
        if not left:
            raise NoAnswer("no smooth curve")
        return left

    if rates := rate_law(sweeps):
        untuned = [(index, x) for index, own in enumerate(sweeps) for x in rates.untuned(own)]
        sweeps = without(untuned, "untuned left out")
    law = Law(sweeps)
    if wild := list(law.wild_cells()):
        law = Law(without(wild, "wild left out"))
    return law, rate_law(law.sweeps)


def _why_unknown(law: Law, name: str) -> str | None:
    """The kind of caveat that keeps the sweeps from telling an answer."""
    if name != "b_star" and not law.prices_data:
        return "data has no price"
    return {-1: "below the sizes run", 0: None, 1: "above the sizes run"}[law.beyond_sizes(name)]


def _check_stable(law: Law) -> None:
    """Raises if the largest sweep diverged at sizes that the law takes to be efficient."""
    sweep, name = largest(law.sweeps), "recommended" if law.prices_data else "b_star"
    first = sweep.unstable_from
    if math.log(first) < law.log_size(name, law.span.point(sweep.scale)).mean:
        raise NoAnswer("unstable", scale=sweep.scale, size=first)


def _check_steps(size: float, scale: Scale, tokens_per_example: int | None) -> None:
    """A law that was followed too far can leave a run only a few steps."""
    length = tokens_per_example if scale.unit == "tokens" else 1
    if size > _LARGEST or (length and size * length * _FEWEST_STEPS > scale.data):
        raise NoAnswer("law leaves no steps", scale=scale, steps=_FEWEST_STEPS)


def _rate_at(
    rates: RateLaw | None, tested: Backtest, span: Span, scale: Scale, size: int
) -> Estimate:
    if rates is None:
        return UNKNOWN
    mean, variance = rates.log_rate(span.point(scale), size)
    variance += (rates.drift**2 + tested.drift("learning_rate")) * span.distance(scale) ** 2
    logs = mean + REACH * math.sqrt(variance) * np.array([-1, 0, 1])
    low, value, high = np.exp(np.minimum(logs, 700)).tolist()
    return Estimate(value, (low, high))


def _setting(size: int, rate: float | None, sweeps: Sequence[ScaledSweep]) -> Use:
    """The other hyperparameters are those of the largest sweep, under its rule of scaling."""
    own = largest(sweeps)
    runs = [run for x in own.measured for run in own.sweep.best_runs[x.batch_size]]
    rule = own.sweep.hyper_scaling
    use = reading.setting_at(size, runs, rule, rate and float(f"{rate:.3g}"))
    if rule == "sde" and min(use["hyperparameters"][name] for name in ("b1", "b2")) <= 0:
        raise NoAnswer("sde ends", size=size)
    return use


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
    if (line := span.line_to(scale)) is not None:
        axis = 0 if span.varies[0] and (by_parameters or not span.varies[1]) else 1
        directions = {list(directions)[axis]: line / line[axis]}
    elif not scale.parameters:
        del directions["parameters"]
    exponents = {
        name: {key: _interval(law.trend(name, point).exponent(x)) for key, x in directions.items()}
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
    return ScalingLaw(forms, exponents, span.is_confounded)


def _band(
    scale: Scale, law: Law, tested: Backtest, known: Sequence[str]
) -> dict[Scale, dict[str, Estimate]]:
    """The answers at scales up to the predicted one: along the sweeps' line, or at its model."""
    span = law.span
    end, line = span.point(scale), span.line_to(scale)
    axis = int(line is None or span.varies[1])
    direction = np.eye(2)[axis] if line is None else line / line[axis]
    reach = np.append(span.points[:, axis], end[axis]) - end[axis]
    steps = np.union1d(np.linspace(reach.min(), reach.max(), _BAND_POINTS), [0])
    scales = [span.scale(end + step * direction) for step in steps]
    drawn = [name for name in known if name != "b_crit"]
    return {where: _sizes_at(where, law, tested, drawn).estimates for where in scales}


def _interval(normal: Normal) -> Estimate:
    mean, reach = float(normal.mean), REACH * math.sqrt(normal.variance)
    return Estimate(mean, (mean - reach, mean + reach))


def _caveats(answer: Answer, basis: LawFit, headline: str) -> Iterator[Caveat]:
    assert basis.backtest
    assert basis.law
    estimate, use = answer.estimates[headline], answer.use
    reference = answer.question.reference_batch
    if answer.b_overhead.value and (estimate.value or 0) < reference:
        yield Caveat("reference is expensive", {"size": reference}, about="b_overhead")
    if basis.law.is_confounded:
        yield Caveat("confounded")
    if not basis.backtest.has_trend:
        yield Caveat("no trend" if basis.backtest.sweeps else "one scale")
    assert basis.scale
    examples = basis.scale.examples(basis.tokens_per_example)
    if (passes := examples / answer.sweep.largest_batch) > 1.05:
        yield Caveat("repeats data", {"passes": passes})
    error = basis.backtest.error(headline) or basis.backtest.error("b_star") or 0
    if error > _POOR_ERROR:
        yield Caveat("backtest missed", {"factor": error})
    low, high = estimate.interval or (1, 1)
    if (high or math.inf) > _VAGUE_RATIO * low:
        kind = "law cannot tell" if _is_useless(estimate) else "law is vague"
        yield Caveat(kind, {"factor": (high or math.inf) / low})
    if use and use["learning_rate"] and not basis.learning_rate.value:
        yield Caveat("rates not tuned")
    unstable = largest(basis.sweeps).unstable_from
    if use and use["batch_size"] >= unstable:
        yield Caveat("may diverge", {"size": unstable})
    tried = sum(len(own.sweep.by_size) for own in basis.sweeps)
    lost = tried - sum(len({x.batch_size for x in own.measurements}) for own in basis.sweeps)
    if lost:
        yield Caveat("sizes diverged", {"lost": lost, "tried": tried})
