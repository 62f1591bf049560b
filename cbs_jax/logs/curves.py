"""From a table of curves to runs: which metric, which size, in updates, and each run whole."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.core.run import Floats, Run
from cbs_jax.logs import axis, names
from cbs_jax.logs.figures import Figures, checked_sizes, read_figures
from cbs_jax.logs.formats import BATCHES, NOMINAL, PLANNED
from cbs_jax.logs.layouts import SCHEDULED, Layout, is_wide, read_long, read_wide
from cbs_jax.logs.names import listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.series import LoggedCurve, gap_in, starts_late
from cbs_jax.logs.settings import RunSettings, read_lengths, read_settings
from cbs_jax.logs.sizes import counts_in
from cbs_jax.logs.sweeps import Labels
from cbs_jax.logs.table import Table

# A held-out loss is used if it serves this share of the runs, since some may have crashed early.
_MOST = 0.75
# An evaluation after this share of a run is at its end.
_AT_THE_END = 0.98


class LoggedRun(NamedTuple):
    """A run with its curve by update.

    Attributes:
        steps: The updates at which it logged this loss or its training loss.
        planned: The update at which it was meant to end, or NaN.
        length: The tokens in one of its examples.
        epoch: The updates in one of its epochs, or 0.
        has_schedule: Whether its rate is only the highest of those that it logged.
    """

    name: str
    labels: Labels
    run: Run
    curve: LoggedCurve
    steps: Floats
    planned: float
    length: int | None
    epoch: float
    has_schedule: bool


class Curves(NamedTuple):
    """The runs of a table, with the fields of `Sweep` that they share."""

    metric: str
    rising: bool
    runs: list[LoggedRun]
    traits: dict[str, int]


def read_curves(table: Table, options: ReadingOptions) -> Curves:
    layout = (read_wide if is_wide(table, options) else read_long)(table.whole(), options)
    metric, training = _choose_metrics(layout, options)
    table.used |= {metric: "loss"} if metric in table.names else {}
    logged = _in_order(layout, metric, training, options)
    if not any(own.values.size for own, _ in logged):
        raise table.error(f"{quoted(metric)} has no values; name another with --loss-column")
    empty = {
        row: f"{name} has no {quoted(metric)}"
        for row, (name, (own, _)) in enumerate(zip(layout.called, logged, strict=True))
        if not (own.values.size or own.diverged)
    }
    rows = table.leave_out(empty, range(len(logged)))
    layout, logged = layout.at(rows), [logged[row] for row in rows]
    curves = [own for own, _ in logged]
    rising = _rises(table, metric, curves, options)

    unit = axis.unit_of(table, layout.axis, options)
    figures = read_figures(layout, training, unit, options)
    recorded = read_settings(layout.runs, options)
    sizes, is_per_device = checked_sizes(recorded, figures, unit, options)
    settings = recorded._replace(batch_sizes=sizes)
    # Beside a count of epochs, a plain step is something else.
    if unit is None and options.examples_per_epoch and all(x.epoch_steps.low > 1 for x in figures):
        unit = "updates"
    scale = axis.scale_of_curves(unit, layout.axis, metric, settings, curves, options)

    planned = layout.runs.optional(PLANNED if unit == "updates" else "") * scale.updates
    # A rate that the settings name is the same in each part of a run.
    is_logged = settings.table.find("learning rate") in layout.runs.names
    scheduled = (layout.runs.optional(SCHEDULED) > 0) & is_logged
    lengths = np.full(len(curves), options.tokens_per_example or 0)
    if options.last_loss and not options.tokens_per_example:
        lengths = np.nan_to_num(read_lengths(settings.table, options))
    runs = [
        LoggedRun(
            name=figures[row].name,
            labels=settings.groups[row],
            run=settings.run(row),
            curve=own._replace(counts=scale.in_updates(own.counts, row)),
            steps=scale.in_updates(counts, row),
            planned=planned[row],
            length=int(lengths[row]) or None,
            epoch=figures[row].epoch_steps.low or (scale.updates[row] if unit == "epochs" else 0),
            has_schedule=scheduled[row],
        )
        for row, (own, counts) in enumerate(logged)
    ]

    kept = table.leave_out(_ramps(runs, figures), range(len(runs)))
    if scale.is_guess and options.target is not None and any(x.values.size > 1 for x in curves):
        taken = np.full(len(runs), np.nan)
        taken[kept] = [curves[row].first_at(options.target, rising) for row in kept]
        axis.check_guess(layout.axis, settings, taken, options, curves)
    if not rising:
        _check_undivided(recorded, metric, runs)
    runs = _joined([runs[row] for row in kept], table)
    nominal = int(np.fmax.reduce(settings.table.optional(NOMINAL), initial=0))
    traits = {"nominal_batch": nominal, "is_per_device": is_per_device}
    return Curves(metric, rising, runs if options.last_loss else _once(runs, table), traits)


def _choose_metrics(layout: Layout, options: ReadingOptions) -> tuple[str, str]:
    """The metric that judges the runs, and the training loss that it stands in for, or itself."""
    metrics = [name for name in layout.metrics if names.rank(name, "steps") is None]

    def only(best: Sequence[str]) -> str:
        if len(best) != 1:
            raise layout.runs.error(
                f"the metrics are {listed(best or metrics)}; name one with --loss-column"
            )
        return best[0]

    def varies(metric: str) -> bool:
        """A summary, with one value a run, is no curve."""
        values = (x.values[np.isfinite(x.values)] for x in layout.curves_of(metric))
        return any(own.size and np.ptp(own) for own in values)

    losses, held_out = names.having(metrics, "loss"), names.having(metrics, "held-out loss")
    others = [name for name in losses if name not in held_out]
    training = names.best(filter(varies, others) if losses[1:] else others, "loss")
    if options.loss_column is not None:
        metric = only(names.meant(options.loss_column, metrics))
        if training and metric in held_out and _have_one_axis(layout, metric, training[0]):
            return metric, training[0]
        return metric, metric
    if not training:
        unusual = [x for x in metrics if names.is_loss(x) or x not in layout.runs.names]
        usual = list(filter(varies, losses)) or held_out or losses
        if not others:  # With no whole training loss, val/box_loss is only one of several terms.
            usual = [x for x in usual if names.rank(x, "held-out loss") != names.PARTIAL_LOSS_RANK]
        metric = only(names.best(usual, "loss") or unusual)
        return metric, metric
    for metric in sorted(held_out, key=lambda name: names.rank(name, "loss") or 0):
        is_alike = _have_one_axis(layout, metric, training[0])
        if is_alike and _serves(layout, metric, training[0], options):
            if names.rank(metric, "held-out loss") == names.PARTIAL_LOSS_RANK:
                only(held_out)  # Of several sets or terms, the user has to choose.
            note = f"The held-out loss is used; --loss-column {quoted(training[0])} says otherwise."
            layout.runs.notes.append(note)
            return metric, training[0]
    if held_out:
        layout.runs.notes.append(f"{listed(held_out)} is logged too rarely to judge every run.")
    # A mean over each epoch is as rare as an evaluation, and lags too.
    by_step = [name for name in others if name.endswith("step") and varies(name)]
    if by_step and options.target is not None and len(training) == 1:
        training = training if _serves(layout, training[0], by_step[0], options) else by_step
    return only(training), training[0]


def _have_one_axis(layout: Layout, metric: str, training: str) -> bool:
    """Under TensorBoard's one "step", a loop may count one loss in epochs and one in updates."""
    last, end = (
        sum(own.counts[np.isfinite(own.values)].max(initial=0) for own in layout.curves_of(name))
        for name in (metric, training)
    )
    return bool(end / 2 <= last <= 2 * end)


