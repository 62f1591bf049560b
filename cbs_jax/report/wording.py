"""An answer in words: the setting to use, what it buys, and the grounds for it."""

import dataclasses
import functools
import math
from typing import Any

from cbs_jax.analysis import forms
from cbs_jax.analysis.final_loss import LossFit
from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.analysis.laws.unswept import NextLadder
from cbs_jax.analysis.pilots import PilotFit
from cbs_jax.analysis.ramps import FoundRamp, RampComparison
from cbs_jax.analysis.steps import StepsFit
from cbs_jax.core.answer import Answer
from cbs_jax.core.curves import CONFIDENCE, Estimate
from cbs_jax.report.caveats import sentence
from cbs_jax.text import amount, counted, number

INTERVAL = f"{CONFIDENCE:.0%} interval"
PILOT_ACCURACY = (
    "This is a rough prediction. On small held-out workloads it was within a factor of 2 of a full "
    "scan's answer in 35 of 50 trials, and with tuned rates in only 10 of 20. It was up to 6 times "
    "too low or too high. Use search to measure it."
)
PILOT_MEANINGS = {
    "paper_floor": "the paper's (10): a floor on its bound's b_star, not on the true one",
    "paper_estimate": "the paper's (11): Adam's b_star, from its guessed σ² and ε",
    "paper_estimate_measured": "the same, from the measured σ² and VI",
    "noise_scale": "σ²/‖∇f‖²: where N doubles, if the rate is tuned at each size",
}
# A law's form with a smaller weight than this hardly moves the answers.
_EARNS_ITS_PLACE = 0.1


def worded(answer: Answer) -> Answer:
    """The answer with its `recommendation`, `verdict` and `caveats` filled in."""
    return dataclasses.replace(
        answer,
        recommendation=_recommend(answer),
        verdict=" ".join(filter(None, (_verdict(part, answer) for part in answer.basis))),
        caveats=tuple(map(sentence, answer.warnings)),
    )


def warnings_about(answer: Answer, *subjects: str) -> list[str]:
    return [sentence(warning) for warning in answer.warnings if warning.about in subjects]


def main_warnings(answer: Answer, *, with_setups: bool = True) -> list[str]:
    """Those that bear on the size to use, and the runs that would lift them."""
    warnings = warnings_about(answer, "recommended")
    tried = {point.batch_size for point in answer.points}
    sizes = [f"{b} (more seeds)" if b in tried else str(b) for b in answer.next_batch_sizes]
    warnings += [f"Run next: b = {', '.join(sizes)}."] if warnings and sizes else []
    return warnings + warnings_about(answer, "setups") if with_setups else warnings


def other_warnings(answer: Answer) -> list[str]:
    """Those that are not shown beside the recommendation."""
    shown = main_warnings(answer) if answer.is_headline else []
    return [caveat for caveat in answer.caveats if caveat not in shown]


def meanings(answer: Answer) -> dict[str, str]:
    """What each of its estimates means."""
    overhead, among = answer.question.overhead, "the same, among the sizes run"
    found = {
        "recommended": f"largest size with N within {_share(overhead)} of the least",
        "recommended_measured": among,
        "b_star": "the cheapest size, where N is least",
        "b_star_measured": among,
        "b_crit": "E_min / S_min (McCandlish et al.)",
        "b_overhead": (
            f"N {_share(overhead)} above that at b = {answer.question.reference_batch} "
            "(Zhang et al.)"
        ),
        "fastest": "least wall-clock time, among the sizes run",
    }
    if answer.basis_of(LossFit):
        found["recommended"] = f"largest size as good as the best on 1/{1 + overhead:g} of the data"
        found["b_star"] = "the cheapest size, where the final loss is least"
    return found | PILOT_MEANINGS if answer.basis_of(PilotFit) else found


def span(interval: tuple[float, float | None] | None) -> str:
    """An interval in words."""
    if interval is None:
        return "-"
    low, high = interval
    return f"{number(low)} or more" if high is None else f"{number(low)} to {number(high)}"


def _share(overhead: float) -> str:
    return f"{100 * overhead:g}%"


def _size(estimate: Estimate) -> str:
    """A size with its interval."""
    if estimate.edge == "upper":
        return f"at least {number(estimate.value)}"
    interval = f" ({INTERVAL} {span(estimate.interval)})" if estimate.interval else ""
    return number(estimate.value) + interval


