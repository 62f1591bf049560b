"""Checks recorded batch sizes against what the runs counted: epochs, samples seen and rates."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.core.run import Floats
from cbs_jax.logs import names
from cbs_jax.logs.formats import DEVICES, UNRECORDED
from cbs_jax.logs.layouts import Layout
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.settings import RunSettings
from cbs_jax.logs.table import Table

# Figures that differ by more than this factor contradict one another.
_ROUNDING = 1.08
# The same for the epochs of runs on equal data, of which a shorter run may have had a part.
_SHORTENED = 1.3


class Bounds(NamedTuple):
    """What a log shows of a ratio. If it is not constant, `low` is above `high`."""

    low: float = 0
    high: float = math.inf

    @classmethod
    def of(cls, tops: Floats, bottoms: Floats, below: float, above: float) -> "Bounds":
        """For tops / bottoms, where the true bottoms may be that far `below` or `above`."""
        known = np.isfinite(tops + bottoms) & (tops > 0)
        tops, bottoms = tops[known], bottoms[known]
        # Only two counters show anything, and those rise together.
        rises = np.diff(bottoms[np.lexsort((bottoms, tops))]) >= 0
        if not (bottoms.size and np.ptp(bottoms) and np.ptp(tops) and rises.mean() > 0.95):
            return cls()
        highs = (tops + 1) / np.maximum(bottoms - below, 1e-12)
        return cls(float(np.max((tops - 1) / (bottoms + above))), float(highs.min()))

    @property
    def changes(self) -> bool:
        return self.low > _SHORTENED * self.high


class Figures(NamedTuple):
    """A run's steps in an epoch, and its examples in a step by a counter or by Trainer's rates.

    Its `data` in a step may be in tokens, and so shows only whether the size changes.
    """

    name: str
    epoch_steps: Bounds
    counted: Bounds
    summary: Bounds
    data: Bounds

    @property
    def change(self) -> str | None:
        """What shows that its batch size changes on the way, if anything does."""
        if self.epoch_steps.changes:
            return "epochs"
        if self.counted.changes:
            return "samples seen"
        return "tokens" if self.data.changes else None


def read_figures(
    layout: Layout, training: str, unit: str | None, options: ReadingOptions
) -> list[Figures]:
    """For each run, beside the steps at which it logged the loss `training`."""
    counters = ("epoch", "examples so far", "data so far") if unit in (None, "updates") else ()
    metrics = {x: _logged(layout, x) for x in (*counters, "examples a second", "steps a second")}
    curves = {role: layout.curves_of(name) for role, name in metrics.items() if name}
    found = []
    for row, (name, loss) in enumerate(zip(layout.called, layout.curves_of(training), strict=True)):
        own = {role: each[row].values for role, each in curves.items()}
        steps, absent = loss.counts * options.updates_per_step, np.full(loss.counts.size, np.nan)
        epochs = own.get("epoch", absent)
        # Tests after training count in ways of their own, and so are passed over if possible.
        if (is_training := np.isfinite(loss.values + epochs)).any():
            epochs = np.where(is_training, epochs, np.nan)
        counted = Bounds.of(own.get("examples so far", absent), steps, 1, 1)
        summary = _ratio(own.get("examples a second", absent), own.get("steps a second", absent))
        # Examples differ in length, which takes a few steps to even out.
        data = Bounds.of(own.get("data so far", absent), steps, 4, 4)
        found.append(Figures(name, _epoch_steps(steps, epochs), counted, summary, data))
    return found


def _logged(layout: Layout, role: str) -> str | None:
    """The metric for a role, unless that is a setting or holds text such as "3/10"."""
    name = next((x for x in names.best(layout.metrics, role) if not names.SETTING.match(x)), None)
    is_text = name and name in layout.runs.names and not layout.runs.is_numeric(name).all()
    return None if is_text else name


def _epoch_steps(steps: Floats, epochs: Floats) -> Bounds:
    """Whole epochs count from 0 or 1. Fractions say how many are done, to two decimals."""
    is_known = np.isfinite(steps + epochs) & (steps > 0)
    steps, epochs = steps[is_known], epochs[is_known]
    # Those that keep exact pace with the steps count what is done, and are not rounded.
    if epochs.size > 1 and epochs.all() and np.allclose(steps / epochs, steps[0] / epochs[0]):
        return Bounds.of(steps, epochs, 0, 0)
    below = 1 if epochs.min(initial=1) >= 1 else 0.005
    return Bounds.of(steps, epochs, below, 0.005 if (epochs % 1).any() else 1)


def _ratio(examples: Floats, steps: Floats) -> Bounds:
    """Of Trainer's last rates, which it rounds to three decimals and prints to four digits."""
    examples, steps = (rates[np.isfinite(rates) & (rates > 0.005)] for rates in (examples, steps))
    if not (examples.size and steps.size):
        return Bounds()
    ratio, error = examples[-1] / steps[-1], 0.0005 / steps[-1] + 0.001
    return Bounds(ratio * (1 - error), ratio * (1 + error))