def _serves(layout: Layout, metric: str, training: str, options: ReadingOptions) -> bool:
    """Whether a held-out loss can judge all the runs that the training loss could."""
    served, target = [], options.target
    pairs = layout.curves_of(metric), layout.curves_of(training)
    for own, other, planned in zip(*pairs, layout.runs.optional(PLANNED), strict=True):
        own, other = own.at(np.isfinite(own.values)), other.at(~np.isnan(other.values))
        if not other.values.size or not 0 < abs(other.values[other.counts.argmax()]) < np.inf:
            continue  # It has diverged, by whichever loss.
        last, end = own.counts.max(initial=0), other.counts.max()
        if target is None:
            served.append(last >= _AT_THE_END * end)
            matters = end >= _AT_THE_END * planned
        else:
            is_curve = last and np.ptp(own.values) and own.values[own.counts.argmin()] > target
            # A resumed run has the start of its curve in another log.
            served.append(bool(is_curve or (last and starts_late(np.unique(other.counts)))))
            matters = other.values.min() <= target
        if matters and not served[-1]:
            return False
    return bool(served) and sum(served) >= _MOST * len(served)


def _in_order(
    layout: Layout, metric: str, training: str, options: ReadingOptions
) -> list[tuple[LoggedCurve, Floats]]:
    """Each run's curve, and the counts at which it logged that or its training loss."""
    is_loss = (names.is_loss(metric) or metric.lower() == "value") and not options.higher_is_better
    found = []
    for name, own, other in zip(
        layout.called, layout.curves_of(metric), layout.curves_of(training), strict=True
    ):
        curve = trained = own.in_order(name, layout.runs, is_loss=is_loss)
        if training != metric:
            # Several values at a count do no harm here, as when the axis is of epochs.
            other = other.at(~np.isnan(other.values))
            other = other.at(np.unique(other.counts, return_index=True)[1])
            trained = other.in_order(name, layout.runs, is_loss=True)
            # A run that is stopped at its first NaN has no evaluation to show it.
            if trained.diverged and other.counts[-1] > curve.counts.max(initial=0):
                curve = curve._replace(diverged=True)
        found.append((curve, np.union1d(curve.counts, trained.counts)))
    return found


