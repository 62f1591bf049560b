"""A table with a row for each finished run, or a column for each seed or optimizer."""

import re
from typing import Any

import numpy as np
import pandas as pd

from cbs_jax.core.objective import Target
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs import axis, names, numerals
from cbs_jax.logs.finished import check_finished
from cbs_jax.logs.groups import Labels, sweeps_to
from cbs_jax.logs.layouts import read_times, run_numbers
from cbs_jax.logs.names import listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.series import DATE
from cbs_jax.logs.settings import RunSettings, as_seed, read_settings
from cbs_jax.logs.table import Table

_REACHED = "reached|converged|success|ok|finished|done|completed|true|yes|y|1"
_CENSORED = "exhausted|stopped|running|not reached|timeout|killed|crashed|failed|censored"
_CENSORED += "|false|no|n|0"
_SEED_COLUMN = re.compile(r"(steps|k)?(seed|run|trial|rep)\d+(steps)?|(steps|k)\d+")
_OPTIMIZER_COLUMN = re.compile(r"(steps)?(sgd|momentum|adam|amsgrad|rmsprop|lion|lamb|muon)\w*")


def read_steps(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps, with a run for each row and column of steps."""
    _turn_upright(table)
    columns, runs = _steps_columns(table, options), read_runs(table, options)
    succeeded, diverged = read_statuses(table)
    times = read_times(table, options) if len(columns) == 1 else np.full(len(table), np.nan)
    seconds = _or_none(times, (times > 0) & (times < DATE))
    rules = _rate_rules(table)
    found: list[tuple[Labels, Run]] = []
    for column in columns:
        steps, is_bound = _steps(table, column)
        _refuse_curves(table, options, steps)
        reached = np.isfinite(steps) & ~is_bound & succeeded
        if (cap := table.find("most steps")) and not table.find("stopping_rule"):
            reached &= ~(steps >= table.numbers(cap, "the most steps") - 1)
        table.require(~reached | (steps > 0), column, "leave it empty if the run never got there")
        unit, taken = axis.unit_of(table, column, options), np.where(reached, steps, np.nan)
        factors = axis.updates_in_one(unit, column, runs, options)
        check_finished(table, options, column, runs.batch_sizes, taken * factors)
        if unit is None and not table.find("stopping_rule"):
            axis.check_guess(column, runs, taken, options)
        statuses = np.select(
            [diverged, reached, np.isfinite(steps)],
            [Status.DIVERGED.code, Status.REACHED.code, Status.EXHAUSTED.code],
            Status.FAILED.code,
        )
        shared: dict[str, Any] = {}
        named: Labels = {}
        if len(columns) > 1 and _SEED_COLUMN.fullmatch(names.simplified(column)):
            shared["seed"] = as_seed(column)
        elif len(columns) > 1:
            named["name"] = column
        updates, by_code = np.nan_to_num(steps * factors).tolist(), list(Status)
        for row, (code, rule) in enumerate(zip(statuses.tolist(), rules, strict=True)):
            outcome = {"status": by_code[code], "steps": updates[row], "seconds": seconds[row]}
            labels = runs.groups[row] | named | ({"lr": rule} if rule else {})
            found.append((labels, runs.run(row, rate_rule=rule or None, **outcome, **shared)))
    return sweeps_to(Target(), found)


def _rate_rules(table: Table) -> list[str]:
    """In a study's own table, the runs of one rule for the rate make one curve."""
    if table.find("stopping_rule") and "rate_rule" in table.names:
        return list(table.text("rate_rule"))
    return [""] * len(table)


def read_runs(table: Table, options: ReadingOptions) -> RunSettings:
    """The settings of a table in which each row is a run."""
    # Merged cells leave the label on the first row alone, and the rest would be pooled.
    for name in () if options.by else filter(None, map(table.find, names.GROUP_ROLES)):
        if (filled := table.text(name).ne("").to_numpy(bool)).any():
            table.require(filled, name, "give every row its label")
    return read_settings(table, options)


def read_statuses(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Which rows reached the target, if they have steps, and which diverged."""
    if not (name := table.find("status")):
        return np.full(len(table), True), np.full(len(table), False)
    words = table.labels(name, "status").str.lower()
    reached, diverged = (words.str.fullmatch(x).to_numpy(bool) for x in (_REACHED, "diverged"))
    known = reached | diverged | words.str.fullmatch(_CENSORED).to_numpy(bool)
    table.require(known, name, "give reached, exhausted, stopped, running or diverged")
    return reached, diverged


def wide_columns(table: Table) -> list[str]:
    """Those for each seed or optimizer, where there is no one column of steps."""
    for kind in () if table.find("steps") else (_SEED_COLUMN, _OPTIMIZER_COLUMN):
        if columns := [name for name in table.names if kind.fullmatch(names.simplified(name))]:
            return columns
    return []


def _or_none(values: Floats, known: np.ndarray) -> list[float | None]:
    return list(np.where(known, values, np.array(None)))


def _turn_upright(table: Table) -> None:
    """Turns a table whose header lists the batch sizes, as papers print them."""
    first, *sizes = table.frame.columns
    if sizes and all(map(numerals.is_number, sizes)) and names.best([first], "batch size"):
        turned = table.frame.iloc[:, 1:].set_axis(table.text(first).tolist()).T
        table.frame, table.place = turned.reset_index(names=first), "row"
        table.notes.append("The header lists the batch sizes, so each row is read as a column.")


def _steps_columns(table: Table, options: ReadingOptions) -> list[str]:
    if columns := list(map(table.named, options.steps_column)) or wide_columns(table):
        return columns
    if name := table.axis():
        return [name]
    if all(map(numerals.is_number, table.names)):
        raise table.error("there is no header; add a first line such as batch_size,steps")
    raise table.error(
        f"found no steps among {listed(table.names)}; name them with --steps-column. Final losses "
        "on equal data need a column of examples, and a text log needs --line-pattern"
    )


def _steps(table: Table, name: str) -> tuple[Floats, np.ndarray]:
    """The steps, and which were written as a bound: >5000."""
    is_bound = np.full(len(table), False)
    if table.cells(name).dtype.kind not in "iuf":
        is_bound = table.text(name).str.match("[>≥]").to_numpy(bool)
        table = table.holding(table.frame.assign(**{name: table.text(name).str.lstrip(">≥=")}))
    steps = table.numbers(name, "steps", counts="epoch" not in name.lower())
    table.require(~(steps < 0), name, "leave it empty if the run never got there")
    return steps, is_bound


def _refuse_curves(table: Table, options: ReadingOptions, steps: Floats) -> None:
    """Read as finished runs, the rows of a curve would give a plausible and wrong answer."""
    others = (table.find(role) for role in ("learning rate", "parameters", "target", "benchmark"))
    top = table.holding(table.frame.iloc[:50_000])
    repeats = pd.Series(steps[: len(top)]).groupby(run_numbers(top, options, *others))
    if not (sizes := repeats.size()[lambda x: x > 1]).size:
        return
    if loss := table.find("loss", options.loss_column):
        raise table.error(
            f"this looks like curves of {quoted(loss)}, so give --target or --last-loss; if each "
            "row is a finished run, add a seed column or rename that column final_loss"
        )
    # Seeds may be sorted, but they do not also differ threefold.
    is_sorted = repeats.is_monotonic_increasing | repeats.is_monotonic_decreasing
    is_curve = (is_sorted & (repeats.max() >= 3 * repeats.min()))[sizes.index]
    if (is_curve & (sizes >= (4 if options.target is None else 2))).mean() > 0.5:
        raise table.error(
            "the steps run on from row to row as in a loss curve; give --target and --loss-column, "
            "or add a seed column if each row is a finished run"
        )
    table.notes.append("Rows with the same batch size, group and rate are taken as seeds.")
