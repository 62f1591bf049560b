"""The folders of Ultralytics' trainer, and of YOLOv5."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cbs_jax.logs.files import read_curve, settings_beside
from cbs_jax.logs.formats.log import BATCHES, Log


def read(files: Sequence[Path]) -> Iterator[Log]:
    """The trainer accumulates gradients until it has about `nbs` examples."""
    for file in files:
        settings = settings_beside(file.parent)
        size, nominal = (
            settings.get("batch") or settings.get("batch_size"),
            settings.get("nbs", "64"),
        )
        if size and (size + nominal).isdecimal() and int(size):
            settings[BATCHES] = max(round(int(nominal) / int(size)), 1)
        # The optimizer "auto" chooses a rate of its own.
        rate = settings.pop("lr0", None)
        settings["lr"] = None if settings.get("optimizer") == "auto" else rate
        yield Log(file.parent, read_curve(file), settings)
