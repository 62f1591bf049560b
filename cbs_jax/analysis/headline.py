"""The answer in words: the setting to use, what it is for, and what it buys."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import CONFIDENCE, Estimate
from cbs_jax.analysis.text import number, paragraph, span, table
from cbs_jax.analysis.tradeoff import Doubling, Tradeoff
from cbs_jax.analysis.use import Use
from cbs_jax.text import counted, encodable, printable


class Answer(Protocol):
    """What a group of a fit, of a fixed budget or of a prediction has to show."""

    @property
    def label(self) -> str: ...
    @property
    def use(self) -> Use | None: ...
    @property
    def recommendation(self) -> str: ...
    @property
    def doublings(self) -> tuple[Doubling, ...]: ...
    @property
    def doubts(self) -> list[str]: ...


def instruction(use: Use, tokens_per_example: int | None = None, *, is_held: bool = False) -> str:
    """The sentence that every recommendation with a setting starts with.

    A rate that `is_held` at every size can decide the answer, so this says so.
    """
    size, rate = use["batch_size"], use["learning_rate"]
    tokens = f" ({size * tokens_per_example:,} tokens)" if tokens_per_example else ""
    settings = [f"learning rate {rate:.10g}"] if rate else []
    settings += [f"{name}={value}" for name, value in use["hyperparameters"].items()]
    held = "; the rate was held at every size, and not tuned" if is_held else ""
    if is_held and not rate:
        held = "; the learning rate was held as you set it, and not tuned"
    return f"Use batch size {size}{tokens}{', with ' * bool(settings)}{', '.join(settings)}{held}."


def no_setting(question: Question, limit: Estimate) -> str:
    """The sentence that stands for `instruction` where no practical size is cheap."""
    if not question.multiple_of:
        return "No size is known to be cheap enough; runs near the limit failed, so check those."
    cure = "use fewer devices or a smaller micro-batch, or accept a larger overhead"
    if limit.edge == "upper" and (question.multiple_of or 0) > (limit.value or 0):
        cure = f"run b = {question.multiple_of} to find out"
    return f"No multiple of {question.multiple_of} is known to be cheap enough; {cure}."


def with_interval(estimate: Estimate) -> str:
    interval = f" ({CONFIDENCE:.0%} interval {span(estimate.interval)})" * bool(estimate.interval)
    return number(estimate.value) + interval


def recommend(
    use: Use | None, limit: Estimate, b_star: Estimate, tradeoff: Tradeoff, question: Question
) -> str:
    """The recommendation for a target."""
    cheapest = round(b_star.value or 0)
    size = use["batch_size"] if use else question.multiple_of or cheapest
    subject, extra = "it" if use else f"b = {size}", tradeoff.extra(size)
    steps = float(tradeoff.steps(size))
    saved, against = 1 - steps / tradeoff.steps(cheapest), f"the cheapest size, b⋆ = {cheapest}"
    takes = f"{subject} takes about {counted(round(float(f'{steps:.2g}')), 'step')}"
    if extra == float("inf"):
        buys = f"the cheapest size is b⋆ = {cheapest}"
    elif size == cheapest:
        buys = f"{takes}, and is {against}"
    elif saved >= 0.005:
        buys = f"{takes}, {saved:.0%} fewer than {against}, for {extra:.0%} more examples"
    else:
        buys = f"{takes}, and {extra:.0%} more examples than {against}"
    bound = f"at least {number(limit.value)}" if limit.edge == "upper" else with_interval(limit)
    setting = (
        instruction(use, is_held=question.is_rate_held) if use else no_setting(question, limit)
    )
    return (
        f"{setting} To reach {question.goal}, {buys}. "
        f"The limit, at {question.share} more examples, is {bound}."
    )


def doubling_rows(doublings: Sequence[Doubling]) -> list[list[str]]:
    """A header and a row for each doubling, or nothing if there is none."""

    def row(x: Doubling) -> list[str]:
        cost = f"{x.loss_added:.2g}" if x.examples_added is None else _percent(x.examples_added)
        return [f"{x.batch_size} to {2 * x.batch_size}", _percent(x.steps_saved), cost]

    costs = ["loss" if x.examples_added is None else "examples" for x in doublings[:1]]
    return [*(["doubling", "steps saved", f"{x} added"] for x in costs), *map(row, doublings)]


def summary(answers: Sequence[Answer], notes: Sequence[str] = ()) -> str:
    """Each answer with its doublings and doubts, then the doubts that all share, and the notes."""
    shared = [x for own in answers[:1] for x in own.doubts if all(x in a.doubts for a in answers)]
    lines = [line for answer in answers for line in _lines(answer, shared * bool(answers[1:]))]
    lines += [paragraph(x, indent="") for x in (*shared * bool(answers[1:]), *notes)]
    return encodable("\n".join(lines).rstrip())


def _lines(answer: Answer, shared: Sequence[str]) -> Iterator[str]:
    yield printable(answer.label)
    # The setting stands on a line of its own, which is not wrapped, so that it can be copied.
    setting, _, rest = answer.recommendation.partition(". To ")
    yield from (
        [f"  {printable(setting)}.", paragraph(f"To {rest}")] if rest else [paragraph(setting)]
    )
    yield from (paragraph(x, bullet="- ") for x in answer.doubts if x not in shared)
    yield ""
    if rows := doubling_rows(answer.doublings):
        yield from table(rows[0], rows[1:], "<>>")


def _percent(share: float) -> str:
    return f"{round(100 * share)}%"
