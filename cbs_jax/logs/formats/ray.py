"""The trials' folders of Ray Tune."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cbs_jax.logs.files import read_curve, settings_beside
from cbs_jax.logs.formats.log import Log


def read(files: Sequence[Path]) -> Iterator[Log]:
    """A trial has the same results twice. The JSON also shows settings that change on the way."""
    for folder, file in {file.parent: file for file in files}.items():
        table = read_curve(file)
        if not table.axis(logged=True):
            table.frame = table.frame.assign(step=table.frame.get("training_iteration"))
            table.unit = "reports"
        yield Log(folder, table, settings_beside(folder))
