"""From logged curves to the steps that each run took to reach the target."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.crossings import at_target
from cbs_jax.core.objective import Target
from cbs_jax.core.run import Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs import axis, names
from cbs_jax.logs.finished import check_ended_at
from cbs_jax.logs.groups import Labels, sweeps_to
from cbs_jax.logs.layouts import is_wide, read_long, read_wide
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.series import LoggedCurve
from cbs_jax.logs.settings import RunSettings, read_settings
from cbs_jax.logs.table import Table

_COARSE = 0.2
# So many values after a crossing tell whether it was noise.
_FEWEST_LATER = 8
_DELAY = 0.2


class LoggedRuns(NamedTuple):
    """Each run's settings and its values by update, and how the logged `column` became updates."""

    metric: str
    runs: RunSettings
    series: list[LoggedCurve]
    rising: bool
    column: str
    scale: axis.StepUnits
    as_logged: list[LoggedCurve]


def read_logged(table: Table, options: ReadingOptions) -> LoggedRuns:
    reader = read_wide if is_wide(table, options) else read_long
    metric, column, rows, logged = reader(table.whole(), options)
    runs, called = read_settings(rows, options), [""] * len(rows)
    if name := rows.find("run", rows.own(options.run_column)):
        called = rows.labels(name, "run name").tolist()
    sizes = runs.batch_sizes.astype(int).tolist()
    series = [
        own.in_order(quoted(name) if name else f"batch size {size}", table)
        for own, name, size in zip(logged, called, sizes, strict=True)
    ]
    _refuse_changing_batch(table, called, sizes, series)
    if (rising := options.higher_is_better) is None:
        rising = _rises(table, metric, series)
    scale = axis.scale_of_curves(column, metric, runs, logged, series, options)
    by_update = [
        own._replace(counts=(own.counts + scale.behind) * scale.updates[row])
        for row, own in enumerate(series)
    ]
    return LoggedRuns(metric, runs, by_update, rising, column, scale, series)


def read_curves(table: Table, options: ReadingOptions, value: float) -> list[Sweep]:
    """The sweeps, with the steps that each run took to bring its metric to `value`."""
    metric, settings, curves, rising, column, units, as_logged = read_logged(table, options)
    target = Target(value, higher_is_better=rising)
    smoothed = f", after --smooth {options.smooth:g}," if options.smooth else ""
    table.notes.append(
        f"A run reaches the target at the first logged step where {quoted(metric)}{smoothed} "
        f"is at {'least' if rising else 'most'} {value:g}."
    )

    def run_in(row: int, own: LoggedCurve) -> Run:
        values = own.smoothed(options.smooth) if options.smooth else own.values
        logged = settings.run(
            row, status=Status.FAILED, curve={"steps": own.counts, "value": values}
        )
        (run,) = at_target([logged], target)
        return dataclasses.replace(run, seconds=own.seconds_to(run.steps))

    runs = list(itertools.starmap(run_in, enumerate(curves)))
    taken = np.array([run.steps if run.reached else None for run in runs], float)
    if all(own.values.size <= 1 for own in curves):
        ends = np.array([own.values.sum() for own in curves])
        check_ended_at(table, value, settings.batch_sizes, taken, ends)
    if units.is_guess:
        axis.check_guess(column, settings, taken / units.updates, options, as_logged)
    if options.smooth != 1:
        check_dips(table, metric, runs, target)
    if options.smooth:
        note_delays(table, runs, curves, target)
    return sweeps_to(target, _timed(zip(settings.groups, runs, strict=True), table, target))


