"""One file as text, as a table or as settings, however people and spreadsheets save it."""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from cbs_jax.decoding import decoded
from cbs_jax.errors import InputError
from cbs_jax.logs import names, numerals
from cbs_jax.logs.records import JSON_START, read_json
from cbs_jax.logs.table import TEXT, Table

MAX_BYTES = 200_000_000
SETTINGS_FILE = re.compile(r"(hparams|args|opt|params|config)\.(json|ya?ml)")
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet, zip archive or checkpoint; give a CSV",
    (b"\x1f\x8b", b"\xfd7zXZ", b"BZh9", b"\x28\xb5\x2f\xfd"): "compressed; unpack it first",
    (b"PAR1", b"ARROW1"): "Parquet or Arrow; save it as CSV, or pass its data frame to cbs.fit",
    (b"SQLite format",): "a database, and not MLflow's; export its runs as CSV",
    (b":W&B",): "a run of Weights & Biases; export its chart as CSV",
    (b"\x80\x02", b"\x80\x04", b"\x80\x05", b"\x93NUMPY", b"\x89HDF"): "saved arrays or objects; "
    "load them, and pass the values to cbs.fit",
    (b"%PDF", b"\x89PNG", b"<!DOCTYPE", b"<!doctype", b"<html"): "a page or image; give its data",
}
_DELIMITERS = "\t", ";", ",", "|", " "
_LINES_TO_SEARCH = 50
_SUMMARIES = "total", "totals", "grandtotal", "sum", "mean", "average", "avg", "median"
_RULE = "[ \t\xa0\\-:=`\x1a]*"


def check_size(size: int, source: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{source} is over the limit of {MAX_BYTES // 10**6} MB; "
            "export fewer columns, or every tenth step"
        )


def read_text(file: Path) -> str:
    """The file with plain line ends. One that is not text is refused as what it seems to be."""
    check_size(file.stat().st_size, file)
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    check_size(len(data), file)  # A pipe has no size until it is read.
    for signatures, kind in _OTHER_FORMATS.items():
        if data.startswith(signatures):
            raise InputError(f"{file} seems to be {kind}")
    # Files that were joined keep a byte-order mark each, and pasted text brings invisible spaces.
    text = decoded(data, file).replace("\ufeff", "").replace("\u200b", "")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_table(text: str, file: Path, given_names: Collection[str] = ()) -> Table:
    if not text.strip():
        raise InputError(f"{file} is empty; give a table of batch size and steps, or loss curves")
    if JSON_START.match(text):
        return read_json(text, str(file))
    return _read_delimited(text, str(file), given_names)


def read_curve(file: Path) -> Table:
    """The table in a log that may still be growing."""
    return parse_table(read_text(file), file).whole()


def read_document(file: Path) -> dict[str, Any]:
    """A file of YAML or JSON as flat text values. Tags such as `!!python/object` have no effect."""
    try:
        document = yaml.load(read_text(file).expandtabs(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{file} is not YAML or JSON; mend it, or move it away") from None
    flat = pd.json_normalize([document] if type(document) is dict else [], max_level=3)
    values = {name: cells[0] for name, cells in flat.items()}
    lists = {k: x for k, x in values.items() if type(x) is list and {*map(type, x)} == {str}}
    texts = {name: value for name, value in values.items() if isinstance(value, str)}
    return texts | {name: "".join(f"{x}," for x in value) for name, value in lists.items()}


def settings_beside(folder: Path) -> dict[str, Any]:
    """What the usual files of settings in a run's folder hold."""
    files = sorted(file for file in folder.iterdir() if SETTINGS_FILE.fullmatch(file.name))
    return {name: value for file in files for name, value in read_document(file).items()}


def _read_delimited(text: str, source: str, given_names: Collection[str] = ()) -> Table:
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
