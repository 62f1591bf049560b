"""The picks of `search`, `estimate` and three cheap guesses, against the answer of many seeds."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from experiments.markdown import table
from experiments.suite.sweeps import Reference

CONSTANT_GUESS = 32
Trial = dict[str, Any]


class Method(NamedTuple):
    source: str  # Whose trials it reads.
    pick: Callable[[Trial], float | None] = lambda trial: trial["recommended"]

    def trials(self, sweeps: Sequence[Reference]) -> list[tuple[Reference, Trial]]:
        return [(sweep, trial) for sweep in sweeps for trial in getattr(sweep, self.source)]

    def is_good(self, sweep: Reference, trial: Trial) -> bool:
        """Within a factor of 2, once moved onto the range of sizes. No answer is a miss."""
        pick, sizes, truth = self.pick(trial), sweep.batch_sizes, sweep.truth()
        return pick is not None and truth / 2 <= min(max(pick, sizes[0]), sizes[-1]) <= 2 * truth

    def good_picks(self, sweeps: Sequence[Reference]) -> str:
        return _share([self.is_good(*pair) for pair in self.trials(sweeps)])


METHODS = {"`search`": Method("search"), "`estimate`": Method("estimate")}
GUESSES = {
    "The paper's (11), or else (10)": Method(
        "estimate", lambda trial: trial["paper_estimate"] or trial["paper_floor"]
    ),
    "The noise scale": Method("estimate", lambda trial: trial["noise_scale"]),
    f"Always {CONSTANT_GUESS}": Method("estimate", lambda trial: CONSTANT_GUESS),
}


def cost(sweep: Reference, trial: Trial) -> float:
    """Against a one-seed scan. An evaluated example counts like a trained one."""
    spent = trial["examples_used"] + trial["examples_checked"]
    return float(spent / (sweep.scan_examples + sweep.scan_checked))


def tables(sweeps: Sequence[Reference]) -> str:
    """The methods, then the guesses, then each workload."""
    held, others = ([x for x in sweeps if x.held_out == side] for side in (True, False))
    subsets = {
        "held out": held,
        **{f"held out, {x.kind}": [y for y in held if y.kind == x.kind] for x in held},
        "development": others,
    }
    methods = [
        [name, subset, *_record(method, chosen)]
        for name, method in METHODS.items()
        for subset, chosen in subsets.items()
        if method.trials(chosen)
    ]
    columns = "Good picks", "Cost, median (most)", "Training alone", "Covers", "Median width"
    guesses = [[name, x.good_picks(held), x.good_picks(others)] for name, x in GUESSES.items()]
    each = [
        [f"`{x.name}`" + " †" * x.held_out, x.truth(), *(_picks(m, x) for m in METHODS.values())]
        for x in sweeps
    ]
    runs = [[name, _runs(own)] for name, own in {"Held out": held, "Development": others}.items()]
    parts = (
        table(["Method", "Workloads", *columns], methods),
        table(["Tuned searches", "Runs: median (most)"], runs),
        table(["Guess", "Good picks, held out", "Development"], guesses),
        table(["Workload", "Truth", *METHODS], each),
    )
    return "\n\n".join(parts)


def _record(method: Method, sweeps: Sequence[Reference]) -> list[str]:
    trials = method.trials(sweeps)
    costs = [cost(*pair) for pair in trials]
    training = [trial["examples_used"] / sweep.scan_examples for sweep, trial in trials]
    intervals = [(sweep, trial["recommended_interval"]) for sweep, trial in trials]
    widths = [high / low for low, high in (sweep.ends(x) for sweep, x in intervals)]
    return [
        method.good_picks(sweeps),
        *(f"{statistics.median(x):.2f} ({max(x):.2f})" for x in (costs, training)),
        _share([sweep.covers(x, sweep.truth()) for sweep, x in intervals]),
        f"{statistics.median(widths):.1f}×",
    ]


def _runs(sweeps: Sequence[Reference]) -> str:
    counts = [trial["runs"] for sweep in sweeps if sweep.tuned for trial in sweep.search]
    return f"{statistics.median(counts):g} ({max(counts)})"


def _share(hits: Sequence[bool]) -> str:
    return f"{sum(hits)} of {len(hits)} ({statistics.mean(hits):.0%})" if hits else "–"


def _picks(method: Method, sweep: Reference) -> str:
    def show(trial: Trial) -> str:
        text = "none" if (pick := method.pick(trial)) is None else f"{pick:.0f}"
        return text if method.is_good(sweep, trial) else f"**{text}**"

    return ", ".join(show(trial) for _, trial in method.trials([sweep])) or "–"
