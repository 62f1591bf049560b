"""Runs `find_ramp`, with its defaults, on workloads of many kinds."""

import json
import statistics
from pathlib import Path
from typing import Any

import cbs_jax as cbs
from experiments.markdown import table
from experiments.ramps.workloads import RESULTS, Workload, saving, workloads


def measure(workload: Workload) -> None:
    if (file := RESULTS / f"{workload.name}.json").exists():
        return
    found = cbs.find_ramp(workload.problem(), **workload.options)
    (group,) = found.to_dict()["groups"]
    fresh = sum(run.seed in found.settings["fresh_seeds"] for run in found.runs)
    kept = {name: group[name] for name in group if name.startswith(("ramp", "steps", "wins"))}
    file.write_text(json.dumps(kept | {"runs": [len(found.runs) - fresh, fresh]}) + "\n")


def markdown() -> str:
    rows: list[list[Any]] = []
    saved = []
    for workload in workloads("", Path()):
        found = json.loads((RESULTS / f"{workload.name}.json").read_text())
        goal = "budget" if isinstance(workload.goal, int) else "target"
        rows.append([f"{workload.name}, {goal}", saving(found), *found["runs"]])
        saved.append(found["steps_saved"] or 0)
    rows.append(["Median", f"{statistics.median(saved):.0%}", "", ""])
    return table(["Workload", "Steps saved", "Runs for the limit", "Runs to check"], rows)
