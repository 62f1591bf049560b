"""MLflow's stores: its database, `mlflow.db`, and its folder of runs, `mlruns`."""

import contextlib
import io
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs.files import read_document, read_text
from cbs_jax.logs.formats import Log, each
from cbs_jax.logs.table import Table

_RUNS = """
    SELECT run_uuid, runs.name, experiment_id FROM runs JOIN experiments USING (experiment_id)
    WHERE 'deleted' NOT IN (runs.lifecycle_stage, experiments.lifecycle_stage)
    ORDER BY start_time
"""
# It stores a NaN as 0 with is_nan set, and an infinity as the largest float.
_METRICS = """
    SELECT run_uuid, timestamp, step, key,
        CASE WHEN is_nan OR ABS(value) > 1e308 THEN NULL ELSE value END AS value
    FROM metrics WHERE key NOT LIKE 'system/%' ORDER BY timestamp, step
"""


def is_database(file: Path) -> bool:
    with contextlib.suppress(sqlite3.Error), _opened(file) as database:
        return bool(database.execute("SELECT run_uuid FROM metrics LIMIT 0").description)
    return False


def read_databases(files: Sequence[Path]) -> Iterator[Log]:
    for file in files:
        try:
            with _opened(file) as database:
                runs = database.execute(_RUNS).fetchall()
                metrics = dict(list(pd.read_sql(_METRICS, database).groupby("run_uuid")))
                given = database.execute("SELECT run_uuid, key, value FROM params").fetchall()
        except (sqlite3.Error, pd.errors.DatabaseError):
            raise InputError(f"MLflow's database {file} is damaged; copy it again") from None
        params: dict[str, dict[str, str]] = {}
        for run, key, value in given:
            params.setdefault(run, {})[key] = value
        for run, name, experiment in runs:
            if run in metrics:
                frame = metrics[run].drop(columns="run_uuid")
                yield _log(file / run, name, str(experiment), frame, params.get(run, {}))


def read_folders(files: Sequence[Path]) -> Iterator[Log]:
    """A run has a file for each parameter, and one for each metric with a line for each value."""
    return (log for log in each(files, _read_folder) if log.fault or len(log.table))


def _opened(file: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{file.resolve().as_uri()}?mode=ro", uri=True))


def _log(path: Path, name: str, experiment: str, frame: Any, params: dict[str, str]) -> Log:
    frame = frame.assign(run_id=path.name, run=name or path.name)
    return Log(path, Table(str(path), frame, "line"), {"experiment_number": experiment} | params)


def _read_folder(file: Path) -> Log:
    about, folder = read_document(file), file.parent
    # A logged model repeats its run's metrics, and the machine's have steps of their own.
    is_run = about.get("lifecycle_stage") != "deleted" and "model_id" not in about
    texts = _texts(folder / "metrics").items() if is_run else ()
    metrics = [_metric(x, text) for x, text in texts if "\n" in text and x[:7] != "system/"]
    frame, params = pd.concat(metrics or [pd.DataFrame()]), _texts(folder / "params")
    return _log(folder, about.get("run_name", ""), folder.parent.name, frame, params)


def _metric(name: str, text: str) -> pd.DataFrame:
    whole_lines = io.StringIO(text[: text.rindex("\n")])
    try:
        frame = pd.read_csv(whole_lines, sep=" ", header=None, usecols=range(3), dtype=str)
    except ValueError:
        raise InputError(f"MLflow's file of the metric {name!r} is damaged; remove it") from None
    return frame.set_axis(["timestamp", "value", "step"], axis=1).assign(key=name)


def _texts(folder: Path) -> dict[str, str]:
    files = (file for file in sorted(folder.rglob("[!.]*")) if file.is_file())
    return {file.relative_to(folder).as_posix(): read_text(file) for file in files}
