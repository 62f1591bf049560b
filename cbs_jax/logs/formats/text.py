"""Plain text logs, in which some lines have a step and a loss."""

import re
from pathlib import Path

import pandas as pd

from cbs_jax.logs import names
from cbs_jax.logs.table import Table

_NAME = r"(?:global[ _])?steps?|iter(?:ation)?|epoch|(?:[a-z]+[ _/])?loss"
_NUMBER = r"[-+]?(?:\.?\d(?:[\w.,+-]*\w)?|nan|inf)"
# A name and then its value, as in "iter 800: loss 2.1" or "Epoch [3/10], val_loss=0.4".
_PAIR = re.compile(rf"(?<![\w/])(?<!per )({_NAME})['\"]?[ \t:=\[(]+({_NUMBER})")
_HELD_OUT = re.compile(r"\b(eval|val|valid|validation|test)\b")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def seems_like_log(text: str) -> bool:
    """Whether several of its lines name a loss and what it follows, each with a number."""
    lines = _COLOUR.sub("", text[:100_000] + text[100_000:][-100_000:]).split("\n")
    # A table may have such words in the names of its runs, but then it has a header too.
    rows = (re.split("[,;\t]", line) for line in lines[:9])
    has_header = any(sum(map(names.is_known, row)) > 1 for row in rows)
    return not has_header and len(list(filter(_row, lines))) > 1


def read(text: str, file: Path, pattern: str | None) -> Table:
    """A row for each line that fits. Its columns are the pattern's groups, or the usual names."""
    # Without its end, the last line may stop in the middle of a number.
    *lines, _ = _COLOUR.sub("", text).split("\n")
    matches = (x and x.groupdict() for x in map(re.compile(pattern or "").search, lines))
    rows = {number: x for number, x in enumerate(matches if pattern else map(_row, lines)) if x}
    frame = pd.DataFrame(rows.values(), index=list(rows))
    note = "Each line that names a step and a loss is a row; --line-pattern can say otherwise."
    if not rows:
        note = f"No line of {file} has a step and a loss."
    return Table(
        str(file), frame, "line", is_of_curves=True, notes=[note] * (not (rows and pattern))
    )


def _row(line: str) -> dict[str, str] | None:
    row: dict[str, str] = {}
    for name, value in _PAIR.findall(line := line.lower()):
        # In "[eval] step 5 loss 2", the loss is not the one of the other lines.
        if name == "loss" and _HELD_OUT.search(line.partition("loss")[0]):
            name = "val loss"
        row.setdefault(name if name.endswith(("loss", "epoch")) else "step", value)
    return row if 0 < len(row.keys() & {"step", "epoch"}) < len(row) else None
