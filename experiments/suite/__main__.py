"""Scores the intervals of scans, and the picks of search and estimate, against many seeds.

Whatever is missing from --out is measured first, so repeating the command resumes.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from experiments.suite import coverage, scoring, trials
from experiments.suite.sweeps import Reference, mlperf_sweeps
from experiments.suite.workloads import Workload, workloads


def complete(workload: Workload, file: Path, held_out: bool, options: argparse.Namespace) -> None:
    """Adds to a workload's file the scan and the trials that it lacks."""

    def save(kept: dict[str, Any]) -> None:
        file.write_text(json.dumps(kept, separators=(",", ":")) + "\n")

    if not file.exists():
        save({"held_out": held_out} | trials.scan(workload, options.seeds))
    kept = json.loads(file.read_text())
    for method in ["search"] if kept["fixed_budget"] else ["search", "estimate"]:
        while len(done := kept.setdefault(method, [])) < options.trials:
            done.append(trials.try_method(workload, method, len(done)))
            save(kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", default="cifar10", metavar="NAME|PATH")
    parser.add_argument("--text", type=Path, default=Path("shakespeare.txt"), metavar="PATH")
    parser.add_argument("--mlperf", type=Path, metavar="CSV", help="also score on these runs")
    parser.add_argument("--out", type=Path, default=Path("experiments/results/suite"))
    parser.add_argument("--only", help="measure these workloads, with commas between, and stop")
    parser.add_argument("--seeds", type=int, default=12, help="for a scan that is missing")
    parser.add_argument("--trials", type=int, default=3, help="of each method on each workload")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    development, held_out = workloads(options.cifar10, options.text)
    for workload in development + held_out:
        if not options.only or workload.name in options.only.split(","):
            complete(workload, options.out / f"{workload.name}.json", workload in held_out, options)
    if not options.only:
        sweeps = [Reference.read(options.out / f"{x.name}.json") for x in development + held_out]
        published = mlperf_sweeps(options.mlperf) if options.mlperf else []
        print(coverage.tables(sweeps + published), scoring.tables(sweeps), sep="\n\n")


if __name__ == "__main__":
    main()
