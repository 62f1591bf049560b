"""The folders of timm's train.py."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cbs_jax.logs.files import read_curve, settings_beside
from cbs_jax.logs.formats.log import BATCHES, Log

_NOTE = "timm's batch size is one device's; with several, give --devices."


def read(files: Sequence[Path]) -> Iterator[Log]:
    for file in files:
        table, settings = read_curve(file), settings_beside(file.parent)
        table.notes.append(_NOTE)
        settings |= {BATCHES: settings.get("grad_accum_steps"), "drop_last": True}
        yield Log(file.parent, table, settings)
