"""Trains planned ramps on language models that played no part in choosing their shape.

One seed's sweep is the plan's evidence. The ramps, and the constant sizes at the sweep's best
rates, then run on three other seeds.
"""

import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import optax

import cbs_jax as cbs
from cbs_jax.analysis.ramps import compare
from cbs_jax.core.objective import FixedData
from cbs_jax.core.ramp import as_text
from cbs_jax.core.run import Status
from cbs_jax.planning import trainer_ramps
from cbs_jax.report import document
from experiments.markdown import table
from experiments.ramps.training import SCHEDULES, WARMUP, Setting
from experiments.ramps.workloads import RESULTS, saving
from experiments.spend import workloads
from experiments.spend.training import Runs

SEEDS, FIRST_SIZE, SHORTER = (1, 2, 3), 32, 1.2
# The ladder's two rungs have the run's data divided by these.
RUNGS = 64, 16
OF_A_LADDER = "Beside the ladder's rates", "Beside the best rates"
_OF_SPEND = {workload.name: workload for workload in workloads.WORKLOADS}
MODELS = [
    _OF_SPEND["c-transformer"]._replace(examples=48_000),
    _OF_SPEND["cpp-ngrams"]._replace(examples=200_000),
    _OF_SPEND["prose-gru"]._replace(examples=64_000),
    _OF_SPEND["python-transformer"]._replace(
        name="prose-transformer-muon",
        data=lambda folder: workloads.text((folder / "pod").glob("*.pod"), 16),
        optimizer=optax.contrib.muon,
        examples=96_000,
    ),
]


