"""A prediction, its law and its backtest in words and as rows of tables."""

import math
from collections.abc import Iterator, Sequence

from cbs_jax.analysis.headline import instruction, no_setting, with_interval
from cbs_jax.analysis.laws.backtest import Backtest
from cbs_jax.analysis.laws.results import FormWeight, GroupExtrapolation
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.sweeps import Cell, Scale, Sweep, amount, largest
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import CONFIDENCE, Estimate
from cbs_jax.analysis.text import number, paragraph, span, table
from cbs_jax.text import counted

Rows = list[list[str]]
# A form with a smaller weight than this hardly moves the answers.
_EARNS_ITS_PLACE = 0.1
_VAGUE_RATIO, _USELESS_RATIO, _POOR_ERROR, _MOST_NAMED = 4, 1000, 2, 3
NO_RATE = (
    "The rates follow no power law, and at most sizes none was tried on both sides of the best. "
    "So there is no rate to give, and tuned rates could move the size; fill in the grid of rates."
)


def is_unknown(answer: Estimate) -> bool:
    """Whether its interval is too wide for any size to be drawn from it."""
    low, high = answer.interval or (1, 1)
    return (high or math.inf) > _USELESS_RATIO * low


def recommend(group: GroupExtrapolation, distance: float, question: Question) -> str:
    """The headline, for a prediction that lies a factor of exp(`distance`) from the sweeps."""
    assert group.scale
    limit, use = group.recommended, group.use
    setting = (
        instruction(use, group.tokens_per_example, is_held=question.is_rate_held)
        if use
        else no_setting(question, limit)
    )
    if is_unknown(limit if limit.value else group.b_star):
        setting = "These sweeps cannot tell which size to use."
    where = (
        f"a factor of {math.exp(distance):,.{1 if distance < 2 else 0}f} from"
        if distance > 0.05
        else "among"
    )
    found = f"the limit, at {question.share} more data, is predicted to be {with_interval(limit)}"
    if not limit.value:
        found = f"the cheapest size is predicted to be b⋆ = {with_interval(group.b_star)}"
    return f"{setting} To train {_on(group.scale, group.unit)}, {where} the sweeps, {found}."


def doubts(group: GroupExtrapolation, sweeps: Span) -> Iterator[str]:
    """What a reader has to know before trusting `use`."""
    assert group.backtest
    name = "recommended" if group.recommended.value else "b_star"
    if sweeps.is_confounded:
        yield (
            "Parameters and data changed together in these sweeps, so they cannot be told apart, "
            "and the law holds only along their line."
        )
    if not group.backtest.has_trend:
        yield "Two budgets or two models cannot show whether the law bends; add a third."
    if (error := group.backtest.error(name) or group.backtest.error("b_star") or 0) > _POOR_ERROR:
        yield f"The backtest missed by a factor of {error:.1f}, so the law may not hold."
    low, high = group.answers[name].interval or (1, 1)
    if (ratio := (high or math.inf) / low) > _VAGUE_RATIO:
        yield f"The interval spans a factor of {ratio:,.0f}; add seeds or a larger scale."
    if group.use and group.use["learning_rate"] and not group.learning_rate.value:
        yield (
            "At most sizes no rate was tried on both sides of the best, so the rate only follows "
            "those that were run, and the answer holds for them."
        )
    if group.use and group.use["batch_size"] >= (edge := largest(group.sweeps).unstable_from):
        yield f"In the largest sweep every size from {edge} on diverged, so this one may as well."
    tried = sum(len({run.batch_size for run in sweep.runs}) for sweep in group.sweeps)
    if lost := tried - sum(len({x.batch_size for x in sweep.cells}) for sweep in group.sweeps):
        yield f"At {lost} of the sweeps' {tried} sizes the runs diverged, which no law predicts."


def left_out(sweeps: Sequence[Sweep], cells: Sequence[tuple[int, Cell]], why: str) -> list[str]:
    """A sentence that names the first few of `cells`, each given with the index of its sweep."""
    places = [
        f"b = {cell.batch_size} with {sweeps[index].scale.describe(sweeps[0].unit)}"
        for index, cell in cells[:_MOST_NAMED]
    ]
    more = "; and others" * (len(cells) > _MOST_NAMED)
    sentence = (
        f"The fit leaves out {counted(len(cells), 'result')} {why}: {'; '.join(places)}{more}."
    )
    return [sentence] if cells else []


def verdict(forms: Sequence[FormWeight]) -> str:
    """Whether the shape of Theorem 3.1 earns its place among `forms`, the likeliest first."""
    theorem = next(form for form in forms if form.name == "theorem")
    shape = f"The shape of Theorem 3.1, {theorem.formula},"
    if theorem.weight >= _EARNS_ITS_PLACE:
        best = "" if theorem is forms[0] else f", though {forms[0].formula} fits better"
        return f"{shape} earns its place, with {theorem.weight:.0%} of the weight{best}."
    return (
        f"{shape} does not earn its place: it has {theorem.weight:.0%} of the weight, and "
        f"{forms[0].formula} fits better."
    )


