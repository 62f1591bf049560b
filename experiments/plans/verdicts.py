"""How often a plan names a winner between two sets of seeds of one optimizer.

Run `python -m experiments.plans.verdicts`. It reads the kept runs of `experiments.suite`.
"""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import cbs_jax as cbs
from cbs_jax.core.evidence import Evidence
from cbs_jax.study.kind import result_of
from experiments.markdown import table
from experiments.suite.coverage import sweep_of
from experiments.suite.sweeps import Reference

SUITE = Path(__file__).parents[1] / "results/suite"
SPLITS, HANDICAP = 4, 1.3


def plan_for(reference: Reference, seeds: Sequence[int], handicap: float) -> cbs.Result:
    """The first half of the seeds are A's. The rest are B's, with their steps × `handicap`."""
    first, second = np.split(np.array(seeds), 2)
    slower = [
        run._replace(result=run.result and handicap * run.result)
        for run in reference.runs
        if run.seed in second
    ]
    own = {"A": [run for run in reference.runs if run.seed in first], "B": slower}
    sweeps = [sweep_of(reference, runs, name) for name, runs in own.items()]
    return cbs.plan(result_of(Evidence.of_sweeps(sweeps)))


def rows(count: int) -> Iterator[list[str]]:
    """For `count` seeds an optimizer."""
    named, at_sizes, found = (collections.defaultdict[str, list[bool]](list) for _ in range(3))
    for reference in map(Reference.read, sorted(SUITE.glob("*.json"))):
        kind = "A fixed budget" if reference.fixed_budget else "A target"
        rng, every = np.random.default_rng(0), sorted({run.seed for run in reference.runs})
        for _ in range(SPLITS):
            seeds = rng.choice(every, 2 * count, replace=False).tolist()
            plan = plan_for(reference, seeds, 1)
            named[kind].append(plan.winner is not None)
            at_sizes[kind] += [bool(x.winner) for own in plan.decisions for x in own.by_size]
            if not reference.fixed_budget:
                found[kind].append((plan_for(reference, seeds, HANDICAP).winner or "")[:1] == "A")
    for kind, own in sorted(named.items(), reverse=True):
        shares = (f"{np.mean(x):.0%}" if x else "" for x in (own, at_sizes[kind], found[kind]))
        yield [kind, str(count), str(len(own)), *shares]


def markdown() -> str:
    header = (
        "Runs to",
        "Seeds each",
        "Plans",
        "A false winner",
        "At one size",
        "A lead of 30% is found",
    )
    return table(header, [*rows(1), *rows(3)])


if __name__ == "__main__":
    print(markdown())
