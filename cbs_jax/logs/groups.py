"""The labels that tell a table's groups of runs apart."""

import json
import re
import unicodedata

import pandas as pd

from cbs_jax.analysis.observations import Floats
from cbs_jax.logs import names
from cbs_jax.logs.identity import LABEL, REMAINDER
from cbs_jax.logs.names import GROUP_ROLES, listed, quoted
from cbs_jax.logs.options import Options
from cbs_jax.logs.table import Table

# Settings that say where and how long a run trains, or that follow from its size.
_INCIDENTAL = re.compile(
    r"(?i)seed|fold|batch|accum|device|gpu|worker|dir|path|(?<![a-z])id$|time|date|log|save|resume"
    r"|port$|host|version|project|output|experiment|eval|epochs|max.?(steps|iters)|(run|exp).?name"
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
        if (name := table.find(role)) and (role in GROUP_ROLES or table.text(name).nunique() > 1):
            columns[role] = name
    labels = {label: _read(table, name) for label, name in columns.items()}
    return _with_swept(labels, table, sizes) | _of_a_scan(table, labels.get("optimizer"))


def _with_swept(labels: dict[str, pd.Series], table: Table, sizes: Floats) -> dict[str, pd.Series]:
    """Adds each setting that was tried at several sizes, beside another value of its own."""
    settings = [x for x in table.names if names.SETTING.match(x) and not _INCIDENTAL.search(x)]
    unread = []
    for name in (x for x in (*settings, REMAINDER) if x in table.names and x not in table.used):
        if (cells := table.text(name)).nunique() > 1:
            # A label ("adam") recurs at other sizes, and an ID ("brisk-sun-7") does not.
            recurs = pd.Series(sizes).groupby(cells.to_numpy()).nunique().max() > 1
            has_rival = cells.groupby([sizes, *labels.values()]).nunique().max() > 1
            if recurs and (has_rival or (name == REMAINDER and not labels)):
                labels["name" if name == REMAINDER else name.split(".", 1)[-1]] = _read(table, name)
            elif name != REMAINDER:
                unread.append(name)
    if unread:
        table.notes.append(f"The runs also differ in {listed(unread)}; --by would tell them apart.")
    return labels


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
