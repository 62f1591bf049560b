"""The folders of Lightning's CSVLogger."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cbs_jax.logs.files import read_curve, settings_beside
from cbs_jax.logs.formats.log import BATCHES, EPOCH_STEPS, Log

_NOTE = (
    "Lightning's steps are as it logs them, from 0. Its batch size is one device's; give any other "
    "devices, and any accumulation that its settings lack, with --devices."
)


def read(files: Sequence[Path]) -> Iterator[Log]:
    for file in files:
        table, settings = read_curve(file), settings_beside(file.parent)
        accumulation = (
            x for name, x in settings.items() if name.endswith("accumulate_grad_batches")
        )
        settings[BATCHES] = next(accumulation, None)
        if {"epoch", "step"} <= set(table.names):
            ratios = (table.numbers("step") + 1) / (table.numbers("epoch") + 1)
            settings[EPOCH_STEPS] = np.fmax.reduce(ratios, initial=0) or None
        table.notes.append(_NOTE)
        yield Log(file.parent, table, settings)
