"""Plans from three of Pollux's timings at each count of devices, and judges by all of them.

Run `python -m experiments.plans.pollux STEP_TIMES.csv STEPS.csv`. The first has the columns
workload, devices, microbatch_size, seconds_per_step and seconds_in_sync. The second has workload,
batch_size and steps.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import cbs_jax as cbs
from experiments.markdown import table


class Truth:
    """The hours of any set-up on one count of devices, by plain interpolation of all the data."""

    def __init__(self, timings: pd.DataFrame, steps: pd.DataFrame) -> None:
        self.timings, self.steps = timings.sort_values("microbatch_size"), steps
        self.devices = int(timings["devices"].iloc[0])

    def hours(self, size: float, accumulation: int | None = None) -> float:
        """By default with as little accumulation as the largest timed micro-batch allows."""
        timed = self.timings["microbatch_size"]
        accumulation = accumulation or math.ceil(size / self.devices / timed.max())
        seconds, sync = (
            np.interp(size / self.devices / accumulation, timed, self.timings[name])
            for name in ("seconds_per_step", "seconds_in_sync")
        )
        sizes, steps = np.log(self.steps[["batch_size", "steps"]]).to_numpy().T
        count = math.exp(np.interp(math.log(size), sizes, steps))
        return float(count * (sync + accumulation * (seconds - sync)) / 3600)

    @property
    def sizes(self) -> np.ndarray:
        """Those that were run or lie between them, and whose micro-batch was timed."""
        run, least = self.steps["batch_size"], self.timings["microbatch_size"].min()
        sizes = np.union1d(run, np.geomspace(run.min(), run.max(), 200))
        return np.asarray(sizes[sizes >= self.devices * least])


def trials(timings: pd.DataFrame, steps: pd.DataFrame) -> Iterator[dict[str, float]]:
    for (workload, _), own in timings.groupby(["workload", "devices"]):
        runs = steps.loc[steps["workload"] == workload, ["batch_size", "steps"]]
        truth = Truth(own, runs)
        if len(own) < 3 or not truth.sizes.size:
            continue
        three = truth.timings.iloc[[0, len(own) // 2, -1]]
        given = three[["devices", "microbatch_size", "seconds_per_step"]]
        (answer,) = cbs.plan(runs, step_times=given).groups
        (setup,) = answer.setups
        assert setup.hours_interval
        low, high = setup.hours_interval
        hours, least = (
            truth.hours(setup.batch_size, setup.accumulation),
            min(map(truth.hours, truth.sizes)),
        )
        by_hand = min(truth.sizes, key=Truth(three, runs).hours)
        yield {
            "`plan`": max(hours / least, 1),
            "Plain interpolation": truth.hours(by_hand) / least,
            "The 20% rule": max(truth.hours(answer.recommended.value or 0) / least, 1),
            "covers": low <= hours <= high,
            "width": high / low,
        }


def markdown(found: pd.DataFrame) -> str:
    rows = [
        [name, *(f"{x:.2f}" for x in ratios.quantile([0.5, 0.9, 1]))]
        for name, ratios in found.drop(columns=["covers", "width"]).items()
    ]
    return (
        f"{table(['Choice', 'Median', 'Nine in ten', 'Worst'], rows)}\n\nThe interval of hours "
        f"held in {found['covers'].sum()} of {len(found)} cases, with a median width of "
        f"{found['width'].median():.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step_times", type=Path)
    parser.add_argument("steps", type=Path)
    arguments = parser.parse_args()
    found = trials(pd.read_csv(arguments.step_times), pd.read_csv(arguments.steps))
    print(markdown(pd.DataFrame(found)))


if __name__ == "__main__":
    main()
