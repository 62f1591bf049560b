"""Allows for training that breaks down at large sizes, as it does at a rate that is too large.

No form lets K jump with b, so without this one dear run would bend the curve at every size.
"""

import numpy as np

from cbs_jax.analysis.noise import Means
from cbs_jax.core.run import Floats

# A breakdown is considered where the slope of log N in log b jumps by this much.
JUMP = 0.5
# It sets in at one of these shares of the way from the last sound size, with these probabilities.
ONSETS, ONSET_PRIOR = np.array([0, 0.9]), np.array([0.035, 0.015])
# The spread of what it adds to log K, from each size to the next.
RISE = 2.0


def onsets(means: Means) -> Floats:
    """The sizes at which a breakdown may set in; none unless the means suggest one."""
    x = np.log(means.sizes)
    examples = means.log_steps + x
    slopes = np.diff(examples) / np.diff(x)
    jumps = slopes[1:] - np.maximum(slopes[:-1], 0)
    cheapest = np.where(means.is_bound, np.inf, examples).argmin()
    for last, jump in enumerate(jumps, 1):
        if last >= cheapest and jump > JUMP:
            sound, broken = means.sizes[last : last + 2]
            return np.asarray(sound * (broken / sound) ** ONSETS)
    return np.empty(0)


def breakdowns(means: Means, knots: Floats) -> list[tuple[Floats | float, float]]:
    """The covariance that each onset, or none, adds to log K at `knots`, and its probability."""
    found: list[tuple[Floats | float, float]] = []
    for onset, prior in zip(onsets(means), ONSET_PRIOR, strict=False):
        ends = np.log([onset, *means.sizes[means.sizes > onset]])
        rises = RISE * np.clip((np.log(knots)[:, None] - ends[:-1]) / np.diff(ends), 0, 1)
        found.append((rises @ rises.T, prior))
    return [(0.0, 1 - sum(prior for _, prior in found)), *found]
