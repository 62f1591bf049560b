"""Refuses tables of sweeps that would give a wrong law, because a column was not recognised."""

import numpy as np
import pandas as pd

from cbs_jax.analysis.laws.sweeps import FEWEST_SIZES
from cbs_jax.logs import final_losses, names
from cbs_jax.logs.finished import speaks_of_a_target
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

# In a ragged sweep, some values may have been run at only a size or two.
_MOST = 0.75


def is_shared(table: Table, name: str, options: ReadingOptions) -> bool:
    """Whether a column's values belong to whole sweeps, and not each to one run."""
    if not (batch := table.find("batch size", options.batch_column)):
        return False
    sizes = table.text(batch).groupby(table.text(name).to_numpy()).transform("nunique")
    return bool((sizes >= FEWEST_SIZES).mean() >= _MOST)


def check_unread_columns(table: Table, options: ReadingOptions) -> None:
    """Raises if a column that would be ignored tells one sweep from another."""
    batch = table.find("batch size", options.batch_column)
    if options.target is not None or not batch:
        return
    parameters, rate = table.find("parameters"), table.find("learning rate", options.lr_column)
    labels = [*map(table.find, ("target", *names.GROUP_ROLES)), *map(table.own, options.by)]
    labels += [x for x in table.names if names.SETTING.match(x) and x not in (batch, rate)]
    sweep = [parameters, final_losses.budget_column(table), *labels]
    run = [*sweep, batch, rate, table.find("seed"), table.find("run", options.run_column)]
    run.append(table.own("shortened_by"))
    given = {*run, *map(table.own, options.steps_column)}

    def varies_within(name: str, columns: list[str | None]) -> bool:
        keys = [table.text(x).to_numpy() for x in columns if x] or [np.zeros(len(table))]
        return bool(table.text(name).groupby(keys).nunique().max() > 1)

    for name in (x for x in table.names if not (names.is_known(x) or x in given)):
        if table.text(name).nunique() == 1 or not is_shared(table, name, options):
            continue
        if varies_within(name, run) or not (parameters or varies_within(name, sweep)):
            raise table.error(
                f"the sweeps differ in {names.quoted(name)}; name it with --parameters-column or "
                "--tokens-column if it counts those, rename it target or seed if it is one, "
                "group by it with --by, or else drop it"
            )


def check_unequal_data(table: Table, options: ReadingOptions) -> None:
    """Raises if a table that is about to be read as steps to a target has fixed budgets."""
    budget, steps = final_losses.budget_column(table), table.find("steps")
    batch = table.find("batch size", options.batch_column)
    has_target = options.target is not None or options.steps_column or speaks_of_a_target(table)
    if has_target or not (budget and batch and is_shared(table, budget, options)):
        return
    if steps:
        totals = pd.Series(table.numbers(batch, counts=True) * table.numbers(steps, counts=True))
        usual = totals.groupby(table.text(budget).to_numpy()).transform("median")
        if ((totals / usual - 1).abs() < 0.01).mean() < _MOST:
            return
    raise table.error(
        "the sizes trained on equal data, so they are judged by their final losses; say which of "
        f"{names.listed(table.names)} has those with --final-loss-column, or for curves give "
        "--target"
    )
