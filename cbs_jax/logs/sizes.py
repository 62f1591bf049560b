"""The examples in an update: a recorded batch size, times the devices and accumulation."""

import math

import numpy as np

from cbs_jax.core.run import Floats
from cbs_jax.logs import names
from cbs_jax.logs.formats import BATCHES, DEVICES, SEVERAL
from cbs_jax.logs.names import quoted
from cbs_jax.logs.numerals import device_count
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

_LONGEST_COUNT = 32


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
    if rank == 0:  # Such as global_batch_size.
        return given
    if DEVICES in table.names:
        return _with_recorded(table, given)
    devices, accumulation = table.find("devices"), table.find("accumulation")
    counts_all_nodes = devices and names.rank(devices, "devices") == 0
    columns = devices, None if counts_all_nodes else table.find("nodes"), accumulation
    beside = {name: counts_in(table, name) for name in columns if name}
    if rank == names.PER_DEVICE_RANK:
        if not (given or devices):
            raise table.error(
                f"{quoted(size)} is one device's batch; give --devices, the number of such "
                "batches in an update (1 if there is just one)"
            )
        if given:  # One number cannot stand for an accumulation that differs between the runs.
            beside = {name: x for name, x in beside.items() if name == accumulation and np.ptp(x)}
        return given | {quoted(name): counts for name, counts in beside.items()}
    if given:
        return given
    has_parts = any(names.rank(x, "batch size") == names.PER_DEVICE_RANK for x in table.names)
    doubts = [name for name, counts in beside.items() if counts.max() > 1]
    if doubts and rank is not None and not has_parts:
        raise table.error(
            f"{quoted(size)} may be one device's batch, beside {names.listed(doubts)}; give "
            f"--devices {quoted(','.join(doubts))} to multiply it, or --devices 1 if it is whole"
        )
    if names.SETTING.match(size):
        table.notes.append(f"{quoted(size)} is taken as a whole update's; if not, give --devices.")
    return {}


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
