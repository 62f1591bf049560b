"""MLPerf's logs, and its files of reference convergence points."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs.records import from_values
from cbs_jax.logs.table import Table

LOG_LINE = re.compile(r":::MLLOG (.*\})")
POINTS = re.compile(r'"((?:Epochs|samples) to converge)"\s*:\s*\[')
_SETTINGS = {"global_batch_size": "batch_size", "submission_benchmark": "benchmark"}
_SETTINGS |= {"opt_base_learning_rate": "lr", "seed": "seed"}
_AXES = {"samples_count": "examples", "step_num": "updates", "epoch_num": None}
_GPT3_TOKENS = 2048


def read_log(text: str, file: Path, *, has_target: bool) -> Table:
    """A run's evaluations or, without a target, how long it took to reach its own."""
    try:
        events = list(map(json.loads, LOG_LINE.findall(text)))
        settings = {_SETTINGS[x["key"]]: x["value"] for x in events[::-1] if x["key"] in _SETTINGS}
        checks = [x for x in events if x["key"] in ("eval_accuracy", "eval_error", "eval_loss")]
        axis = next(name for name in _AXES if name in checks[0]["metadata"])
        counts = pd.Series([x["metadata"][axis] for x in checks], dtype=float)
    except (ValueError, LookupError, TypeError, StopIteration):
        raise InputError(f"{file} is an MLPerf log, but is damaged or has no evaluation") from None
    if sum(x["key"] == "run_start" for x in events) > 1:
        raise InputError(f"{file} has several runs; give each a file of its own")
    counts, unit = _measured(counts, _AXES[axis], settings.get("benchmark"))
    rows = [
        {"tag": f"{x['metadata'].get('metric', x['key'])}{name}", "step": count, "value": value}
        for x, count in zip(checks, counts, strict=True)
        for name, value in (x["value"] if type(x["value"]) is dict else {"": x["value"]}).items()
    ]
    if not has_target:
        ends = [x["metadata"].get("status") for x in events if x["key"] == "run_stop"]
        rows = [{"step": counts.max(), "reached": "success" in ends}]
    return Table(str(file), pd.DataFrame(rows).assign(**settings), unit=unit)


def read_points(text: str, file: Path) -> Table:
    """A row for each run of each reference."""
    key = POINTS.findall(text)[0]
    try:
        rows = [
            {"Benchmark": x["Benchmark"], "BS": x["BS"], key: count}
            | {"lr": x.get("Hyperparams", {}).get("opt_base_learning_rate")}
            for x in json.loads(text).values()
            for count in x[key]
        ]
        table = from_values(rows, str(file))
        counts, benchmark = table.frame[key].astype(float), rows[0]["Benchmark"]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{file} seems to be MLPerf's convergence points, but is damaged"
        ) from None
    if table.frame["Benchmark"].nunique() > 1:
        raise table.error("benchmarks count in different units; give one at a time")
    table.frame["lr"] = pd.to_numeric(table.frame["lr"], errors="coerce")
    unit = "examples" if key.startswith("samples") else None
    table.frame[key], table.unit = _measured(counts, unit, benchmark)
    return table


def _measured(counts: pd.Series, unit: str | None, benchmark: Any) -> tuple[pd.Series, str]:
    """What MLPerf calls epochs are examples, tokens or steps in many of its benchmarks."""
    if unit:
        return counts, unit
    if benchmark == "gpt3":
        return counts / _GPT3_TOKENS, "examples"
    if counts.max() > 10_000 or str(benchmark).startswith(("llama", "qwen")):
        return counts, "examples"
    if benchmark in ("sd", "stable_diffusion"):
        return counts, "updates"
    # The first DLRM counts the share of its one epoch from 1.
    return counts - (benchmark == "dlrm"), "epochs"
