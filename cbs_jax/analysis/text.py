"""The evidence behind a fit as plain text, and the numbers, tables and paragraphs it is made of."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from cbs_jax.analysis.results import CONFIDENCE, Estimate, GroupFit
from cbs_jax.text import encodable, printable

_WIDTH = 100


def describe(groups: Sequence[GroupFit], meaning: dict[str, str]) -> str:
    """Each group's points, forms, every answer, and its looser targets."""
    lines = [line for group in groups for line in (printable(group.label), *_group(group, meaning))]
    return encodable("\n".join(lines).rstrip())


def number(value: float | None) -> str:
    """Three significant digits or all the whole ones, and a dash for none."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def span(interval: tuple[float, float | None] | None) -> str:
    """An interval in words."""
    if interval is None:
        return "-"
    low, high = interval
    return f"{number(low)} or more" if high is None else f"{number(low)} to {number(high)}"


def definitions(overhead: float, reference: int) -> dict[str, str]:
    """What each named answer means."""
    share = f"{100 * overhead:g}%"
    return {
        "recommended": f"largest size with N within {share} of the least",
        "recommended_measured": "the same, among the sizes run",
        "b_star": "the cheapest size, where N is least",
        "b_star_measured": "the same, among the sizes run",
        "b_crit": "E_min / S_min (McCandlish et al.)",
        "b_overhead": f"N {share} above that at b = {reference} (Zhang et al.)",
        "fastest": "least wall-clock time, among the sizes run",
    }


def _group(group: GroupFit, meaning: dict[str, str]) -> Iterator[str]:
    interval = f"{CONFIDENCE:.0%} interval"
    yield from _points(group)
    if group.forms:
        rows = [
            [
                form.name,
                form.formula,
                f"{form.residual:.3f}",
                f"+{form.score:.1f}",
                ", ".join(f"{name} = {number(x)}" for name, x in form.parameters.items()),
            ]
            for form in group.forms
        ]
        yield from table(["form", "K(b)", "residual", "AIC", "parameters"], rows, "<<>><")
    yield paragraph(group.verdict)
    yield ""
    yield from answer_table(group.answers, meaning)
    if group.looser_targets:
        rows = [
            [f"{rung.target:g}", *cells(rung.b_star), *cells(rung.recommended)]
            for rung in group.looser_targets
        ]
        yield from table(["target", "b_star", interval, "recommended", interval], rows, ">><><")
    if unseen := [x for x in group.caveats if not group.is_headline or x not in group.doubts]:
        yield from (*(paragraph(caveat, bullet="- ") for caveat in unseen), "")


def answer_table(answers: Mapping[str, Estimate], meaning: Mapping[str, str]) -> Iterator[str]:
    """The lines of a table of the answers that are known, if any is."""
    rows = [
        [name, *cells(x), meaning[name]] for name, x in answers.items() if x.value or x.interval
    ]
    if rows:
        yield from table(["answer", "size", f"{CONFIDENCE:.0%} interval", "meaning"], rows, "<><<")


def _points(group: GroupFit) -> Iterator[str]:
    points = group.points
    least = min((point.examples for point in points if point.examples), default=1)
    columns = {
        "batch size b": [str(p.batch_size) for p in points],
        "reached": [f"{p.reached}/{p.runs}" for p in points],
        "steps K": [f">{number(p.at_least)}" if p.at_least else number(p.steps) for p in points],
        "examples N": [number(p.examples) for p in points],
        "N / least": [f"{p.examples / least:.2f}" if p.examples else "-" for p in points],
    }
    if any(point.seconds for point in points):
        columns["seconds"] = [number(p.seconds) for p in points]
    if group.is_envelope:
        name = "rate" if group.observations[0].rate_varies else "best rate"
        columns[name] = [number(p.steps and p.learning_rate) for p in points]
    yield from table(list(columns), list(zip(*columns.values(), strict=True)), ">" * len(columns))


def cells(estimate: Estimate) -> list[str]:
    """Its value and its interval, in words."""
    edge = " (edge)" if estimate.edge and estimate.value is not None else ""
    return [number(estimate.value), span(estimate.interval) + edge]


def table(header: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> Iterator[str]:
    """Indented lines, then a blank one. `align` has < or > for each column."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = (f"{c:{side}{width}}" for c, side, width in zip(row, align, widths, strict=True))
        yield f"  {'  '.join(cells)}".rstrip()
    yield ""


def paragraph(text: str, bullet: str = "", indent: str = "  ") -> str:
    """`text`, indented and wrapped."""
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=indent + bullet,
        subsequent_indent=indent + " " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
