"""What became of logged runs: their steps to a target, or their losses on equal data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbs_jax.core.evidence import crossing
from cbs_jax.core.objective import Target
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs import names
from cbs_jax.logs.curves import LoggedRun, read_curves
from cbs_jax.logs.final_losses import ceiling_of
from cbs_jax.logs.judging import is_noisy, trend_of
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.series import judged
from cbs_jax.logs.steps import check_ended_at
from cbs_jax.logs.sweeps import Ended, sweeps_on_equal_data, sweeps_to
from cbs_jax.logs.table import Table

# Steps that may be off by this share get a note.
_COARSE = 0.2
# The judge is shown the mean of the values within this share of the steps, to save time.
_FINEST = 0.002
# A noisy final loss is read from this share of the way on.
_LATE = 0.9
# The last losses of finished runs may be from points that are this share of the way apart.
_LAG = 0.12


def read_crossings(table: Table, options: ReadingOptions, value: float) -> list[Sweep]:
    """The sweeps, with the steps that each run took to bring its metric to `value`."""
    metric, rising, logged, traits = read_curves(table, options)
    target = Target(value, higher_is_better=rising)
    smoothed = f", after --smooth {options.smooth:g}," if options.smooth else ""
    table.notes.append(
        f"A run reaches the target where {quoted(metric)}{smoothed} is first at "
        f"{'least' if rising else 'most'} {value:g}."
    )
    runs = [_at_target(own, target, options.smooth) for own in logged]
    if any("error" in run.curve for run in runs):
        table.notes.append("Where it is noisy, its trend decides; --smooth 1 turns that off.")
    if all(own.curve.values.size <= 1 for own in logged):
        sizes = np.array([run.batch_size for run in runs], float)
        taken = np.array([run.steps if run.reached else None for run in runs], float)
        check_ended_at(table, value, sizes, taken, np.array([x.curve.values.sum() for x in logged]))
    if options.smooth not in (0, 1):
        _note_smoothing(table, runs, [_at_target(own, target, 0) for own in logged])
    labelled = [(own.labels, run) for own, run in zip(logged, runs, strict=True)]
    kept = table.leave_out(_untimed(logged, runs, table, target), labelled)
    return _with(traits, sweeps_to(target, kept))


def _at_target(logged: LoggedRun, target: Target, smooth: float) -> Run:
    own, sign = logged.curve, -1 if target.higher_is_better else 1
    values = own.smoothed(smooth) if smooth else own.values
    losses, level = sign * values, sign * (target.value or 0)
    curve, steps = {"steps": own.counts, "value": values}, None
    if (losses <= level).any():
        first = int(np.argmax(losses <= level))
        steps = float(own.counts[first])
        if not smooth and any(is_noisy(losses[: first + 8][-count:]) for count in (32, 256)):
            steps = _by_trend(own.counts, losses, level)
            curve["error"] = np.full(len(values), np.nan)  # So it is smoothed wherever it is read.
        elif first and 0 < own.counts[first - 1] < logged.steps[logged.steps < steps][-1]:
            # The evaluations are rarer than the log's entries.
            steps = round(crossing(own.counts[: first + 1], losses[: first + 1], level))
    status = Status.DIVERGED if own.diverged else Status.EXHAUSTED
    if steps is None:
        steps = float(own.counts.max(initial=0))
    else:
        status = Status.REACHED
    seconds = own.seconds_to(steps)
    return dataclasses.replace(logged.run, status=status, steps=steps, curve=curve, seconds=seconds)


def _by_trend(steps: Floats, losses: Floats, level: float) -> float | None:
    """Noise dips to the target early, and most of all in small batches. Its trend does not."""
    places = np.unique(np.log1p(steps.round()) // _FINEST, return_inverse=True)[1]
    counts = np.bincount(places)
    means = np.bincount(places, losses) / counts
    middles = (np.bincount(places, steps.round()) / counts).round().astype(int)
    # These are no NaNs, and a metric that is 0 or below must not pass for one.
    shift = 2 * np.abs(means).max() + 1
    run = judged(middles.tolist(), means + shift, level + shift)
    return float(run.steps) if run.reached else None


def _untimed(
    logged: Sequence[LoggedRun], runs: Sequence[Run], table: Table, target: Target
) -> dict[int, str]:
    """The runs whose logs cannot time their crossings."""
    causes, at_once, coarse = {}, [], 0
    for row, run in enumerate(runs):
        steps = run.curve["steps"]
        if run.reached and steps.size > 1:
            at_once.append(run.steps == steps[0])
            if at_once[-1] and steps[0] > 3 * (steps[1] - steps[0]):
                causes[row] = f"{logged[row].name} starts late, and beyond the target"
            elif run.steps in steps:
                coarse += steps[steps < run.steps].max(initial=0) < (1 - _COARSE) * run.steps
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
    return causes


def _note_smoothing(table: Table, smoothed: Sequence[Run], plain: Sequence[Run]) -> None:
    """Smoothing that suits the longest runs blurs the shortest, and too little leaves dips."""
    pairs = [(x, y) for x, y in zip(smoothed, plain, strict=True) if x.reached or y.reached]
    late = {x.batch_size for x, y in pairs if y.steps < (1 - _COARSE) * x.steps}
    early = {x.batch_size for x, y in pairs if x.steps < (1 - _COARSE) * y.steps}
    for sizes, fault in (late, "smoothing adds"), (early, "noise still takes off"):
        if sizes:
            table.notes.append(
                f"At b = {', '.join(map(str, sorted(sizes)))}, {fault} over {_COARSE:.0%} of the "
                "steps; without --smooth, a noisy loss is judged by its trend."
            )


def read_last_losses(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps, with each run's loss at the end of a fixed budget."""
    if options.target is not None:
        raise table.error("give --target or --last-loss, and not both")
    metric, rising, logged, traits = read_curves(table, options)
    if rising:
        top = ceiling_of(np.concatenate([own.curve.values for own in logged]), metric, table)
        logged = [x._replace(curve=x.curve._replace(values=top - x.curve.values)) for x in logged]
    table.notes.append(f"A run is judged by its last value of {quoted(metric)}.")
    if options.smooth not in (0, 1):
        table.notes.append("--smooth is not applied, since it lags most in the shortest runs.")
    # Runs that were all stopped on the way may still have had equal data.
    if not any(map(_is_finished, logged)):
        logged = [own._replace(planned=np.nan) for own in logged]
    logged = table.leave_out(_without_end(logged, metric), logged)
    _check_lags([x for x in logged if x.planned > 0 and not x.curve.diverged], metric, table)
    losses = [float(own.curve.values[-1]) if own.curve.values.size else math.nan for own in logged]
    if options.smooth != 1 and (steadier := _without_noise(logged, metric)):
        table.notes.append("That is noisy, so the trend over the last tenth of each run is used.")
        losses = [steadier.get(row, loss) for row, loss in enumerate(losses)]
    ended = list(map(_ended, logged, losses))
    return _with(traits, sweeps_on_equal_data(ended, table, options.overhead))


