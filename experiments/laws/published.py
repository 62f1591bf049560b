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


class Known:
    """What a published sweep shows, by plain interpolation. Costs are in log data."""

    def __init__(self, sweep: pd.DataFrame, runs: pd.DataFrame) -> None:
        self.parameters, self.length = sweep[["parameters", "tokens_per_example"]].iloc[0]
        if "final_loss" in sweep:
            least = (
                runs[runs["parameters"] == self.parameters].groupby("tokens")["final_loss"].min()
            )
            price = -np.polyfit(np.log(least.index), least, 1)[0]
            costs, self.tokens = sweep["final_loss"] / price, sweep["tokens"].iloc[0]
        else:
            costs = np.log(sweep["batch_size"] * sweep["steps"])
            self.tokens = np.exp(costs.min()) * self.length
        self._runs = sweep.assign(cost=costs - costs.min())
        best = self._runs.groupby("batch_size")["cost"].min()
        rising = best.loc[best.idxmin() :].cummax()
        self.limit = np.exp(np.interp(np.log(1.2), rising, np.log(rising.index)))

    def extra(self, size: float, rate: float | None) -> float:
        def at_the_rate(own: pd.DataFrame) -> float:
            if "learning_rate" not in own or not rate:
                return float(own["cost"].min())
            own = own.sort_values("learning_rate")
            return float(np.interp(np.log(rate), np.log(own["learning_rate"]), own["cost"]))

        costs = {b: at_the_rate(own) for b, own in self._runs.groupby("batch_size")}
        return float(np.expm1(np.interp(np.log(size), np.log([*costs]), [*costs.values()])))


def from_little(runs: pd.DataFrame, family: str) -> list[list[str]]:
    """From no sweep, the smallest or the smallest few, to the sweeps with clearly more data."""
    groups = runs.groupby([name for name in SCALE if name in runs])
    sweeps = sorted(((x, Known(x, runs)) for _, x in groups), key=lambda pair: pair[1].tokens)
    few = 3 if len(sweeps) > 4 else 2
    wanted = [known for _, known in sweeps if known.tokens > 1.5 * sweeps[few - 1][1].tokens]

    def advice(known: Known, count: int | None) -> tuple[float, float | None, bool | None]:
        scale = {"parameters": known.parameters, "tokens": known.tokens}
        if count is None:
            rate = 1.79 * known.parameters**-0.713 * known.tokens**0.307
            return 0.58 * known.tokens**0.571 / known.length, rate, None
        seen = pd.concat([own for own, _ in sweeps[:count]]) if count else None
        (answer,) = cbs.plan(seen, tokens_per_example=int(known.length), **scale).groups
        assert answer.use
        low, high = answer.recommended.interval or (0, 0)
        holds = low <= known.limit <= (high or np.inf)
        return answer.use["batch_size"], answer.use["learning_rate"], holds

    rows = []
    names = {
        "Li et al.'s formula": None,
        "`plan`, no sweep": 0,
        "One sweep": 1,
        f"{few} sweeps": few,
    }
    for name, count in names.items():
        found = [(known, *advice(known, count)) for known in wanted]
        extras = [known.extra(size, rate) for known, size, rate, _ in found]
        share = np.median([size / known.limit for known, size, *_ in found])
        holds = "" if count is None else f"{sum(bool(x[-1]) for x in found)} of {len(found)}"
        rows.append(
            [family, name, f"{np.median(extras):.0%} ({max(extras):.0%})", f"{share:.2f}", holds]
        )
    return rows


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
    losses, steps = pd.read_csv(arguments.final_losses), pd.read_csv(arguments.steps)
    header = (
        "Sweeps of",
        "Advice",
        "Extra data: median (most)",
        "Size over the limit",
        "Interval holds",
    )
    little = table(header, from_little(losses, "Li et al.") + from_little(steps, "Zhang et al."))
    print(regrets(losses), critical_size(steps), little, sep="\n\n")


if __name__ == "__main__":
    main()
