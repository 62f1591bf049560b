"""The examples in an update: from what a log records, and checked against what it counts."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.core.run import Floats
from cbs_jax.logs import names
from cbs_jax.logs.formats import BATCHES, DEVICES, SEVERAL
from cbs_jax.logs.names import quoted
from cbs_jax.logs.numerals import device_count
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.series import LoggedCurve
from cbs_jax.logs.table import Table

# The roles of the metrics that bear on a run's size. Trainer logs the rates in its summary.
COUNTERS, RATES = ("epoch", "examples so far"), ("examples a second", "steps a second")
_LONGEST_COUNT = 32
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
    """A run's steps in an epoch, and its examples in a step by a counter or by Trainer's rates."""

    epoch_steps: Bounds = Bounds()
    counted: Bounds = Bounds()
    summary: Bounds = Bounds()


def whole_sizes(table: Table, options: ReadingOptions) -> Floats:
    """Each run's recorded size, times its devices and accumulation."""
    name = table.choose("batch size", "--batch-column") or ""
    sizes = table.counts(name, "batch size")
    table.require(np.isfinite(sizes), name, "give every row a size")
    if options.batch_column is None and np.sum(np.diff(np.unique(sizes)) == 1) > _LONGEST_COUNT:
        raise table.error(
            f"{quoted(name)} counts up one by one, like a batch's number and not its size; "
            "name the column of sizes with --batch-column, or rename this one"
        )
    factors = _factors(table, name, options)
    if used := [what for what, factor in factors.items() if np.any(factor > 1)]:
        table.notes.append(f"The batch is per device, and is multiplied by {' and '.join(used)}.")
    return np.asarray(math.prod(factors.values(), start=sizes))


def _factors(table: Table, size: str, options: ReadingOptions) -> dict[str, Floats]:
    """A tool knows what its size leaves out. Of any other size, the name or the user has to say."""
    rank, given = names.rank(size, "batch size"), _given_factors(table, options.devices)
    if rank == 0:
        return given
    if DEVICES in table.names:
        return _with_recorded(table, given)
    found = {role: table.find(role) for role in ("devices", "nodes", "accumulation")}
    if found["devices"] and names.rank(found["devices"], "devices") == 0:
        del found["nodes"]
    beside = {quoted(x): counts_in(table, x) for x in found.values() if x}
    if rank == names.PER_DEVICE_RANK:
        if not (given or found["devices"]):
            raise table.error(
                f"{quoted(size)} is one device's batch; give --devices, the number of such "
                "batches in an update (1 if there is just one)"
            )
        # One number cannot stand for an accumulation that differs between the runs.
        name = quoted(found["accumulation"])
        return given | {x: y for x, y in beside.items() if not given or (x == name and np.ptp(y))}
    has_parts = any(names.rank(x, "batch size") == names.PER_DEVICE_RANK for x in table.names)
    doubts = [x for x in found.values() if x and beside[quoted(x)].max() > 1]
    if doubts and rank is not None and not (given or has_parts):
        raise table.error(
            f"{quoted(size)} may be one device's batch, beside {names.listed(doubts)}; give "
            f"--devices {quoted(','.join(doubts))} to multiply it, or --devices 1 if it is whole"
        )
    if names.SETTING.match(size) and not given:
        table.notes.append(f"{quoted(size)} is taken as a whole update's; if not, give --devices.")
    return given


def counts_in(table: Table, name: str) -> Floats:
    """A column of devices or batches, with 1 for what is no count, such as "auto"."""
    codes, texts = table.text(name).factorize()
    return np.asarray(np.take([device_count(text) or 1 for text in texts], codes), float)


def _given_factors(table: Table, devices: int | str | None) -> dict[str, Floats]:
    if not isinstance(devices, str):
        return {str(devices): np.full(len(table), float(devices))} if devices else {}
    factors = {}
    for name in map(table.named, [devices] if table.own(devices) else devices.split(",")):
        table.require(table.labels(name, "devices").str.contains(r"\d"), name, "give a count")
        factors[quoted(name)] = counts_in(table, name)
    return factors


