"""The columns that say how a run was set up: batch size, rate, seed and group."""

import math
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.core.run import NO_SEED, Floats, Run
from cbs_jax.logs import names
from cbs_jax.logs.formats.log import BATCHES, DEVICES, EPOCH_STEPS
from cbs_jax.logs.groups import read_labels
from cbs_jax.logs.identity import completed
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

_LONGEST_COUNT = 32
_AMOUNTS = "parameters", "budget"


class RunSettings(NamedTuple):
    """One value a run in each. `table` has a row for each, with all that is known of it."""

    table: Table
    batch_sizes: Floats
    groups: list[dict[str, str]]
    rates: list[float | None]
    seeds: list[int]

    def run(self, row: int, **outcome: Any) -> Run:
        """The run in a row, with what became of it."""
        setup: dict[str, Any] = {"learning_rate": self.rates[row], "seed": self.seeds[row]}
        return Run(batch_size=int(self.batch_sizes[row]), **setup | outcome)


def read_settings(runs: Table, options: ReadingOptions) -> RunSettings:
    """The settings of the runs in a table that has a row for each."""
    table = completed(runs, options)
    sizes = _batch_sizes(table, options)
    rates: list[float | None] = [None] * len(table)
    seeds = [NO_SEED] * len(table)
    if name := table.find("learning rate", options.lr_column, "--lr-column"):
        rates = _mapped(pd.Series(table.numbers(name, "learning rate")), _as_rate)
        if 0 < (blank := rates.count(None)) < len(table):
            table.notes.append(f"There is no learning rate for {blank:,} of the runs.")
    if name := table.find("seed"):
        seeds = _mapped(table.labels(name, "seed"), as_seed)
    labels = pd.DataFrame(read_labels(table, options, sizes), table.frame.index).assign(_="")
    codes = labels.groupby(list(labels), sort=False).ngroup().to_numpy()
    _check_epochs(table, options, sizes, codes)
    distinct = labels.drop_duplicates().to_dict("records")
    groups = [{name: label for name, label in row.items() if label} for row in distinct]
    return RunSettings(table, sizes, [groups[code] for code in codes.tolist()], rates, seeds)


def read_counts(table: Table, name: str, role: str) -> Floats:
    """A column of whole numbers from 1, with NaN where there is none."""
    values = table.numbers(name, role, counts=True)
    # An amount such as 20 tokens a parameter, or 10^4.5, is worked out and seldom whole.
    values = np.where(values > 1e3, np.round(values), values) if role in _AMOUNTS else values
    whole = (values >= 1) & (values < 1e15) & (values == np.floor(values))
    table.require(whole | np.isnan(values), name, "give a whole number, 1 or more")
    return values


def _as_rate(value: float) -> float | None:
    """A rate without the noise of float32, so that equal rates compare equal."""
    return None if np.isnan(value) else float(f"{value:.6g}")


def as_seed(text: str) -> int:
    """A seed only tells repeats apart, so any text can stand for one."""
    if match := re.fullmatch(r"(\d{1,39})(\.0)?", text):
        return int(match[1])
    return zlib.crc32(text.encode()) if text else NO_SEED


def _mapped(cells: pd.Series, convert: Callable[[Any], Any]) -> list[Any]:
    codes, distinct = cells.factorize(use_na_sentinel=False)
    return list(map(list(map(convert, distinct)).__getitem__, codes.tolist()))


def _batch_sizes(table: Table, options: ReadingOptions) -> Floats:
    """The examples in one update."""
    name = table.find("batch size", options.batch_column, "--batch-column") or ""
    sizes = read_counts(table, name, "batch size")
    table.require(np.isfinite(sizes), name, "give every row a size")
    if options.batch_column is None and np.sum(np.diff(np.unique(sizes)) == 1) > _LONGEST_COUNT:
        raise table.error(
            f"{quoted(name)} counts up one by one, like a batch's number and not its size; "
            "name the column of sizes with --batch-column, or rename this one"
        )
    if options.devices is None and names.rank(name, "batch size") == names.PER_DEVICE_RANK:
        raise table.error(
            f"{quoted(name)} is one device's batch; give --devices, the number of such batches "
            "in an update (1 if there is just one)"
        )
    if factors := _factors(table, options, is_whole=names.rank(name, "batch size") == 0):
        if used := [what for what, factor in factors.items() if np.any(factor > 1)]:
            table.notes.append(
                f"The batch is per device, and is multiplied by {' and '.join(used)}."
            )
        return np.asarray(math.prod(factors.values(), start=sizes))
    if names.SETTING.match(name):
        table.notes.append(f"{quoted(name)} is taken as a whole update's; if not, give --devices.")
    for other in (x for x in table.names if "accum" in x.lower() and table.text(x).ne("").any()):
        if other == "accumulation" and "sfo" in table.names:
            raise table.error("these runs count micro-batches; name the scan's folder instead")
        is_recorded = table.settings is not None or options.runs is not None
        if is_recorded and table.text(other).nunique() > 1:
            raise table.error(f"{quoted(other)} differs; give it, or else 1, as --devices")
        table.notes.append(f"The batch size is not multiplied by {quoted(other)}.")
    return sizes


def _factors(table: Table, options: ReadingOptions, *, is_whole: bool) -> dict[str, Any]:
    """A tool's record of accumulation and devices. What the user gives replaces the devices."""
    recorded = [name for name in (BATCHES, DEVICES) if name in table.names and not is_whole]
    factors = {f"the {x}": np.nan_to_num(read_counts(table, x, ""), nan=1) for x in recorded}
    if (devices := options.devices) is None:
        return factors
    counts: Any = devices
    if isinstance(devices, str):
        counts = read_counts(table, devices := table.named(devices), "devices")
        table.require(np.isfinite(counts), devices, "give the number of devices")
    if "accum" in str(devices) or (
        DEVICES in recorded and np.all(math.prod(factors.values()) == counts)
    ):
        return {repr(devices): counts}  # The user has counted the accumulation in.
    factors.pop(f"the {DEVICES}", None)
    return factors | {repr(devices): counts}


def _check_epochs(table: Table, options: ReadingOptions, sizes: Floats, groups: np.ndarray) -> None:
    """An epoch has as many examples in every run, unless the sizes leave something out."""
    if EPOCH_STEPS in table.names and options.devices is None and not options.batch_column:
        examples = pd.Series(sizes * table.numbers(EPOCH_STEPS))
        if ((examples - sizes).groupby(groups).max() > 1.4 * examples.groupby(groups).min()).any():
            raise table.error(
                f"by the recorded batch sizes an epoch has from {examples.min():,.0f} to "
                f"{examples.max():,.0f} examples, so runs seem to differ in their devices or "
                "accumulation; give the whole sizes with --runs or --pattern, or else --devices 1"
            )
