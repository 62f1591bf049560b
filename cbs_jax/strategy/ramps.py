"""Which runs to make to find a ramp, and then to measure it against constant sizes.

A few ramps with equally many steps are tried on the seeds that the constant sizes had. The best is
then trained on fresh seeds, beside the constant sizes that do about as well.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.ramps.comparing import Ending, Goal, compare
from cbs_jax.analysis.ramps.shapes import Shape, ramp_of
from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.ramp import Ramp, first_size, steps_within
from cbs_jax.core.run import Status
from cbs_jax.strategy.trials import RELEASE, Outcome, Strategy, Trial, ask

# A ramp is made to take the steps of a constant size so many times the limit.
AMBITION = 1.5
# No stage's batch is more than this share of the run.
_LARGEST_SHARE = 1 / 20
# Rates are refined in half doublings: a coarser grid could cost a constant what a ramp saves.
_RATE_STEP, _MOST_RATES, _POWER_STEP = 2**0.5, 7, 0.25
_FINALISTS = 3
# While ramps and rates are chosen, a run to a target is given up at so many times the examples.
_PATIENCE = 3


class Evidence(NamedTuple):
    """What the constant sizes have shown.

    Attributes:
        limit: The largest size within the overhead.
        examples: The budget, or those that a run at the limit takes to the target.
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
    """The strategy for one optimizer, rate and goal.

    Attributes:
        found: The best ramp at its rate, once that is known.
    """

    def __init__(self, trial_at: Callable[..., Trial], scope: Scope, goal: Goal) -> None:
        """`trial_at` gives the trial of a batch size, a seed and any ramp, at the untuned rate."""
        self._trial_at, self._scope, self._goal = trial_at, scope, goal
        self._outcomes: dict[Trial, Outcome] = {}
        self.found: Trial | None = None

    def run(self, known: Evidence, on_try: Callable[[Ramp], None]) -> Strategy[None]:
        """Chooses a ramp and measures it. It calls `on_try` with each that it considers."""
        self._known, self._on_try = known, on_try
        sizes = self._scope.stage_sizes
        sizes = [x for x in sizes if x <= max(_LARGEST_SHARE * known.examples, sizes[1])]
        # The ramp needs room to grow on both sides of its typical size.
        typical = float(np.clip(AMBITION * known.limit, 1.3 * sizes[0], sizes[-1] / 1.3))
        self.found = yield from self._choose(sizes, typical)
        yield from self._measure(self.found, typical)

    def _choose(self, sizes: Sequence[int], typical: float) -> Strategy[Trial]:
        """Chooses the shape, then how the rate follows the size, and then the rate itself."""
        known, rate = self._known, self._first_rate(typical)

        def trial(shape: Shape) -> Trial:
            self._on_try(ramp := ramp_of(shape, sizes, known.examples, typical))
            return self._at(ramp, rate)

        power = (0.5 if self._goal.budget else 0.25) * self._scope.has_factors
        shapes = [Shape(known.growth, 0, power), Shape(0, 0.5, power), Shape(0.25, 0.25, power)]
        yield from self._try(map(trial, shapes))
        shape = min(shapes, key=lambda x: self._score(trial(x)))
        if self._scope.has_factors:
            shapes += (shape._replace(rate_power=power + way * _POWER_STEP) for way in (-1, 1))
            yield from self._try(map(trial, shapes))
        yield from self._tune(min(map(trial, shapes), key=self._score))
        finalists = sorted((x for x in self._outcomes if x.ramp), key=self._score)[:_FINALISTS]
        return (yield from self._best_over_seeds(finalists))

    def _measure(self, found: Trial, typical: float) -> Strategy[None]:
        """Trains the ramp and constant sizes on fresh seeds, until those lie on both its sides."""
        sizes, trials = self._scope.sizes, dict[int, Trial]()
        assert found.ramp
        low = max(min(int(np.searchsorted(sizes, typical)), len(sizes) - 1) - 2, 0)
        wanted = [*sizes[low : low + 3]]
        while wanted:
            for size in wanted:
                rates = yield from self._tune(self._at(size, self._first_rate(size)))
                trials[size] = yield from self._best_over_seeds(rates[: _FINALISTS - 1])
            fresh = self._scope.fresh_seeds
            runs = (x._replace(seed=seed) for x in (found, *trials.values()) for seed in fresh)
            self._outcomes |= yield from ask(
                {x: MAX_STEPS for x in runs if x not in self._outcomes}
            )
            by_size = {size: self._endings(trial, fresh) for size, trial in trials.items()}
            result = compare("", found.ramp, self._endings(found, fresh), by_size, self._goal)
            equal = result.constant and result.constant.batch_size
            wanted = [x for x in sizes if x < min(trials)][-1:] if equal == min(trials) else []
            wanted += [x for x in sizes if x > max(trials)][:1] if result.needs_larger else []

    def _tune(self, start: Trial) -> Strategy[list[Trial]]:
        """Returns the rates that it tried, the best first. It goes on until that is at no end."""
        trials, positions = {0: start}, [-1, 1] if self._known.rates else []
        while True:
            rate = start.learning_rate or 0
            trials |= {x: start._replace(learning_rate=_moved(rate, x)) for x in positions}
            yield from self._try(trials.values())
            best = min(trials, key=lambda x: (self._score(trials[x]), x))
            positions = [x for x in (best - 1, best + 1) if x not in trials and positions]
            if not positions or len(trials) >= _MOST_RATES:
                return sorted(trials.values(), key=self._score)

    def _best_over_seeds(self, trials: Sequence[Trial]) -> Strategy[Trial]:
        seeds = self._scope.seeds if trials[1:] else self._scope.seeds[:1]
        yield from self._try(trial._replace(seed=seed) for trial in trials for seed in seeds)
        return min(
            trials, key=lambda x: statistics.fmean(self._score(x._replace(seed=s)) for s in seeds)
        )

    def _try(self, trials: Iterable[Trial]) -> Strategy[None]:
        most = int(_PATIENCE * self._known.examples)
        limits = {x: max(steps_within(x.ramp or x.batch_size, most), 1) for x in trials}
        outcomes = yield from ask({x: n for x, n in limits.items() if x not in self._outcomes})
        self._outcomes |= outcomes
        if stopped := [trial for trial, x in outcomes.items() if x.status == Status.STOPPED]:
            yield dict.fromkeys(stopped, RELEASE)

    def _first_rate(self, size: float) -> float | None:
        """The rate to start tuning at: the best ones joined in logs, to a half doubling."""
        if not (rates := self._known.rates):
            return None
        between = np.interp(math.log(size), np.log([*rates]), np.log([*rates.values()]))
        nearest = rates[min(rates, key=lambda x: abs(math.log(x / size)))]
        return _moved(nearest, round((between - math.log(nearest)) / math.log(_RATE_STEP)))

    def _at(self, size: int | Ramp, rate: float | None) -> Trial:
        ramp = size if isinstance(size, Ramp) else None
        trial = self._trial_at(first_size(size), self._scope.seeds[0], ramp)
        return trial._replace(learning_rate=rate or trial.learning_rate)

    def _cost(self, trial: Trial) -> float:
        outcome = self._outcomes[trial]
        if outcome.status != Status.REACHED:
            return outcome.final_loss
        return math.log((trial.ramp or Ramp({0: trial.batch_size})).examples_at(outcome.steps))

    def _score(self, trial: Trial) -> float:
        """Lower is better. To a target, ramps differ in their steps as well as their examples."""
        steps = 1 if self._goal.budget else max(self._outcomes[trial].steps, 1)
        return self._cost(trial) + math.log(steps)

    def _endings(self, trial: Trial, seeds: Sequence[int]) -> Sequence[Ending]:
        return [Ending(seed, self._cost(trial._replace(seed=seed))) for seed in seeds]


def _moved(rate: float, steps: int) -> float:
    """The rate so many half doublings on. Whole ones stay exact, so that earlier runs are found."""
    moved = rate * 2 ** (steps / 2)
    return float(f"{moved:.3g}" if steps % 2 else f"{moved:.10g}")
