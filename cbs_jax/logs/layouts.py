"""Splits a table into curves: a long one by its rows, and a wide one by its columns."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.core.run import Floats
from cbs_jax.errors import InputError
from cbs_jax.logs import names
from cbs_jax.logs.formats.log import LOG_NAME
from cbs_jax.logs.identity import states_a_size
from cbs_jax.logs.names import listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.series import DATE, LoggedCurve
from cbs_jax.logs.table import Table

MAX_RUNS, _MAX_RATES = 20_000, 100
_LABELS = *names.GROUP_ROLES, "hyperparameters", "stopping_rule"
_ANNEALED = (
    "The rate anneals, so the steps to a target depend on how long a run was meant to be. Runs on "
    "equal data are better judged with --last-loss."
)
_EXPORTED = re.compile(r"(?P<run>.+) [-–] (?P<metric>.+?)(?P<twin>__MIN|__MAX)?", re.IGNORECASE)


class Logged(NamedTuple):
    """Curves as they were logged. Each has a row in `runs`."""

    metric: str
    axis: str
    runs: Table
    series: list[LoggedCurve]


def is_wide(table: Table, options: ReadingOptions) -> bool:
    """Whether each run has its own column."""
    if any(_EXPORTED.fullmatch(name) for name in table.names) and not table.find("batch size"):
        return True
    given = options.batch_column, options.run_column, options.loss_column
    return not (any(map(table.own, given)) or any(map(table.find, ("batch size", "run", "loss"))))


def read_wide(table: Table, options: ReadingOptions) -> Logged:
    """Columns are named after runs, or `run - metric` as Weights & Biases exports them."""
    axis, steps = _axis(table, options)
    others = [name for name in table.names if name != axis]
    exported = [match for name in others if (match := _EXPORTED.fullmatch(name))]
    # In "adam - bs64" the dash is part of the run's name.
    if not all(states_a_size(match["metric"]) for match in exported):

        def columns_of(metric: str) -> dict[str, str]:
            return {m["run"]: m[0] for m in exported if m["metric"] == metric and not m["twin"]}

        def varies(metric: str) -> bool:
            return any(
                pd.Series(table.numbers(x)).nunique() > 1 for x in columns_of(metric).values()
            )

        metric = _choose_metric(table, [match["metric"] for match in exported], varies, options)
        columns = columns_of(metric)
        if axis == "Step":
            table.notes.append("W&B's 'Step' counts calls to log, unless the trainer set it.")
        table.used |= {match[0]: "" for match in exported if match["twin"]}
    else:
        twins = {names.simplified(name) + end for name in others for end in ("min", "max")}
        columns = {x: x for x in others if not (names.is_known(x) or names.simplified(x) in twins)}
        metric = "value"
    if not columns:
        raise table.error(f"found no loss among {listed(table.names)}; name it with --loss-column")
    times = np.full(len(table), np.nan)  # A shared column cannot time each run.
    series = [LoggedCurve(steps, table.numbers(name, ""), times) for name in columns.values()]
    for _, values, _ in series:
        table.require(np.isfinite(steps) | np.isnan(values), axis, "give the step")
    table.notes.append(f"Each of {len(columns)} columns is one run's {quoted(metric)}.")
    return Logged(metric, axis, table.holding(pd.DataFrame({"run": list(columns)})), series)


def read_long(table: Table, options: ReadingOptions) -> Logged:
    """Rows that agree in name, batch size, seed and group are one run."""
    axis, steps = _axis(table, options)
    ids = run_numbers(table, options)
    metric, values = _values(table, ids, options)
    table.require(np.isfinite(steps) | np.isnan(values), axis, "give the step")
    if ids.max() >= MAX_RUNS:
        raise table.error(
            f"the rows form {ids.max() + 1:,} runs, and {MAX_RUNS:,} can be read; "
            "check --run-column and --batch-column"
        )
    rows = list(pd.Series(ids).groupby(ids).indices.values())
    if not (rows := [same for same in rows if np.isfinite(values[same]).any()]):
        raise table.error(f"{quoted(metric)} has no values; name another with --loss-column")
    if empty := ids.max() + 1 - len(rows):
        table.notes.append(f"{empty:,} of the runs have no {quoted(metric)}, and are left out.")
    rate_column = table.find("learning rate", table.own(options.lr_column))
    if rate_column:
        rates = table.numbers(rate_column)
        rows = [part for same in rows for part in _split_by_rate(same, rates, steps, table)]
    runs = table.frame.iloc[[same[np.isfinite(values[same]).argmax()] for same in rows]]
    if rate_column:
        runs = runs.assign(**{rate_column: [np.fmax.reduce(rates[same]) for same in rows]})
    whole = LoggedCurve(steps, values, read_times(table, options))
    return Logged(metric, axis, table.holding(runs), list(map(whole.at, rows)))


def run_numbers(table: Table, options: ReadingOptions, *others: str | None) -> np.ndarray:
    """For each row a number, which those share that agree in their settings and `others`."""
    given = table.own(options.run_column)
    runs = [given] if given else [x for x in table.names if names.rank(x, "run") is not None]
    batch = table.find("batch size", table.own(options.batch_column))
    labels = map(table.own, options.by) if options.by else map(table.find, _LABELS)
    keys = [*runs, table.own(LOG_NAME), table.find("seed"), *labels, *others]
    columns = {name: table.text(name).array for name in filter(None, keys)}
    frame = pd.DataFrame(
        columns | {"": table.numbers(batch, counts=True) if batch else np.zeros(len(table))}
    )
    return np.asarray(frame.groupby(list(frame), sort=False, dropna=False).ngroup())


def read_times(table: Table, options: ReadingOptions) -> Floats:
    """Seconds for each row, NaN where unknown. A column that nobody asked for cannot fail."""
    if name := table.find("time", options.time_column):
        try:
            times = table.numbers(name, "seconds")
            return np.where(times > 1000 * DATE, times / 1000, times)  # From milliseconds.
        except InputError:
            if options.time_column is not None:
                raise
            table.notes.append(f"{quoted(name)} does not hold plain seconds, so times are unknown.")
    return np.full(len(table), np.nan)


def _axis(table: Table, options: ReadingOptions) -> tuple[str, Floats]:
    if len(options.steps_column) > 1:
        raise table.error("loss curves have one column of steps; give --steps-column once")
    name = table.named(*options.steps_column) if options.steps_column else table.axis(logged=True)
    if not name:
        raise table.error(
            f"found no steps among {listed(table.names)}; name them with --steps-column"
        )
    steps = table.numbers(name, "steps", counts="epoch" not in name.lower())
    table.require(~(steps < 0), name, "a step cannot be negative")
    return name, steps


def _values(table: Table, ids: np.ndarray, options: ReadingOptions) -> tuple[str, Floats]:
    """The metric's name, and its values, with NaN in the rows that are about something else."""
    tag_column, value_column = table.find("metric"), table.own("value")
    if tag_column and value_column:
        tags, values = (
            table.labels(tag_column, "the metric's name"),
            table.numbers(value_column, "its value"),
        )
        metrics = tags.unique().tolist()
    else:
        metrics = [
            x for x in table.names if not names.is_known(x) or names.rank(x, "loss") is not None
        ]
        losses = [x for x in metrics if names.is_loss(x) or names.rank(x, "loss") is not None]
        if not (losses or options.loss_column):
            raise table.error(f"found no loss among {listed(metrics)}; name one with --loss-column")
        metrics = [table.named(options.loss_column)] if options.loss_column else losses

    def values_of(metric: str) -> Floats:
        if tag_column and value_column:
            return np.where((tags == metric).to_numpy(bool), values, np.nan)
        return table.numbers(metric)

    def varies(metric: str) -> bool:
        return bool(pd.Series(values_of(metric)).groupby(ids).nunique().max() > 1)

    metric = _choose_metric(table, metrics, varies, options)
    table.used |= {metric: "loss"} if metric in table.names else {}
    return metric, values_of(metric)


