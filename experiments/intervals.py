"""How often the 90% interval of `recommended` holds the truth, where the truth is a formula.

The trainer is a function with a known cost at each size, and `scan` and `search` drive it as they
would a user's. Without --measure, this prints the kept results.
"""

import argparse
import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cbs_jax as cbs
from experiments.markdown import table

RESULTS = Path(__file__).parent / "results/intervals.json"
SIZES = [2**power for power in range(3, 14)]
# The examples that a size needs, in any unit.
CURVES: dict[str, Callable[[Any], Any]] = {
    "flat": lambda b: 1 + (b / 5000) ** 2,
    "sharp": lambda b: (1 + (b / 300) ** 8) ** (1 / 8),
    "two-sided": lambda b: 1 + 40 / b + b / 1000,
}
# A run's luck is a factor on the examples that it needs. This is the usual spread of its logarithm.
USUAL_NOISE = {"target": 0.1, "budget": 0.25 * math.log(1.2)}
NOISE_LEVELS, SEED_COUNTS = (0.25, 1, 4), (1, 3)
BUDGET = 2**21


class Case(NamedTuple):
    command: str
    goal: str
    curve: str
    level: float
    seeds: int


def true_recommended(cost: Callable[[Any], Any]) -> int:
    sizes = np.arange(SIZES[0], SIZES[-1] + 1, dtype=float)
    return int(sizes[cost(sizes) <= 1.2 * cost(sizes).min()].max())


def interval(case: Case, repeat: int) -> tuple[float, float]:
    """That of one study. An open end, or a missing interval, reaches the end of the sizes."""
    cost, noise = CURVES[case.curve], case.level * USUAL_NOISE[case.goal]

    def needed(trial: Any) -> float:
        rng = np.random.default_rng([trial.seed, trial.batch_size, trial.max_steps])
        return float(BUDGET * cost(trial.batch_size) * math.exp(noise * rng.normal()))

    def to_target(trial: Any) -> Iterator[tuple[int, float]]:
        steps = needed(trial) / trial.batch_size
        for step in np.unique(np.geomspace(1, trial.max_steps, 700).astype(int)).tolist():
            yield step, (steps / step) ** 0.5

    def on_budget(trial: Any) -> Iterator[tuple[int, float]]:
        yield trial.max_steps, 2 + (needed(trial) / (trial.batch_size * trial.max_steps)) ** 0.3

    study, seeds = getattr(cbs, case.command), range(3 * repeat, 3 * repeat + case.seeds)
    if case.goal == "target":
        result = study(to_target, batch_sizes=SIZES, seeds=seeds, target=1, max_steps=10**8)
    else:
        result = study(on_budget, batch_sizes=SIZES, seeds=seeds, fixed_examples=BUDGET)
    (group,) = result.groups
    low, high = group.recommended.interval or (1, None)
    return max(low, SIZES[0]), min(high or math.inf, SIZES[-1])


def measure(case: Case, repeats: range) -> dict[str, Any]:
    truth = true_recommended(CURVES[case.curve])
    intervals = [interval(case, repeat) for repeat in repeats]
    return case._asdict() | {
        "studies": len(intervals),
        "held": sum(low <= truth <= high for low, high in intervals),
        "width": round(statistics.median(high / low for low, high in intervals), 2),
    }


def markdown(measured: list[dict[str, Any]]) -> str:
    """A cell has the share that held, and the median ratio of an interval's ends."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for case in measured:
        cells = rows.setdefault((f"`{case['command']}`, {case['goal']}", case["curve"]), [])
        cells.append(f"{case['held'] / case['studies']:.0%}, {case['width']:.1f}×")
    columns = [f"{level:g}× noise, {seeds}" for level in NOISE_LEVELS for seeds in SEED_COUNTS]
    return table(["Study", "Curve", *columns], [[*name, *cells] for name, cells in rows.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", type=int, metavar="STUDIES", help="so many for each cell")
    studies = parser.parse_args().measure
    if studies:
        kinds = ("scan", "search"), USUAL_NOISE, CURVES, NOISE_LEVELS, SEED_COUNTS
        # The priors were set on lower seeds than these.
        repeats = range(10_000, 10_000 + studies)
        measured = [measure(Case(*case), repeats) for case in itertools.product(*kinds)]
        RESULTS.write_text(json.dumps(measured, indent=1) + "\n")
    print(markdown(json.loads(RESULTS.read_text())))


if __name__ == "__main__":
    main()
