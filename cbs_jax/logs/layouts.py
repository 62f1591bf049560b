"""Splits a table into runs and metrics: a long one by its rows, and a wide one by its columns."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.core.run import Floats
from cbs_jax.errors import InputError
from cbs_jax.logs import names
from cbs_jax.logs.names import listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.series import DATE, LoggedCurve
from cbs_jax.logs.settings import run_numbers
from cbs_jax.logs.table import Table

# The column that says of each run whether its rate changes.
SCHEDULED = "has a schedule"
MAX_RUNS, _MAX_RATES = 20_000, 100
_ANNEALED = (
    "The rate anneals, so the steps to a target depend on how long a run was meant to be. Runs on "
    "equal data are better judged with --last-loss."
)
_EXPORTED = re.compile(r"(?P<run>.+) [-–] (?P<metric>.+?)(?P<twin>__MIN|__MAX)?", re.IGNORECASE)


class Layout(NamedTuple):
    """The runs of a table, which have a row each in `runs`, and their curves of any metric."""

    axis: str
    runs: Table
    metrics: list[str]
    curves_of: Callable[[str], list[LoggedCurve]]

    @property
    def called(self) -> list[str]:
        """What to call each run in a message."""
        if column := self.runs.find("run"):
            return list(map(quoted, self.runs.labels(column, "run name")))
        if column := self.runs.find("batch size"):
            return [f"batch size {size}" for size in self.runs.text(column)]
        return ["the run"] * len(self.runs)

    def at(self, rows: list[int]) -> "Layout":
        """Some of its runs."""
        return self._replace(
            runs=self.runs.holding(self.runs.frame.iloc[rows]),
            curves_of=lambda metric: list(map(self.curves_of(metric).__getitem__, rows)),
        )


def is_wide(table: Table, options: ReadingOptions) -> bool:
    """Whether each run has its own column."""
    if any(_EXPORTED.fullmatch(name) for name in table.names) and not table.find("batch size"):
        return True
    has_usual_column = any(map(table.find, ("batch size", "run", "loss")))
    return not (has_usual_column or table.own(options.loss_column))


def read_wide(table: Table, options: ReadingOptions) -> Layout:
    """Columns are named after runs, or `run - metric` as Weights & Biases exports them."""
    axis, steps = _axis(table, options)
    others = [name for name in table.names if name != axis]
    exported = [match for name in others if (match := _EXPORTED.fullmatch(name))]
    # In "adam - bs64" the dash is part of the run's name.
    if not all(names.states_a_size(match["metric"]) for match in exported):
        columns = {(x["run"], x["metric"]): x[0] for x in exported if not x["twin"]}
        if axis == "Step":
            table.notes.append("W&B's 'Step' counts calls to log, unless the trainer set it.")
        table.used |= {match[0]: "" for match in exported if match["twin"]}
    else:
        twins = {names.simplified(name) + end for name in others for end in ("min", "max")}
        own = (x for x in others if not (names.is_known(x) or names.simplified(x) in twins))
        columns = {(name, "value"): name for name in own}
    if not columns:
        raise table.error(f"found no loss among {listed(table.names)}; name it with --loss-column")
    runs, metrics = (list(dict.fromkeys(x)) for x in zip(*columns, strict=True))
    gaps = np.full(len(table), np.nan)  # A shared column cannot time each run.

    def curves_of(metric: str) -> list[LoggedCurve]:
        own = [columns.get((run, metric)) for run in runs]
        table.used |= dict.fromkeys(filter(None, own), "")
        values = [table.losses(name) if name else gaps for name in own]
        # Without any empty cell, NaN may be how this file pads its shorter runs.
        has_gaps = any(np.isnan(x).any() for x in values)
        if not has_gaps and 2 * sum(np.isinf(x[-1]) for x in values) > len(values):
            values = [np.where(np.isinf(x), np.nan, x) for x in values]
        for x in values:
            table.require(np.isfinite(steps) | ~np.isfinite(x), axis, "give the step")
        curves = (LoggedCurve(steps, x, gaps, np.fmax.reduce(steps)) for x in values)
        return [curve.without_fillers(metric) for curve in curves]

    table.notes.append(f"Each of {len(runs)} runs has its own columns.")
    about = table.holding(pd.DataFrame({"run": runs}))
    return Layout(axis, about, metrics, functools.cache(curves_of))


def read_long(table: Table, options: ReadingOptions) -> Layout:
    """Rows that agree in name, batch size, seed and group are one run."""
    axis, steps = _axis(table, options)
    ids, times = run_numbers(table, options), read_times(table)
    if ids.max() >= MAX_RUNS:
        raise table.error(
            f"the rows form {ids.max() + 1:,} runs, and {MAX_RUNS:,} can be read; "
            "check --run-column and --batch-column"
        )
    rows = list(pd.Series(ids).groupby(ids).indices.values())
    peaks: dict[str, Any] = {}
    if name := table.find("learning rate"):
        rates = table.numbers(name)
        rows = [part for same in rows for part in _split_by_rate(same, rates, steps)]
        schedules = [rates[same][np.isfinite(rates[same])] for same in rows]
        peaks = {name: _peaks(schedules), SCHEDULED: [float((x != x[:1]).any()) for x in schedules]}
        table.used[SCHEDULED] = ""
        if any(peaks[SCHEDULED]):
            table.notes.append("The learning rate changes within runs, so its peak is used.")
        if not options.last_loss and any(x.size and x[-1] < x.max() / 2 for x in schedules):
            table.notes.append(_ANNEALED)
    tag, value = table.find("metric"), table.own("value")
    tags = table.labels(tag, "the metric's name") if tag and value else None
    metrics = [x for x in table.names if x != axis] if tags is None else tags.unique().tolist()

    def curves_of(metric: str) -> list[LoggedCurve]:
        if tags is None:
            values = table.losses(metric)
        else:  # A row that names the metric and has no value is a NaN.
            values, own = np.full(len(table), np.nan), (tags == metric).to_numpy(bool)
            found = table.holding(table.frame[own]).numbers(value or "", "its value")
            values[own] = np.where(np.isnan(found), np.inf, found)
        table.require(np.isfinite(steps) | ~np.isfinite(values), axis, "give the step")
        whole = LoggedCurve(steps, values, times)
        curves = [whole.at(same)._replace(furthest=np.fmax.reduce(steps[same])) for same in rows]
        curves = [curve.without_fillers(metric) for curve in curves]
        return curves if tags is not None else list(map(_with_empty_end, curves))

    runs = table.frame.iloc[[same[np.isfinite(steps[same]).argmax()] for same in rows]]
    return Layout(axis, table.holding(runs.assign(**peaks)), metrics, functools.cache(curves_of))


def read_times(table: Table) -> Floats:
    """Seconds for each row, NaN where unknown. A column that nobody asked for cannot fail."""
    is_given = "time" in table.given
    if name := table.named(table.given["time"]) if is_given else table.find("time"):
        try:
            times = table.numbers(name, "seconds")
            return np.where(times > 1000 * DATE, times / 1000, times)  # From milliseconds.
        except InputError:
            if is_given:
                raise
            table.notes.append(f"{quoted(name)} does not hold plain seconds, so times are unknown.")
    return np.full(len(table), np.nan)


def read_durations(table: Table, steps: Floats) -> list[float | None]:
    """For a table with a row for each run: the seconds that its `steps` took, if it tells."""
    pace = None if "time" in table.given else table.find("step time")
    times = steps * table.numbers(pace, "seconds a step") if pace else read_times(table)
    return [time if 0 < time < DATE else None for time in times.tolist()]


def _axis(table: Table, options: ReadingOptions) -> tuple[str, Floats]:
    if len(options.steps_column) > 1:
        raise table.error("loss curves have one column of steps; give --steps-column once")
    name = table.named(*options.steps_column) if options.steps_column else table.axis(logged=True)
    if not name:
        raise table.error(
            f"found no steps among {listed(table.names)}; name them with --steps-column, or if "
            "each row is a run, its final loss with --loss-column"
        )
    steps = table.numbers(name, "steps", counts="epoch" not in name.lower())
    table.require(~(steps < 0), name, "a step cannot be negative")
    return name, steps


def _with_empty_end(curve: LoggedCurve) -> LoggedCurve:
    """Data frames and strict JSON write NaN as a gap. That shows if a full column goes empty."""
    gaps, values = np.flatnonzero(np.isnan(curve.values)), curve.values
    if not 1 < gaps.size < values.size - 2 or gaps[0] != values.size - gaps.size:
        return curve
    paces = np.diff(curve.counts[gaps[0] - 2 :])
    goes_on = paces[0] > 0 and np.allclose(paces, paces[0])
    return curve._replace(values=np.where(np.isnan(values), np.inf, values)) if goes_on else curve


def _split_by_rate(rows: np.ndarray, rates: Floats, steps: Floats) -> list[np.ndarray]:
    """Rates that start at the same step belong to different runs. Others are a schedule."""
    distinct = np.unique(rates[rows][np.isfinite(rates[rows])])
    if 1 < len(distinct) <= min(_MAX_RATES, len(rows) / 2):
        parts = [rows[rates[rows] == rate] for rate in distinct]
        if len({np.fmin.reduce(steps[part]) for part in parts}) < len(parts):
            return parts
    return [rows]


def _peaks(schedules: list[Floats]) -> Floats:
    """Each run's highest rate. Logs miss the peak by up to an entry, which is no other rate."""
    peaks = np.array([np.fmax.reduce(rates, initial=np.nan) for rates in schedules])
    for row in np.argsort(-peaks):
        top = np.flatnonzero(schedules[row] == peaks[row])
        if top.size == 1:
            miss = np.ptp(schedules[row][max(top[0] - 1, 0) : top[0] + 2])
            peaks[row] = peaks[peaks <= min(peaks[row] + 1.1 * miss, 1.8 * peaks[row])].max()
    return peaks
