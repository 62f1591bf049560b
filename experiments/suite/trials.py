"""One workload's scan with many seeds, and each cheap method's picks."""

from collections.abc import Iterable, Sequence
from typing import Any

import cbs_jax as cbs
from cbs_jax.results.summary import series_of
from experiments.suite.workloads import Workload

# The methods are tried on seeds that the scan never saw. A search may use three from each.
FIRST_TRIAL_SEED, SEEDS_A_TRIAL = 100, 3
_KEPT = "recommended", "recommended_interval", "paper_floor", "paper_estimate", "noise_scale"


def scan(workload: Workload, seeds: int) -> dict[str, Any]:
    """The runs that intervals are scored on, and those that pin the truth between their sizes."""
    problem, options = workload.problem(), workload.options
    options["statistics"] = False
    runs, between = cbs.scan(problem, seeds=seeds, **options).runs, []
    if sizes := sizes_between(workload, runs):
        options["batch_sizes"] = sizes
        between = cbs.scan(problem, seeds=seeds, **options).runs
    return record(workload, runs, between)


def sizes_between(workload: Workload, runs: Sequence[cbs.Run]) -> list[int]:
    """The halfway sizes beside the least N and at the limit. Only one rate bends N that fast."""
    if workload.rate is None or "target" not in workload.options:
        return []
    costs = {x.batch_size: n for x in series_of(runs)[0].cells if (n := x.point.examples)}
    best = min(costs, key=costs.__getitem__)
    cheap = max(size for size, cost in costs.items() if cost <= 1.2 * costs[best])
    inside = range(max(2, workload.smallest), workload.largest)
    return sorted({size * 3 // 2 for size in (best // 2, best, cheap) if size in inside})


def record(
    workload: Workload, runs: Sequence[cbs.Run], between: Sequence[cbs.Run]
) -> dict[str, Any]:
    """What is kept of a scan. Its cost has the checks, but not the probes that the methods pay."""
    first = [run for run in runs if run.seed == 0]
    # Under a fixed budget only the first seed is tuned, so it alone is a one-seed scan.
    priced = runs if "target" in workload.options else first
    seeds = len({run.seed for run in priced})
    return {
        "batch_sizes": workload.options["batch_sizes"],
        "tuned": workload.rate is None,
        "fixed_budget": "target" not in workload.options,
        "scan_examples": round(sum(run.sfo for run in priced) / seeds),
        "scan_checked": round(sum(run.examples_checked for run in priced) / seeds),
        "runs": _rows(runs),
        "between": _rows(between),
    }


def try_method(workload: Workload, method: str, trial: int) -> dict[str, Any]:
    """One answer of `search` or `estimate`, with its cost."""
    first = FIRST_TRIAL_SEED + SEEDS_A_TRIAL * trial
    seeds = range(first, first + (SEEDS_A_TRIAL if method == "search" else 1))
    document = getattr(cbs, method)(workload.problem(), seeds=seeds, **workload.options).to_dict()
    (group,) = document["groups"]
    cost = {name: document[name] for name in ("examples_used", "examples_checked")}
    return {name: group[name] for name in _KEPT if name in group} | cost


def _rows(runs: Iterable[cbs.Run]) -> list[list[Any]]:
    """Each size and seed at its best rate: the size, seed, rate, status and result."""
    if (runs := list(runs)) and runs[0].fixed_examples:
        rates = {run.batch_size: run.learning_rate for run in runs if run.seed == 1}
        return [
            [x.batch_size, x.seed, x.learning_rate, "shorter" if x.shortened_by else "whole", loss]
            for x in runs
            if x.learning_rate == rates[x.batch_size]
            for loss in [x.final_loss and round(x.final_loss, 5)]
        ]
    best = (run for series in series_of(runs) for run in series.runs)
    return [[x.batch_size, x.seed, x.learning_rate, str(x.status), x.steps] for x in best]
