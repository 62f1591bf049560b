"""What a log's x axis counts, and how many updates that makes."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.core.run import Floats
from cbs_jax.logs import names
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import UNITS, ReadingOptions
from cbs_jax.logs.series import LoggedCurve
from cbs_jax.logs.settings import RunSettings, read_lengths
from cbs_jax.logs.table import Table
from cbs_jax.text import counted

# The first that a name fits says its unit. A plain "step" could be anything.
_NAMED = {
    "iter|update|(global|optimizer|train|training)step|stepsto": "updates",
    "step": None,
    "epoch": "epochs",
    "token": "tokens",
    "example|sample|image": "examples",
}
_CURE = "give --steps-unit updates, examples or tokens, or for epochs --examples-per-epoch"
# A log that has every one of so few steps may well be by epoch.
_MOST_EPOCHS = 1000


class StepUnits(NamedTuple):
    """A run's count x stands for (x + `behind`) times its entry in `updates`."""

    updates: Floats
    behind: int
    is_guess: bool

    def in_updates(self, counts: Floats, row: int) -> Floats:
        return np.asarray((counts + self.behind) * self.updates[row])


def unit_of(table: Table, name: str, options: ReadingOptions) -> str | None:
    """The unit of a column, if the user, the format, a column of units or its name tells."""
    named = next((x for key, x in _NAMED.items() if re.search(key, names.simplified(name))), None)
    # A format speaks of its own column of steps, and the user may have named another.
    is_its_own = named in (None, "updates") or names.rank(name, "steps") is not None
    told = table.unit if is_its_own else None
    if "unit" in table.names and not options.steps_unit:
        stated = table.labels("unit", "unit").str.lower().replace("samples", "examples")
        table.require(stated == stated.iloc[0], "unit", "fit the rows of each unit apart")
        told = stated.iloc[0] if stated.iloc[0] in UNITS else told
    unit = options.steps_unit or told or named
    if unit in (None, "reports") and options.updates_per_step != 1:
        return "updates"
    if unit == "reports" and not options.examples_per_epoch:
        raise table.error(f"Ray Tune's iterations count reports, and not updates; {_CURE}")
    return "epochs" if unit == "reports" else unit


def updates_in_one(
    unit: str | None, name: str, runs: RunSettings, options: ReadingOptions
) -> Floats:
    """For each run, the updates in one of `unit`. Without a unit, the options decide."""
    table, sizes = runs.table, runs.batch_sizes
    unit = unit or ("epochs" if options.examples_per_epoch else "updates")
    if unit == "updates":
        table.notes.append(f"A step is {counted(options.updates_per_step, 'update')}.")
        return np.full(len(sizes), float(options.updates_per_step))
    counts = f"{quoted(name)} counts {unit}"
    if options.updates_per_step != 1:
        raise table.error(f"{counts}, so drop --updates-per-step")
    table.notes.append(f"{counts}, which are converted to updates.")
    if unit == "examples":
        return 1 / sizes
    if unit == "epochs":
        if not options.examples_per_epoch:
            raise table.error(f"{counts}; give --examples-per-epoch, or another --steps-unit")
        column = table.own("drop_last")
        drops_last = bool(column and table.text(column).str.lower().eq("true").all())
        rounded = np.floor if drops_last else np.ceil
        return np.maximum(rounded(options.examples_per_epoch / sizes), 1)
    lengths = options.tokens_per_example or read_lengths(table, options)
    if np.isnan(lengths).any():
        raise table.error(f"{counts}; give --tokens-per-example, which is 1 if batches do too")
    return 1 / (sizes * lengths)


