"""To a target: trains, one after another, the sizes that tell most for what they cost."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from cbs_jax.analysis.noise import FLOOR, STEEPNESS
from cbs_jax.analysis.points import points_of
from cbs_jax.analysis.steps import plausible_curves, read_sizes
from cbs_jax.core.answer import Question
from cbs_jax.core.curves import CostCurves, largest_within, whole
from cbs_jax.core.run import Floats, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.study.requests import Strategy
from cbs_jax.study.tuning import MANY_RUNS, Guide, RateTuner, Series

# Sizes this far apart are compared while nothing has reached the target.
STRIDE = 4
# The search ends once this share of the plausible curves agree with its answer, to this factor.
SURE, FACTOR = 0.95, 2.0
# A run is stopped once it has used this multiple of the allowed examples: the first for sizes below
# the best, and the second for sizes above.
SMALLER_CAP, LARGER_CAP = 1.2, 3.0
# After so many runs, which are this share of a scan's, it makes do with fewer curves that agree.
MOST_SHARE, FEWEST_RUNS, FAIRLY_SURE = 0.4, 4, 0.7
# Some size above the best has to need this many times the least N, which luck does not explain.
CLEAR_RISE = 2.5
_BINS = 8


class TargetSearch:
    """The search of one series; `experiments/suite/README.md` has its steps."""

    def __init__(
        self, series: Series, sizes: Sequence[int], seeds: Sequence[int], overhead: float
    ) -> None:
        self._series, self._sizes, self._seeds = series, list(sizes), list(seeds)
        self._overhead, self._guide = overhead, Guide(series)
        # For each size, a tuner for each seed so far.
        self._tuners: dict[int, list[RateTuner]] = {}
        # The sizes that were trained to their caps, once some run had reached the target.
        self._settled: list[int] = []

    def search(self) -> Strategy[None]:
        yield from self._first_to_reach()
        while least := self._least():
            failed = [b for b, x in self._tuners.items() if x[0].best.status == Status.FAILED]
            self._sizes = [size for size in self._sizes if size not in failed]
            size = None if self._is_done() else self._most_telling()
            if size:
                yield from self._settle(size, self._cap(size))
            elif size := self._beyond_the_rise():
                yield from self._settle(size, CLEAR_RISE * least[1])
            else:
                return

    def _curves(self) -> CostCurves:
        """The curves over all the sizes on offer that the runs so far leave plausible."""
        return plausible_curves(self._sweep(), self._sizes[0], self._sizes[-1])

    def _most_telling(self) -> int | None:
        """The size whose run would most reduce the variance of the log answer, for its cost."""
        curves = self._curves()
        limits = np.log(self._limits(curves))
        # A wild curve should count for no more than any other that misses.
        limits = np.clip(limits - np.median(limits), -1, 1)
        sizes = np.array(self._sizes, float)
        examples = curves.at(sizes)
        slopes = np.gradient(examples, np.log(sizes), axis=1) - 1
        noise = np.random.default_rng(0).standard_normal(examples.shape)
        seen = examples + (FLOOR + STEEPNESS * np.abs(slopes)) * noise
        worth = {}
        for size, column in zip(self._sizes, seen.T, strict=True):
            if self._can_add(size):
                shown = np.minimum(column, math.log(self._cap(size)))
                # Evaluations cost about as much at every size.
                cost = np.exp(shown).mean() + np.exp(examples.min(1)).mean()
                worth[size] = _explained(limits, shown) / cost
        return max(worth, key=worth.__getitem__, default=None)

    def _beyond_the_rise(self) -> int | None:
        """A larger size to try, unless one is already known to cost far more than the best.

        Without it, a lucky run and an unlucky one on a flat curve would pass for a valley.
        """
        best, least = self._least() or (0, 0)
        for point in points_of(self._sweep()):
            is_expensive = point.diverged or point.examples_at_least >= CLEAR_RISE * least
            if point.batch_size > best and is_expensive:
                return None
        measured = [size for size, x in self._tuners.items() if size in self._settled or x[0].ended]
        larger = [size for size in self._sizes if size > max(measured)]
        if not larger:
            return None
        expected = np.median(self._curves().at(larger), axis=0)
        has_risen = expected >= math.log(CLEAR_RISE * least)
        return larger[has_risen.argmax() if has_risen.any() else -1]

    def _settle(self, size: int, examples: float) -> Strategy[None]:
        """Trains a size on up to so many examples: its run so far, or else one more seed."""
        if size in self._settled or self._tuner(size).ended:
            self._tuners[size].append(self._new_tuner(size))
        self._settled.append(size)
        yield from self._tuners[size][-1].advance(examples / size)

    def _is_done(self) -> bool:
        answer = read_sizes(self._sweep(), Question(self._overhead)).recommended
        if answer.value is None:
            return len(self._sizes) == 1
        if answer.edge and answer.value not in (self._sizes[0], self._sizes[-1]):
            return False
        limits = np.array(whole(self._limits(self._curves())))
        is_near = np.abs(np.log(limits / answer.value)) <= math.log(FACTOR)
        most = max(MOST_SHARE * len(self._sizes), FEWEST_RUNS)
        runs_made = 1 + len(self._settled)
        is_early = runs_made < most and self._guide.runs_made < MANY_RUNS
        needed = SURE if is_early else FAIRLY_SURE
        return is_near.mean() >= needed or runs_made >= max(len(self._sizes), most)

    def _can_add(self, size: int) -> bool:
        tuners = self._tuners.get(size)
        if not tuners:
            return True
        if size not in self._settled and not tuners[0].ended:
            return tuners[0].examples < self._cap(size)
        return tuners[-1].best.reached and len(tuners) < len(self._seeds)

    def _cap(self, size: int) -> float:
        """The most examples to spend on a run. A large size's run is worth finishing."""
        best, least = self._least() or (size, math.inf)
        return least * (1 + self._overhead) * (SMALLER_CAP if size < best else LARGER_CAP)

    def _least(self) -> tuple[int, float] | None:
        """The size with the least N so far, and that N."""
        points = points_of(self._sweep())
        costs = [(point.examples, point.batch_size) for point in points if point.examples]
        return min(costs)[::-1] if costs else None

    def _sweep(self) -> Sweep:
        """The leading candidate of each size and seed."""
        leaders = [tuner.best for tuners in self._tuners.values() for tuner in tuners]
        runs = [dataclasses.replace(run, curve={}) for run in leaders]
        return Sweep(self._series.objective, runs, rate_varies=self._series.grid is not None)

    def _limits(self, curves: CostCurves) -> Floats:
        """The largest efficient size on each curve."""
        return largest_within(curves.sizes, curves.draws, math.log1p(self._overhead))

    def _first_to_reach(self) -> Strategy[None]:
        """Follows the size that is nearest the target after equal examples, doubling them.

        Its neighbours only have to catch up when it stalls, so most of the work is one run's.
        """
        leader = self._sizes[len(self._sizes) // 2]
        examples = self._series.first_steps * leader
        while True:
            tuner = self._tuner(leader)
            yield from tuner.lead(examples / leader)
            if tuner.best.reached:
                return
            if tuner.ended or tuner.has_stalled:
                rivals = sorted({self._beside(leader, way) for way in (-1, 1)} - {leader})
                for size in rivals:  # In turn, since each one's runs guide the other's rates.
                    yield from self._tuner(size).advance(examples / size)
                if self._least():
                    return
                nearest = min([leader, *rivals], key=lambda size: self._tuner(size).gap)
                if nearest == leader and tuner.ended:
                    # If all of them diverged, a size further out may do; otherwise one between.
                    span = [leader, *rivals] if math.isfinite(tuner.gap) else self._sizes
                    choices = [s for s in reversed(self._sizes) if min(span) <= s <= max(span)]
                    left = [s for s in choices if s not in self._tuners or not self._tuner(s).ended]
                    if not left:
                        return
                    nearest = left[0]
                leader = nearest
            examples *= 2

    def _beside(self, size: int, way: int) -> int:
        """The size nearest to a stride up or down, or `size` itself at the grid's edge."""
        further = [other for other in self._sizes if (other - size) * way > 0]
        return min(
            further, key=lambda other: abs(math.log(other / size / STRIDE**way)), default=size
        )

    def _tuner(self, size: int) -> RateTuner:
        if size not in self._tuners:
            self._tuners[size] = [self._new_tuner(size)]
        return self._tuners[size][0]

    def _new_tuner(self, size: int) -> RateTuner:
        return self._guide.tuner(size, self._seeds[len(self._tuners.get(size, ()))])


def _explained(values: Floats, seen: Floats) -> float:
    """The variance of `values` that knowing `seen` would explain, going by bins of it."""
    bins = np.searchsorted(np.quantile(seen, np.arange(1, _BINS) / _BINS), seen, "right")
    sums, counts = np.bincount(bins, values - values.mean()), np.bincount(bins)
    return float((sums**2 / np.maximum(counts, 1)).sum() / len(values))
