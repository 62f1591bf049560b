"""From logged curves to the steps that each run took to reach the target."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.observations import Curve, Observation
from cbs_jax.analysis.targets import at_target
from cbs_jax.logs import axis, names
from cbs_jax.logs.finished import check_ended_at
from cbs_jax.logs.layouts import is_wide, read_long, read_wide
from cbs_jax.logs.names import quoted
from cbs_jax.logs.noise import check_dips, note_delays
from cbs_jax.logs.options import Options
from cbs_jax.logs.series import Series
from cbs_jax.logs.settings import Settings, read_settings
from cbs_jax.logs.table import Table

_COARSE = 0.2


class Curves(NamedTuple):
    """Each run's settings and its values by update, and how the logged `column` became updates."""

    metric: str
    runs: Settings
    series: list[Series]
    rising: bool
    column: str
    scale: axis.Scale
    as_logged: list[Series]


def read_logged(table: Table, options: Options) -> Curves:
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
    return Curves(metric, runs, by_update, rising, column, scale, series)


def read_curves(table: Table, options: Options, target: float) -> tuple[list[Observation], bool]:
    """One observation for each run, and whether the metric rises towards the target."""
    metric, runs, series, rising, column, scale, as_logged = read_logged(table, options)
    sizes = runs.batch_sizes.astype(int).tolist()
    smoothed = f", after --smooth {options.smooth:g}," * bool(options.smooth)
    table.notes.append(
        f"A run reaches the target at the first logged step where {quoted(metric)}{smoothed} "
        f"is at {'least' if rising else 'most'} {target:g}."
    )

    observations = []
    for row, own in enumerate(series):
        curve = Curve(own.counts, own.smoothed(options.smooth) if options.smooth else own.values)
        run = Observation(sizes[row], None, False, *runs.setup(row), curve=curve)
        (run,) = at_target([run], target, higher_is_better=rising)
        observations.append(dataclasses.replace(run, seconds=own.seconds_to(run.steps)))
    taken = np.array([run.steps if run.reached else None for run in observations], float)
    if all(own.values.size <= 1 for own in series):
        ends = np.array([own.values.sum() for own in series])
        check_ended_at(table, target, runs.batch_sizes, taken, ends)
    if scale.is_guess:
        axis.check_guess(column, runs, taken / scale.updates, options, as_logged)
    sign = -1 if rising else 1
    if options.smooth != 1:
        check_dips(table, metric, observations, sign, target)
    if options.smooth:
        note_delays(table, observations, series, sign, target)
    return _timed(observations, table, target, rising), rising


def _rises(table: Table, metric: str, series: Sequence[Series]) -> bool:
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
    table: Table, called: Sequence[str], sizes: Sequence[int], series: Sequence[Series]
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


def _timed(runs: list[Observation], table: Table, target: float, rising: bool) -> list[Observation]:
    """The runs whose logs can time their crossings."""
    kept, at_once, coarse = [], [], 0
    for run in runs:
        if run.reached and run.curve and (steps := run.curve.steps).size > 1:
            taken = run.steps or 0
            at_once.append(taken == steps[0])
            if at_once[-1] and steps[0] > 3 * (steps[1] - steps[0]):
                table.notes.append("Logs that start late, and beyond the target, are left out.")
                continue
            coarse += steps[steps < taken].max(initial=0) < (1 - _COARSE) * taken
        kept.append(run)
    if at_once and all(at_once):
        raise table.error(
            f"every run that meets the target of {target:g} does so at its first logged step; "
            f"choose a harder target, or give --{'lower' if rising else 'higher'}-is-better"
        )
    if coarse:
        table.notes.append(
            f"{coarse} of the runs are logged so rarely that their steps may be overstated by "
            f"more than {_COARSE:.0%}."
        )
    return kept
