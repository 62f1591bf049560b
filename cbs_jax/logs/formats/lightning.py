"""The folders of Lightning's CSVLogger."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbs_jax.logs.files import read_curve, settings_beside
from cbs_jax.logs.formats.log import BATCHES, DEVICES, EPOCH_STEPS, Log

_NOTE = (
    "Lightning's steps are as it logs them, from 0. Its batch size is one device's; give any other "
    "devices that its settings lack with --devices."
)


def read(files: Sequence[Path]) -> Iterator[Log]:
    for file in files:
        table, settings = read_curve(file), settings_beside(file.parent)
        if {"epoch", "step"} <= set(table.names):
            steps, epochs = table.numbers("step"), table.numbers("epoch")
            ratios = ((steps + 1) / (epochs + 1))[epochs < np.fmax.reduce(epochs, initial=0)]
            settings[EPOCH_STEPS] = np.fmax.reduce(ratios, initial=0) or None
        table.notes.append(_NOTE)
        yield Log(file.parent, table, with_factors(settings))


def with_factors(settings: dict[str, Any]) -> dict[str, Any]:
    """Adds the accumulation and the devices, where the Trainer's own arguments were recorded."""
    accumulation = (x for name, x in settings.items() if name.endswith("accumulate_grad_batches"))
    devices, nodes = settings.get("trainer.devices", ""), settings.get("trainer.num_nodes", "1")
    count = int(devices) * int(nodes) if devices and f"{devices}{nodes}".isdecimal() else None
    return settings | {BATCHES: next(accumulation, None), DEVICES: count}