def _recommend(answer: Answer) -> str:
    if answer.refusal is None:
        return _recommendation(answer.basis[0] if answer.basis else None, answer)
    reason = sentence(answer.refusal).removesuffix(".")
    looser = answer.looser_targets if answer.refusal.kind.startswith("all ") else ()
    offers = (
        f" These runs can answer for --target {x.target:g}." for x in looser if x.recommended.value
    )
    return f"No recommendation: {reason}.{next(offers, '')}"


def _instruction(answer: Answer, tokens_per_example: int | None = None) -> str:
    """The sentence that a recommendation starts with."""
    if answer.use is None:
        return _no_setting(answer)
    size, rate = answer.use["batch_size"], answer.use["learning_rate"]
    text = f"Use batch size {size}"
    if tokens_per_example:
        text += f" ({size * tokens_per_example:,} tokens)"
    settings = [f"learning rate {rate:.10g}"] if rate else []
    settings += [f"{name}={value}" for name, value in answer.use["hyperparameters"].items()]
    if settings:
        text += f", with {', '.join(settings)}"
    if not answer.sweep.has_one_rate:
        return f"{text}."
    if rate:
        return f"{text}; the rate was held at every size, and not tuned."
    return f"{text}; the learning rate was held as you set it, and not tuned."


def _no_setting(answer: Answer) -> str:
    multiple, limit = answer.question.multiple_of, answer.recommended
    if any(warning.kind == "law cannot tell" for warning in answer.warnings):
        return "These sweeps cannot tell which size to use."
    if not multiple:
        return "No size is known to be cheap enough; runs near the best failed, so check those."
    cure = "use fewer devices or a smaller micro-batch, or accept a larger overhead"
    if limit.edge == "upper" and multiple > (limit.value or 0):
        cure = f"run b = {multiple} to find out"
    return f"No multiple of {multiple} is known to be cheap enough; {cure}."


@functools.singledispatch
def _recommendation(basis: Any, answer: Answer) -> str:
    """For any answer whose curves count the examples to a target."""
    curves, question = answer.curves, answer.question
    if curves is None:
        return _instruction(answer)
    cheapest = round(answer.b_star.value or 0)
    size = answer.use["batch_size"] if answer.use else question.multiple_of or cheapest
    steps, extra = float(curves.steps(size)), curves.extra(size)
    saved = 1 - steps / float(curves.steps(cheapest))
    if question.overhead < extra < math.inf and answer.use:
        # Where b⋆ is vague, the usual excess over the least overstates that over any one size.
        extra = min(extra, max((1 - saved) * size / cheapest - 1, 0))
    subject, best = "it" if answer.use else f"b = {size}", f"the cheapest size, b⋆ = {cheapest}"
    takes = f"{subject} takes about {counted(round(float(f'{steps:.2g}')), 'step')}"
    if extra == math.inf:
        buys = f"the cheapest size is b⋆ = {cheapest}"
    elif size == cheapest:
        buys = f"{takes}, and is {best}"
    elif saved >= 0.005:
        buys = f"{takes}, {saved:.0%} fewer than {best}, for {extra:.0%} more examples"
    else:
        buys = f"{takes}, and {extra:.0%} more examples than {best}"
    return (
        f"{_instruction(answer)} To reach {answer.sweep.objective.description}, {buys}. The "
        f"largest efficient size, within {_share(question.overhead)} more examples, is "
        f"{_size(answer.recommended)}."
    )


@_recommendation.register
def _for_final_losses(basis: LossFit, answer: Answer) -> str:
    overhead, cheapest = answer.question.overhead, round(answer.b_star.value or 0)
    size = answer.use["batch_size"] if answer.use else 0
    buys = f"the cheapest size is b⋆ = {cheapest}"
    if answer.recommended.value and size > cheapest:
        saved = 1 - cheapest / size
        buys = f"it takes {saved:.0%} fewer steps than the cheapest size, b⋆ = {cheapest}"
    if basis.priced_by is None:
        bound = (
            "What a larger size costs in data is unknown without a second budget, or a run of the "
            f"best size on 1/{1 + overhead:g} of this one."
        )
    elif answer.recommended.value is None:
        bound = (
            "Less data did no worse, so no size can be priced in data; add seeds, or check "
            "whether the model overfits or has converged."
        )
    else:
        bound = (
            f"The largest efficient size, within {_share(overhead)} more data for that loss, is "
            f"{_size(answer.recommended)}."
        )
    return (
        f"{_instruction(answer, basis.tokens_per_example)} To train on "
        f"{answer.sweep.objective.description}, {buys}, where the loss is least. {bound}"
    )


