"""Backtests `extrapolate` on two published sweeps, beside two simpler ways to predict.

Run `python -m experiments.laws.published STEP_LAW.csv ZHANG.csv`. The first has the columns
parameters, tokens, tokens_per_example, batch_size, learning_rate and final_loss. The second has
parameters, target, tokens_per_example, batch_size and steps.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import cbs_jax as cbs
from experiments.markdown import table

SCALE = ["parameters", "tokens"]
# (the runs that are seen, parameters, tokens) -> a batch size
Method = Callable[[pd.DataFrame, float, float], float]


def regret(sweep: pd.DataFrame, size: float) -> float:
    """The loss at that size over the least, with each size at its best rate, joined in log b."""
    losses = sweep.groupby("batch_size")["final_loss"].min()
    return float(np.interp(np.log(size), np.log(losses.index), losses) / losses.min() - 1)


def ours(seen: pd.DataFrame, parameters: float, tokens: float) -> float:
    return cbs.extrapolate(seen, parameters=parameters, tokens=tokens).groups[0].b_star.value or 0


def constant(seen: pd.DataFrame, parameters: float, tokens: float) -> float:
    """The size with the least mean regret over the sweeps that are seen."""
    sweeps = [sweep for _, sweep in seen.groupby(SCALE)]
    return float(min(seen["batch_size"].unique(), key=lambda b: sum(regret(x, b) for x in sweeps)))


def line(seen: pd.DataFrame, parameters: float, tokens: float) -> float:
    """A power law in the tokens, through each sweep's best size."""
    best = seen.loc[seen.groupby(SCALE)["final_loss"].idxmin()]
    fitted = np.polyfit(np.log(best["tokens"]), np.log(best["batch_size"]), 1)
    return float(np.exp(np.polyval(fitted, np.log(tokens))))


METHODS: dict[str, Method] = {"`b_star`": ours, "A constant": constant, "A line": line}


def regrets(runs: pd.DataFrame) -> str:
    splits = {
        "Each model's largest budget": runs["tokens"]
        == runs.groupby("parameters")["tokens"].transform("max"),
        "The largest model": runs["parameters"] == runs["parameters"].max(),
    }
    found = {
        name: [
            [regret(sweep, method(runs[~held], *scale)) for method in METHODS.values()]
            for scale, sweep in runs[held].groupby(SCALE)
        ]
        for name, held in splits.items()
    }
    found["Both"] = [row for own in found.values() for row in own]
    rows = [[name, str(len(x)), *(f"{m:.3%}" for m in np.mean(x, 0))] for name, x in found.items()]
    return table(["Held out", "Sweeps", *METHODS], rows)


def critical_size(runs: pd.DataFrame) -> str:
    held = runs["parameters"] == (largest := runs["parameters"].max())
    predicted = cbs.extrapolate(runs[~held], parameters=largest).groups[0].b_crit
    measured = cbs.fit(runs[held]).groups[0].b_crit
    low, high = predicted.interval or (0, 0)
    found = f"{predicted.value:,.0f} ({low:,.0f} to {high:,.0f})"
    return f"b_crit was predicted to be {found}, and is {measured.value:,.0f}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("final_losses", type=Path)
    parser.add_argument("steps", type=Path)
    arguments = parser.parse_args()
    print(regrets(pd.read_csv(arguments.final_losses)))
    print(critical_size(pd.read_csv(arguments.steps)))


if __name__ == "__main__":
    main()