def _choose_metric(
    table: Table, metrics: Sequence[str], varies: Callable[[str], bool], options: ReadingOptions
) -> str:
    """The one that the user names, or else the likeliest loss that is a curve and not a summary."""
    metrics = [name for name in dict.fromkeys(metrics) if names.rank(name, "steps") is None]
    losses = [name for name in metrics if names.rank(name, "loss") is not None]
    if options.loss_column is not None:
        best = names.meant(options.loss_column, metrics)
    else:
        curves = list(filter(varies, losses)) if losses[1:] else losses
        best = names.best(curves or losses, "loss") or metrics
    if len(best) != 1:
        raise table.error(f"the metrics are {listed(best or metrics)}; name one with --loss-column")
    return best[0]


def _split_by_rate(
    rows: np.ndarray, rates: Floats, steps: Floats, table: Table
) -> list[np.ndarray]:
    """Rates that start at the same step belong to different runs. Others are a schedule."""
    distinct = np.unique(rates[rows][np.isfinite(rates[rows])])
    if 1 < len(distinct) <= min(_MAX_RATES, len(rows) / 2):
        parts = [rows[rates[rows] == rate] for rate in distinct]
        if len({np.fmin.reduce(steps[part]) for part in parts}) < len(parts):
            return parts
    if len(distinct) > 1:
        table.notes.append("The learning rate changes within runs, so its peak is used.")
        if rates[rows][np.isfinite(rates[rows])][-1] < distinct[-1] / 2:
            table.notes.append(_ANNEALED)
    return [rows]