@_recommendation.register
def _for_a_law(basis: LawFit, answer: Answer) -> str:
    assert basis.scale
    run = str(basis.scale) if basis.scale.parameters else f"on {basis.scale}"
    where = "among"
    if basis.distance > 0.05:
        where = f"a factor of {math.exp(basis.distance):,.{1 if basis.distance < 2 else 0}f} from"
    found = f"the cheapest size is predicted to be b⋆ = {_size(answer.b_star)}"
    if answer.recommended.value:
        found = (
            f"the largest efficient size, within {_share(answer.question.overhead)} more data, is "
            f"predicted to be {_size(answer.recommended)}"
        )
    setting = _instruction(answer, basis.tokens_per_example)
    where = f"{where} the sweeps" if basis.sweeps else "by the published laws"
    return f"{setting} To train {run}, {where}, {found}."


def next_ladder(ladder: NextLadder) -> str:
    """What stands before its command."""
    flop = f", or about {ladder.next_flop:.2g} FLOP" if ladder.next_flop else ""
    return (
        f"To measure it, run this ladder with your own trainer in place of train.py. It costs "
        f"{ladder.next_spend:.0%} of the run{flop}. Its interval should span a factor of about "
        f"{ladder.next_interval_factor:.0f}."
    )


@_recommendation.register
def _for_a_ramp(found: FoundRamp, answer: Answer) -> str:
    if found.ramp is None:
        return _recommendation(answer.basis[1], answer)
    rate = "its factors"
    if found.learning_rate:
        rate = f"learning rate {found.learning_rate:.10g} times its factors"
    if found.wins:
        return f"Use this ramp, with {rate}. {measurement(found)}"
    constant = f" {_instruction(answer, found.ramp.tokens_per_example)}" if answer.use else ""
    return f"No ramp is shown to win.{constant} The ramp below had {rate}. {measurement(found)}"


def measurement(found: RampComparison) -> str:
    """What a ramp gave, and what the constant size that does as well takes."""
    assert found.ramp
    is_fresh = isinstance(found, FoundRamp)
    seeds = counted(found.seeds, "fresh seed" if is_fresh else "seed")
    equal, saved = found.constant, found.steps_saved
    if found.steps is None:
        return f"Of {seeds}, not all got to the end: a run diverged, or fell short."
    if found.learning_rate and not is_fresh:
        seeds += f" at learning rate {found.learning_rate:.10g}"
    gave = (
        f"Over {seeds} it takes {found.steps:,.0f} steps on {found.examples:,.0f} examples, "
        f"to {found.loss:.5g}."
    )
    if late := [x for step, x in found.ramp.by_step.items() if step >= found.steps]:
        gave += f" That is before its stage at {late[0].examples:,} examples begins."
    if equal is None:
        return f"{gave} A comparison needs two constant sizes that ended well."
    size = number(equal.batch_size)
    which = {
        None: f"The constant size that gives the same loss on the same data, about {size},",
        "lower": f"No constant size does as well on that data. The best, {size},",
        "upper": f"The nearest to it on that data is the largest constant size. That, {size},",
    }[saved.edge]
    verdict = "is slower, and saves" if (saved.value or 0) < 0 else "saves"
    text = f"{gave} {which} takes {equal.steps:,.0f} steps, so the ramp {verdict} {_saving(found)}."
    # The answer of `find_ramp` starts with this.
    is_unproven = saved.interval and not found.wins and not is_fresh
    return f"{text} It is not shown to win." if is_unproven else text


def _saving(found: RampComparison) -> str:
    """The share of the steps saved, with its interval."""
    saved = found.steps_saved
    share = f"at most {saved.value:z.0%}" if saved.edge == "upper" else f"{saved.value:z.0%}"
    if found.needs_larger:
        return f"{share} (an interval needs larger constant sizes)"
    if not saved.interval:
        return f"{share} (one seed gives no interval)"
    low, high = saved.interval
    return f"{share} ({INTERVAL} {low:z.0%} to {high:z.0%})"


@functools.singledispatch
def _verdict(basis: Any, answer: Answer) -> str:
    """The grounds for an answer, as far as this part of its basis gives any."""
    return ""


