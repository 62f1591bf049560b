"""How far the mean steps of some seeds lie from those of all seeds, at each batch size.

The priors were measured on real runs; `experiments/intervals.md` has the model and its record.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.core.answer import Point
from cbs_jax.core.run import NO_SEED, Floats, Run

# As a rule, a run's log K has the standard deviation FLOOR + STEEPNESS · |d log K / d log b|.
FLOOR, STEEPNESS = 0.015, 0.1


class NoiseLevel(NamedTuple):
    """How noisy a problem may be: `level` times the rule, plus an amount that is `even` in b."""

    level: float
    even: float
    prior: float


NOISES = (
    NoiseLevel(0.05, 0, 0.002),
    NoiseLevel(0.25, 0, 0.018),
    NoiseLevel(0.5, 0, 0.07),
    NoiseLevel(0.7, 0, 0.13),
    NoiseLevel(1.0, 0, 0.2),
    NoiseLevel(1.4, 0, 0.13),
    NoiseLevel(2.0, 0, 0.07),
    NoiseLevel(4.0, 0, 0.05),
    NoiseLevel(0, 0.025, 0.02),
    NoiseLevel(0, 0.1, 0.08),
    NoiseLevel(0, 0.22, 0.07),
    NoiseLevel(0, 0.45, 0.16),
)
# The prior of one size's variance weighs as much as so many seeds.
PRIOR_SEEDS = 8
# In log steps, the gap between a scan's evaluations. A table does not tell its own, and gets it.
FINEST_GAP = 0.03


@dataclasses.dataclass(frozen=True, eq=False)
class MeanSteps:
    """The mean log K at each size, and what is known of its error.

    Attributes:
        is_bound: Whether no run reached the target there, so that K is only known to be larger.
        seeds: The runs behind each mean.
        squares, degrees: Their summed squared residuals, and the degrees of freedom in those.
        spread: The prior's standard deviation of one run, at a level of 1.
        rounding: The variance that comes from evaluating the loss only now and then.
        rate_varies: Whether the sizes have rates of their own.
    """

    sizes: Floats
    log_steps: Floats
    is_bound: np.ndarray
    seeds: Floats
    squares: Floats
    degrees: Floats
    spread: Floats
    rounding: Floats
    rate_varies: bool

    def variances(self, noise: NoiseLevel) -> tuple[Floats, float]:
        """The variance of each mean under this noise, and the noise's log likelihood.

        A size's variance has an inverse gamma prior. Seeds do not average the rounding away, since
        they may all cross the target between the same two evaluations.
        """
        prior = PRIOR_SEEDS * ((noise.level * self.spread + noise.even) ** 2 + self.rounding)
        total, degrees = prior + self.squares, PRIOR_SEEDS + self.degrees
        likelihood = (PRIOR_SEEDS * np.log(prior) - degrees * np.log(total)).sum() / 2
        return np.maximum(total / degrees / self.seeds, self.rounding), float(likelihood)


def mean_steps(points: Sequence[Point], runs: Sequence[Run], rate_varies: bool) -> MeanSteps:
    """The means of `runs`, whose sizes `points` sum up. Some must have reached the target."""
    points = [point for point in points if point.steps or point.at_least]
    sizes = np.array([point.batch_size for point in points], float)
    log_steps = np.log([point.steps or point.at_least or 0 for point in points])
    known = np.array([point.steps is not None for point in points])
    spread = FLOOR + STEEPNESS * np.abs(_slopes(np.log(sizes), log_steps, known))

    place = {point.batch_size: index for index, point in enumerate(points) if point.steps}
    reached = [run for run in runs if run.reached and run.batch_size in place]
    places = np.array([place[run.batch_size] for run in reached])
    counts = np.bincount(places, minlength=len(sizes))

    def mean(values: Floats) -> Floats:
        return np.asarray(np.bincount(places, values, len(sizes)) / np.maximum(counts, 1))

    steps = np.maximum([run.steps for run in reached], 1.0)
    logs = np.log(steps)
    seeds, weights = _seed_numbers(reached), spread[places] ** -2
    # A seed that ran at several sizes moves them all alike. One that did not cannot show that.
    shares = weights / np.bincount(seeds, weights)[seeds] * (np.bincount(seeds)[seeds] > 1)
    shifts = np.zeros_like(logs)
    for _ in range(10):
        shifts = np.bincount(seeds, shares * (logs - mean(logs - shifts)[places]))[seeds]
    residuals = logs - shifts - mean(logs - shifts)[places]

    gaps = np.maximum(mean(_gaps_before(reached, steps)), FINEST_GAP)
    return MeanSteps(
        sizes=sizes,
        # A run crosses the target halfway between two evaluations, so wide gaps make it late.
        log_steps=log_steps - mean(shifts) - known * (gaps - gaps[known].mean()) / 2,
        is_bound=~known,
        seeds=np.array([point.reached or point.runs for point in points], float),
        squares=counts * mean(residuals**2),
        degrees=np.maximum(counts - 1, 0) * mean(1 - shares),
        spread=spread,
        rounding=gaps**2 / 12,
        rate_varies=rate_varies or len({run.learning_rate for run in runs}) > 1,
    )


def _slopes(log_sizes: Floats, log_steps: Floats, known: np.ndarray) -> Floats:
    """The slope of log K at each size, from the `known` ones. One alone gets perfect scaling."""
    # Where K rises again, training has broken down, which makes the sizes before it no noisier.
    x, y = log_sizes[known], np.minimum.accumulate(log_steps[known])
    if len(x) < 2:
        return np.full_like(log_sizes, -1)
    # Over an octave either way, since the noise would swamp the slope between close sizes.
    low, high = (np.clip(np.clip(log_sizes, x[0], x[-1]) + way, x[0], x[-1]) for way in (-0.7, 0.7))
    return np.asarray((np.interp(high, x, y) - np.interp(low, x, y)) / (high - low))


def _seed_numbers(runs: Sequence[Run]) -> np.ndarray:
    """A number for each run's seed. A run without one shares its number with none."""
    seeds = [run.seed for run in runs]
    numbers = {seed: number for number, seed in enumerate(dict.fromkeys(seeds))} | {NO_SEED: -1}
    found = np.array([numbers[seed] for seed in seeds])
    return np.where(found < 0, len(numbers) + np.arange(len(runs)), found)


def _gaps_before(runs: Sequence[Run], steps: Floats) -> Floats:
    """In log steps, from the last evaluation short of the target; at most log 2."""
    before = steps - 1
    for index, run in enumerate(runs):
        if run.curve:
            evaluated = run.curve["steps"]
            before[index] = evaluated[evaluated < steps[index]].max(initial=0)
    return np.log(steps / np.maximum(before, steps / 2))
