"""A table of runs at several scales, as a sweep for each model and budget or target."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from cbs_jax.analysis.laws.sweeps import FEWEST_SIZES
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import MAX_SWEEPS, Sweep
from cbs_jax.logs import callback, final_losses, names, numerals
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.reading import read_budgets, read_targets
from cbs_jax.logs.settings import read_lengths
from cbs_jax.logs.sources import load_table
from cbs_jax.logs.steps import speaks_of_a_target
from cbs_jax.logs.table import Table

# The usual name of each column that a user can name, with its role.
_COLUMNS = {"tokens": "budget", "examples": "budget", "final_loss": "final loss"}
# In a ragged sweep, some values may have been run at only a size or two.
_MOST = 0.75


def read_across_scales(source: Any, **given: Any) -> Evidence:
    """Reads a source as `read_logs` does, with the keywords that name a scale's columns too."""
    named = {name: given.pop(f"{name}_column", None) for name in ("parameters", *_COLUMNS)}
    options = ReadingOptions(**given)
    if reported := callback.read(source, options, across_scales=True):
        return reported
    table = load_table(source, options)
    if table.is_of_curves and named["final_loss"]:
        options.loss_column, options.last_loss = named.pop("final_loss"), True
    if table.is_of_curves and options.target is None:
        options.last_loss = True  # The only reading that needs nothing more.
    if column := named.pop("parameters"):
        table.given["parameters"] = column
    _give_usual_names(table, named)
    about = table.or_recorded("parameters")
    parameters = _filled(about, about.choose("parameters", "--parameters-column"), "parameters")
    if not options.last_loss:
        _check_unread_columns(table, options)
    runs = _without_model_names(table, parameters, options)
    if options.last_loss or final_losses.holds_final_losses(table, options):
        sweeps = list(_of_budgets(runs, parameters, options))
    else:
        _check_unequal_data(table, options)
        is_named = bool(named["tokens"] or named["examples"])
        sweeps = list(_of_steps(runs, parameters, options, is_named))
    return Evidence.of_sweeps(sweeps, table.account())


def _of_budgets(table: Table, parameters: Floats, options: ReadingOptions) -> Iterator[Sweep]:
    """Yields the sweeps of runs on fixed budgets."""
    for (count,), part in _parts(table, parameters):
        for sweep in read_budgets(part, options):
            if sweep.objective == FixedData():
                raise table.error(
                    "nothing says how much data each run had; add a column of tokens or examples, "
                    "or name it with --tokens-column or --examples-column"
                )
            yield dataclasses.replace(sweep, parameters=count or None)


def _of_steps(
    table: Table, parameters: Floats, options: ReadingOptions, data_is_named: bool
) -> Iterator[Sweep]:
    """Yields the sweeps of a table of steps or of curves, with any data that a column states."""
    lengths = np.nan_to_num(read_lengths(table, options))
    places, targets = np.zeros(len(table)), [""]
    if name := table.find("target"):
        places, targets = table.labels(name, "target").factorize()
    column, found = _stated_data(table, options, data_is_named), []
    keys = parameters, _filled(table, column, "budget"), lengths, places
    for (count, budget, length, place), part in _parts(table, *keys):
        scale: dict[str, Any] = {"parameters": count or None, "tokens_per_example": length or None}
        if targets[place] and options.target is None:
            scale["objective"] = Target(numerals.parse(numerals.tidy(targets[place]), "."))
        found += [(dataclasses.replace(x, **scale), budget) for x in read_targets(part, options)]
    # Where several targets share it, the column is only a cap or the size of the data set.
    counts = collections.Counter((x.name, x.parameters, budget) for x, budget in found)
    capped = {key[0] for key, count in counts.items() if count > 1}
    if data_is_named and (capped or not column):
        raise table.error(
            "the named column of data does not give each sweep one value of its own; drop the "
            "flag, and a sweep's data is the least with which any size reached its target"
        )
    for sweep, budget in found:
        if not column or sweep.name in capped:
            whose = f" for {sweep.name}" if column and sweep.name else ""
            table.notes.append(
                f"A sweep's data{whose} is the least with which any size reached its target."
            )
            yield sweep
        elif final_losses.is_in_tokens(column):
            yield dataclasses.replace(sweep, stated_data=(budget, "tokens"))
        elif sweep.tokens_per_example:
            tokens = budget * sweep.tokens_per_example
            yield dataclasses.replace(sweep, stated_data=(tokens, "tokens"))
        else:
            yield dataclasses.replace(sweep, stated_data=(budget, "examples"))


def _stated_data(table: Table, options: ReadingOptions, is_named: bool) -> str | None:
    """A column of tokens or examples that is a sweep's own, and not what each run came to."""
    name = final_losses.budget_column(table)
    if not name or name in (table.axis(), *options.steps_column):
        return None
    return name if _is_shared(table, name) and (is_named or options.target is None) else None


