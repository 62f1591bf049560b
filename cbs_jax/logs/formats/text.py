"""What a trainer printed: Megatron's lines, or any that have a step and a loss."""

import re
from pathlib import Path

import pandas as pd

from cbs_jax.logs import names
from cbs_jax.logs.formats import PLANNED, huggingface, without_second_evaluations
from cbs_jax.logs.table import Table

_NAME = (
    r"(?:global[ _])?(?:steps?|batch[ _]size)|iter(?:ation)?|epoch|consumed.samples"
    r"|(?:[a-z]+ |(?:val|valid|eval)\. |(?:[a-z]+[_/]){1,3})?loss"
)
_SIZE, _WHOLE_SIZE = "batch size", "global batch size"
_NUMBER = r"[-+]?(?:\.?\d(?:[\w.,+-]*\w)?|nan|inf)"
# A name and then its value, as in "iter 800: loss 2.1" or "Epoch [3/10], val_loss=0.4".
_PAIR = re.compile(rf"(?<![\w/])(?<!per )({_NAME})['\"]?[ \t:=\[(]+({_NUMBER})")
_HELD_OUT = re.compile(r"\b(eval|val|valid|validation|test)\b")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ITERATION = re.compile(
    r"iteration +(\d+)/ *(\d+) \|(?=.*(?:time per iteration|consumed samples))(.*)"
)
_VALIDATION = re.compile(
    r"validation \w+ at iteration (\d+)(?: on validation set)? \| lm.loss(?: value)?: (\S+)", re.I
)
_FIELD = re.compile(r"(consumed samples|learning rate|global batch size|lm.loss|\| loss): +(\S+)")


def seems_like_log(text: str) -> bool:
    """Whether several of its lines name a loss and what it follows, each with a number."""
    lines = _COLOUR.sub("", text[:100_000] + text[100_000:][-100_000:]).split("\n")
    # A table may have such words in the names of its runs, but then it has a header too.
    rows = (re.split("[,;\t]", line) for line in lines[:9])
    has_header = any(sum(map(names.is_known, row)) > 1 for row in rows)
    known = huggingface.PRINTED.search, _ITERATION.search, _row
    return not has_header and any(len(list(filter(fits, lines))) > 1 for fits in known)


def read(text: str, file: Path, pattern: str | None) -> Table:
    """A row for each line that fits. Its columns are the pattern's groups, or the usual names."""
    # Without its end, the last line may stop in the middle of a number.
    *lines, _ = (text := _COLOUR.sub("", text)).split("\n")
    if not pattern and huggingface.PRINTED.search(text):
        return huggingface.read_printed(text, file)
    if not pattern and _ITERATION.search(text):
        return _read_megatron(lines, file)
    matches = (x and x.groupdict() for x in map(re.compile(pattern or "").search, lines))
    rows = {number: x for number, x in enumerate(matches if pattern else map(_row, lines)) if x}
    frame = pd.DataFrame(rows.values(), index=list(rows))
    note = "Each line that names a step and a loss is a row; --line-pattern can say otherwise."
    table = Table(str(file), frame, "line", is_of_curves=True, notes=[] if pattern else [note])
    return table if pattern else _of_one_size(table)


def _read_megatron(lines: list[str], file: Path) -> Table:
    """It prints the whole batch on each line, and no loss at all where that is NaN."""
    rows: dict[int, dict[str, str]] = {}
    for number, line in enumerate(lines):
        if found := _ITERATION.search(line):
            fields = {"lm loss" if "loss" in x else x: y for x, y in _FIELD.findall(found[3])}
            rows[number] = {"iteration": found[1], PLANNED: found[2], "lm loss": "nan"} | fields
        elif found := _VALIDATION.search(line):
            rows[number] = {"iteration": found[1], "validation loss": found[2]}
    frame = pd.DataFrame(rows.values(), index=list(rows))
    # After training it evaluates again, on other batches.
    frame = without_second_evaluations(frame, "iteration", "validation loss")
    return _of_one_size(Table(str(file), frame, "line", is_of_curves=True, unit="updates"))


def _of_one_size(table: Table) -> Table:
    """A plain size may be one device's, or a partial batch's. So it can only show a ramp."""
    frame = table.frame
    for name in {_WHOLE_SIZE, _SIZE, PLANNED} & {*frame}:
        frame[name] = frame[name].bfill().ffill()
    for name in filter(frame.__contains__, (_WHOLE_SIZE, _SIZE)):
        sizes = pd.to_numeric(frame[name], errors="coerce")
        if sizes.nunique() > 1 and (name == _WHOLE_SIZE or sizes.is_monotonic_increasing):
            raise table.error(
                f"its {name} changes from {sizes.iloc[0]} to {sizes.iloc[-1]}, as in a ramp; "
                "give runs of one size each"
            )
    return table.holding(frame.drop(columns=_SIZE, errors="ignore"))


def _row(line: str) -> dict[str, str] | None:
    row: dict[str, str] = {}
    for name, value in _PAIR.findall(line := line.lower()):
        # In "[eval] step 5 loss 2", the loss is not the one of the other lines.
        if name == "loss" and _HELD_OUT.search(line.partition("loss")[0]):
            name = "val loss"
        if name.endswith("size"):
            if not _HELD_OUT.search(line.partition(name)[0]):
                row[name.replace("_", " ")] = value
        elif name.startswith("global") and "step" in name:  # An iteration may be within its epoch.
            row["step"] = value
        else:
            row.setdefault(name if name.endswith(("loss", "epoch", "samples")) else "step", value)
    has_loss = any(name.endswith("loss") for name in row)
    return row if has_loss and row.keys() & {"step", "epoch"} else None