def checked_sizes(
    settings: RunSettings, figures: Sequence[Figures], unit: str | None, options: ReadingOptions
) -> tuple[Floats, bool]:
    """The sizes as the runs' figures correct them, and whether some may still be one device's."""
    table, recorded = settings.table, settings.batch_sizes
    if options.runs is not None or options.pattern or options.batch_column:
        return recorded, False
    pairs = zip(figures, recorded, strict=True)
    measured = np.array([_measured(own, int(size), table, unit, options) for own, size in pairs])
    is_unknown = np.isnan(measured)
    sizes = np.where(is_unknown, recorded, measured)
    if is_unknown.any():
        groups: dict[str, list[int]] = {}
        for row, own in enumerate(figures):
            if own.epoch_steps.low > 1 and not own.epoch_steps.changes:
                groups.setdefault(str(settings.groups[row]), []).append(row)
        for rows in groups.values():
            _check_epochs([figures[row] for row in rows], sizes[rows], table, unit, options)
    is_whole = options.devices or names.rank(table.find("batch size") or "", "batch size") == 0
    lacks_devices = table.optional(DEVICES) == UNRECORDED
    return sizes, not is_whole and bool((lacks_devices & is_unknown).any())


def _measured(
    figures: Figures, size: int, table: Table, unit: str | None, options: ReadingOptions
) -> float:
    """The size that a run's own figures show, which is `size` if they agree, or else NaN."""
    name, epoch, counted, summary, _ = figures
    shown, what = (summary, "its summary") if summary.low else (counted, "its samples seen")
    if not shown.low and options.examples_per_epoch and epoch.low > 1:
        shown = Bounds(*(options.examples_per_epoch / x for x in reversed(epoch)))
        what = "its epochs"
    if not shown.low or figures.change:
        return math.nan
    # An epoch's last batch may be partial, or dropped.
    steps = max(epoch.low or 8, 1.1)
    low, high = 0.99 * shown.low * steps / (steps + 1), 1.01 * shown.high * steps / (steps - 1)
    if low <= size <= high or (options.devices and size > high):
        return size
    found = f"{name} is recorded at b = {size}, but by {what} a step has about"
    # A counter of samples may be one rank's, or the step one micro-batch.
    is_usable = size < low or not counted.low
    if not (summary.low or (unit == "updates" and is_usable)):
        cure = ", or if a step is an update of that size, give --steps-unit updates"
        raise table.error(
            f"{found} {shown.low:,.0f} examples; name its examples or epochs with "
            f"--steps-column{cure * is_usable}"
        )
    factors = range(math.ceil(low / size), math.floor(min(high, 2 * low) / size) + 1)
    if factors:
        # Of several that fit, devices and accumulation most likely come to the roundest.
        size *= max(factors, key=lambda x: math.gcd(x, 2**20))
    else:
        size = math.ceil(min(sum(shown) / 2, 1.01 * shown.low) - 0.1)
    table.notes.append(f"{found} {size:,} examples, which is used.")
    return size


def _check_epochs(
    runs: Sequence[Figures], sizes: Floats, table: Table, unit: str | None, options: ReadingOptions
) -> None:
    """An epoch has as many examples in each run of a group, unless sizes leave something out."""
    called = [run.name for run in runs]
    fewest, most = np.array([run.epoch_steps for run in runs]).T
    slack = _SHORTENED if options.last_loss else _ROUNDING
    # Some trainers call a fixed number of steps an epoch.
    has_one_length = fewest.max() <= most.min() and np.ptp(sizes)
    if has_one_length or np.max(sizes * (fewest - 1)) <= slack * np.min(sizes * (most + 1)):
        return
    # Unrecorded devices and accumulation leave out whole factors. Other faults are exceptions.
    examples = sizes * np.ceil(fewest)
    factors = examples.max() / examples
    is_whole = np.allclose(factors, factors.round(), rtol=0.1)
    usual = int(np.argmax(examples) if is_whole else np.argsort(examples)[(len(runs) - 1) // 2])
    pairs = zip(called, examples[usual] / examples, strict=True)
    odd = [f"{name} by {factor:.3g}" for name, factor in pairs if not 1 / slack < factor < slack]
    column = table.find("batch size")
    recorded = "a --pattern" if column == "batch size" else f"--batch-column {quoted(column)}"
    raise table.error(
        "the recorded sizes contradict the epochs, as if runs differ in their devices or "
        f"accumulation. Beside {called[usual]}, these are off: {', '.join(odd[:6])}; give "
        f"--examples-per-epoch {examples[usual]:.0f}{' --steps-unit updates' * (not unit)} if that "
        f"run's size is whole, or else the true number. If the runs had different data, {recorded} "
        "takes the sizes as they are"
    )
