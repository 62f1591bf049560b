"""Sums up runs to a target at each batch size, allowing for those that fell short of it.

Such a run is *censored*: its steps are only a lower bound on those that it needs.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from cbs_jax.core.answer import Point
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.core.sweep import Sweep

_MAX_BOUNDS_A_SIZE = 16
# The spread of log K between seeds, where too few have run to tell.
ASSUMED_NOISE = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class LogSteps:
    """Sufficient statistics of log K, so that a fit's cost does not grow with the seeds.

    Attributes:
        sizes, means, counts: For each batch size that reached the target, the mean log steps of
            the runs that did, and their number.
        scatter: Those runs' summed squares about their means.
        bound_sizes, bounds, bound_counts: The censored runs, whose log steps exceed `bounds`.
    """

    sizes: Floats
    means: Floats
    counts: Floats
    scatter: float
    bound_sizes: Floats
    bounds: Floats
    bound_counts: Floats
    points: tuple[Point, ...]

    @property
    def n(self) -> int:
        """Runs that reached the target."""
        return int(self.counts.sum())

    @property
    def repeats(self) -> int:
        """Degrees of freedom in `scatter`."""
        return self.n - len(self.sizes)

    @property
    def measured(self) -> Floats:
        """Log steps at each of `sizes`, allowing for the censored runs there."""
        return np.log([point.steps for point in self.points if point.steps is not None])


def points_of(sweep: Sweep) -> tuple[Point, ...]:
    """A point for each size, at its best rate."""
    return summarise(sweep.best_runs).points


def cheapest_point(points: Sequence[Point]) -> Point | None:
    """Where the measured N is least. Of sizes that differ by rounding alone, the smaller wins."""
    reached = (point for point in points if point.steps)
    return min(reached, key=lambda point: float(f"{point.examples:.9g}"), default=None)


def summarise(runs: Mapping[int, Sequence[Run]]) -> LogSteps:
    """Reduces the runs at each size, which differ only in their seed."""
    logs = {size: _log_steps(same) for size, same in runs.items()}
    exact = {size: reached for size, (reached, _) in logs.items() if reached.size}
    scatter = float(sum(np.var(reached) * reached.size for reached in exact.values()))
    repeats = sum(reached.size - 1 for reached in exact.values())
    noise = math.sqrt(scatter / repeats) if scatter > 1e-9 else ASSUMED_NOISE
    censored = [
        (size, part.mean(), part.size)
        for size, (_, bounds) in logs.items()
        if bounds.size
        for part in _merge_alike(bounds)
    ]
    bound_sizes, bounds, bound_counts = np.array(censored, dtype=np.float64).reshape(-1, 3).T
    return LogSteps(
        sizes=np.array(list(exact), dtype=np.float64),
        means=np.array([reached.mean() for reached in exact.values()]),
        counts=np.array([reached.size for reached in exact.values()], dtype=np.float64),
        scatter=scatter,
        bound_sizes=bound_sizes,
        bounds=bounds,
        bound_counts=bound_counts,
        points=tuple(_point(same, *logs[size], noise) for size, same in runs.items()),
    )


def hazard(z: Floats) -> Floats:
    """The mean of a standard normal variable that is known to exceed `z`."""
    return np.asarray(math.sqrt(2 / math.pi) / special.erfcx(z / math.sqrt(2)))


def _log_steps(runs: Sequence[Run]) -> tuple[Floats, Floats]:
    """Log steps of one size's runs that reached the target, and lower bounds for the others."""
    if 2 * sum(run.diverged for run in runs) > len(runs):
        return np.empty(0), np.empty(0)  # A lucky seed does not make this size usable.
    reached = np.maximum([run.steps for run in runs if run.reached], 1)
    short = [run for run in runs if not (run.reached or run.diverged)]
    # Seeds share a budget, so one whose length is unknown outlasted those that finished.
    longest = reached.max(initial=0)
    bounds = [longest if run.status == Status.FAILED else run.steps for run in short]
    return np.sort(np.log(reached)), np.sort(np.log([bound for bound in bounds if bound >= 1]))


def _merge_alike(bounds: Floats) -> list[Floats]:
    """Splits sorted bounds into a few parts that can each stand as one weighted bound."""
    parts = np.split(bounds, np.flatnonzero(np.diff(bounds)) + 1)
    return parts if len(parts) <= _MAX_BOUNDS_A_SIZE else np.array_split(bounds, _MAX_BOUNDS_A_SIZE)


def _censored_mean(reached: Floats, bounds: Floats, noise: float) -> float:
    """The normal mean that best explains both kinds of run, by Newton's method."""
    mean = float(reached.mean())
    for _ in range(8 if bounds.size else 0):
        z = (bounds - mean) / noise
        excess = hazard(z)
        slope = np.sum(reached - mean) + noise * excess.sum()
        mean += float(slope / (reached.size + np.sum(excess * (excess - z))))
    return mean


def _point(runs: Sequence[Run], reached: Floats, bounds: Floats, noise: float) -> Point:
    steps = at_least = seconds = None
    if reached.size:
        steps = _exp(_censored_mean(reached, bounds, noise))
        paces = [run.seconds_per_step for run in runs if run.reached and run.seconds_per_step]
        seconds = _exp(np.log(paces).mean() + math.log(steps)) if paces else None
    elif bounds.size:
        at_least = _exp(bounds.max())
    # Tuned seeds may each have a rate of their own.
    best = [run for run in runs if run.reached] or runs
    rates = [float(run.learning_rate) for run in best if run.learning_rate is not None]
    return Point(
        batch_size=runs[0].batch_size,
        runs=len(runs),
        reached=sum(run.reached for run in runs),
        diverged=sum(run.diverged for run in runs),
        steps=steps,
        at_least=at_least,
        seconds=seconds,
        learning_rate=statistics.median_low(rates) if rates else None,
    )


def _exp(log: float) -> float:
    """Rounded, so that 46000 steps come back as 46000 and not 45999.99999999999."""
    return float(f"{math.exp(log):.12g}")