class Case:
    """One model and schedule. Sizes and rates double, until the best and the limit are inside."""

    def __init__(self, runs: Runs, schedule: str) -> None:
        self._runs, self._schedule, self._workload = runs, schedule, runs.workload
        self._examples, self._rates = self._workload.examples, dict[int, float]()
        self._tried: dict[tuple[int, float], float] = {}
        self._tune(FIRST_SIZE, 4 * self._workload.rate)
        for factor, end in (2, max), (0.5, min):
            while self._best == end(self._rates) > 2:
                self._tune(int(self._best * factor), self._rates[self._best])
        self._shorter = self._loss(self._best, self._rates[self._best], shorter=SHORTER)
        while sum(self._least(x) > self._shorter for x in self._rates if x > self._best) < 2:
            self._tune(2 * max(self._rates), self._rates[max(self._rates)])

    def measure(self) -> dict[str, Any]:
        (answer,) = cbs.plan(self._sweep(), ramp=True).groups
        ramp, rate, examples = answer.ramp, answer.learning_rate, self._examples
        limit = answer.recommended.value or 0
        linear = trainer_ramps.linear(limit, examples, 1, examples)
        assert linear
        return {
            "limit": limit,
            "`plan`": self._compared(ramp, rate),
            **self._from_a_ladder(),
            "Seesaw": self._seesaw(limit),
            "OLMo-core": self._compared(trainer_ramps.with_root_rule(ramp, examples), rate),
            "Levanter": self._by_steps(ramp, rate),
            "MaxText": self._by_steps(linear, rate),
        }

    def _sweep(self) -> list[dict[str, Any]]:
        def row(size: int, rate: float, loss: float, by: float | None = None) -> dict[str, Any]:
            own = {
                "batch_size": size,
                "learning_rate": rate,
                "final_loss": loss,
                "shortened_by": by,
            }
            length = self._workload.tokens_per_example
            return own | {"examples": self._examples, "tokens_per_example": length}

        rows = [row(*setting, loss) for setting, loss in self._tried.items()]
        return [*rows, row(self._best, self._rates[self._best], self._shorter, SHORTER)]

    def _from_a_ladder(self) -> dict[str, Any]:
        width, length = self._workload.widths[-1], self._workload.tokens_per_example or 0

        def train(trial: Any) -> Iterator[dict[str, float]]:
            size, rate, steps = trial.batch_size, trial.learning_rate, trial.max_steps
            setting = Setting(width, size * steps, self._schedule, str(size), rate, trial.seed)
            counts = {"examples": size * steps, "tokens": size * steps * length}
            yield {"step": steps, "loss": self._runs.loss(setting)} | counts

        budgets = [self._examples // factor for factor in RUNGS]
        study: dict[str, Any] = {"learning_rates": self._workload.rate, "examples": self._examples}
        ladder = cbs.ladder(lambda _: train, fixed_examples=budgets, **study)
        (answer,) = cbs.plan(ladder, ramp=True).groups
        if not answer.ramp:
            return dict.fromkeys(OF_A_LADDER)
        # Without the ramp, its user would train one of these sizes at the ladder's rate for it.
        nearest = 2 ** round(math.log2(answer.recommended.value or 1))
        settings = filter(None, (answer.setting(x) for x in (nearest // 4, nearest // 2, nearest)))
        advised = {x["batch_size"]: x["learning_rate"] or 0 for x in settings if x["batch_size"]}
        return {
            name: self._compared(answer.ramp, answer.ramp.learning_rate, rates=rates)
            for name, rates in zip(OF_A_LADDER, (advised, self._rates), strict=True)
        }

    def _seesaw(self, limit: float) -> dict[str, Any]:
        """Where the rate would have halved, the size doubles and the rate falls by √2 instead."""
        first = min(self._rates, key=lambda size: abs(math.log(size / limit)))
        shares = np.linspace(0, 1, 2000, endpoint=False)
        halvings = np.floor(-np.log2(SCHEDULES[self._schedule](shares)) + 1e-9)
        stages = {
            int(shares[halvings >= k][0] * self._examples): (first << k, round(2 ** (k / 2), 3))
            for k in range((self._examples // 50 // first).bit_length())
        }
        return self._compared(cbs.Ramp(stages), self._rates[first])

    def _by_steps(self, ramp: cbs.Ramp, rate: float) -> dict[str, Any]:
        def rate_at(seen: np.ndarray) -> np.ndarray:
            return np.asarray(SCHEDULES[self._schedule](seen) * np.minimum(seen / WARMUP, 1))

        peak, warmup, decay, style = trainer_ramps.by_steps(ramp, self._examples, rate_at)
        sizes = cbs.Ramp({stage.examples: stage.batch_size for stage in ramp.stages})
        return self._compared(sizes, float(f"{peak * rate:.4g}"), f"{style}:{warmup}:{decay}")

    def _compared(
        self, ramp: cbs.Ramp, rate: float, schedule: str = "", rates: dict[int, float] | None = None
    ) -> dict[str, Any]:
        """Beside the constant sizes at these `rates`; by default at their best."""

        def runs(sizes: int | cbs.Ramp, rate: float, schedule: str = "") -> list[cbs.Run]:
            own: dict[str, Any] = {"status": Status.COMPLETED, "fixed_examples": self._examples}
            own |= {"ramp": sizes} if isinstance(sizes, cbs.Ramp) else {}
            losses = (self._loss(sizes, rate, seed, schedule=schedule) for seed in SEEDS)
            return [
                cbs.Run(batch_size=1, seed=seed, final_loss=loss, **own)
                for seed, loss in zip(SEEDS, losses, strict=True)
            ]

        constants = {size: runs(size, own) for size, own in (rates or self._rates).items()}
        found = compare(runs(ramp, rate, schedule), constants, FixedData(self._examples))
        return {name: x for name, x in document.of_ramp(found).items() if "saved" in name}

    @property
    def _best(self) -> int:
        return min(self._rates, key=self._least)

    def _least(self, size: int) -> float:
        return self._tried[size, self._rates[size]]

    def _tune(self, size: int, rate: float) -> None:
        def loss(rate: float) -> float:
            return self._tried.setdefault((size, rate), self._loss(size, rate))

        while (best := min(rate, rate / 2, 2 * rate, key=loss)) != rate:
            rate = best
        self._rates[size] = rate

    def _loss(
        self, sizes: Any, rate: float, seed: int = 0, *, shorter: float = 1, schedule: str = ""
    ) -> float:
        text = as_text(sizes) if isinstance(sizes, cbs.Ramp) else str(sizes)
        width, examples = self._workload.widths[-1], int(self._examples / shorter)
        return self._runs.loss(
            Setting(width, examples, schedule or self._schedule, text, rate, seed)
        )


def measure(workload: workloads.Workload, data: Path) -> None:
    if not (file := RESULTS / f"{workload.name}.json").exists():
        runs = Runs(workload, RESULTS, data)
        file.write_text(json.dumps({x: Case(runs, x).measure() for x in SCHEDULES}) + "\n")


def markdown(*columns: str) -> str:
    kept = {x.name: json.loads((RESULTS / f"{x.name}.json").read_text()) for x in MODELS}
    rows = []
    for schedule in SCHEDULES:
        cases = {name: own[schedule] for name, own in kept.items()}
        rows += [
            [name, schedule, *(saving(own[x]) for x in columns)] for name, own in cases.items()
        ]
        # Where no ramp was offered, nothing was saved.
        saved = (
            [own[x]["steps_saved"] if own[x] else 0 for own in cases.values()] for x in columns
        )
        rows.append(["**Median**", schedule, *(f"**{statistics.median(x):z.0%}**" for x in saved)])
    return table(["Model", "Schedule", *columns], rows)
