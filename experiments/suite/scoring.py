"""The suite's tables in Markdown."""

import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from experiments.markdown import table

CONSTANT_GUESS = 32
Results = dict[str, dict[str, Any]]


class Method(NamedTuple):
    source: str  # Whose trials it reads.
    pick: Callable[[dict[str, Any]], float | None]
    pays: bool = False


METHODS = {
    "`search`": Method("search", lambda trial: trial["recommended"], pays=True),
    "`estimate`": Method("estimate", lambda trial: trial["recommended"], pays=True),
    "The paper's (11), or else (10)": Method(
        "estimate", lambda trial: trial["paper_estimate"] or trial["paper_floor"]
    ),
    "The noise scale": Method("estimate", lambda trial: trial["noise_scale"]),
    f"Always {CONSTANT_GUESS}": Method("estimate", lambda trial: CONSTANT_GUESS),
}


def picks(method: Method, workload: dict[str, Any]) -> list[float | None]:
    """Moved onto the grid's range, as the truth is."""
    sizes = workload["batch_sizes"]
    raw = map(method.pick, workload[method.source])
    return [pick and min(max(pick, sizes[0]), sizes[-1]) for pick in raw]


def is_good(pick: float | None, truth: float) -> bool:
    """No answer counts as a miss."""
    return pick is not None and truth / 2 <= pick <= 2 * truth


def tables(results: Results) -> str:
    held = [x for x in results.values() if x["held_out"]]
    summary = []
    for name, method in METHODS.items():
        row = [name, _share(method, list(results.values())), _share(method, held)]
        trials = [(x, trial) for x in results.values() for trial in x[method.source]]
        if method.pays:
            costs = [trial["examples_used"] / x["scan_cost"] for x, trial in trials]
            inside = sum(_covers(trial["recommended_interval"], x["truth"]) for x, trial in trials)
            spread = f"({min(costs):.2f}–{max(costs):.2f})"
            row += [f"{statistics.median(costs):.3f} {spread}", f"{inside} of {len(trials)}"]
        summary.append(row + ["–"] * (5 - len(row)))
    header = "Method", "Good picks", "Held out", "Cost, median (range)", "Truth in the interval"
    rows = [
        [f"`{name}`" + " †" * x["held_out"], x["truth"], *(_cell(m, x) for m in METHODS.values())]
        for name, x in results.items()
    ]
    details = table(["Workload", "Truth", *list(METHODS)[:-1]], [row[:-1] for row in rows])
    return f"{table(header, summary)}\n\n{details}"


def _share(method: Method, workloads: list[dict[str, Any]]) -> str:
    good = [is_good(pick, x["truth"]) for x in workloads for pick in picks(method, x)]
    return f"{sum(good)} of {len(good)} ({statistics.mean(good):.0%})" if good else "–"


def _covers(interval: list[float | None] | None, truth: float) -> bool:
    return interval is not None and (interval[0] or 0) <= truth <= (interval[1] or truth)


def _cell(method: Method, workload: dict[str, Any]) -> str:
    def show(pick: float | None) -> str:
        text = "none" if pick is None else f"{pick:.0f}"
        return text if is_good(pick, workload["truth"]) else f"**{text}**"

    return ", ".join(map(show, picks(method, workload)))
