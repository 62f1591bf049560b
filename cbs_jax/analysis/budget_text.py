"""The answers for fixed budgets, in words and as plain text."""

from collections.abc import Iterator, Sequence

from cbs_jax.analysis.budget_results import BudgetGroup
from cbs_jax.analysis.headline import instruction, no_setting, with_interval
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.text import answer_table, number, paragraph, table
from cbs_jax.text import encodable, printable

NO_LOSS = "No size has a final loss: its runs diverged, or have not ended."


def definitions(overhead: float) -> dict[str, str]:
    """What each named answer means."""
    return {
        "recommended": f"largest size as good as the best one on 1/{1 + overhead:g} of the data",
        "recommended_measured": "the same, among the sizes run",
        "b_star": "the cheapest size, where the final loss is least",
        "b_star_measured": "the same, among the sizes run",
    }


def recommend(group: BudgetGroup, source: str | None, question: Question) -> str:
    """`source` says whether the limit is from a shorter "run", from a "curve", or is unknown."""
    if group.b_star.value is None:
        return "Only one batch size has a final loss; add some to compare."
    use, limit, cheapest = group.use, group.recommended, round(group.b_star.value)
    buys = f"the cheapest size is b⋆ = {cheapest}, where the loss is least"
    if use and limit.value and use["batch_size"] > cheapest:
        buys = (
            f"it takes {1 - cheapest / use['batch_size']:.0%} fewer steps than the cheapest size, "
            f"b⋆ = {cheapest}, where the loss is least"
        )
    if source is None:
        bound = (
            "What a larger size costs in data is unknown without a second budget, or a run of the "
            f"best size on 1/{1 + question.overhead:g} of this one."
        )
    elif limit.value is None:
        bound = (
            "Less data did no worse, so no size can be priced in data; add seeds, or check "
            "whether the model overfits or has converged."
        )
    else:
        size = f"at least {number(limit.value)}" if limit.edge == "upper" else with_interval(limit)
        bound = f"The limit, at {question.share} more data for that loss, is {size}."
    tokens = group.setting.tokens_per_example
    setting = (
        instruction(use, tokens, is_held=question.is_rate_held)
        if use
        else no_setting(question, limit)
    )
    return f"{setting} To train on {group.setting.budget_text}, {buys}. {bound}"


def verdict(group: BudgetGroup, source: str | None, from_seeds: bool, overhead: float) -> str:
    """Where the limit and the noise come from."""
    parts = []
    if group.limit is not None:
        how = "a shorter run" if source == "run" else "the curve through the other budgets"
        parts.append(
            f"The loss allowed is {group.limit:.5g}: by {how}, the loss of the best size on "
            f"1/{1 + overhead:g} of the budget."
        )
    if group.noise is not None:
        how = "its seeds" if from_seeds else "the scatter between sizes"
        prior = " and what is usual" * (group.limit is not None)
        parts.append(
            f"Near the best size a run's loss varies by {group.noise:.2g}, going by {how}{prior}."
        )
    return " ".join(parts)


def describe(groups: Sequence[BudgetGroup], overhead: float) -> str:
    """Each group's losses, and every answer."""
    lines = [line for group in groups for line in _group(group, definitions(overhead))]
    return encodable("\n".join(lines).rstrip())


def columns(group: BudgetGroup) -> dict[str, list[int | float | None]]:
    """The table of final losses, without the columns that are unknown."""
    points, tokens = group.points, group.setting.tokens_per_example
    found: dict[str, list[int | float | None]] = {
        "batch size": [x.batch_size for x in points],
        "in tokens": [tokens and tokens * x.batch_size for x in points],
        "steps": [x.steps for x in points],
        "rate": [x.learning_rate for x in points],
        "runs": [x.runs for x in points],
    }
    return {name: column for name, column in found.items() if any(column)} | {
        "final loss": [x.final_loss for x in points],
        "above least": [x.above_least for x in points],
    }


def loss_table(group: BudgetGroup) -> Iterator[str]:
    """The group's label, and the lines of its table of final losses."""

    def shown(name: str, value: float | None) -> str:
        if value is None:
            return "diverged" if name == "final loss" else "-"
        digits = {"final loss": "#.5g", "above least": ".2g"}.get(name, ".3g")
        return f"{value:,}" if isinstance(value, int) else f"{value:{digits}}"

    cells = {name: [shown(name, x) for x in column] for name, column in columns(group).items()}
    yield printable(group.label)
    yield from table(list(cells), list(zip(*cells.values(), strict=True)), ">" * len(cells))


def _group(group: BudgetGroup, meaning: dict[str, str]) -> Iterator[str]:
    yield from loss_table(group)
    yield from answer_table(group.answers, meaning)
    yield from (paragraph(group.verdict), "") if group.verdict else ()
