"""Tables from JSON and from values in memory: data frames, mappings, records and arrays."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs import names, numerals
from cbs_jax.logs.table import Table

# No line of JSON can start with one of these.
_COMMENTS = "#", "//", "```"
JSON_START = re.compile(r"\s*(?:(?:#|//|```)[^\n]*\n\s*)*(?:\{(?!')|\[\s*[\[\]{])")
# In a frame NaN means no value, so one that was logged is kept as infinity.
_DECODER = json.JSONDecoder(parse_constant=lambda _: math.inf)


def from_values(data: Any, source: str) -> Table:
    """Any of the shapes in which Python holds a table."""
    return Table(source, _frame(data, source).rename(columns=str).reset_index(drop=True))


def read_json(text: str, source: str) -> Table:
    """The table in a JSON document or in JSON Lines."""
    lines = text.split("\n")
    numbers = [i for i, line in enumerate(lines) if line.strip() and not line.startswith(_COMMENTS)]
    lines = [lines[number] for number in numbers]
    try:
        json.loads(lines[0])
    except (ValueError, RecursionError):
        lines = ["\n".join(lines)]
    if len(lines) == 1:
        document = parsed(lines[0], source, numbers[0])
        if isinstance(document, list) and {type(x) is list and len(x) for x in document} == {3}:
            document = pd.DataFrame(document, columns=["Wall time", "Step", "Value"])
        return from_values(document, source)
    records: list[Any] = []
    with contextlib.suppress(ValueError, RecursionError):
        # One call is several times faster than one a line, which is only needed to place an error.
        records = _DECODER.decode(f"[{','.join(lines)}]")
    is_cut = not text.endswith("\n") and not lines[-1].rstrip().endswith("}")
    if len(records) != len(lines):
        pairs = zip(lines, numbers[: len(numbers) - is_cut], strict=False)
        records = [parsed(line, source, number) for line, number in pairs]
    frame = from_records(records, source).set_axis(numbers[: len(records)])
    note = f"The last line of {source} is cut short, and is left out."
    return Table(source, frame, "line", notes=[note] * is_cut)


def from_records(rows: Sequence[Any], source: str, prefix: str = "") -> pd.DataFrame:
    """A row for each record. A nested record's columns are named as in `config.batch_size`."""
    records = [row if type(row) is dict else _as_dict(row) for row in rows]
    if None in records:
        raise InputError(f"{source}, row {records.index(None) + 1}: give an object with names")
    frame, parts = pd.DataFrame(records), []
    for key, cells in frame.select_dtypes(exclude="number").items():
        if cells.dtype == object and dict in set(map(type, cells)):
            nested = [cell if type(cell) is dict else {} for cell in frame.pop(key)]
            if key == "hyperparameters":
                frame[key] = [json.dumps(cell, default=str) for cell in nested]
            else:
                parts.append(from_records(nested, source, f"{prefix}{key}."))
    return pd.concat([frame.add_prefix(prefix), *parts], axis=1)


def parsed(text: str, source: str, line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        line, problem = line + getattr(error, "lineno", 1), getattr(error, "msg", error)
        raise InputError(f"{source}, line {line}: bad JSON ({problem})") from None


def _frame(data: Any, source: str) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        index = set(data.index.names) - {None}
        return data.reset_index() if index and not index & set(data.columns) else data
    if hasattr(data, "columns"):
        data = {name: data[name] for name in data.columns}
    elif hasattr(data, "__array__") and not hasattr(data, "items"):
        data = np.asarray(data)
        data = {name: data[name] for name in data.dtype.names or ()} or data.tolist()
    if hasattr(data, "items"):
        if all(numerals.is_number(str(key)) for key, _ in data.items()):
            return _from_pairs(data.items())
        columns = {name: _as_list(cells) for name, cells in data.items() if _is_many(cells)}
        if len(lengths := sorted(set(map(len, columns.values()))) or [1]) > 1:
            raise InputError(f"{source}: the columns have {lengths} values; make them equally long")
        return pd.DataFrame(dict(data.items()) | columns, index=range(lengths[0]))

    rows = list(data) if _is_many(data) else [data]
    if not rows or _as_dict(rows[0]) is not None:
        return from_records(rows, source)
    if not all(map(_is_many, rows)):
        raise InputError(
            f"{source}: cannot read {names.quoted(rows[0])} as a table; give a path, a data frame, "
            "named columns, records or (batch_sizes, steps)"
        )
    rows = list(map(_as_list, rows))
    widths = set(map(len, rows))
    # Two pairs could be either: a tuple is (batch_sizes, steps), and a list is of rows.
    if len(rows) == 2 and len(widths) == 1 and (widths != {2} or isinstance(data, tuple)):
        return _from_pairs(zip(*rows, strict=True))
    if widths == {2}:
        return _from_pairs(rows)
    raise InputError(
        f"{source}: columns without names must be batch sizes and as many steps; "
        "name any others, as in {'batch_size': ..., 'steps': ..., 'optimizer': ...}"
    )


def _from_pairs(pairs: Iterable[Sequence[Any]]) -> pd.DataFrame:
    """Each batch size has its steps, or those of several seeds."""
    rows = [(b, k) for b, steps in pairs for k in (_as_list(steps) if _is_many(steps) else [steps])]
    return pd.DataFrame(rows, columns=["batch_size", "steps"])


def _as_dict(row: Any) -> dict[Any, Any] | None:
    if dataclasses.is_dataclass(row):
        return {field.name: getattr(row, field.name) for field in dataclasses.fields(row)}
    return dict(row) if isinstance(row, Mapping) else getattr(row, "_asdict", lambda: None)()


def _is_many(value: Any) -> bool:
    is_single = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_single


def _as_list(cells: Any) -> list[Any]:
    if isinstance(cells, Mapping):  # As from pandas' to_dict().
        return list(cells.values())
    return list(cells.tolist() if hasattr(cells, "tolist") else cells)
