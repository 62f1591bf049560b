"""The cheapest size and the largest within an overhead of it, from the plausible curves."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cbs_jax.analysis.noise import means_of
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.posterior import Curves, draw_curves
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import CONFIDENCE, Estimate, Point
from cbs_jax.analysis.sample import summarise
from cbs_jax.analysis.tradeoff import Tradeoff, read_off
from cbs_jax.analysis.use import practical_size
from cbs_jax.core.run import Floats

# A size's own runs plainly contradict an answer if they put its N this far beyond the overhead.
PLAINLY = 1.05
_MOST_SIZES = 64
_MANY_SEEDS = 8
# Sizes down to this many times below the smallest that was run may be cheaper still.
_REACH_BELOW = 4
# The shares of the curves that the limit's interval leaves out, below and above. They come to less
# than a tenth, so that it also holds on the curves and noise that the priors find unusual.
_TAILS = 0.05, 0.025
# The least of many wavering values lies too low. For its upper end, the interval raises the least
# N by this share, and by this part of its own standard deviation.
_LEAST_RAISED, _LEAST_RAISED_BY_SPREAD = 0.02, 0.6


class Limits(NamedTuple):
    """The fields of a `GroupFit` that rest on no one form."""

    batch_range: tuple[int, int] | None = None
    tradeoff: Tradeoff | None = None
    recommended: Estimate = Estimate()
    recommended_measured: Estimate = Estimate()
    b_star: Estimate = Estimate()
    b_star_measured: Estimate = Estimate()
    fastest: Estimate = Estimate()


def limits_of(points: Sequence[Point], runs: Sequence[Observation], overhead: float) -> Limits:
    """The answers for `runs`, which lie on one curve, and which `points` sum up."""
    if not (reached := [point for point in points if point.steps]):
        return Limits()
    ends = bracketed_range(points, overhead)
    if ends[0] == ends[1]:
        return Limits(ends)
    wider = plausible_curves(points, runs, max(ends[0] // _REACH_BELOW, 1), ends[1])
    curves = wider.from_size(ends[0])
    limits = read_off(curves.sizes, curves.log_examples, overhead)[2]

    # The first row is what was measured, and the others are what more seeds might show.
    sizes = np.array([point.batch_size for point in reached], float)
    measured = np.log([point.examples or 0 for point in reached])
    rows = np.vstack([measured, curves.at(sizes).log_examples])
    least, largest, _ = read_off(sizes, rows, overhead)

    ceiling = _ceiling(points, PLAINLY * (1 + overhead) * _least_beyond_luck(reached, runs))
    limit = float(np.clip(np.median(limits), _floor(reached, overhead), ceiling))
    tradeoff = Tradeoff.of(curves.sizes, curves.log_examples)
    if limit > np.median(limits):
        # The points have overruled the curves, so they also say what each size costs.
        tradeoff = Tradeoff.of(sizes, measured[None])
    recommended = _open_estimate(_whole(limit), _limit_interval(curves, wider, overhead), ends)
    return Limits(
        batch_range=ends,
        tradeoff=tradeoff,
        recommended=recommended,
        recommended_measured=estimate_of(int(largest[0]), _whole(largest[1:]), ends),
        b_star=_cheapest(curves, reached, ends),
        b_star_measured=estimate_of(int(least[0]), _whole(least[1:]), ends),
        fastest=_fastest(reached, rows - measured),
    )


def plausible_curves(
    points: Sequence[Point], runs: Sequence[Observation], smallest: int, largest: int
) -> Curves:
    """The curves that `runs` leave plausible. Very many sizes are first merged with their like."""
    if len(points) > _MOST_SIZES:
        parts = np.array_split([point.batch_size for point in points], _MOST_SIZES)
        merged = {int(size): int(part[len(part) // 2]) for part in parts for size in part}
        runs = [_moved(run, merged[int(run.batch_size)]) for run in runs]
        points = summarise(runs).points
    return draw_curves(means_of(points, runs), smallest, largest)


def size_within(
    limit: Estimate,
    b_star: Estimate,
    tradeoff: Tradeoff,
    sizes: Sequence[int],
    question: Question,
    points: Sequence[Point] = (),
) -> int | None:
    """The size to use. One below b⋆ can be too dear as well, or lie outside what is known.

    Whatever the curve says, no size is used that lies at or next to one of `points` that failed.
    """
    cheapest = min(limit.value or 0, b_star.value or 0)
    diverged = (point.batch_size for point in points if point.diverged and not point.steps)
    failed = [*spikes(points, question.overhead), *diverged]

    def is_cheap(size: int) -> bool:
        below = max((p.batch_size for p in points if p.batch_size <= size), default=0)
        above = min((p.batch_size for p in points if p.batch_size >= size), default=0)
        is_within = size >= cheapest or tradeoff.extra(size) <= question.overhead
        return is_within and below not in failed and above not in failed

    return practical_size(int(limit.value or 0), is_cheap, sizes, question.multiple_of)


def spikes(points: Sequence[Point], overhead: float) -> list[int]:
    """The sizes that are plainly too dear, and plainly dearer than some size on either side."""
    costs = [point.examples or math.inf for point in points]
    before = [math.inf, *itertools.accumulate(costs, min)]
    after = [math.inf, *itertools.accumulate(costs[::-1], min)][::-1]
    return [
        point.batch_size
        for place, point in enumerate(points)
        if point.batch_size * (point.steps or point.at_least or 0)
        > PLAINLY * (1 + overhead) * max(before[place], after[place + 1])
    ]


def bracketed_range(points: Sequence[Point], overhead: float) -> tuple[int, int]:
    """The sizes that reached the target, and a neighbour that is known to cost too much.

    Such a neighbour brackets the answer, so following the curve towards it is no extrapolation.
    """
    allowed = (1 + overhead) * min(point.examples or math.inf for point in points)
    reached = [point.batch_size for point in points if point.steps]
    dear = [p.batch_size for p in points if p.batch_size * (p.at_least or 0) >= allowed]
    return (
        max((size for size in dear if size < reached[0]), default=reached[0]),
        min((size for size in dear if size > reached[-1]), default=reached[-1]),
    )


def estimate_of(value: float, draws: ArrayLike, ends: tuple[int, int]) -> Estimate:
    """`value` with the interval of its `draws`, and with its edge if it is one of `ends`."""
    tail = (1 - CONFIDENCE) / 2
    low, high = np.quantile(np.asarray(draws), [tail, 1 - tail], method="nearest").tolist()
    edge: Literal["lower", "upper"] = "lower" if value == ends[0] else "upper"
    return Estimate(value, (min(low, value), max(high, value)), edge if value in ends else None)


def _limit_interval(curves: Curves, wider: Curves, overhead: float) -> tuple[int, int]:
    """`wider` are the same curves, followed to smaller sizes than were run."""
    spread = curves.log_examples.min(axis=1).std()
    raised = (1 + overhead) * math.exp(_LEAST_RAISED + _LEAST_RAISED_BY_SPREAD * spread) - 1
    lower = read_off(wider.sizes, wider.log_examples, overhead)[2]
    upper = read_off(curves.sizes, curves.log_examples, raised)[2]
    low, high = _whole([np.quantile(lower, _TAILS[0]), np.quantile(upper, 1 - _TAILS[1])])
    # Where N rises from the smallest size that the curves reach, its least may lie any way down.
    return low if low >= 2 * wider.sizes[0] else 1, high


def _cheapest(curves: Curves, reached: Sequence[Point], ends: tuple[int, int]) -> Estimate:
    """b⋆: a size that was run, unless runs close by on both sides show that it lies between."""
    sizes = np.array([point.batch_size for point in reached], float)
    cheapest = read_off(curves.sizes, curves.log_examples, 0)[0]
    best = int(np.median(curves.at(sizes).log_examples, axis=0).argmin())
    measured_best = int(np.argmin([point.examples or 0 for point in reached]))
    value, between = float(sizes[best]), float(np.median(cheapest))
    if best == measured_best and 0 < best < len(sizes) - 1:
        below, above = sizes[best - 1], sizes[best + 1]
        if above <= 4 * below and math.sqrt(below * value) <= between <= math.sqrt(value * above):
            value = between
    return _open_estimate(value, estimate_of(value, cheapest, ends).interval, ends)


def _open_estimate(value: float, interval: Any, ends: tuple[int, int]) -> Estimate:
    """An interval that comes to the largest size stays open, since nothing bounds it."""
    low, high = min(interval[0], value), max(interval[1], value)
    opened = low, (high if high < ends[1] else None)
    return dataclasses.replace(estimate_of(value, [value], ends), interval=opened)


def _moved(run: Observation, size: int) -> Observation:
    """A run with the same N at a nearby size."""
    steps = run.steps and run.steps * run.batch_size / size
    return dataclasses.replace(run, batch_size=size, steps=steps, curve=None)


def _floor(reached: Sequence[Point], overhead: float) -> int:
    """The size up to which, from the cheapest on, every measured N is plainly within the limit."""
    costs = [point.examples or 0 for point in reached]
    allowed, above = min(costs) * (1 + overhead) / PLAINLY, reached[costs.index(min(costs)) + 1 :]
    cheap = itertools.takewhile(lambda point: (point.examples or 0) <= allowed, above)
    return max((point.batch_size for point in cheap), default=0)


def _least_beyond_luck(reached: Sequence[Point], runs: Sequence[Observation]) -> float:
    """The least N. Where many seeds show the noise, each is first raised by two standard errors."""
    steps = collections.defaultdict(list)
    for run in runs:
        if run.reached and run.steps:
            steps[run.batch_size].append(math.log(run.steps))
    spreads = [np.std(x, ddof=1) for x in steps.values() if len(x) >= _MANY_SEEDS]
    spread = float(np.median(spreads)) if spreads else 0
    return min(
        (x.examples or 0) * math.exp(2 * spread / math.sqrt(len(steps[x.batch_size]) or 1))
        for x in reached
    )


def _ceiling(points: Sequence[Point], allowed: float) -> float:
    """Just below the size from which on every measured N is over what is `allowed`."""
    dear = [p.batch_size for p in points if p.batch_size * (p.steps or p.at_least or 0) > allowed]
    cheap = max(p.batch_size for p in points if p.steps and p.batch_size not in dear)
    return min((size - 1 for size in dear if size > cheap), default=math.inf)


def _fastest(reached: Sequence[Point], errors: Floats) -> Estimate:
    """The size with the least time. Its interval allows for `errors` in log K, not in the pace."""
    timed = [index for index, point in enumerate(reached) if point.seconds]
    if len(timed) < 2:
        return Estimate()
    times = np.log([reached[index].seconds or 0 for index in timed]) + errors[:, timed]
    best = np.array([reached[index].batch_size for index in timed])[times.argmin(1)]
    return estimate_of(int(best[0]), best[1:], (reached[0].batch_size, reached[-1].batch_size))


def _whole(sizes: Any) -> Any:
    """Rounded down to sizes that one can train with."""
    return np.floor(np.add(sizes, 1e-6)).astype(int).tolist()
