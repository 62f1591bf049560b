"""One workload's scan with many seeds, and each cheap method's picks."""

from typing import Any

import cbs_jax as cbs
from experiments.suite.workloads import Workload

# The methods are tried on seeds that the scan never saw. A search may use three from each.
FIRST_TRIAL_SEED, SEEDS_A_TRIAL = 100, 3
_KEPT = "recommended", "recommended_interval", "paper_floor", "paper_estimate", "noise_scale"


def scan(workload: Workload, seeds: int) -> dict[str, Any]:
    """The runs that intervals are scored on, and those that pin the truth between their sizes."""
    problem, options = workload.problem(), workload.options
    options["statistics"] = False
    result = cbs.scan(problem, seeds=seeds, **options)
    between = []
    if sizes := sizes_between(workload, result):
        options["batch_sizes"] = sizes
        between = _rows(cbs.scan(problem, seeds=seeds, **options))
    return record(workload, result) | {"between": between}


def sizes_between(workload: Workload, result: cbs.Result) -> list[int]:
    """The halfway sizes beside b⋆ and above `recommended`. Only one rate bends N that fast."""
    if workload.rate is None or "target" not in workload.options:
        return []
    points = result.groups[0].points
    costs = {point.batch_size: point.examples for point in points if point.examples}
    best = min(costs, key=costs.__getitem__)
    cheap = max(size for size, cost in costs.items() if cost <= 1.2 * costs[best])
    inside = range(max(2, workload.smallest), workload.largest)
    return sorted({size * 3 // 2 for size in (best // 2, best, cheap) if size in inside})


def record(workload: Workload, result: cbs.Result) -> dict[str, Any]:
    """What is kept of a scan. Its cost has the evaluations, but no gradient-noise samples."""
    runs = result.runs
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
        "runs": _rows(result),
    }


def try_method(workload: Workload, method: str, trial: int) -> dict[str, Any]:
    """One answer of `search` or `estimate`, with its cost."""
    first = FIRST_TRIAL_SEED + SEEDS_A_TRIAL * trial
    # A search has as many seeds as it has by default.
    has_one = method == "estimate" or (workload.rate is None and "target" not in workload.options)
    seeds = range(first, first + (1 if has_one else SEEDS_A_TRIAL))
    document = getattr(cbs, method)(workload.problem(), seeds=seeds, **workload.options).to_dict()
    (group,) = document["groups"]
    cost = {name: document[name] for name in ("examples_used", "examples_checked")}
    cost["runs"] = len(document["runs"])
    return {name: group[name] for name in _KEPT if name in group} | cost


def _rows(result: cbs.Result) -> list[list[Any]]:
    """Each size and seed at its best rate: the size, seed, rate, status and result."""
    (sweep,) = result.evidence.sweeps
    if result.target is not None:
        best = (run for runs in sweep.best_runs.values() for run in runs)
        return [[x.batch_size, x.seed, x.learning_rate, str(x.status), x.steps] for x in best]
    # The first seed tries several rates, and the others take its best.
    rates = {run.batch_size: run.learning_rate for run in result.runs if run.seed == 1}
    rows = []
    for run in result.runs:
        if run.learning_rate == rates[run.batch_size]:
            status = "shorter" if run.shortened_by else "whole"
            loss = run.final_loss and round(run.final_loss, 5)
            rows.append([run.batch_size, run.seed, run.learning_rate, status, loss])
    return rows
