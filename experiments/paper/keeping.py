"""Writes a scan as a results folder that is small enough to commit."""

import dataclasses
import json
from pathlib import Path

import numpy as np

import cbs_jax as cbs
from cbs_jax.study.folder import Folder, write_atomically
from cbs_jax.study.identity import listing
from cbs_jax.study.records import Run
from experiments.paper.studies import PREDICTION

CURVE_ROWS, HISTORY_ROWS, DIGITS = 60, 16, 5


def keep(result: cbs.ScanResult, path: Path) -> None:
    runs, folder = [_thinned(run) for run in result.runs], Folder(path)
    folder.read_settings()  # Refuses a folder that holds other work.
    folder.write_settings(result.settings | {"runs": [listing(run) for run in runs], "plan": {}})
    for run in runs:
        folder.write_run(run)
    folder.write_table(runs)
    for file in path.glob("runs/*.json"):
        if file.stem not in {run.run_id for run in runs}:
            file.unlink()


def keep_prediction(source: Path, path: Path) -> None:
    """What `estimate` answered, without the path of its folder."""
    prediction = json.loads((source / PREDICTION).read_text()) | {"folder": None}
    if prediction["finished"]:
        write_atomically(path / PREDICTION, json.dumps(prediction, indent=1))


def _thinned(run: Run) -> Run:
    statistics = run.statistics and dataclasses.replace(
        run.statistics,
        history=_thin(run.statistics.history, HISTORY_ROWS),
        noise_history=_thin(run.statistics.noise_history, HISTORY_ROWS),
    )
    curve = _thin(run.curve, CURVE_ROWS, run.epoch_mean_steps, run.full_loss_steps)
    return dataclasses.replace(run, curve=curve, statistics=statistics)


def _thin(columns: dict[str, np.ndarray], rows: int, *marks: int | None) -> dict[str, np.ndarray]:
    """About so many rows, even in log steps, with the last and the first from each of `marks`."""
    if not len(steps := columns.get("steps", np.empty(0))):
        return columns
    wanted = [*np.geomspace(max(steps[0], 1), steps[-1], rows), *filter(None, marks)]
    kept = np.unique(np.searchsorted(steps, wanted).clip(max=len(steps) - 1))
    return {
        name: x[kept] if name == "steps" else np.array([float(f"{y:.{DIGITS}g}") for y in x[kept]])
        for name, x in columns.items()
    }
