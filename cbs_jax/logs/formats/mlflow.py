"""MLflow's folder of runs, `mlruns`."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs.files import read_document, read_text
from cbs_jax.logs.formats.log import Log
from cbs_jax.logs.table import Table

_COLUMNS = ["timestamp", "value", "step"]


def read(files: Sequence[Path]) -> Iterator[Log]:
    """A run has a file for each parameter, and one for each metric with a line for each value."""
    for file in files:
        about, folder = read_document(file), file.parent
        texts = _texts(folder / "metrics").items()
        # The machine's metrics have steps of their own, and a logged model repeats its run's.
        metrics = [_metric(x, text) for x, text in texts if "\n" in text and x[:7] != "system/"]
        if metrics and about.get("lifecycle_stage") != "deleted" and "model_id" not in about:
            frame = pd.concat(metrics).assign(run_id=folder.name)
            frame["run"] = about.get("run_name") or folder.name
            settings = {"experiment_number": folder.parent.name} | _texts(folder / "params")
            yield Log(folder, Table(str(folder), frame, "line"), settings)


def _metric(name: str, text: str) -> pd.DataFrame:
    whole_lines = io.StringIO(text[: text.rindex("\n")])
    try:
        frame = pd.read_csv(whole_lines, sep=" ", header=None, usecols=range(3), dtype=str)
    except ValueError:
        raise InputError(f"MLflow's file of the metric {name!r} is damaged; remove it") from None
    return frame.set_axis(_COLUMNS, axis=1).assign(key=name)


def _texts(folder: Path) -> dict[str, str]:
    files = (file for file in sorted(folder.rglob("[!.]*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): read_text(file) for file in files}
