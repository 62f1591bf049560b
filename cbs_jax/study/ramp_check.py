"""Which runs to make to measure a ramp against the constant sizes that do about as well."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.ramp_shape import ramp_for
from cbs_jax.analysis.ramps import compare
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Run, RunSpec
from cbs_jax.study.requests import Strategy, to_the_end
from cbs_jax.study.tuning import Series

# With the ramp and three seeds, so many constant sizes make 15 runs.
_MOST_CONSTANTS = 4


class Baseline(NamedTuple):
    """What the constant sizes have shown.

    Attributes:
        limit: The largest efficient size.
        examples: The budget, or those that a run at that size takes to the target.
        rates: The best rate at each size that has a result, if rates are tuned.
    """

    limit: float
    examples: float
    rates: Mapping[int, float]

    def rate_at(self, size: float) -> float | None:
        if not self.rates:
            return None
        sizes, rates = np.log(sorted(self.rates.items())).T
        return float(f"{math.exp(np.interp(math.log(size), sizes, rates)):.6g}")


class Scope(NamedTuple):
    """What the check of a ramp may use.

    Attributes:
        sizes, stage_sizes: Those for constant runs, and those for a ramp's stages.
        seeds, fresh_seeds: Those for finding the limit, and those for measuring.
        has_factors: Whether a stage may have a factor for the rate.
    """

    sizes: Sequence[int]
    stage_sizes: Sequence[int]
    seeds: Sequence[int]
    fresh_seeds: Sequence[int]
    has_factors: bool


def check_ramp(series: Series, scope: Scope, known: Baseline) -> Strategy[None]:
    """Trains the ramp and constant sizes on fresh seeds, until those lie on both its sides."""
    ramp = ramp_for(known.limit, int(known.examples), scope.stage_sizes)
    if not scope.has_factors:
        ramp = Ramp({stage.examples: stage.batch_size for stage in ramp.stages})

    def specs(size: int | Ramp) -> list[RunSpec]:
        rate = known.rate_at(known.limit if isinstance(size, Ramp) else size)
        given = (series.spec(size, seed) for seed in scope.fresh_seeds)
        return [spec._replace(learning_rate=rate or spec.learning_rate) for spec in given]

    runs: dict[RunSpec, Run] = {}
    sizes = scope.sizes
    nearest = int(np.abs(np.log(sizes) - math.log(known.limit)).argmin())
    # The constant size that does as well is expected a little below the limit.
    low = min(max(nearest - 1, 0), len(sizes) - 3)
    constants, wanted = list[int](), list(sizes[low : low + 3])
    while wanted and len(constants) < _MOST_CONSTANTS:
        constants += wanted
        every: list[int | Ramp] = [ramp, *constants]
        runs |= yield from to_the_end(x for size in every for x in specs(size) if x not in runs)
        by_size = {size: [runs[spec] for spec in specs(size)] for size in constants}
        result = compare([runs[spec] for spec in specs(ramp)], by_size, series.objective)
        if result.needs_larger:
            wanted = [size for size in sizes if size > max(constants)][:1]
        elif result.constant and result.constant.batch_size == min(constants):
            wanted = [size for size in sizes if size < min(constants)][-1:]
        else:
            return