def _with_recorded(table: Table, given: dict[str, Floats]) -> dict[str, Floats]:
    """What the user gives replaces a tool's devices, unless it counts the accumulation in."""
    devices = table.numbers(DEVICES, "")
    batches = np.fmax(table.optional(BATCHES), 1)
    if not given:
        if (devices == SEVERAL).any():
            raise table.error(
                "the recorded batch is one device's, and the runs had several without saying how "
                "many; give --devices N, or the whole sizes with --runs"
            )
        return {f"the {BATCHES}": batches, f"the {DEVICES}": np.fmax(devices, 1)}
    is_whole = "accum" in "".join(given) or np.all(batches * devices == math.prod(given.values()))
    return given if is_whole else {f"the {BATCHES}": batches} | given


def read_figures(
    losses: Sequence[LoggedCurve],
    counters: Mapping[str, Sequence[LoggedCurve]],
    options: ReadingOptions,
) -> list[Figures]:
    """For each run, from the curves that it has of the `COUNTERS` and `RATES`."""

    def figures(row: int, loss: LoggedCurve) -> Figures:
        own = {role: curves[row].values for role, curves in counters.items()}
        absent = np.full(loss.counts.size, np.nan)
        epochs, examples, *rates = (own.get(role, absent) for role in COUNTERS + RATES)
        # Tests after training count in ways of their own, and so are passed over if possible.
        is_training = np.isfinite(loss.values + epochs)
        steps = loss.counts * options.updates_per_step
        epochs = np.where(is_training, epochs, np.nan) if is_training.any() else epochs
        counted = Bounds.of(examples, steps, 1, 1)
        return Figures(_epoch_steps(steps, epochs), counted, _ratio(*rates))

    return [figures(row, loss) if counters else Figures() for row, loss in enumerate(losses)]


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
    table: Table,
    sizes: Floats,
    figures: Sequence[Figures],
    called: Sequence[str],
    options: ReadingOptions,
    *,
    counts_updates: bool,
) -> tuple[Floats, np.ndarray]:
    """The sizes as the runs' own figures correct them, and which of them those measure."""
    sizes, measured = sizes.copy(), np.full(len(sizes), False)
    for row, (epoch, counted, summary) in enumerate(figures):
        shown, what = (summary, "its summary") if summary.low else (counted, "its samples seen")
        if not shown.low and options.examples_per_epoch and epoch.low > 1:
            shown = Bounds(*(options.examples_per_epoch / x for x in reversed(epoch)))
            what = "its epochs"
        if not shown.low or epoch.changes or counted.changes:
            continue
        # An epoch's last batch may be partial, or dropped.
        steps = max(epoch.low or 8, 1.1)
        low, high = 0.99 * shown.low * steps / (steps + 1), 1.01 * shown.high * steps / (steps - 1)
        size, measured[row] = int(sizes[row]), True
        if low <= size <= high or (options.devices and size > high):
            continue
        found = f"{called[row]} is recorded at b = {size}, but by {what} a step has about"
        # A counter of samples may be one rank's, or the step one micro-batch.
        is_usable = size < low or not counted.low
        if not (summary.low or (counts_updates and is_usable)):
            cure = ", or if a step is an update of that size, give --steps-unit updates"
            raise table.error(
                f"{found} {shown.low:,.0f} examples; name its examples or epochs with "
                f"--steps-column{cure * is_usable}"
            )
        factors = range(math.ceil(low / size), math.floor(min(high, 2 * low) / size) + 1)
        # Of several that fit, devices and accumulation most likely come to the roundest.
        factor = max(factors, key=lambda x: math.gcd(x, 2**20), default=0)
        mean = min(sum(shown) / 2, 1.01 * shown.low)
        sizes[row] = size * factor if factor else math.ceil(mean - 0.1)
        table.notes.append(f"{found} {sizes[row]:,.0f} examples, which is used.")
    return sizes, measured


def check_epochs(
    table: Table,
    runs: Sequence[tuple[str, float, Bounds]],
    options: ReadingOptions,
    *,
    is_guess: bool,
) -> None:
    """An epoch has as many examples in each run of a group, unless sizes leave something out."""
    runs = [run for run in runs if run[2].low > 1 and not run[2].changes]
    if not runs:
        return
    called, sizes, bounds = zip(*runs, strict=True)
    fewest, most = np.array(bounds).T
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
        f"--examples-per-epoch {examples[usual]:.0f}{' --steps-unit updates' * is_guess} if that "
        f"run's size is whole, or else the true number. If the runs had different data, {recorded} "
        "takes the sizes as they are"
    )
