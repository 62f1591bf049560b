"""Runs ladders for a share of each large run, and scores their advice and the free formulas'."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import cbs_jax as cbs
from experiments.markdown import table
from experiments.spend.training import Runs, Setting
from experiments.spend.truth import Truth
from experiments.spend.workloads import Workload

SPENDS, TRIALS, MOST_EXTRA = (0.01, 0.05, 0.25), 3, 0.35
Score = dict[str, Any]


def ladder(runs: Runs, spend: float, seed: int) -> Score:
    """Its advice, and its cost as counted here. The trainer is a function."""
    workload, costs = runs.workload, []

    def family(width: int) -> Any:
        parameters = runs.parameters(width)

        def train(trial: Any) -> Iterator[dict[str, float]]:
            size, steps = trial.batch_size, trial.max_steps
            costs.append(parameters * size * steps)
            loss = runs.loss(Setting(width, size, steps, trial.learning_rate, trial.seed))
            yield {"step": steps, "loss": loss, "parameters": parameters}

        return train

    large = runs.parameters(workload.widths[-1])
    study: dict[str, Any] = {"learning_rates": workload.rate, "seeds": [seed], "spend": spend}
    study |= {"model_sizes": workload.widths, "parameters": large, "examples": workload.examples}
    try:
        (answer,) = cbs.ladder(family, **study).groups
        use, interval = answer.use, answer.recommended.interval
    except cbs.InputError as refusal:
        print(f"{workload.name} at {spend}: {refusal}")
        use = interval = None
    size, rate = (use["batch_size"], use["learning_rate"]) if use else (None, None)
    spent = sum(costs) / (large * workload.examples)
    return {"size": size, "rate": rate, "interval": interval, "spent": spent}


def free_advice(runs: Runs) -> dict[str, Score]:
    """The formulas count tokens, so they say nothing of other workloads."""
    workload = runs.workload
    found = {"Batch 32, the usual rate": (32.0, workload.rate)}
    if length := workload.tokens_per_example:
        tokens, parameters = workload.examples * length, runs.parameters(workload.widths[-1])
        of_li, of_bergsma = 0.58 * tokens**0.571, 2048 * 0.0306 * tokens**0.383
        found |= {
            "Li et al.'s size and rate": (
                of_li / length,
                1.79 * parameters**-0.713 * tokens**0.307,
            ),
            "Li et al.'s size, the usual rate": (of_li / length, workload.rate),
            "Bergsma et al.'s size, the usual rate": (of_bergsma / length, workload.rate),
        }
    # Sizes in fours train sooner here.
    return {name: {"size": 4 * round(x / 4), "rate": rate} for name, (x, rate) in found.items()}


def measure(runs: Runs) -> dict[str, Any]:
    advice = {name: [own] for name, own in free_advice(runs).items()}
    for spend in SPENDS:
        advice[f"A ladder for {spend:.0%}"] = [ladder(runs, spend, seed) for seed in range(TRIALS)]
    truth = Truth(runs)
    for own in (own for trials in advice.values() for own in trials):
        own["extra"] = truth.extra_at(own["size"], own["rate"]) if own["rate"] else None
    return {"limit": truth.limit, "best": truth.best, "advice": advice}


def summary(kept: dict[str, Any], workloads: Sequence[Workload]) -> str:
    """A row for each kind of advice. A refusal counts as a miss."""
    by_name: dict[str, list[tuple[float, Score]]] = {}
    for found in (kept[workload.name] for workload in workloads):
        for name, trials in found["advice"].items():
            by_name.setdefault(name, []).extend((found["limit"], own) for own in trials)
    rows = []
    for name, trials in sorted(by_name.items(), key=lambda pair: "ladder" in pair[0]):
        extras = [math.inf if own["extra"] is None else own["extra"] for _, own in trials]
        shares = [(own["size"] or 0) / limit for limit, own in trials]
        holds = [_holds(own["interval"], limit) for limit, own in trials if "interval" in own]
        rows.append(
            [
                name,
                f"{max(own.get('spent', 0) for _, own in trials):.1%}",
                f"{_extra(statistics.median(extras))} ({_extra(max(extras))})",
                f"{sum(x <= MOST_EXTRA for x in extras)} of {len(extras)}",
                f"{statistics.median(shares):.2f}",
                f"{sum(holds)} of {len(holds)}" if holds else "",
            ]
        )
    columns = "Extra data: median (most)", "Within 35%", "Size over the limit", "Interval holds"
    return table(["Advice", "Most spent", *columns], rows)


def each_trial(kept: dict[str, Any], workloads: Sequence[Workload]) -> str:
    def cell(own: Score) -> str:
        return f"{own['size']} at {own['rate']}: {_extra(own['extra'])}" if own["rate"] else "none"

    rows = []
    for workload in workloads:
        found, name = kept[workload.name], f"`{workload.name}`" + " †" * workload.held_out
        rows.append([name, f"{found['limit']:.0f}", *map(cell, found["advice"]["A ladder for 5%"])])
    return table(["Workload", "Limit", *(f"Seed {seed}" for seed in range(TRIALS))], rows)


def _holds(interval: Sequence[float] | None, limit: float) -> bool:
    return interval is not None and interval[0] <= limit <= (interval[1] or math.inf)


def _extra(share: float) -> str:
    return "none" if share == math.inf else "300% or more" if share > 2.99 else f"{share:.0%}"
