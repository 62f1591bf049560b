"""Lightning's folders, from its CSVLogger or its TensorBoardLogger."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbs_jax.logs import names
from cbs_jax.logs.files import read_curve, settings_beside
from cbs_jax.logs.formats import BATCHES, DEVICES, SEVERAL, UNRECORDED, Log
from cbs_jax.logs.numerals import device_count
from cbs_jax.logs.table import Table


def read(file: Path) -> Log:
    table = read_curve(file)
    return as_log(file.parent, table, settings_beside(file.parent), bool(table.own("epoch")))


def as_log(folder: Path, table: Table, settings: dict[str, Any], has_epochs: bool) -> Log:
    """It logs epochs unless the user logs a step of their own. Its own counts from 0."""
    if has_epochs and (step := table.own("step")):
        table.frame = table.frame.assign(**{step: table.numbers(step, counts=True) + 1})
        table.unit = "updates"
    # Its own batch is one device's.
    batches = device_count(_setting(settings, "accumulation"))
    return Log(folder, table, settings | {BATCHES: batches, DEVICES: _devices(settings)})


def _devices(settings: Mapping[str, Any]) -> int:
    strategies = (str(x) for name, x in settings.items() if name.split(".")[-1] == "strategy")
    strategy, given = next(strategies, "").lower(), _setting(settings, "devices")
    if strategy == "dp":  # It splits one batch among the devices.
        return 1
    nodes = device_count(_setting(settings, "nodes")) or 1
    if count := device_count(given):
        is_total = any(names.rank(f"config.{name}", "devices") == 0 for name in settings)
        return count if is_total else count * nodes
    is_spread = given == "-1" or nodes > 1 or strategy.startswith(("ddp", "fsdp", "deepspeed"))
    return SEVERAL if is_spread else UNRECORDED


def _setting(settings: Mapping[str, Any], role: str) -> str:
    best = names.best((f"config.{name}" for name in settings), role)
    return str(settings[best[0].removeprefix("config.")]) if best else ""
