"""Answers read off the measured points, with no curve assumed.

The intervals come from redrawing every point within its noise.
"""

import dataclasses
import math

import numpy as np

from cbs_jax.analysis.observations import Floats
from cbs_jax.analysis.results import CONFIDENCE, Estimate
from cbs_jax.analysis.sample import ASSUMED_NOISE, Sample
from cbs_jax.analysis.selection import Candidate

_DRAWS = 1000
# Examples that differ by rounding alone are equal.
_TIE = 1e-9


def redraw(sample: Sample, ranked: list[Candidate]) -> Floats:
    """Errors in log steps, draws by sizes. The first row is zero, and alone if noise is unknown."""
    none = np.zeros((1, len(sample.sizes)))
    if sample.repeats >= (3 if ranked else 1):
        freedom = sample.repeats
        noise = math.sqrt(sample.scatter / freedom)
    elif ranked:
        freedom = sample.n - ranked[0].surface.form.n_parameters
        noise = ranked[0].surface.noise * math.sqrt(sample.n / freedom)
    else:
        return none
    rng = np.random.default_rng(0)  # The same runs always give the same answer.
    noises = noise * np.sqrt(freedom / rng.chisquare(freedom, (_DRAWS, 1)))
    draws = noises * rng.standard_normal((_DRAWS, len(sample.sizes))) / np.sqrt(sample.counts)
    return np.vstack([none, draws])


def least_and_largest(
    sample: Sample, errors: Floats, overhead: float
) -> tuple[Estimate, Estimate, Estimate]:
    """`b_star` and `recommended` among the sizes run, and `recommended` between them."""
    answers = read_off(sample.sizes, np.log(sample.sizes) + sample.measured + errors, overhead)
    least, largest, between = map(_estimate, answers)
    return least, largest, between


def read_off(sizes: Floats, examples: Floats, overhead: float) -> tuple[Floats, Floats, Floats]:
    """The same three for each row of `examples`, which holds log N at each of `sizes`."""
    extra = examples - examples.min(axis=1, keepdims=True)
    allowed = math.log1p(overhead)
    least = np.argmax(extra <= _TIE, axis=1)
    last = len(sizes) - 1
    largest = last - np.argmax(extra[:, ::-1] <= allowed + _TIE, axis=1)

    following = np.minimum(largest + 1, last)
    inside, outside = (extra[np.arange(len(extra)), index] for index in (largest, following))
    share = np.clip((allowed - inside) / np.maximum(outside - inside, _TIE), 0, 1)
    between = sizes[largest] * (sizes[following] / sizes[largest]) ** share
    return sizes[least], sizes[largest], between


def with_usual_noise(recommended: Estimate, sample: Sample, overhead: float) -> Estimate:
    """Widened for a search, whose few runs can fit a curve exactly and so hide their noise.

    A stopped run that costs too much counts as if it had only just done so.
    """
    least = min(point.examples or math.inf for point in sample.points)
    costs = {p.batch_size: p.examples or p.batch_size * (p.at_least or 0) for p in sample.points}
    sizes, examples = np.array([pair for pair in costs.items() if pair[1] >= least]).T
    draws = ASSUMED_NOISE * np.random.default_rng(0).standard_normal((_DRAWS, len(sizes)))
    answers = read_off(sizes, np.log(examples) + draws, overhead)[2]
    redrawn = _estimate(np.append(recommended.value or 0, answers)).interval
    ends = [end for pair in (redrawn, recommended.interval) for end in pair or () if end]
    return dataclasses.replace(recommended, interval=(min(ends), max(ends)))


def fastest(sample: Sample, errors: Floats) -> Estimate:
    """The size with the least time. Its interval allows for noise in the steps, not in the pace."""
    points = [point for point in sample.points if point.steps is not None]
    timed = [index for index, point in enumerate(points) if point.seconds]
    if len(timed) < 2:
        return Estimate()
    times = np.log([point.seconds for point in points if point.seconds]) + errors[:, timed]
    return _estimate(sample.sizes[timed][times.argmin(axis=1)])


def _estimate(values: Floats) -> Estimate:
    value = float(values[0])
    if len(values) == 1:
        return Estimate(value)
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(values[1:], [tail, 1 - tail], method="nearest")
    return Estimate(value, (min(float(low), value), max(float(high), value)))
