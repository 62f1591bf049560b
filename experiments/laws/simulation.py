"""Scores the intervals of `extrapolate` on simulated sweeps, whose law is none of those it fits.

Run `python -m experiments.laws.simulation`. The true answers are read off the law with plain NumPy.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cbs_jax as cbs
from cbs_jax.core.curves import Estimate
from experiments.markdown import table

RESULTS = Path(__file__).parents[1] / "results" / "laws" / "simulation.json"
# Seeds below this were used while the method was made.
FIRST_SEED, TRIALS, BEYOND = 10_000, 150, 10
PARAMETERS, EXAMPLES = 1e8, 1e7
# Each design has its scales, as shares of the largest parameters and data.
DESIGNS: dict[str, Sequence[tuple[float, float]]] = {
    "final loss, 3 models × 3 budgets": [*itertools.product((1, 1 / 2, 1 / 4), (1, 1 / 3, 1 / 9))],
    "final loss, 1 model × 4 budgets": [(1, 2.0**-x) for x in range(4)],
    "steps, 4 models with data in proportion": [(2.0**-x, 2.0**-x) for x in range(4)],
}
NAMES = "recommended", "b_star", "b_crit"
_SIZES = np.geomspace(1, 1e7, 4000)


@dataclasses.dataclass(frozen=True)
class World:
    """A true law. Its knee has another shape than ours, and its exponent changes with the data."""

    in_data: float
    in_parameters: float
    bend: float
    sharpness: float
    small_batch_cost: float
    loss_exponent: float
    noise: float  # In log data: what one run's luck is worth.

    @classmethod
    def draw(cls, rng: np.random.Generator, has_target: bool) -> "World":
        return cls(
            in_data=rng.uniform(0.3, 0.7),
            in_parameters=rng.uniform(-0.15, 0.15),
            bend=rng.normal(0, 0.015),
            sharpness=rng.uniform(0.85, 1.2),
            small_batch_cost=0 if has_target else rng.uniform(0.002, 0.01),
            loss_exponent=rng.uniform(0.2, 0.45),
            noise=rng.uniform(0.015, 0.06),
        )

    def knee(self, n: float, d: float) -> float:
        """The critical size, at those shares of the largest parameters and data."""
        return float(2000 * n**self.in_parameters * d ** (self.in_data + self.bend * np.log(d)))

    def cost(self, n: float, d: float, sizes: Any) -> Any:
        x = sizes / self.knee(n, d)
        return (1 + x**self.sharpness) ** (1 / self.sharpness) * (1 + self.small_batch_cost / x)

    def loss(self, n: float, d: float, sizes: Any, luck: Any = 1) -> Any:
        useful = luck * d / self.cost(n, d, sizes)
        by_data = 0.5 * n**0.1 * useful**-self.loss_exponent + 0.01 * useful**-0.8
        return 1.7 + 0.5 * n**-0.3 + by_data

    def answers(self, n: float, d: float, has_target: bool) -> dict[str, float]:
        curve = (self.cost if has_target else self.loss)(n, d, _SIZES)

        def within(factor: float) -> float:
            allowed = factor * curve.min() if has_target else self.loss(n, d / factor, _SIZES).min()
            return float(_SIZES[curve <= allowed].max())

        found = {"recommended": within(1.2), "b_crit": within(2)}
        return found if has_target else found | {"b_star": float(_SIZES[curve.argmin()])}


def sweeps(world: World, design: str, rng: np.random.Generator) -> list[dict[str, float]]:
    """One seed of ten sizes a scale. A tenth are missing, and one in thirty went wrong."""
    rows: list[dict[str, Any]] = []
    for n, d in DESIGNS[design]:
        shared = rng.normal(0, world.noise)
        for size in 2 ** (round(np.log2(world.knee(n, d))) + np.arange(-7, 3)):
            luck = np.exp(shared + rng.normal(0, world.noise))
            wrong, row = 1 + 2 * (rng.random() < 1 / 30), {"parameters": round(n * PARAMETERS)}
            if design.startswith("steps"):
                steps = wrong * d * EXAMPLES * world.cost(n, d, size) / luck / size
                row |= {"target": world.loss(n, d, 1), "steps": round(steps)}
            else:
                loss = wrong * world.loss(n, d, size, luck)
                row |= {"examples": round(d * EXAMPLES), "final_loss": loss}
            rows += [row | {"batch_size": int(size)}] * (rng.random() > 0.1)
    return rows


def trial(design: str, seed: int) -> dict[str, list[float] | None]:
    """For each answer, the prediction and its interval over the truth; None if there was none."""
    rng, has_target = np.random.default_rng(seed), design.startswith("steps")
    world, n = World.draw(rng, has_target), 1 if "1 model" in design else BEYOND
    truth, rows = world.answers(n, BEYOND, has_target), sweeps(world, design, rng)
    try:
        result = cbs.extrapolate(rows, parameters=n * PARAMETERS, examples=BEYOND * EXAMPLES)
    except cbs.InputError:
        return dict.fromkeys(truth)
    (group,) = result.groups
    return {name: _ratios(group.estimates[name], size) for name, size in truth.items()}


def _ratios(estimate: Estimate, truth: float) -> list[float] | None:
    if estimate.value is None or estimate.interval is None:
        return None
    low, high = estimate.interval
    return [round(size / truth, 3) for size in (estimate.value, low, high or _SIZES[-1])]


def markdown(results: dict[str, list[dict[str, list[float] | None]]]) -> str:
    """Each cell has the coverage, in which a refusal is a miss, and the ends' median ratio."""

    def cell(trials: Sequence[dict[str, list[float] | None]], name: str) -> str:
        if name not in trials[0]:
            return ""
        _, low, high = np.transpose([own for x in trials if (own := x[name])])
        return (
            f"{np.sum((low <= 1) & (high >= 1)) / len(trials):.0%} ({np.median(high / low):.1f}×)"
        )

    rows = [[design, *(cell(own, name) for name in NAMES)] for design, own in results.items()]
    return table(["Simulated sweeps", *(f"`{name}`" for name in NAMES)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=FIRST_SEED)
    parser.add_argument("--trials", type=int, default=TRIALS)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")
    arguments = parser.parse_args()
    seeds = iter(itertools.count(arguments.first_seed))
    with multiprocessing.Pool(arguments.jobs) as pool:
        results = {
            design: pool.starmap(trial, [(design, next(seeds)) for _ in range(arguments.trials)])
            for design in DESIGNS
        }
    arguments.out.write_text(json.dumps(results))
    print(markdown(results))


if __name__ == "__main__":
    main()
