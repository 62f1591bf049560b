"""Writes a scan as a results folder that is small enough to commit."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

import cbs_jax as cbs
from cbs_jax.core.run import Run, listing
from cbs_jax.store.folder import Folder, write_atomically
from cbs_jax.store.resuming import FIXED_OPTIONS

CURVE_ROWS, HISTORY_ROWS, DIGITS = 60, 16, 5


def keep(result: cbs.Result, path: Path) -> list[Run]:
    """Adds the runs to those in `path`, and returns the ones that it took.

    A run that is there gives way only to one that reached the target or got as far.
    """
    folder, settings = Folder(path), result.settings
    runs: dict[str, Run] = {}
    if old := folder.read_settings():
        _check_same_study(old, settings, path)
        runs = {run.run_id: run for run in folder.read_runs(old)}
        settings = settings | {"optimizers": old["optimizers"] | settings["optimizers"]}
    taken = [run for run in result.runs if run.steps and _replaces(run, runs.get(run.run_id))]
    if not taken:
        return []
    runs |= {run.run_id: _thinned(run) for run in taken}
    listed = [listing(run) for run in runs.values()]
    grid = {f"{x}s": sorted({run[x] for run in listed}) for x in ("batch_size", "seed")}
    options = settings["options"] | grid | {"time_limit": None}
    options["statistics"] = any(run.statistics for run in runs.values())
    # The folder joins the runs of several scans, so what the latest asked for no longer holds.
    labels = list(dict.fromkeys(run.label for run in runs.values()))
    study = {"kind": "scan", "batch_sizes": grid["batch_sizes"], "labels": labels}
    folder.write_settings(
        settings | {"runs": listed, "plan": {}, "options": options, "study": study}
    )
    for run in runs.values():
        folder.write_run(run)
    folder.write_table(list(runs.values()))
    return taken


def keep_prediction(source: Path, file: Path) -> None:
    """What `estimate` answered, without the path of its folder."""
    prediction = json.loads((source / "prediction.json").read_text()) | {"folder": None}
    if prediction["finished"]:
        write_atomically(file, json.dumps(prediction, indent=1))


def _replaces(new: Run, old: Run | None) -> bool:
    return old is None or new.status == "reached" or new.steps >= old.steps


def _check_same_study(old: dict[str, Any], new: dict[str, Any], path: Path) -> None:
    # Statistics do not change a run, and would double the time of one with a tiny batch.
    options = [name for name in FIXED_OPTIONS if name != "statistics"]
    # Whether a run fell short depends on its budget.
    options += ["max_epochs", "max_steps"]
    for part, names in ("problem", ["model", "data"]), ("options", options):
        for name in names:
            if old[part][name] != new[part][name]:
                raise cbs.InputError(
                    f"the scan is saved, but its {name} differs from that of the runs in {path}; "
                    "name another folder with --results to keep it"
                )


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
