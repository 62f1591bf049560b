"""CSV and its relatives, as spreadsheets and people save them."""

import csv
import io
from collections.abc import Collection

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs import names, numerals
from cbs_jax.logs.table import TEXT, Table

_DELIMITERS = "\t", ";", ",", "|", " "
_LINES_TO_SEARCH = 50
_SUMMARIES = "total", "totals", "grandtotal", "sum", "mean", "average", "avg", "median"
_RULE = "[ \t\xa0\\-:=`\x1a]*"


def read_delimited(text: str, source: str, given_names: Collection[str] = ()) -> Table:
    """The table under the header, which may lie below a title."""
    lines = text.split("\n", _LINES_TO_SEARCH)
    mark, start = _find_header(lines[:_LINES_TO_SEARCH], source, given_names)
    header = _split(lines[start], mark)
    # One column more than the header's catches the rows that have too many cells.
    lines[start] += f"{mark}x"
    try:
        frame = pd.read_csv(
            io.BytesIO("\n".join(lines[start:]).encode()),
            sep=mark,
            header=None,
            usecols=range(len(header) + 1),
            dtype=TEXT,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
    except ValueError:
        raise InputError(f"{source}: a quote is never closed; close or remove it") from None
    frame.index += start
    table = Table(source, _without_filler(frame, header), "line", mark)
    if len(extra := (table.frame.pop(len(header)) != "").to_numpy(bool).nonzero()[0]):
        problem = f"{len(header) + 1} cells or more under {len(header)} column names"
        cure = f"put quotes around any value that has {mark!r}"
        if mark == " ":
            cure = "this seems to be a text log, so say how its lines go with --line-pattern"
        raise table.error(f"{problem}; {cure}", extra[0])
    _drop_summaries(table)
    table.is_cut = not text.endswith("\n") and _is_cut(text[-10_000:].split("\n")[1:], mark)
    table.frame.columns = [" ".join(name.lstrip("#").split()) for name in header]
    table.frame = table.frame.loc[:, table.frame.columns != ""]
    return table


def _without_filler(frame: pd.DataFrame, header: list[str]) -> pd.DataFrame:
    """Drops blank rows, rules, comments, and the header wherever it stands."""
    blank, headers = frame, frame
    for column, name in enumerate(header):
        blank = blank[blank[column].str.fullmatch(_RULE)]
        headers = headers[headers[column] == name]
    # A run may be named "#1", so a comment is also too short or has no number of its own.
    marked = frame[frame[0].str.startswith("#")].itertuples()
    comments = [line for line, *row in marked if not (row[-2] and _has_number(row))]
    return frame[~frame.index.isin([*blank.index, *headers.index, *comments])]


def _drop_summaries(table: Table) -> None:
    """Removes a spreadsheet's closing totals, which would pass for a run, and says so."""
    while len(frame := table.frame):
        label = next(filter(None, frame.iloc[-1]), "")
        if names.simplified(label) not in _SUMMARIES or (frame == label).sum().sum() > 1:
            return
        table.notes.append(f"Line {frame.index[-1] + 1} is skipped: {label!r} is no run.")
        table.frame = frame.iloc[:-1]


def _is_cut(lines: list[str], mark: str) -> bool:
    """Whether the last line lacks cells, or digits that matter, beside those before it."""
    *before, last = [_split(line, mark) for line in lines[-4:]] or [[]]
    if not (before and all(before) and _has_number(last)):
        return False
    is_precise = "." in last[-1] and len(last[-1]) > 5 and numerals.is_number(last[-1])
    is_short = not is_precise and len(last[-1]) < max(len(row[-1]) for row in before)
    return len(last) < len(before[-1]) or is_short


def _has_number(row: list[str]) -> bool:
    return any(map(numerals.is_number, row))


def _find_header(top: list[str], source: str, given: Collection[str]) -> tuple[str, int]:
    """The delimiter and line that give the most familiar names above rows of numbers."""
    candidates, simple = [], set(map(names.simplified, given))
    for mark in _DELIMITERS:
        rows = [_split(line, mark) for line in top]
        for index, row in enumerate(rows):
            if len(cells := [cell.strip() for cell in row if cell.strip()]) < 2:
                continue
            below = (x for x in rows[index + 1 :] if x != row and x and not x[0].startswith("#"))
            following = next((x for x in below if any(map(str.isalnum, "".join(x)))), [])
            known = sum(names.is_known(x) or names.simplified(x) in simple for x in cells[:100])
            above_data = len(following) > 1 and _has_number(following)
            # Any sentence splits at spaces, so they are the last resort.
            score = (known > 0 and mark != " ", above_data, known, not _has_number(row))
            candidates.append((score, -index, len(cells) * (mark != " "), mark))
    if not candidates:
        raise InputError(
            f"{source}: found no header of two or more columns in the first {_LINES_TO_SEARCH} "
            "lines; start with a line such as batch_size,steps"
        )
    _, line, _, mark = max(candidates)
    return mark, -line


def _split(line: str, mark: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])
    except csv.Error:
        return []
