"""The examples in an update: a recorded batch size, times the devices and accumulation."""

import math
import re

import numpy as np

from cbs_jax.core.run import Floats
from cbs_jax.logs import names
from cbs_jax.logs.formats import BATCHES, DEVICES, SEVERAL, UNRECORDED
from cbs_jax.logs.names import quoted
from cbs_jax.logs.numerals import device_count
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

_LONGEST_COUNT = 32
# Columns with such words may multiply a batch, or share one among several devices.
_UNCLEAR = re.compile(r"(?i)(?<!eval.)accum|parallel|(?<![a-z])(gpus|[tpc]p)(?![a-z])")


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


def placements(table: Table, options: ReadingOptions, sizes: Floats) -> tuple[Floats, Floats]:
    """Each run's devices and micro-batch, given its whole size; NaN where the log lacks them."""
    batches = np.fmax(table.optional(BATCHES), 1) if BATCHES in table.names else 1
    if BATCHES not in table.names and (name := table.find("accumulation")):
        batches = counts_in(table, name)
    parts = [x for x in table.names if names.rank(x, "batch size") == names.PER_DEVICE_RANK]
    recorded = counts_in(table, parts[0] if parts else table.find("batch size") or "")
    devices = sizes / recorded / batches
    if not parts and np.all(sizes == recorded):
        column = table.find("devices")
        is_counted = (column and names.rank(column, "devices") == 0) or not table.find("nodes")
        devices = counts_in(table, column) if column and is_counted else np.nan * sizes
        if (options.devices == 1 and not column) or (table.optional(DEVICES) == 1).all():
            devices = np.ones(len(table))
    microbatches = sizes / devices / batches
    is_whole = (devices % 1 == 0) & (microbatches % 1 == 0)
    return np.where(is_whole, devices, np.nan), np.where(is_whole, microbatches, np.nan)


def _factors(table: Table, size: str, options: ReadingOptions) -> dict[str, Floats]:
    """A tool knows what its size leaves out. Of any other size, the name or the user has to say."""
    rank, given = names.rank(size, "batch size"), _given_factors(table, options.devices)
    if rank == 0:  # Such as global_batch_size.
        return given
    devices, accumulation = table.find("devices"), table.find("accumulation")
    counts_all_nodes = devices and names.rank(devices, "devices") == 0
    columns = devices, None if counts_all_nodes else table.find("nodes"), accumulation
    beside = {name: counts_in(table, name) for name in columns if name}
    is_per_device = rank == names.PER_DEVICE_RANK
    if not (given or rank is None):
        _check_clear(table, size)
    if DEVICES in table.names:
        return _with_recorded(table, given)
    if given and accumulation and (is_per_device or options.devices != 1):
        whole = math.prod(beside.values()) if devices else math.nan
        return _with_accumulation(given, quoted(accumulation), beside[accumulation], whole)
    if given:
        return given
    if is_per_device:
        if not devices:
            raise table.error(
                f"{quoted(size)} is one device's batch; give --devices, the number of devices "
                "that each have such a batch (1 if there is just one)"
            )
        return {quoted(name): counts for name, counts in beside.items()}
    if rank is not None and (doubts := _left_out_of(table, size, beside)):
        raise table.error(
            f"{quoted(size)} may be one device's batch, beside {names.listed(doubts)}; give "
            f"--devices {quoted(','.join(doubts))} to multiply it, or --devices 1 if it is whole"
        )
    if names.SETTING.match(size):
        table.notes.append(f"{quoted(size)} is taken as a whole update's; if not, give --devices.")
    return {}


def _check_clear(table: Table, size: str) -> None:
    unknown = (x for x in table.names if x not in (BATCHES, DEVICES) and not names.is_known(x))
    if unclear := [x for x in unknown if _UNCLEAR.search(x) and counts_in(table, x).max() > 1]:
        raise table.error(
            f"{names.listed(unclear)} may change how many of {quoted(size)} make an update; give "
            "--devices, the number or the columns to multiply it by, or 1 if it is whole"
        )


def _left_out_of(table: Table, size: str, beside: dict[str, Floats]) -> list[str]:
    """The factors above 1, unless one device's size shows that `size` has them."""
    doubts = [name for name, counts in beside.items() if counts.max() > 1]
    parts = [x for x in table.names if names.rank(x, "batch size") == names.PER_DEVICE_RANK]
    if not parts:
        return doubts
    batches = table.numbers(size, counts=True) / counts_in(table, parts[0])
    if np.all(batches >= math.prod(beside.values())):
        return []
    included = next((name for name in doubts if np.all(batches == beside[name])), None)
    return [name for name in doubts if name != included]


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
    """A tool's own factors. Where it recorded none, a run's name may show that there are some."""
    devices = table.numbers(DEVICES, "")
    if name := table.find("devices"):
        devices[(devices == UNRECORDED) & (counts_in(table, name) > 1)] = SEVERAL
    batches = np.fmax(table.optional(BATCHES), 1)
    if BATCHES not in table.names and (name := table.find("accumulation")):
        batches = counts_in(table, name)
    if given:
        return _with_accumulation(given, f"the {BATCHES}", batches, batches * devices)
    if (devices == SEVERAL).any():
        raise table.error(
            "the recorded batch is one device's, and the runs had several without saying how "
            "many; give --devices N, or the whole sizes with --runs"
        )
    return {f"the {BATCHES}": batches, f"the {DEVICES}": np.fmax(devices, 1)}


def _with_accumulation(
    given: dict[str, Floats], called: str, batches: Floats, whole: Floats | float
) -> dict[str, Floats]:
    """What the user gives replaces the devices, unless it counts the accumulation in."""
    is_named = "accum" in "".join(given) or called in given
    is_whole = is_named or np.all(whole == math.prod(given.values()))
    return given if is_whole else given | {called: batches}
