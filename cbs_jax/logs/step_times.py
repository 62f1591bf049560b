"""The times of steps, from a small table or from the reports of a few short runs."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbs_jax.core.hardware import Timing
from cbs_jax.core.run import Floats
from cbs_jax.logs import callback, names
from cbs_jax.logs.names import quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.sources import load_table
from cbs_jax.logs.table import Table

MOST_TIMINGS = 100_000
_COLUMNS = "devices, microbatch_size and seconds_per_step"
# Rows that differ in one of these were taken on other work or other hardware.
_KINDS = re.compile(
    r"workload|task|benchmark|(device|gpu|chip|tpu|instance)(name|type|kind|model)?|hardware"
    r"|accelerator|cluster|machine|precision|dtype|sharding|activationcheckpointing"
)


def read_step_times(source: Any, decimal: str | None = None) -> list[Timing]:
    """`source` is a path, a data frame, columns by name or a list of rows."""
    if isinstance(source, str | os.PathLike):
        account = Table(os.fspath(source), pd.DataFrame())
        if starts := callback.starts_in(Path(source).expanduser(), account):
            return _of_reports(starts, account)
    table = load_table(source, ReadingOptions(decimal=decimal), "the step times")
    if len(table) > MOST_TIMINGS:
        raise table.error(f"it has {len(table):,} rows, and the limit is {MOST_TIMINGS:,}")
    return list(_of_table(table))


def _of_reports(starts: list[callback.ReportFile], account: Table) -> list[Timing]:
    found = []
    for last in (start.last for start in starts):
        if last.seconds_per_step and last.devices and last.microbatch_size:
            parts = (last.global_batch_size or 0) // (last.devices * last.microbatch_size)
            timing = Timing(
                last.devices,
                last.microbatch_size,
                last.accumulation or parts or 1,
                last.seconds_per_step,
                labels={"optimizer": last.optimizer} if last.optimizer else {},
                parameters=last.parameters,
            )
            found.append(timing)
    if not found:
        raise account.error(f"no report has {_COLUMNS}; let each run take 20 steps or more")
    return found


def _of_table(table: Table) -> Iterator[Timing]:
    pace = _required(table, table.choose("step time", "one column"), "seconds_per_step")
    # A row without a time is a set-up that was not run, or that ran out of memory.
    is_timed = table.is_numeric(pace) | ~table.text(pace).str.fullmatch("(?i)oom").to_numpy(bool)
    table = table.holding(table.frame[is_timed])
    table = table.holding(table.frame[~np.isnan(table.numbers(pace))])
    if not len(table):
        raise table.error(f"{quoted(pace)} has no values; fill in the seconds of one update")
    seconds = table.numbers(pace)
    table.require(seconds > 0, pace, "give the seconds of one update, above 0")
    devices = _filled(table, _devices_column(table))
    accumulation = np.nan_to_num(_optional(table, "accumulation"), nan=1)
    microbatches = _microbatches(table, devices * accumulation)
    syncs = np.full(len(table), np.nan)
    if name := table.find("sync time"):
        syncs = table.numbers(name)
        table.require(~((syncs < 0) | (syncs >= seconds)), name, f"give a part of {quoted(pace)}")
    parameters, lengths = _optional(table, "parameters"), _optional(table, "tokens an example")
    labels = _labels(table)
    for row in range(len(table)):
        yield Timing(
            int(devices[row]),
            int(microbatches[row]),
            int(accumulation[row]),
            float(seconds[row]),
            None if math.isnan(syncs[row]) else float(syncs[row]),
            {name: cells[row] for name, cells in labels.items() if cells[row]},
            None if math.isnan(parameters[row]) else int(parameters[row]),
            None if math.isnan(lengths[row]) else int(lengths[row]),
        )


def _required(table: Table, name: str | None, usual: str) -> str:
    if name is None:
        raise table.error(
            f"it has no column {usual}, but only {names.listed(table.names)}; a table of step "
            f"times has {_COLUMNS}"
        )
    return name


def _devices_column(table: Table) -> str:
    name = _required(table, table.choose("devices", "one column"), "devices")
    if "pernode" in names.simplified(name):
        raise table.error(f"{quoted(name)} counts one node's; add a column devices for them all")
    return name


def _filled(table: Table, name: str) -> Floats:
    counts = table.counts(name, "")
    table.require(np.isfinite(counts), name, "give it in every row")
    return counts


def _optional(table: Table, role: str) -> Floats:
    name = table.find(role)
    return table.counts(name, role) if name else np.full(len(table), np.nan)


def _microbatches(table: Table, parts: Floats) -> Floats:
    """Any whole batch beside the micro-batch has to be made of so many `parts`."""
    sizes = names.having(table.names, "batch size")
    own = [name for name in sizes if names.rank(name, "batch size") == names.PER_DEVICE_RANK]
    name = _required(table, own[0] if own else None, "microbatch_size")
    microbatches = _filled(table, name)
    for whole in (x for x in sizes if x not in own):
        differs = np.abs(table.counts(whole, "") - microbatches * parts) > 0
        cure = f"that is not devices × {quoted(name)} × accumulation; correct one of them"
        table.require(~differs, whole, cure)
    return microbatches


def _labels(table: Table) -> dict[str, list[str]]:
    columns = {role: table.find(role) for role in names.GROUP_ROLES}
    columns |= {x: x for x in table.names if _KINDS.fullmatch(names.simplified(x))}
    return {key: table.labels(name, "").tolist() for key, name in columns.items() if name}
