"""One workload's truth, and each method's picks."""

from pathlib import Path
from typing import Any

import cbs_jax as cbs
from experiments.suite.workloads import Workload

TRUTH_SEEDS = [0, 1, 2]
# Each method is tried twice, on seeds that the truth never saw.
TRIAL_SEEDS = [3, 4, 5], [6, 7, 8]


def measure(workload: Workload, folder: Path) -> dict[str, Any]:
    problem, options = workload.problem(), workload.options
    scan = cbs.scan(problem, seeds=TRUTH_SEEDS, out=folder / "scan", **options)
    (truth,) = scan.fit().groups
    found: dict[str, Any] = {
        "batch_sizes": options["batch_sizes"],
        "examples": [point.examples for point in truth.points],
        "truth": truth.recommended.value,
        # Its probes are left out, though the methods pay for theirs.
        "scan_cost": sum(run.sfo for run in scan.runs) / len(TRUTH_SEEDS),
        "search": [],
        "estimate": [],
    }
    kept = "recommended", "recommended_interval", "paper_floor", "paper_estimate", "noise_scale"
    for seeds in TRIAL_SEEDS:
        results = {
            "search": cbs.search(
                problem, seeds=seeds, out=folder / f"search-{seeds[0]}", **options
            ),
            "estimate": cbs.estimate(
                problem, seeds=seeds[:1], out=folder / f"estimate-{seeds[0]}", **options
            ),
        }
        for method, result in results.items():
            document = result.to_dict()  # type: ignore[attr-defined]
            (group,) = document["groups"]
            answers = {name: group[name] for name in kept if name in group}
            found[method].append(answers | {"examples_used": document["examples_used"]})
    return found
