"""A table of runs at several scales, as a sweep for each model and budget or target."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cbs_jax.analysis.laws.extrapolation import check_sweep_count
from cbs_jax.analysis.laws.sweeps import Sweep, sweeps_of_final_losses, sweeps_of_steps
from cbs_jax.analysis.observations import Floats
from cbs_jax.analysis.question import Question
from cbs_jax.logs import final_losses, names
from cbs_jax.logs.options import Options
from cbs_jax.logs.reading import read_observations
from cbs_jax.logs.settings import read_counts
from cbs_jax.logs.sources import load_table
from cbs_jax.logs.table import Table

_SCALE_COLUMNS = {"parameters": "parameters", "tokens": "budget", "examples": "budget"}


def read_sweeps(source: Any, question: Question, **given: Any) -> tuple[list[Sweep], list[str]]:
    """The sweeps, and how they were read. It takes the reading keywords of `extrapolate`."""
    named = {name: given.pop(f"{name}_column", None) for name in _SCALE_COLUMNS}
    options = Options(**given)
    table = _with_usual_names(load_table(source, options), named)
    parameters = _filled(table, table.find("parameters", flag="--parameters-column"), "parameters")
    has_final_losses = final_losses.holds_final_losses(table, options)
    read = _of_final_losses if has_final_losses else _of_steps
    sweeps = list(read(_without_model_names(table, parameters), parameters, options, question))
    return sweeps, table.account()


def _of_final_losses(
    table: Table, parameters: Floats, options: Options, question: Question
) -> Iterator[Sweep]:
    for (count,), part in _parts(table, parameters):
        runs = final_losses.read_final_losses(part, options)
        if not all(run.setting.budget for run in runs):
            raise table.error(
                "nothing says how much data each run had; add a column of tokens or examples, or "
                "name it with --tokens-column or --examples-column"
            )
        yield from sweeps_of_final_losses(runs, count or None, question)


def _of_steps(
    table: Table, parameters: Floats, options: Options, question: Question
) -> Iterator[Sweep]:
    lengths = _filled(table, table.find("tokens an example"), "tokens an example")
    lengths = lengths if lengths.any() else lengths + (options.tokens_per_example or 0)
    targets = np.zeros(len(table))
    if name := table.find("target"):
        targets = table.labels(name, "target").factorize()[0]
    column = _stated_data(table, options)
    parts = list(_parts(table, parameters, _filled(table, column, "budget"), lengths, targets))
    # Where several targets share it, the column is only a cap or the size of the data set.
    if max(collections.Counter(key[:2] for key, _ in parts).values()) > 1:
        column = None
    if column is None:
        table.notes.append("A sweep's data is the least with which any size reached its target.")
    for (count, budget, length, _), part in parts:
        runs, _ = read_observations(part, options)
        for sweep in sweeps_of_steps(runs, count or None, length or None, question):
            if column and final_losses.is_in_tokens(column):
                yield dataclasses.replace(sweep, budget=budget, unit="tokens")
            else:
                yield dataclasses.replace(sweep, budget=budget * (length or 1) if column else None)


def _stated_data(table: Table, options: Options) -> str | None:
    """A column of tokens or examples that is a sweep's own, and not what each run came to."""
    name, batch = final_losses.budget_column(table), table.find("batch size", options.batch_column)
    if not (name and batch) or name in (table.axis(), *options.steps_column):
        return None
    shared = table.text(batch).groupby(table.text(name).to_numpy()).transform("nunique") > 2
    return name if shared.mean() >= 0.75 and options.target is None else None


def _with_usual_names(table: Table, named: dict[str, str | None]) -> Table:
    """Gives the columns that the user names the usual names, which no other column then has."""
    if named["tokens"] and named["examples"]:
        raise table.error("give --tokens-column or --examples-column, but not both")
    for usual, given in named.items():
        if given:
            own = table.named(given)
            rivals = [x for x in table.names if names.rank(x, _SCALE_COLUMNS[usual]) is not None]
            kept = table.frame.drop(columns=[name for name in rivals if name != own])
            table.frame = kept.rename(columns={own: usual})
            table.notes.append(f"{names.quoted(own)} is read as the {usual}.")
    return table


def _without_model_names(table: Table, parameters: Floats) -> Table:
    """A name for each size of model is no label to group by, but one for each family is."""
    name = table.find("model")
    if name and parameters.any():
        sizes = pd.Series(parameters).groupby(table.text(name).to_numpy()).nunique()
        if sizes.max() == 1 and len(sizes) == len(np.unique(parameters)):
            return table.holding(table.frame.drop(columns=name))
    return table


def _filled(table: Table, name: str | None, role: str) -> Floats:
    """A column of counts that every row has, or zeros if there is no such column."""
    if name is None or not table.text(name).ne("").any():
        return np.zeros(len(table))
    counts = read_counts(table, name, role)
    table.require(np.isfinite(counts), name, "give it for every run")
    return counts


def _parts(table: Table, *keys: Floats) -> Iterator[tuple[tuple[int, ...], Table]]:
    """The rows that agree in all the `keys`, each part after its values of them."""
    values, codes = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
    check_sweep_count(len(values))
    for code, key in enumerate(values):
        part = table.holding(table.frame[codes == code])
        yield (
            tuple(map(int, key)),
            dataclasses.replace(part, is_cut=table.is_cut and codes[-1] == code),
        )
