"""The labels that tell a table's groups of runs apart, and a sweep for each group."""

import json
import re
import unicodedata
from collections.abc import Iterable
from typing import cast

import pandas as pd

from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.run import Floats, Run
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs import names
from cbs_jax.logs.identity import LABEL, REMAINDER
from cbs_jax.logs.names import GROUP_ROLES, listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

Labels = dict[str, str]
# Settings that say where and how long a run trains, or that follow from its size.
_INCIDENTAL = re.compile(
    r"(?i)seed|accum|batch.?size|max.?(steps|iters)|(run|exp).?name|(?<![a-z])(fold|batch|devices?"
    r"|gpus?|workers|dir|id|time|date|log|logging|save|resume|port|host|version|project|output|eval"
    r"|epochs)(?![a-z])"
)


def read_labels(table: Table, options: ReadingOptions, sizes: Floats) -> dict[str, pd.Series]:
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
    labels: dict[str, pd.Series], table: Table, sizes: Floats, options: ReadingOptions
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


def sweeps_to(target: Target, runs: Iterable[tuple[Labels, Run]]) -> list[Sweep]:
    """A sweep for each set of labels among some runs to a target."""
    groups: dict[frozenset[tuple[str, str]], tuple[Labels, list[Run]]] = {}
    for labels, run in runs:
        groups.setdefault(frozenset(labels.items()), (labels, []))[1].append(run)
    return [
        Sweep(target, own, name_of(labels), labels, rate_varies=own[0].rate_rule is not None)
        for labels, own in groups.values()
    ]


def sweeps_on_budgets(runs: Iterable[tuple[Labels, FixedData, int | None, Run]]) -> list[Sweep]:
    """A sweep for each set of labels and budget. Each run comes with its tokens an example."""
    models: dict[tuple[str, int | None], dict[FixedData, Sweep]] = {}
    for labels, budget, length, run in runs:
        name = name_of(labels, counts_parameters=True)
        sweeps = models.setdefault((name, length), {})
        if budget not in sweeps:
            sweeps[budget] = Sweep(budget, [], name, labels, tokens_per_example=length)
        cast(list[Run], sweeps[budget].runs).append(run)
    return [own[x] for own in models.values() for x in sorted(own, key=lambda x: x.amount or 0)]


def name_of(labels: Labels, *, counts_parameters: bool = False) -> str:
    """A group's labels in words."""
    forms = dict.fromkeys((*GROUP_ROLES, "name"), "{1}")
    if counts_parameters:
        forms["parameters"] = "{1} parameters"
    return ", ".join(forms.get(key, "{0}={1}").format(key, x) for key, x in labels.items())
