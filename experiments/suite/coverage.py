"""How often the interval that a scan gives from a few seeds holds the answer of many."""

import collections
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cbs_jax.analysis.fit import fit_sweep
from cbs_jax.analysis.steps import read_sizes
from cbs_jax.core.answer import Question
from cbs_jax.core.curves import Estimate
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.run import NO_SEED, Run, Status
from cbs_jax.core.sweep import Sweep
from experiments.markdown import table
from experiments.suite.sweeps import OVERHEAD, Reference, Row

SEED_COUNTS = 1, 2, 3, 5
# Each sweep is scored on as many scans, so that all weigh the same.
SCANS = 24


class Score(NamedTuple):
    """One scan: whether it covers the answer of all seeds and of the others, and its width."""

    covers: bool
    covers_others: bool
    width: float


def scans(sweep: Reference, seeds: int, count: int = SCANS) -> Iterator[list[Row]]:
    """The runs of `count` scans. Each takes the next few seeds, going round when they run out."""
    cells = collections.defaultdict(list)
    for run in sorted(sweep.runs, key=lambda run: run.seed):
        cells[run.batch_size, run.status == "shorter"].append(run)
    for first in range(count):
        yield [cell[(first + i) % len(cell)] for cell in cells.values() for i in range(seeds)]


def recommended_from(sweep: Reference, rows: Sequence[Row]) -> Estimate:
    """The `recommended` that a scan with these runs reports."""
    read = fit_sweep if sweep.fixed_budget else read_sizes
    return read(sweep_of(sweep, rows), Question(OVERHEAD)).recommended


def sweep_of(sweep: Reference, rows: Sequence[Row], name: str = "") -> Sweep:
    if sweep.fixed_budget:
        return Sweep(FixedData(), list(map(_run_on_a_budget, rows)), name, rate_varies=sweep.tuned)
    runs = [_run_to_a_target(row, shares_seeds=not sweep.published) for row in rows]
    return Sweep(Target(), runs, name, rate_varies=sweep.tuned)


def _run_to_a_target(row: Row, shares_seeds: bool) -> Run:
    return Run(
        batch_size=row.batch_size,
        seed=row.seed if shares_seeds else NO_SEED,
        learning_rate=row.learning_rate,
        status=Status(row.status),
        steps=row.result or 0,
    )


def _run_on_a_budget(row: Row) -> Run:
    return Run(
        batch_size=row.batch_size,
        seed=row.seed,
        learning_rate=row.learning_rate,
        status=Status.DIVERGED if row.result is None else Status.COMPLETED,
        final_loss=row.result,
        shortened_by=1 + OVERHEAD if row.status == "shorter" else None,
    )


def scores(sweep: Reference, seeds: int, count: int = SCANS) -> list[Score]:
    def score(rows: Sequence[Row]) -> Score:
        interval = recommended_from(sweep, rows).interval
        low, high = sweep.ends(interval)
        truths = sweep.truth(), sweep.truth(without=rows)
        return Score(
            sweep.covers(interval, truths[0]), sweep.covers(interval, truths[1]), high / low
        )

    return list(map(score, scans(sweep, seeds, count)))


def tables(sweeps: Sequence[Reference]) -> str:
    """Coverage by the number of seeds, and then by the kind of sweep."""
    found = {(x.name, seeds): scores(x, seeds) for x in sweeps for seeds in SEED_COUNTS}

    def cells(chosen: Sequence[Reference], seeds: int) -> list[str]:
        if not (own := [score for x in chosen for score in found[x.name, seeds]]):
            return ["–"] * 3
        covers, others, widths = zip(*own, strict=True)
        shares = [f"{statistics.mean(x):.0%}" for x in (covers, others)]
        return [*shares, f"{statistics.median(widths):.1f}×"]

    sets = {"Held out": True, "Development": False}
    by_seeds = [
        [f"{name} ({len(chosen)})", seeds, *cells(chosen, seeds)]
        for name, held_out in sets.items()
        for chosen in [[x for x in sweeps if x.held_out == held_out]]
        for seeds in SEED_COUNTS
    ]
    by_kind = [
        [f"{kind}, {name.lower()} ({len(chosen)})"]
        + [", ".join(cells(chosen, seeds)[::2]) for seeds in SEED_COUNTS]
        for kind in dict.fromkeys(x.kind for x in sweeps)
        for name, held_out in sets.items()
        for chosen in [[x for x in sweeps if (x.kind, x.held_out) == (kind, held_out)]]
    ]
    header = "Workloads", "Seeds", "Covers all seeds' answer", "The other seeds'", "Median width"
    counts = [f"{seeds} seed{'s' * (seeds > 1)}" for seeds in SEED_COUNTS]
    return f"{table(header, by_seeds)}\n\n{table(['Workloads', *counts], by_kind)}"
