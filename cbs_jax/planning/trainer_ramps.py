"""A planned ramp, as near as a trainer with rules of its own can follow it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.ramp_shape import TYPICAL, rate_factor
from cbs_jax.core.ramp import Ramp, stage_steps
from cbs_jax.core.run import Floats

# A linear ramp has one of these counts of stages, which are multiples of the first.
_LINEAR_STAGES = 6, 5, 7, 4, 8
# It is good enough if its steps are within this factor of those that were planned.
_NEAR = 1.15
_POINTS, _GRID = 200, np.linspace(0, 1, 51)
_DECAYS: dict[str, Callable[[Floats], Floats]] = {
    "linear": lambda left: left,
    "cosine": lambda left: np.sin(np.pi / 2 * left) ** 2,
}


def with_root_rule(ramp: Ramp, examples: int) -> Ramp:
    """For OLMo-core, whose factors go as the root of the size.

    It also waits to change the size until the examples so far are a multiple of the new one.
    """
    counts = stage_steps(ramp, ramp.steps_within(examples))
    levels = [math.log(x.rate_factor / math.sqrt(x.batch_size)) for x in counts]
    level = math.exp(np.average(levels, weights=list(counts.values())))
    stages = {
        round(start / size) * size: (size, level * math.sqrt(size)) for start, size, _ in counts
    }
    return Ramp(stages)


def linear(limit: float, examples: int, unit: int, largest: float) -> Ramp | None:
    """For MaxText: stages of equal examples, whose sizes count up in a multiple of `unit`.

    None if no such ramp up to the size `largest` has about the planned steps.
    """
    for count in _LINEAR_STAGES:
        harmonic = count / sum(1 / k for k in range(1, count + 1))
        first = unit * max(round(TYPICAL * limit / harmonic / unit), 1)
        is_near = 1 / _NEAR <= first * harmonic / (TYPICAL * limit) <= _NEAR
        if not is_near or count * first > largest:
            continue
        stages, start = {}, 0
        for size in range(first, (count + 1) * first, first):
            stages[start] = size, rate_factor(size, limit)
            start += size * math.ceil(examples // count / size)
        return Ramp(stages)
    return None


class StepSchedule(NamedTuple):
    """A line up to `peak` over `warmup` steps, and a fall to 0 over the last `decay`."""

    peak: float
    warmup: int
    decay: int
    style: str


def by_steps(ramp: Ramp, examples: int, rate_at: Callable[[Floats], Floats]) -> StepSchedule:
    """For a trainer that has no factors, and counts steps: its schedule that is nearest the ramp's.

    `rate_at` gives the schedule that follows the examples, at shares of the run.
    """
    steps, shares = ramp.steps_within(examples), (np.arange(_POINTS) + 0.5) / _POINTS
    places = np.searchsorted(list(ramp.by_step), shares * steps, "right") - 1
    factors = np.array([stage.rate_factor for stage in ramp.by_step.values()])[places]
    wanted = factors * rate_at(ramp.examples_at(shares * steps) / examples)

    warmups, decays = (x.reshape(-1, 1) for x in np.meshgrid(_GRID[1:], _GRID[1:]))
    fit = (warmups + decays)[:, 0] < 1.001
    warmups, decays, found = warmups[fit], decays[fit], []
    for style, decayed in _DECAYS.items():
        shapes = np.minimum(shares / warmups, decayed(np.minimum((1 - shares) / decays, 1)))
        peaks = shapes @ wanted / (shapes**2).sum(1)
        errors = ((peaks[:, None] * shapes - wanted) ** 2).sum(1)
        best = errors.argmin()
        warmup = max(int(warmups[best, 0] * steps), 2)
        decay = min(int(decays[best, 0] * steps), steps - warmup - 1)
        found.append((errors[best], StepSchedule(float(peaks[best]), warmup, decay, style)))
    return min(found)[1]