def _rises(table: Table, metric: str, series: Sequence[LoggedCurve]) -> bool:
    """A loss falls, even if it diverges. Any other metric improves the way that its curves go."""
    if names.is_loss(metric):
        return False
    moving = (own.values for own in series if own.values.size and np.ptp(own.values))
    ups = [np.median(values[len(values) // 2 :]) > values[0] for values in moving]
    if ups and not 0.25 < np.mean(ups) < 0.75:
        return bool(np.mean(ups) > 0.5)
    if ups and not names.is_score(metric):
        raise table.error(
            f"{quoted(metric)} rises in some runs and falls in others; "
            "give --higher-is-better or --lower-is-better"
        )
    return names.is_score(metric)


def _refuse_changing_batch(
    table: Table, called: Sequence[str], sizes: Sequence[int], series: Sequence[LoggedCurve]
) -> None:
    """A name may be reused at each size, but then its curves do not follow one another."""
    runs = zip(called, sizes, (own.counts for own in series), strict=True)
    spans = sorted((name, x[0], x[-1], size) for name, size, x in runs if name and len(x) > 1)
    for (name, _, end, size), (other, start, _, larger) in itertools.pairwise(spans):
        if name == other and start > end and larger > size:
            raise table.error(
                f"the batch size of {quoted(name)} changes from {size} to {larger} during "
                "training; remove that run, since a fit needs one size for each"
            )


def _timed(
    runs: Iterable[tuple[Labels, Run]], table: Table, target: Target
) -> list[tuple[Labels, Run]]:
    """The runs whose logs can time their crossings."""
    kept, at_once, coarse = [], [], 0
    for labels, run in runs:
        steps = run.curve["steps"]
        if run.reached and steps.size > 1:
            at_once.append(run.steps == steps[0])
            if at_once[-1] and steps[0] > 3 * (steps[1] - steps[0]):
                table.notes.append("Logs that start late, and beyond the target, are left out.")
                continue
            coarse += steps[steps < run.steps].max(initial=0) < (1 - _COARSE) * run.steps
        kept.append((labels, run))
    if at_once and all(at_once):
        other_way = "lower" if target.higher_is_better else "higher"
        raise table.error(
            f"every run that meets {target.description} does so at its first logged step; "
            f"choose a harder target, or give --{other_way}-is-better"
        )
    if coarse:
        table.notes.append(
            f"{coarse} of the runs are logged so rarely that their steps may be overstated by "
            f"more than {_COARSE:.0%}."
        )
    return kept


def _only_dips(run: Run, target: Target) -> bool:
    """Whether a run that met the target goes on to stay, noisily, on the wrong side of it."""
    sign = -1 if target.higher_is_better else 1
    first, end = np.searchsorted(run.curve["steps"], np.array([1, 1.5]) * run.steps, "right")
    later = sign * run.curve["value"][first : max(end, first + _FEWEST_LATER)]
    is_uneven = len(later) >= _FEWEST_LATER and 0.25 < np.mean(np.diff(later) > 0) < 0.75
    return bool(is_uneven and np.median(later) > sign * (target.value or 0))


def check_dips(table: Table, metric: str, runs: Sequence[Run], target: Target) -> None:
    """Noise brings a small batch to the target first, which would make it look the cheapest."""
    reached = [run for run in runs if run.reached]
    dipping = [run for run in reached if _only_dips(run, target)]
    if not dipping:
        return
    fault = (
        f"{quoted(metric)} only dips to the target by noise at b = {_sizes(dipping)}, which "
        "understates the steps there"
    )
    if len(dipping) >= max(len(reached) / 4, 2):
        raise table.error(
            f"{fault}; name a steadier metric, such as a validation loss, with --loss-column. "
            "Failing that, give a larger --smooth, or accept the dips with --smooth 1"
        )
    table.notes.append(f"{fault}.")


def note_delays(
    table: Table, smoothed: Sequence[Run], series: Sequence[LoggedCurve], target: Target
) -> None:
    """Smoothing that suits the longest runs may blur the whole descent of the shortest."""
    raw = [
        dataclasses.replace(run, curve={"steps": own.counts, "value": own.values})
        for run, own in zip(smoothed, series, strict=True)
    ]
    delayed = [
        before
        for before, after in zip(at_target(raw, target), smoothed, strict=True)
        if before.reached
        and before.steps < (1 - _DELAY) * after.steps
        and not _only_dips(before, target)
    ]
    if delayed:
        table.notes.append(
            f"At b = {_sizes(delayed)}, smoothing adds over {_DELAY:.0%} to steps that needed "
            "none, and so counts against those sizes; smooth less, or name a steadier metric."
        )


def _sizes(runs: Sequence[Run]) -> str:
    return ", ".join(map(str, sorted({run.batch_size for run in runs})))
