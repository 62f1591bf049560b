"""Which runs to make to choose a ramp, and then to measure it against constant sizes.

A few ramps with equally many steps are tried on the seeds that the constant sizes had. The best is
then trained on fresh seeds, beside the constant sizes that do about as well.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.ramp_shapes import RampShape, ramp_of
from cbs_jax.analysis.ramps import compare
from cbs_jax.core.objective import FixedData
from cbs_jax.core.ramp import Ramp, steps_within
from cbs_jax.core.run import Run, RunSpec, Status
from cbs_jax.core.scaling import RateGrid
from cbs_jax.study.requests import RELEASE, Strategy, ask, to_the_end
from cbs_jax.study.tuning import RateTuner, Series

# A ramp is made to take the steps of a constant size so many times the largest efficient one.
AMBITION = 1.5
# No stage's batch is more than this share of the run.
_LARGEST_SHARE = 1 / 20
# Rates are refined in half doublings: a coarser grid could cost a constant what a ramp saves.
_RATES_A_DOUBLING, _MOST_RATES = 2, 7
_POWER_STEP = 0.25
_FINALISTS = 3
# While ramps and rates are chosen, a run to a target is given up at so many times the examples.
_PATIENCE = 3


class Baseline(NamedTuple):
    """What the constant sizes have shown.

    Attributes:
        limit: The largest efficient size.
        examples: The budget, or those that a run at that size takes to the target.
        growth: The power of the examples with which their curves say to grow.
        rates: The best rate at each size that has a result, if rates are tuned.
    """

    limit: float
    examples: float
    growth: float
    rates: Mapping[int, float]


class Scope(NamedTuple):
    """What a search for a ramp may use.

    Attributes:
        sizes, stage_sizes: Those for constant runs, and those for a ramp's stages.
        seeds, fresh_seeds: Those for choosing, and those for measuring.
        has_factors: Whether a stage may have a factor for the rate.
    """

    sizes: Sequence[int]
    stage_sizes: Sequence[int]
    seeds: Sequence[int]
    fresh_seeds: Sequence[int]
    has_factors: bool


class RampSearch:
    """The strategy for one series. It calls `on_try` with each ramp that it considers."""

    def __init__(
        self, series: Series, scope: Scope, known: Baseline, on_try: Callable[[Ramp], None]
    ) -> None:
        self._series, self._scope, self._known, self._on_try = series, scope, known, on_try
        self._has_budget = isinstance(series.objective, FixedData)
        self._runs: dict[RunSpec, Run] = {}

    def search(self) -> Strategy[RunSpec]:
        """Chooses a ramp and its rate, measures them, and returns them."""
        known, sizes = self._known, self._scope.stage_sizes
        sizes = [x for x in sizes if x <= max(_LARGEST_SHARE * known.examples, sizes[1])]
        # The ramp needs room to grow on both sides of its typical size.
        typical = float(np.clip(AMBITION * known.limit, 1.3 * sizes[0], sizes[-1] / 1.3))
        found = yield from self._choose(sizes, typical)
        yield from self._measure(found, typical)
        return found

    def _choose(self, sizes: Sequence[int], typical: float) -> Strategy[RunSpec]:
        """Chooses the shape, then how the rate follows the size, and then the rate itself."""
        known, rate = self._known, self._first_rate(typical)

        def spec(shape: RampShape) -> RunSpec:
            ramp = ramp_of(shape, sizes, known.examples, typical)
            self._on_try(ramp)
            return self._at(ramp, rate)

        power = (0.5 if self._has_budget else 0.25) if self._scope.has_factors else 0.0
        growths = (known.growth, 0), (0, 0.5), (0.25, 0.25)
        shapes = [RampShape(early, late, power) for early, late in growths]
        yield from self._try(map(spec, shapes))
        best = min(shapes, key=lambda shape: self._score(spec(shape)))
        if self._scope.has_factors:
            shapes += (best._replace(rate_power=power + way * _POWER_STEP) for way in (-1, 1))
            yield from self._try(map(spec, shapes))
        yield from self._tune(min(map(spec, shapes), key=self._score))
        finalists = sorted((x for x in self._runs if x.ramp), key=self._score)[:_FINALISTS]
        return (yield from self._best_over_seeds(finalists))

    def _measure(self, found: RunSpec, typical: float) -> Strategy[None]:
        """Trains the ramp and constant sizes on fresh seeds, until those lie on both its sides."""
        sizes, constants = self._scope.sizes, dict[int, RunSpec]()

        def on_fresh_seeds(spec: RunSpec) -> list[RunSpec]:
            return [spec._replace(seed=seed) for seed in self._scope.fresh_seeds]

        def runs_of(spec: RunSpec) -> list[Run]:
            return [self._runs[own] for own in on_fresh_seeds(spec)]

        low = max(min(int(np.searchsorted(sizes, typical)), len(sizes) - 1) - 2, 0)
        wanted = [*sizes[low : low + 3]]
        while wanted:
            for size in wanted:
                rates = yield from self._tune(self._at(size, self._first_rate(size)))
                constants[size] = yield from self._best_over_seeds(rates[: _FINALISTS - 1])
            specs = [own for x in (found, *constants.values()) for own in on_fresh_seeds(x)]
            self._runs |= yield from to_the_end(x for x in specs if x not in self._runs)
            by_size = {size: runs_of(spec) for size, spec in constants.items()}
            result = compare(runs_of(found), by_size, self._series.objective)
            wanted = []
            if result.constant and result.constant.batch_size == min(constants):
                wanted += [size for size in sizes if size < min(constants)][-1:]
            if result.needs_larger:
                wanted += [size for size in sizes if size > max(constants)][:1]

    def _tune(self, start: RunSpec) -> Strategy[list[RunSpec]]:
        """Returns the rates that it tried, the best first."""
        grid = None
        if self._known.rates and start.learning_rate:
            grid = RateGrid((start.learning_rate,), _RATES_A_DOUBLING)
        tuner = RateTuner(dataclasses.replace(self._series, grid=grid), start, most=_MOST_RATES)
        yield from tuner.finish(self._patience(start))
        self._runs |= tuner.runs
        return sorted(tuner.runs, key=self._score)

    def _best_over_seeds(self, specs: Sequence[RunSpec]) -> Strategy[RunSpec]:
        seeds = self._scope.seeds if specs[1:] else self._scope.seeds[:1]
        yield from self._try(spec._replace(seed=seed) for spec in specs for seed in seeds)

        def mean_score(spec: RunSpec) -> float:
            return statistics.fmean(self._score(spec._replace(seed=seed)) for seed in seeds)

        return min(specs, key=mean_score)

    def _try(self, specs: Iterable[RunSpec]) -> Strategy[None]:
        runs = yield from ask({x: self._patience(x) for x in specs if x not in self._runs})
        self._runs |= runs
        if stopped := [spec for spec, run in runs.items() if run.status == Status.STOPPED]:
            yield dict.fromkeys(stopped, RELEASE)

    def _patience(self, spec: RunSpec) -> int:
        return max(
            steps_within(spec.ramp or spec.batch_size, int(_PATIENCE * self._known.examples)), 1
        )

    def _first_rate(self, size: float) -> float | None:
        """The rate to start tuning at: the best ones joined in logs, to a half doubling."""
        rates = self._known.rates
        if not rates:
            return None
        between = np.interp(math.log(size), np.log([*rates]), np.log([*rates.values()]))
        nearest = rates[min(rates, key=lambda x: abs(math.log(x / size)))]
        position = round(_RATES_A_DOUBLING * (between - math.log(nearest)) / math.log(2))
        return RateGrid((nearest,), _RATES_A_DOUBLING)[position]

    def _at(self, size: int | Ramp, rate: float | None) -> RunSpec:
        spec = self._series.spec(size, self._scope.seeds[0])
        return spec._replace(learning_rate=rate or spec.learning_rate)

    def _score(self, spec: RunSpec) -> float:
        """Lower is better. To a target, ramps differ in their steps as well as their examples."""
        run = self._runs[spec]
        steps = 1 if self._has_budget else max(run.steps, 1)
        return self._series.objective.score(run) + math.log(steps)
