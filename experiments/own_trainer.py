"""Compares `search` with a full scan, both driving the PyTorch script in `examples/`."""

import shlex
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import cbs_jax as cbs
from experiments.markdown import table

ARGUMENTS = "--batch-size {batch_size} --lr {learning_rate} --seed {seed}"
STUDY: dict[str, Any] = {
    "command": f"{shlex.quote(sys.executable)} examples/pytorch_trainer.py {ARGUMENTS}",
    "batch_sizes": [4 << doubling for doubling in range(10)],
    "target": 0.1,
    "learning_rates": 0.003,
}
SCAN_SEEDS, SEARCHES = 3, 5


def timed(call: Callable[..., cbs.Result], **options: Any) -> tuple[cbs.Result, float]:
    started = time.perf_counter()
    return call(**STUDY, **options), time.perf_counter() - started


def examples(result: cbs.Result) -> int:
    return sum(run.sfo + run.examples_repeated for run in result.runs)


def row(scaling: str) -> list[str]:
    """The searches have seeds that the scan never saw, and are priced against one of its seeds."""
    scan, seconds = timed(cbs.scan, lr_scaling=scaling, seeds=SCAN_SEEDS)
    seeds = (range(100 + 3 * trial, 103 + 3 * trial) for trial in range(SEARCHES))
    found = [timed(cbs.search, lr_scaling=scaling, seeds=own) for own in seeds]
    picks = [str(search.groups[0].recommended.value) for search, _ in found]
    costs = [SCAN_SEEDS * examples(x) / examples(scan) for x, _ in found]
    times = [SCAN_SEEDS * own / seconds for _, own in found]
    shares = (f"{statistics.median(x):.2f} ({max(x):.2f})" for x in (costs, times))
    return [scaling, str(scan.groups[0].recommended.value), ", ".join(picks), *shares]


def main() -> None:
    header = "`--lr-scaling`", "The scan's `recommended`", "The searches'", "Examples", "Time"
    print(table(header, [row(scaling) for scaling in ("none", "tuned")]))


if __name__ == "__main__":
    main()
