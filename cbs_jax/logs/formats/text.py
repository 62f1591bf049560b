"""Plain text logs, in which some lines have a step and a loss."""

import re
from pathlib import Path

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs.table import Table

_NAME = (
    r"(?:global[ _])?step|iter(?:ation)?|epoch|(?:(?:train|val|valid|eval|test)[a-z]*[ _/])?loss"
)
# A name and then its value, as in "iter 800: loss 2.1" or "Epoch [3/10], val_loss=0.4".
_PAIR = re.compile(
    rf"(?i)(?<![\w/])({_NAME})['\"]?[ \t:=\[(]+([-+]?(?:\.?\d(?:[\w.,+-]*\w)?|nan|inf))"
)


def seems_like_log(text: str) -> bool:
    """Whether several of its lines name a loss and what it follows, each with a number."""
    lines = text[:100_000].split("\n") + text[-100_000:].split("\n") * (len(text) > 100_000)
    # A table may have such words in the names of its runs, but then its header has them alone.
    has_header = re.search(
        r"(?im)^(?!.*\d).*(step|batch|\bbs\b|loss).*[,;\t]", "\n".join(lines[:9])
    )
    return not has_header and sum(len(_PAIR.findall(line)) > 1 for line in lines) > 1


def read(text: str, file: Path, pattern: str | None) -> Table:
    """A row for each line that fits. Its columns are the pattern's groups, or the usual names."""
    *lines, _ = text.split("\n")  # Without its end, a line may stop in the middle of a number.
    if pattern:
        matches = enumerate(map(re.compile(pattern).search, lines))
        rows = {number: match.groupdict() for number, match in matches if match}
    else:
        pairs = enumerate(map(_PAIR.findall, lines))
        rows = {number: {k.lower(): x for k, x in own} for number, own in pairs if len(own) > 1}
    if not rows:
        raise InputError(f"no line of {file} fits --line-pattern {pattern!r}")
    note = "Each line that names a step and a loss is a row; --line-pattern can say otherwise."
    return Table(
        str(file),
        pd.DataFrame(rows.values(), index=list(rows)),
        "line",
        is_of_curves=True,
        notes=[note] * (not pattern),
    )