def _give_usual_names(table: Table, named: dict[str, str | None]) -> None:
    """Renames the columns that the user names, and drops any others for their roles."""
    if named["tokens"] and named["examples"]:
        raise table.error("give --tokens-column or --examples-column, but not both")
    for usual, given in named.items():
        if given:
            own = table.named(given)
            rivals = names.having(table.names, _COLUMNS[usual])
            kept = table.frame.drop(columns=[name for name in rivals if name != own])
            table.frame = kept.rename(columns={own: usual})
            table.notes.append(f"{names.quoted(own)} is read as the {usual.replace('_', ' ')}.")


def _without_model_names(table: Table, parameters: Floats, options: ReadingOptions) -> Table:
    """Drops a column that has a name for each size of model, which would make each a group."""
    name = table.find("model")
    if name and parameters.any() and name not in map(table.own, options.by):
        sizes = pd.Series(parameters).groupby(table.text(name).to_numpy()).nunique()
        if sizes.max() == 1 < len(sizes) == len(np.unique(parameters)):
            table.notes.append(
                f"The models {names.listed(list(sizes.index))} are taken to be sizes of one "
                "family. If they are not, this law does not hold; leave all but one family out."
            )
            return table.holding(table.frame.drop(columns=name))
    return table


def _filled(table: Table, name: str | None, role: str) -> Floats:
    """A column of counts that every row has, or zeros if there is no such column."""
    if name is None or not table.text(name).ne("").any():
        return np.zeros(len(table))
    counts = table.counts(name, role)
    table.require(np.isfinite(counts), name, "give it for every run")
    return counts


def _parts(table: Table, *keys: Floats) -> Iterator[tuple[tuple[int, ...], Table]]:
    """The rows that agree in all the `keys`, each part after its values of them."""
    values, codes = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
    if len(values) > MAX_SWEEPS:
        raise table.error(
            f"the runs fall into {len(values):,} sweeps, and the limit is {MAX_SWEEPS}; check that "
            "the runs of one sweep have the same parameters and data, or give a part of them"
        )
    for code, key in enumerate(values):
        part = table.holding(table.frame[codes == code])
        part.is_cut = table.is_cut and codes[-1] == code
        yield tuple(map(int, key)), part


def _is_shared(table: Table, name: str) -> bool:
    """Whether a column's values belong to whole sweeps, and not each to one run."""
    if not (batch := table.find("batch size")):
        return False
    sizes = table.text(batch).groupby(table.text(name).to_numpy()).transform("nunique")
    return bool((sizes >= FEWEST_SIZES).mean() >= _MOST)


def _check_unread_columns(table: Table, options: ReadingOptions) -> None:
    """Raises if a column that would be ignored tells one sweep from another."""
    batch = table.find("batch size")
    if options.target is not None or not batch:
        return
    parameters, rate = table.find("parameters"), table.find("learning rate")
    labels = [*map(table.find, ("target", *names.GROUP_ROLES)), *map(table.own, options.by)]
    labels += [x for x in table.names if names.SETTING.match(x) and x not in (batch, rate)]
    sweep = [parameters, final_losses.budget_column(table), *labels]
    run = [*sweep, batch, rate, table.find("seed"), table.find("run")]
    run.append(table.own("shortened_by"))
    given = {*run, *map(table.own, options.steps_column)}

    def varies_within(name: str, columns: list[str | None]) -> bool:
        keys = [table.text(x).to_numpy() for x in columns if x] or [np.zeros(len(table))]
        return bool(table.text(name).groupby(keys).nunique().max() > 1)

    for name in (x for x in table.names if not (names.is_known(x) or x in given)):
        if table.text(name).nunique() == 1 or not _is_shared(table, name):
            continue
        if varies_within(name, run) or not (parameters or varies_within(name, sweep)):
            raise table.error(
                f"the sweeps differ in {names.quoted(name)}; name it with --parameters-column or "
                "--tokens-column if it counts those, rename it target or seed if it is one, "
                "group by it with --by, or else drop it"
            )


def _check_unequal_data(table: Table, options: ReadingOptions) -> None:
    """Raises if a table that is about to be read as steps to a target has fixed budgets."""
    if options.target is not None or options.steps_column or speaks_of_a_target(table):
        return
    budget = table.find("batch size") and final_losses.budget_column(table)
    if budget and _is_shared(table, budget) and final_losses.has_equal_data(table, options):
        raise table.error(
            "the sizes trained on equal data, so they are judged by their final losses; say which "
            f"of {names.listed(table.names)} has those with --final-loss-column, or for curves "
            "give --target"
        )
