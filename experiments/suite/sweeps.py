"""Real runs with many seeds at each size, and the `recommended` that they show together.

That truth is read off the means with plain NumPy, so it shares no model with what it judges.
"""

import collections
import csv
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

OVERHEAD = 0.2
MLPERF_HELD_OUT = "llama31_8b", "rnnt"
# Only ratios of N matter, but the steps must be many, as they are in truth.
_EXAMPLES_AN_EPOCH = 10**6


class Row(NamedTuple):
    """One run. Its result is its steps or, under a fixed budget, its final loss."""

    batch_size: int
    seed: int
    learning_rate: float | None
    status: str
    result: float | None


@dataclasses.dataclass(frozen=True)
class Reference:
    """A workload's sweep with many seeds, and the picks that are scored against it.

    `between` has runs at more sizes, which serve only to pin the truth.
    """

    name: str
    held_out: bool
    batch_sizes: list[int]
    runs: list[Row]
    between: Sequence[Row] = ()
    tuned: bool = False
    fixed_budget: bool = False
    published: bool = False
    scan_examples: int = 0
    scan_checked: int = 0
    search: Sequence[dict[str, Any]] = ()
    estimate: Sequence[dict[str, Any]] = ()

    @classmethod
    def read(cls, file: Path) -> "Reference":
        kept = json.loads(file.read_text())
        rows = {name: [Row(*row) for row in kept[name]] for name in ("runs", "between")}
        return cls(file.stem, **kept | rows)

    @property
    def kind(self) -> str:
        if self.published or self.fixed_budget:
            return "MLPerf" if self.published else "fixed budget"
        return "tuned rates" if self.tuned else "one rate"

    def truth(self, without: Iterable[Row] = ()) -> int:
        """The largest efficient size, with the means joined by straight lines in log b."""
        left_out = {run[:2] for run in without}
        runs = [run for run in (*self.runs, *self.between) if run[:2] not in left_out]
        if self.fixed_budget:
            costs = finished = _means((run for run in runs if run.status == "whole"), _loss)
            allowed = min(_means((run for run in runs if run.status == "shorter"), _loss).values())
        else:
            # A size at which a run fell short is never cheap. Its mean is only a bound.
            costs = _means(runs, lambda run: math.log(run.batch_size * (run.result or 1)))
            short = {run.batch_size for run in runs if run.status != "reached"}
            finished = {size: cost for size, cost in costs.items() if size not in short}
            allowed = min(finished.values()) + math.log1p(OVERHEAD)
        allowed = max(allowed, min(finished.values()))
        last = max(size for size, cost in finished.items() if cost <= allowed)
        beyond = min((size for size in costs if size > last), default=None)
        if beyond is None:
            return last
        share = (allowed - costs[last]) / (max(costs[beyond], allowed) - costs[last])
        return int(last * (beyond / last) ** share)

    def covers(self, interval: Sequence[float | None] | None, truth: int) -> bool:
        """An answer without an interval counts as a miss."""
        low, high = self.ends(interval)
        return interval is not None and low <= truth <= high

    def ends(self, interval: Sequence[float | None] | None) -> tuple[float, float]:
        """An interval cut to the range of sizes, which an open or missing end reaches."""
        smallest, largest = self.batch_sizes[0], self.batch_sizes[-1]
        low, high = interval or (None, None)
        return max(low or smallest, smallest), min(high or largest, largest)


def mlperf_sweeps(file: Path) -> list[Reference]:
    """From a table with the columns benchmark, batch_size, run, to_converge and unit."""
    runs = collections.defaultdict(list)
    with file.open(newline="") as lines:
        for line in csv.DictReader(lines):
            size, unit = int(line["batch_size"]), line["unit"]
            examples = float(line["to_converge"]) * (_EXAMPLES_AN_EPOCH if unit == "epochs" else 1)
            row = Row(size, int(line["run"]), None, "reached", examples / size)
            runs[line["benchmark"]].append(row)
    return [
        Reference(name, name in MLPERF_HELD_OUT, sorted({x[0] for x in own}), own, published=True)
        for name, own in sorted(runs.items())
    ]


def _loss(run: Row) -> float:
    return math.inf if run.result is None else run.result


def _means(runs: Iterable[Row], value: Callable[[Row], float]) -> dict[int, float]:
    values = collections.defaultdict(list)
    for run in runs:
        values[run.batch_size].append(value(run))
    return {size: float(np.mean(own)) for size, own in values.items()}
