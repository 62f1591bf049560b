"""The labels that tell a table's groups of runs apart."""

import json
import re
import unicodedata

import pandas as pd

from cbs_jax.core.run import Floats
from cbs_jax.logs import names
from cbs_jax.logs.identity import LABEL, REMAINDER
from cbs_jax.logs.names import GROUP_ROLES, listed, quoted
from cbs_jax.logs.options import Options
from cbs_jax.logs.table import Table

# Settings that say where and how long a run trains, or that follow from its size.
_INCIDENTAL = re.compile(
    r"(?i)seed|accum|batch.?size|max.?(steps|iters)|(run|exp).?name|(?<![a-z])(fold|batch|devices?"
    r"|gpus?|workers|dir|id|time|date|log|logging|save|resume|port|host|version|project|output|eval"
    r"|epochs)(?![a-z])"
)


def read_labels(table: Table, options: Options, sizes: Floats) -> dict[str, pd.Series]:
    """The columns that the user names, or else the usual ones and the settings of a sweep."""
    columns = {x.removeprefix(LABEL): x for x in table.names if x.startswith(LABEL)}
    if options.by:
        own = columns | {"name": REMAINDER} if REMAINDER in table.names else columns
        named = (name if name in own else table.named(name) for name in options.by)
        rate = table.find("learning rate", options.lr_column)
        return {name: _read(table, own.get(name, name)) for name in named if name != rate}
    for role in (*GROUP_ROLES, "parameters", "target", "benchmark"):
        if (name := table.find(role)) and (role in GROUP_ROLES or _recurs(table.text(name), sizes)):
            columns[role] = name
    labels = {label: _read(table, name) for label, name in columns.items()}
    return _with_swept(labels, table, sizes, options) | _of_a_scan(table, labels.get("optimizer"))


def _with_swept(
    labels: dict[str, pd.Series], table: Table, sizes: Floats, options: Options
) -> dict[str, pd.Series]:
    """Adds each setting that was tried at several sizes, beside another value of its own."""
    unread = []
    for name in (x for x in table.names if x not in table.used and not _INCIDENTAL.search(x)):
        is_setting = name == REMAINDER or names.SETTING.match(name)
        if is_setting or (options.runs is not None and not names.is_known(name)):
            recurs = _recurs(cells := table.text(name), sizes)
            has_rival = recurs and cells.groupby([sizes, *labels.values()]).nunique().max() > 1
            is_only_sign = name == REMAINDER and not labels and table.settings is None
            if is_setting and (has_rival or (recurs and is_only_sign)):
                labels["name" if name == REMAINDER else name.split(".", 1)[-1]] = _read(table, name)
            elif has_rival or (names.SETTING.match(name) and cells.nunique() > 1):
                unread.append(name)
    if unread:
        table.notes.append(f"The runs also differ in {listed(unread)}; --by would tell them apart.")
    return labels


def _recurs(cells: pd.Series, sizes: Floats) -> bool:
    """A label ("adam") differs between runs and recurs at other sizes. An ID does not recur."""
    counts = pd.Series(sizes).groupby(cells.to_numpy()).nunique()
    return len(counts) > 1 and bool(counts.max() > 1)


def _read(table: Table, name: str) -> pd.Series:
    """A column of labels, in which `adam` and `Adam` are one."""
    cells, first = table.labels(name, "group"), dict[str, str]()
    for cell in cells.unique():
        kept = first.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        if cell != kept:
            table.notes.append(f"The label {quoted(cell)} is taken to be {quoted(kept)}.")
            cells = cells.replace(cell, kept)
    return cells


def _of_a_scan(table: Table, optimizers: pd.Series | None) -> dict[str, pd.Series]:
    """The settings in a scan's runs.csv that differ between runs of one optimizer."""
    found = {}
    if name := table.find("stopping_rule"):
        found["stopping_rule"] = table.labels(name, "group")
    if name := table.find("hyperparameters"):
        texts = table.labels(name, "group")
        parsed = pd.DataFrame(list(map(_hyperparameters, texts)), texts.index).fillna("")
        found |= {key: x for key, x in parsed.items() if names.rank(key, "learning rate") is None}
    keys = [0] * len(table) if optimizers is None else optimizers.to_numpy()
    return {key: x.where(x.groupby(keys).transform("nunique") > 1, "") for key, x in found.items()}


def _hyperparameters(text: str) -> dict[str, str]:
    try:
        return {key: str(value) for key, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError):
        return {"hyperparameters": text}