def law_rows(group: GroupExtrapolation) -> Rows:
    """A header, and each answer with its interval and its exponents."""
    exponents = group.law.exponents if group.law else {}
    variables = list(dict.fromkeys(name for own in exponents.values() for name in own))

    def exponent(x: Estimate | None) -> str:
        low, high = x.interval if x and x.interval else (0, 0)
        return f"{x.value:z.2f} ({low:z.2f} to {high:z.2f})" if x else ""

    header = ["answer", "predicted", f"{CONFIDENCE:.0%} interval"]
    rows = [
        [name, number(x.value), span(x.interval), *(exponent(own.get(key)) for key in variables)]
        for name, x in group.answers.items()
        for own in [exponents.get(name, {})]
        if x.value
    ]
    return [header + [f"exponent in {x.replace('_', ' ')}" for x in variables], *rows]


def formula(group: GroupExtrapolation) -> str:
    """The headline's law, written so that it passes through the prediction."""
    assert group.law
    name, exponents = next(iter(group.law.exponents.items()))
    factors = (
        f"({key} / {amount(group.anchors[key])})^{x.value:z.2f}" for key, x in exponents.items()
    )
    return f"{name} = {' × '.join([number(group.answers[name].value), *factors])}"


def backtest_sentence(group: GroupExtrapolation) -> str:
    """What was held out, and the regret."""
    assert group.backtest
    tested, is_final = group.backtest, group.sweeps[0].has_final_losses
    left = "" if tested.has_trend else " With no trend left, it took the published exponent."
    regret = "The regret is unknown, since no sizes were run around that prediction."
    if tested.regret is not None:
        what = "loss at the predicted b⋆ over the least"
        what = what if is_final else "examples at the predicted limit beyond those allowed"
        regret = f"The mean regret, or {what}, was {tested.regret:.2%}."
        regret += "" if is_final else " A limit that is too low has none."
        if missing := sum(sweep.regret is None for sweep in tested.sweeps):
            regret += f" That leaves out {missing}, whose prediction lay outside the sizes run."
    elif is_final and not group.b_star.value:
        regret = "There is no b⋆, and so no regret."
    return (
        f"Backtest: the law was fitted again without {counted(len(tested.sweeps), 'sweep')} "
        f"of the largest scale.{left} {regret}"
    )


def backtest_rows(tested: Backtest, unit: str) -> Rows:
    """A header, and each answer of each sweep that was held out."""
    rows = [["held out", "answer", "predicted", "measured", "error", "regret"]]
    for sweep in tested.sweeps:
        own = [
            [name, number(x.predicted), number(x.measured), f"{x.error:.2f}×"]
            for name, x in sweep.answers.items()
        ]
        first, *others = own or [["-"] * 4]
        regret = "-" if sweep.regret is None else f"{sweep.regret:.2%}"
        rows += [[sweep.scale.describe(unit), *first, regret], *(["", *x, ""] for x in others)]
    return rows


def form_rows(forms: Sequence[FormWeight]) -> Rows:
    rows = [[x.name, x.formula, f"{x.weight:.0%}", f"{x.residual:.2g}"] for x in forms]
    return [["form", "formula", "weight", "median miss"], *rows]


def sweep_rows(group: GroupExtrapolation) -> Rows:
    """A header, and each sweep with what `fit` says of it alone."""
    names = [x for x in group.bands if any(own.fit.answers[x].value for own in group.sweeps)]
    rows = [
        [
            x.scale.describe(x.unit),
            str(len(x.runs)),
            span((x.measured[0].batch_size, x.measured[-1].batch_size)),
            *(number(x.fit.answers[name].value) for name in names),
        ]
        for x in group.sweeps
    ]
    return [["sweep", "runs", "sizes", *(f"its own {name}" for name in names)], *rows]


def evidence(group: GroupExtrapolation) -> Iterator[str]:
    """The lines of the law and the backtest."""
    if group.law and group.backtest:
        yield paragraph(f"The law: {formula(group)}")
        yield from _table(law_rows(group), "<><<<<")
        yield from (paragraph(group.law.verdict), "", paragraph(backtest_sentence(group)))
        yield from _table(backtest_rows(group.backtest, group.unit), "<<>>>>")


def details(group: GroupExtrapolation) -> Iterator[str]:
    """The lines of the sweeps and the forms."""
    if group.law:
        yield from _table(sweep_rows(group), "<><>>>")
        yield from _table(form_rows(group.law.forms), "<<>>")


def _table(rows: Rows, align: str) -> Iterator[str]:
    return table(rows[0], rows[1:], align[: len(rows[0])])


def _on(scale: Scale, unit: str) -> str:
    return scale.describe(unit) if scale.parameters else f"on {scale.describe(unit)}"