@_verdict.register
def _of_forms(basis: StepsFit, answer: Answer) -> str:
    if not basis.forms:
        reached = sum(point.steps is not None for point in answer.points)
        return (
            f"No form is fitted: that takes {forms.FEWEST_SIZES} batch sizes that reached the "
            f"target, and {reached} did."
        )
    averaged = "recommended and b_star rest on no one form: they average over all, with misfit."
    if basis.chosen:
        return f"The {basis.chosen.name} form has the lowest AIC. {averaged}"
    best = min(basis.forms, key=lambda form: form.score)
    limit = f"{forms.WORST_RESIDUAL:g}"
    if best.residual <= forms.WORST_RESIDUAL:
        limit = f"{forms.WORST_SYSTEMATIC_RESIDUAL:g} and more than the seeds explain"
    return (
        f"No form fits: the best by AIC, {best.name}, has a residual of {best.residual:.2f}, "
        f"above {limit}. {averaged}"
    )


@_verdict.register
def _of_losses(basis: LossFit, answer: Answer) -> str:
    parts = []
    if basis.limit is not None:
        how = "a shorter run" if basis.priced_by == "run" else "the curve through the other budgets"
        parts.append(
            f"The loss allowed is {basis.limit:.5g}: by {how}, the loss of the best size on "
            f"1/{1 + answer.question.overhead:g} of the budget."
        )
    if basis.noise is not None:
        how = "its seeds" if basis.has_repeats else "the scatter between sizes"
        how += "" if basis.limit is None else " and what is usual"
        parts.append(
            f"Near the best size a run's loss varies by {basis.noise:.2g}, going by {how}."
        )
    return " ".join(parts)


@_verdict.register
def _of_a_pilot(basis: PilotFit, answer: Answer) -> str:
    steps, branches = (
        counted(basis.pilot_steps, "step"),
        counted(len(basis.branches), "branch", "es"),
    )
    return f"The pilot took {steps} at b = {basis.pilot_batch or '?'}, and had {branches}."


@_verdict.register
def _of_a_ramp(found: FoundRamp, answer: Answer) -> str:
    if found.examples_used is None or found.examples_to_measure is None:
        return ""
    finding = found.examples_used - found.examples_to_measure
    return f"Finding took {finding:,} examples, and measuring {found.examples_to_measure:,}."


@_verdict.register
def _of_a_law(basis: LawFit, answer: Answer) -> str:
    """Whether the shape of Theorem 3.1 earns its place among the law's forms."""
    if basis.law is None:
        return ""
    best = basis.law.forms[0]
    theorem = next(form for form in basis.law.forms if form.name == "theorem")
    shape = f"The shape of Theorem 3.1, {theorem.formula},"
    if theorem.weight >= _EARNS_ITS_PLACE:
        though = "" if theorem is best else f", though {best.formula} fits better"
        return f"{shape} earns its place, with {theorem.weight:.0%} of the weight{though}."
    return (
        f"{shape} does not earn its place: it has {theorem.weight:.0%} of the weight, and "
        f"{best.formula} fits better."
    )


def anchors(answer: Answer) -> dict[str, float]:
    """The value of each variable of a law at its prediction."""
    parameters, data, unit = answer.scale or (None, None, "")
    size = answer.use and answer.use["batch_size"]
    found = {"parameters": parameters, unit: data, "batch_size": size}
    return {name: float(value) for name, value in found.items() if value}


def formula(answer: Answer) -> str:
    """The headline's law, written so that it passes through the prediction."""
    name, exponents = next(iter(answer.law.exponents.items()))
    at = anchors(answer)
    factors = (f"({key} / {amount(at[key])})^{x.value:z.2f}" for key, x in exponents.items())
    return f"{name} = {' × '.join([number(answer.estimates[name].value), *factors])}"


def backtest_sentence(answer: Answer) -> str:
    """What was held out from a law, and the regret."""
    tested, has_losses = answer.backtest, answer.sweeps[0].has_final_losses
    if not tested.sweeps:
        return "There is no backtest, which takes two scales."
    parts = [
        f"Backtest: the law was fitted again without {counted(len(tested.sweeps), 'sweep')} of the "
        "largest scale."
    ]
    if not tested.has_trend:
        parts.append("With no trend left, it took the published exponent.")
    if tested.regret is None and has_losses and not answer.b_star.value:
        parts.append("There is no b⋆, and so no regret.")
    elif tested.regret is None:
        parts.append("The regret is unknown, since no sizes were run around that prediction.")
    else:
        what = "examples at the predicted size beyond those allowed"
        what = "loss at the predicted b⋆ over the least" if has_losses else what
        parts.append(f"The mean regret, or {what}, was {tested.regret:.2%}.")
        parts += [] if has_losses else ["A size that is too small has none."]
        if missing := sum(sweep.regret is None for sweep in tested.sweeps):
            parts.append(f"That leaves out {missing}, whose prediction lay outside the sizes run.")
    return " ".join(parts)