def _is_finished(own: LoggedRun) -> bool:
    gap = np.diff(own.steps, prepend=0).max(initial=0)
    return bool(own.steps.max(initial=0) + gap > own.planned)


def _without_end(logged: Sequence[LoggedRun], metric: str) -> dict[int, str]:
    """The runs that were stopped on the way, or whose last loss is earlier than the others'."""
    sound = {row: own for row, own in enumerate(logged) if not own.curve.diverged}
    shares = {row: own.curve.counts[-1] / max(own.steps[-1], 1) for row, own in sound.items()}
    causes, usual = {}, np.median(list(shares.values()) or 1)
    for row, own in sound.items():
        last, end = own.curve.counts[-1], own.steps[-1]
        if own.planned > 0 and not _is_finished(own):
            causes[row] = f"{own.name} stops at step {end:,.0f} of {own.planned:,.0f}"
        elif math.isnan(own.planned) and shares[row] < 0.95 * usual:
            causes[row] = f"{own.name} has no {quoted(metric)} after step {last:,.0f} of {end:,.0f}"
    return causes


def _check_lags(finished: Sequence[LoggedRun], metric: str, table: Table) -> None:
    """Tools that record their last step log a training loss as its mean since the entry before."""
    count = 2 if names.rank(metric, "held-out loss") is None else 1
    shares = [np.append(0, x.curve.counts)[-count:].mean() / x.planned for x in finished]
    if shares and np.ptp(shares) > _LAG:
        own = finished[int(np.argmin(shares))]
        raise table.error(
            f"the last {quoted(metric)} of {own.name} stands for {min(shares):.0%} of the way, and "
            f"another run's for {max(shares):.0%}; name a loss that is evaluated at the last step "
            "with --loss-column, or judge the runs at a --target"
        )


def _without_noise(logged: Sequence[LoggedRun], metric: str) -> dict[int, float]:
    """Final losses from the same share of the data at every size, if the last values are noisy.

    Large batches log few values there, too few for a line of their own. So all share one slope.
    """
    curves = {row: x.curve for row, x in enumerate(logged) if not x.curve.diverged}
    tails = {row: own.at(own.counts >= _LATE * own.counts[-1]) for row, own in curves.items()}
    # A few evaluations that rise show overfitting, and no noise to average away.
    fewest = 1 if names.rank(metric, "held-out loss") is None else 4
    recent = {row: curves[row].values[-32:] for row in curves if tails[row].counts.size >= fewest}
    noisy = [row for row, values in recent.items() if is_noisy(values) and is_noisy(-values)]
    if not noisy:
        return {}
    trends = (trend_of(curves[row].counts, curves[row].values, 1 - _LATE) for row in noisy)
    slope = np.median([trend.slope for trend in trends])
    return {
        row: float(np.mean(tail.values - slope * np.log(tail.counts / tail.counts[-1])))
        for row, tail in tails.items()
        if row in noisy or 4 * len(noisy) >= len(curves)
    }


def _ended(own: LoggedRun, loss: float) -> Ended:
    end = round(np.fmax(own.steps.max(initial=0), own.planned))
    run = dataclasses.replace(own.run, status=Status.DIVERGED, steps=end, max_steps=end)
    if not own.curve.diverged:
        last = own.curve.counts.max(initial=0)
        so_far = own.curve.seconds_to(last)
        seconds = so_far and so_far * end / last
        run = dataclasses.replace(run, status=Status.COMPLETED, final_loss=loss, seconds=seconds)
    epochs = end / own.epoch if own.epoch else 1
    return Ended(own.name, own.labels, run, own.length, max(epochs, 1), own.planned > 0)


def _with(traits: dict[str, Any], sweeps: Sequence[Sweep]) -> list[Sweep]:
    return [dataclasses.replace(sweep, **traits) for sweep in sweeps]