def scale_of_curves(
    unit: str | None,
    name: str,
    metric: str,
    runs: RunSettings,
    series: Sequence[LoggedCurve],
    options: ReadingOptions,
) -> StepUnits:
    """How the column `name` becomes updates. Without a `unit`, the curves may tell."""
    table, is_dense = runs.table, _has_every_step(series)
    if unit is None and is_dense and _counts_epochs(metric, table, series):
        unit = "epochs"
    may_be_epochs = unit in (None, "epochs")
    if may_be_epochs and is_dense and not options.examples_per_epoch:
        each = _updates_in_an_epoch(runs.batch_sizes, series)
        if each is not None:
            table.notes.append(f"{quoted(metric)} is by epoch; other metrics give the updates.")
            return StepUnits(each, _epochs_behind(table, series, options), is_guess=False)
    updates = updates_in_one(unit, name, runs, options)
    # Without the size of an epoch, that has refused epochs.
    is_epochs = may_be_epochs and options.examples_per_epoch
    behind = _epochs_behind(table, series, options) if is_epochs else 0
    return StepUnits(updates, behind, is_guess=not unit)


def _counts_epochs(metric: str, runs: Table, series: Sequence[LoggedCurve]) -> bool:
    """Whether Keras's callback named the metric, or a run has a value for each of its epochs."""
    if re.match("(train|validation)/epoch_", metric):
        return True
    column = runs.find("epochs")
    return bool(column and (runs.text(column) == [str(x.counts.size) for x in series]).any())


def _updates_in_an_epoch(sizes: Floats, series: Sequence[LoggedCurve]) -> Floats | None:
    """If another metric is logged by update, every run's epoch comes to the same examples."""
    epochs = [own.counts.max(initial=max(own.counts.size, 1)) for own in series]
    each = np.array([own.furthest for own in series]) / epochs
    is_alike = (sizes * (each - 1)).max() <= 1.1 * (sizes * each).min()
    return np.floor(each + 0.5) if is_alike and each.max() > 1.5 and np.ptp(sizes) else None


def check_guess(
    name: str,
    runs: RunSettings,
    taken: Floats,
    options: ReadingOptions,
    series: Sequence[LoggedCurve] = (),
) -> None:
    """Asks for the unit of a plain "step" if `taken`, the counts to the target, belie the guess.

    Updates fall as the batch grows, or at worst level off. Epochs, examples and tokens rise.
    """
    logs = pd.Series(np.log(np.maximum(taken, 1))).groupby(runs.batch_sizes).mean().dropna()
    if len(logs) < 2:
        return
    slope, counts = np.polyfit(np.log(logs.index), logs, 1)[0], f"the counts in {quoted(name)}"
    if options.examples_per_epoch:
        if slope < -0.5:
            raise runs.table.error(f"{counts} fall as updates do; say which with --steps-unit")
        return
    pairs = zip(series, runs.batch_sizes, strict=False)
    like_examples = not any((own.counts % size).any() for own, size in pairs)
    like_epochs = _has_every_step(series) and all(x.counts.size <= _MOST_EPOCHS for x in series)
    only_rises = (logs.cummax() - logs).max() < 0.2 and logs.iloc[-1] - logs.iloc[0] > 0.25
    if only_rises or (series and (like_examples or like_epochs) and slope > -0.25):
        raise runs.table.error(
            f"{counts} do not fall as the batch grows, as updates would; {_CURE}"
        )


def _has_every_step(series: Sequence[LoggedCurve]) -> bool:
    return all((np.diff(own.counts) == 1).all() for own in series)


def _epochs_behind(table: Table, series: Sequence[LoggedCurve], options: ReadingOptions) -> int:
    """1 if a log's first epoch is its epoch 0, and otherwise 0."""
    if options.first_epoch is not None:
        return 1 - options.first_epoch
    epochs = np.unique(np.concatenate([own.counts for own in series]))
    gap = np.diff(epochs).min(initial=np.inf)
    # Every fifth epoch is 4, 9, 14 and so on.
    if (epochs % 1).any() or not (0 in epochs or (gap > 1 and ((epochs + 1) % gap == 0).all())):
        return 0
    starts = np.array([x.values[:2] for x in series if x.counts.size > 1 and x.counts[0] == 0])
    if len(starts) > 1 and 5 * np.ptp(starts[:, 0]) < np.ptp(starts[:, 1]):
        raise table.error(
            "the runs are alike at epoch 0, as they would be before training; give --first-epoch 1 "
            "if that is so, or --first-epoch 0 if they had trained for an epoch by then"
        )
    table.notes.append("Epochs count from 0, so one is added; --first-epoch 1 says otherwise.")
    return 1