def _rises(
    table: Table, metric: str, curves: Sequence[LoggedCurve], options: ReadingOptions
) -> bool:
    """A loss falls, even if it diverges. Any other metric improves the way that its curves go."""
    if options.higher_is_better is not None or names.is_loss(metric):
        return bool(options.higher_is_better)
    moving = (own.values for own in curves if own.values.size and np.ptp(own.values))
    ups = [np.median(values[len(values) // 2 :]) > values[0] for values in moving]
    if ups and not 0.25 < np.mean(ups) < 0.75:
        return bool(np.mean(ups) > 0.5)
    if ups and not names.is_score(metric):
        raise table.error(
            f"{quoted(metric)} rises in some runs and falls in others; "
            "give --higher-is-better or --lower-is-better"
        )
    return names.is_score(metric)


def _check_undivided(recorded: RunSettings, metric: str, runs: Sequence[LoggedRun]) -> None:
    """Some trainers log the loss as they scaled it for accumulation, which favours large sizes."""
    table, rows = recorded.table, [row for row, own in enumerate(runs) if own.curve.counts.size]
    batches = [own.run.batch_size for own in runs] / recorded.batch_sizes
    if column := (BATCHES if BATCHES in table.names else table.find("accumulation")):
        batches *= counts_in(table, column)
    batches = batches[rows]
    if not rows or batches.max() < 2 * batches.min():
        return
    # Early on, a larger batch makes no more of the same examples.
    early = max(runs[row].run.batch_size * runs[row].curve.counts[0] for row in rows)
    curves = ((runs[row].curve, early / runs[row].run.batch_size) for row in rows)
    undivided = batches * [np.interp(step, own.counts, own.values) for own, step in curves]
    if 0 < undivided.max() < 1.4 * undivided.min():
        raise table.error(
            f"{quoted(metric)} is divided by each run's accumulation; name a held-out loss with "
            "--loss-column, or multiply it back"
        )


def _ramps(runs: Sequence[LoggedRun], figures: Sequence[Figures]) -> dict[int, str]:
    """The runs whose size changes on the way, as a column of sizes or their own figures show."""
    causes, by_name = {}, dict[str, list[int]]()
    for row, (own, shown) in enumerate(zip(runs, figures, strict=True)):
        if what := shown.change:
            causes[row] = f"the batch size of {own.name} changes on the way, as its {what} show"
        if own.steps.size:
            by_name.setdefault(own.name, []).append(row)
    # A name may be reused at each size, but then its curves do not follow one another.
    for name, rows in by_name.items():
        parts = sorted((runs[row] for row in rows), key=lambda x: x.steps[0])
        follows = (
            one.steps[-1] < other.steps[0] and one.run.batch_size < other.run.batch_size
            for one, other in itertools.pairwise(parts)
        )
        if parts[1:] and all(follows) and any(x.steps.size > 1 for x in parts):
            change = f"from {parts[0].run.batch_size} to {parts[-1].run.batch_size}"
            causes |= dict.fromkeys(rows, f"the batch size of {name} changes {change} on the way")
    return causes


def _joined(runs: Sequence[LoggedRun], table: Table) -> list[LoggedRun]:
    """A log that starts late goes on from one with the same settings, which ends about there."""
    whole = dict(enumerate(runs))
    late = [row for row, x in whole.items() if starts_late(x.steps)]
    for row in sorted(late, key=lambda row: (runs[row].steps[0], runs[row].steps[-1])):
        later = whole[row]
        found = [place for place, earlier in whole.items() if _resumes(later, earlier)]
        if found[1:]:
            others = ", ".join(whole[place].name for place in found)
            raise table.error(
                f"{later.name} resumes a run, which could be any of {others}; move the others "
                "away, or give each run's seed with --runs"
            )
        if found:
            earlier, start = whole.pop(found[0]), later.steps[0]
            table.notes.append(f"{later.name} resumes {earlier.name}, so they are one run.")
            whole[row] = later._replace(
                run=dataclasses.replace(later.run, learning_rate=earlier.run.learning_rate),
                curve=later.curve.after(earlier.curve, start),
                steps=np.append(earlier.steps[earlier.steps < start], later.steps),
            )
    return list(whole.values())


def _once(runs: Sequence[LoggedRun], table: Table) -> list[LoggedRun]:
    """Trainer copies a run's history when it resumes in another folder, as a restart repeats it."""

    def start_of(own: LoggedRun) -> Hashable:
        setup = own.run.batch_size, own.run.learning_rate, own.run.seed, str(own.labels)
        return setup, *own.curve.counts[:3], *own.curve.values[:3]

    longest = {start_of(own): own for own in sorted(runs, key=lambda own: own.steps.size)}
    causes = {
        row: f"{own.name} is the start of {longest[start_of(own)].name}"
        for row, own in enumerate(runs)
        if own.curve.values.size > 2 and own.steps.size < longest[start_of(own)].steps.size
    }
    return table.leave_out(causes, runs)


def _resumes(later: LoggedRun, earlier: LoggedRun) -> bool:
    one, other = later.run, earlier.run
    if (one.batch_size, one.seed, later.labels) != (other.batch_size, other.seed, earlier.labels):
        return False
    # The peak of a rate that anneals is in the first part.
    is_same_rate = one.learning_rate == other.learning_rate or later.has_schedule
    if not (is_same_rate and earlier.steps.size and earlier.steps[0] < later.steps[0]):
        return False
    return bool(later.steps[0] - 2 * gap_in(later.steps) <= earlier.steps[-1] < later.steps[-1])
