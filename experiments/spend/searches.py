"""A tuned search beside a coarse grid and Optuna, on a sixteenth of each workload's data."""

import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import cbs_jax as cbs
from experiments.markdown import table
from experiments.spend.training import Runs, Setting
from experiments.spend.truth import Truth
from experiments.spend.workloads import Workload

TRIALS, SHORTER, FEWEST_STEPS = 3, 1.2, 10
# The grid's rates, and the ends of Optuna's, as multiples of the usual one.
GRID, RANGE = (1, 4, 16), (0.25, 64)
Point = tuple[int, float]


def smaller(workload: Workload) -> Workload:
    return workload._replace(widths=workload.widths[:1], examples=workload.examples // 16)


class Trial:
    """The three methods on one seed. Each gives a result of ours, so all are read alike."""

    def __init__(self, runs: Runs, seed: int) -> None:
        self._runs, self._seed, self._workload = runs, seed, runs.workload
        most = self._workload.examples // FEWEST_STEPS
        self._sizes = [2**power for power in range(most.bit_length())][-10:]

    @functools.cached_property
    def search(self) -> cbs.Result:
        def train(trial: Any) -> Iterator[tuple[int, float]]:
            yield (
                trial.max_steps,
                self._loss(trial.batch_size, trial.learning_rate, trial.max_steps),
            )

        study: dict[str, Any] = {"fixed_examples": self._workload.examples, "seeds": [self._seed]}
        return cbs.search(
            train, batch_sizes=self._sizes, learning_rates=self._workload.rate, **study
        )

    @property
    def grid(self) -> cbs.Result:
        places = np.linspace(0, len(self._sizes) - 2, 4).round().astype(int)
        return self._fit([(self._sizes[x], k * self._workload.rate) for x in places for k in GRID])

    @property
    def optuna(self) -> cbs.Result:
        """Its default sampler looks for the least loss, in as many runs as the search made."""
        import optuna

        points: list[Point] = []

        def objective(trial: optuna.Trial) -> float:
            size = self._sizes[trial.suggest_int("size", 0, len(self._sizes) - 1)]
            rate = self._workload.rate * trial.suggest_float("rate", *RANGE, log=True)
            points.append((size, float(f"{rate:.2g}")))
            return min(self._loss(*points[-1]), 1e9)

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(n_startup_trials=5, seed=self._seed)
        optuna.create_study(sampler=sampler).optimize(objective, len(self.search.runs) - 1)
        return self._fit(sorted(set(points)))

    def _fit(self, points: Sequence[Point]) -> cbs.Result:
        """With one more run, of the best on less data, which prices a loss."""

        def row(size: int, rate: float, shortened_by: float | None = None) -> dict[str, Any]:
            loss = self._loss(
                size, rate, int(self._workload.examples / (shortened_by or 1)) // size
            )
            setting = {"batch_size": size, "learning_rate": rate, "shortened_by": shortened_by}
            return setting | {"final_loss": loss, "examples": self._workload.examples}

        best = min(points, key=lambda point: self._loss(*point))
        return cbs.fit([*(row(*point) for point in points), row(*best, SHORTER)])

    def _loss(self, size: int, rate: float, steps: int | None = None) -> float:
        steps = steps or self._workload.examples // size
        return self._runs.loss(Setting(self._workload.widths[0], size, steps, rate, self._seed))


def measure(runs: Runs) -> dict[str, Any]:
    truth = Truth(runs)

    def score(result: cbs.Result) -> dict[str, Any]:
        (answer,) = result.groups
        use, limit = answer.use, answer.recommended.value
        extra = use and truth.extra_at(use["batch_size"], use["learning_rate"] or 0)
        return {"runs": len(result.runs), "ratio": limit and limit / truth.limit, "extra": extra}

    trials = [Trial(runs, seed) for seed in range(TRIALS)]
    names = {"`search`": "search", "A grid of 4 sizes × 3 rates": "grid", "Optuna": "optuna"}
    return {name: [score(getattr(x, method)) for x in trials] for name, method in names.items()}


def summary(kept: dict[str, Any]) -> str:
    """No answer counts as a miss."""
    rows = []
    for name in next(iter(kept.values())):
        trials = [own for found in kept.values() for own in found[name]]
        extras = [math.inf if own["extra"] is None else own["extra"] for own in trials]
        good = sum(0.5 <= (own["ratio"] or 0) <= 2 for own in trials)
        rows.append(
            [
                name,
                f"{statistics.median(own['runs'] for own in trials):g}",
                f"{good} of {len(trials)}",
                f"{statistics.median(extras):.0%}",
                f"{sum(x <= 0.35 for x in extras)} of {len(trials)}",
            ]
        )
    columns = "Limit within a factor of 2", "Extra data at `use`, median", "Within 35%"
    return table(["Method", "Runs, median", *columns], rows)
