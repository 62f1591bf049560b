"""Markdown tables for the records."""

import statistics
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head, *body = (f"| {' | '.join(map(str, line))} |" for line in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])


def ratios(theirs: Sequence[float], ours: Sequence[float]) -> str:
    """The median ratio of times taken in alternating rounds, and their range."""
    each = [a / b for a, b in zip(theirs, ours, strict=True)]
    return f"{statistics.median(each):.2f}× ({min(each):.2f}–{max(each):.2f})"
