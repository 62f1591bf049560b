"""Finds a ramp for each workload, and trains Seesaw's and Smith's on the same fresh seeds.

Whatever is missing from the kept results is measured first, so repeating the command resumes.
"""

import argparse
import dataclasses
import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

import cbs_jax as cbs
from cbs_jax.analysis.ramps import compare
from cbs_jax.report import document
from experiments.markdown import table
from experiments.ramps.workloads import Workload, workloads

RESULTS, SEEDS = Path(__file__).parents[1] / "results" / "ramps", 5
# Where a cosine would halve the rate, both double the size. These powers of it restore the rate.
RULES = {"Seesaw": 0.5, "Smith": 1.0}


def by_rule(power: float, start: int, largest: int, budget: int) -> cbs.Ramp:
    """A ramp that doubles each time that a cosine over the `budget` has halved."""
    doublings = range((largest // start).bit_length())
    shares = (2 / math.pi * math.acos(2 ** (-x / 2)) for x in doublings)
    return cbs.Ramp({int(t * budget): (start << x, 2 ** (power * x)) for x, t in enumerate(shares)})


def measure_rules(workload: Workload, found: cbs.Result, out: Path) -> dict[str, Any]:
    """The rules start from the measured size that is nearest to `recommended`, at its best rate."""
    fresh_seeds = found.settings["fresh_seeds"]
    (baseline,) = found.settings["ramp_evidence"].values()
    fresh_runs = [run for run in found.runs if run.seed in fresh_seeds]
    (sweep,) = dataclasses.replace(found.evidence, runs=fresh_runs).series().values()
    start = min(sweep.best_runs, key=lambda size: abs(math.log(size / baseline["limit"])))
    rate = sweep.best_runs[start][0].learning_rate

    budget = int(workload.goal)
    largest = min(workload.largest, budget // 20)
    ramps = {name: by_rule(power, start, largest, budget) for name, power in RULES.items()}
    own: dict[str, Any] = {
        "optimizers": re.sub(r"lr=[\d.]+", f"lr={rate}", workload.optimizer),
        "lr_scaling": "none",
        "batch_sizes": [*ramps.values()],
    }
    result = cbs.scan(workload.problem(), **workload.options | own, seeds=fresh_seeds, out=out)
    measured = {}
    for name, ramp in ramps.items():
        runs = [run for run in result.runs if run.ramp == ramp]
        measured[name] = document.of_ramp(compare(runs, sweep.best_runs, sweep.objective))
    return measured


def measure(workload: Workload, out: Path) -> dict[str, Any]:
    found = cbs.find_ramp(workload.problem(), **workload.options, seeds=SEEDS, out=out / "found")
    (group,) = found.to_dict()["groups"]
    has_budget = isinstance(workload.goal, int)
    print(found)
    # The rules need the search among constant sizes too. It ends before any ramp begins.
    searched = found.runs[: next(i for i, run in enumerate(found.runs) if run.ramp)]
    return {
        "found": group,
        "examples_to_search": sum(run.sfo for run in searched),
        "rules": measure_rules(workload, found, out / "rules") if has_budget else {},
    }


def markdown() -> str:
    """Costs are in runs: the examples used, over those of one run of the ramp."""

    def saving(result: dict[str, Any] | None) -> str:
        if result is None or result["steps_saved"] is None:
            return "diverged" if result else ""
        saved = "≤ " * (result["steps_saved_edge"] == "upper") + f"{result['steps_saved']:z.0%}"
        ends = " to ".join(f"{100 * x:z.0f}" for x in result["steps_saved_interval"] or ())
        return f"{saved} ({ends})" if ends else saved

    rows, saved = [], []
    for workload in workloads("", Path()):
        kept = json.loads((RESULTS / f"{workload.name}.json").read_text())
        found, goal = kept["found"], "budget" if isinstance(workload.goal, int) else "target"
        measuring = found["examples_to_measure"]
        costs = kept["examples_to_search"], found["examples_used"] - measuring, measuring
        saved.append(found["steps_saved"])
        rows.append(
            [
                f"{workload.name}, {goal}" + ", held out" * workload.held_out,
                saving(found),
                *(saving(kept["rules"].get(name)) for name in RULES),
                *(f"{x / found['examples']:.0f}" for x in costs),
            ]
        )
    rows.append(["Median", f"{statistics.median(saved):.0%}", *[""] * 5])
    costs_of = "Runs for a rule", "Runs to find", "Runs to measure"
    return table(["Workload", "`find_ramp`", *RULES, *costs_of], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", default="cifar10", metavar="NAME|PATH")
    parser.add_argument("--text", type=Path, default=Path("shakespeare.txt"), metavar="PATH")
    parser.add_argument("--out", type=Path, default=Path("cbs-results-ramps"))
    arguments = parser.parse_args()
    RESULTS.mkdir(exist_ok=True)
    for workload in workloads(arguments.cifar10, arguments.text):
        if not (file := RESULTS / f"{workload.name}.json").exists():
            file.write_text(json.dumps(measure(workload, arguments.out / workload.name)) + "\n")
    print(markdown())


if __name__ == "__main__":
    main()
