"""Trains, one after another, the sizes that tell most about the limit for what they cost."""

import math
from collections.abc import Sequence

import numpy as np

from cbs_jax.analysis.limits import limits_of, plausible_curves
from cbs_jax.analysis.noise import FLOOR, STEEPNESS
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.posterior import Curves
from cbs_jax.analysis.sample import summarise
from cbs_jax.analysis.tradeoff import read_off
from cbs_jax.core.run import Floats, Status
from cbs_jax.strategy.rates import MakeCandidates, RateCandidates, among
from cbs_jax.strategy.trials import Strategy, together

# Sizes this far apart are compared while nothing has reached the target.
STRIDE = 4
# It ends once this share of the plausible curves have their limit within a factor of its answer.
SURE, FACTOR = 0.95, 2.0
# A run is stopped at so many times the least N and the overhead: below the best size, and above.
SMALLER_CAP, LARGER_CAP = 1.2, 3.0
# After so many runs, which are this share of a scan's, it makes do with fewer curves that agree.
MOST_SHARE, FEWEST_RUNS, FAIRLY_SURE = 0.4, 4, 0.7
# Some size above the best has to need this many times the least N, which luck does not explain.
CLEAR_RISE = 2.5
_BINS = 8


class Search:
    """The strategy of `search` for one optimizer and rate; `docs/search.md` has its steps."""

    def __init__(
        self,
        make_candidates: MakeCandidates,
        sizes: Sequence[int],
        seeds: Sequence[int],
        overhead: float,
    ) -> None:
        self._make_candidates, self._sizes, self._seeds = make_candidates, list(sizes), list(seeds)
        self._overhead = overhead
        # For each size, the candidates of each seed so far.
        self._groups: dict[int, list[RateCandidates]] = {}
        # The sizes in the order in which they were trained to their caps, after the first arrival.
        self._settled: list[int] = []

    def run(self) -> Strategy[None]:
        yield from self._first_arrival()
        while least := self._least():
            failed = [b for b, x in self._groups.items() if x[0].best.status == Status.FAILED]
            self._sizes = [size for size in self._sizes if size not in failed]
            size = None if self._is_done() else self._most_telling()
            if size:
                yield from self._settle(size, self._cap(size))
            elif size := self._beyond_the_rise():
                yield from self._settle(size, CLEAR_RISE * least[1])
            else:
                return

    def _curves(self) -> Curves:
        """The curves over all the sizes on offer that the runs so far leave plausible."""
        runs = self._observations()
        return plausible_curves(summarise(runs).points, runs, self._sizes[0], self._sizes[-1])

    def _most_telling(self) -> int | None:
        """The size at which a run would most reduce the variance of the log limit, for its cost."""
        curves = self._curves()
        limits = np.log(read_off(curves.sizes, curves.log_examples, self._overhead)[2])
        # A wild curve should count for no more than any other that misses.
        limits = np.clip(limits - np.median(limits), -1, 1)
        sizes = np.array(self._sizes, float)
        examples = curves.at(sizes).log_examples
        slopes = np.gradient(examples, np.log(sizes), axis=1) - 1
        noise = np.random.default_rng(0).standard_normal(examples.shape)
        seen = examples + (FLOOR + STEEPNESS * np.abs(slopes)) * noise
        worth = {}
        for size, column in zip(self._sizes, seen.T, strict=True):
            if self._can_add(size):
                shown = np.minimum(column, math.log(self._cap(size)))
                # Checks cost about as much at every size.
                cost = np.exp(shown).mean() + np.exp(examples.min(1)).mean()
                worth[size] = _explained(limits, shown) / cost
        return max(worth, key=worth.__getitem__, default=None)

    def _beyond_the_rise(self) -> int | None:
        """A larger size to try, unless one is already known to cost far more than the best.

        Without it, a lucky run and an unlucky one on a flat curve would pass for a valley.
        """
        best, least = self._least() or (0, 0)
        for point in summarise(self._observations()).points:
            examples = point.batch_size * (point.steps or point.at_least or 0)
            if point.batch_size > best and (point.diverged or examples >= CLEAR_RISE * least):
                return None
        measured = [size for size, x in self._groups.items() if size in self._settled or x[0].ended]
        larger = [size for size in self._sizes if size > max(measured)]
        if not larger:
            return None
        expected = np.median(self._curves().at(np.array(larger, float)).log_examples, axis=0)
        is_expensive = expected >= math.log(CLEAR_RISE * least)
        return larger[is_expensive.argmax() if is_expensive.any() else -1]

    def _settle(self, size: int, examples: float) -> Strategy[None]:
        """Trains a size on up to so many examples: its run so far, or else one more seed."""
        if size in self._settled or self._group(size).ended:
            self._groups[size].append(self._new_group(size))
        self._settled.append(size)
        yield from self._groups[size][-1].advance(examples / size)

    def _is_done(self) -> bool:
        runs, curves = self._observations(), self._curves()
        answer = limits_of(summarise(runs).points, runs, self._overhead).recommended
        if answer.value is None:
            return len(self._sizes) == 1
        if answer.edge and answer.value not in (self._sizes[0], self._sizes[-1]):
            return False
        limits = read_off(curves.sizes, curves.log_examples, self._overhead)[2]
        is_near = np.abs(np.log(np.floor(limits + 1e-6) / answer.value)) <= math.log(FACTOR)
        most = max(MOST_SHARE * len(self._sizes), FEWEST_RUNS)
        runs_made = 1 + len(self._settled)
        needed = SURE if runs_made < most else FAIRLY_SURE
        return is_near.mean() >= needed or runs_made >= max(len(self._sizes), most)

    def _can_add(self, size: int) -> bool:
        if not (groups := self._groups.get(size)):
            return True
        if size not in self._settled and not groups[0].ended:
            return groups[0].examples < self._cap(size)
        return groups[-1].reached and len(groups) < len(self._seeds)

    def _cap(self, size: int) -> float:
        """The most examples to spend on a run. A large size's run is worth finishing."""
        best, least = self._least() or (size, math.inf)
        return least * (1 + self._overhead) * (SMALLER_CAP if size < best else LARGER_CAP)

    def _least(self) -> tuple[int, float] | None:
        """The size with the least N so far, and that N."""
        points = summarise(self._observations()).points
        costs = [(point.examples, point.batch_size) for point in points if point.examples]
        return min(costs)[::-1] if costs else None

    def _observations(self) -> list[Observation]:
        return [group.observation() for groups in self._groups.values() for group in groups]

    def _first_arrival(self) -> Strategy[None]:
        """Follows the size that is nearest the target after equal examples, doubling them.

        Its neighbours only have to catch up when it stalls, so most of the work is one run's.
        """
        leader = self._sizes[len(self._sizes) // 2]
        examples = self._group(leader).first_steps * leader
        while True:
            group = self._group(leader)
            yield from group.lead(examples / leader)
            if group.reached:
                return
            if group.ended or group.best.has_stalled:
                rivals = sorted({self._beside(leader, way) for way in (-1, 1)} - {leader})
                yield from together([self._group(size).advance(examples / size) for size in rivals])
                if self._least():
                    return
                nearest = min([leader, *rivals], key=lambda size: self._group(size).best.gap())
                if nearest == leader and group.ended:
                    # If all of them diverged, a size further out may do; otherwise one between.
                    span = [leader, *rivals] if math.isfinite(group.best.gap()) else self._sizes
                    choices = [s for s in reversed(self._sizes) if min(span) <= s <= max(span)]
                    left = [s for s in choices if s not in self._groups or not self._group(s).ended]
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

    def _group(self, size: int) -> RateCandidates:
        if size not in self._groups:
            self._groups[size] = [self._new_group(size)]
        return self._groups[size][0]

    def _new_group(self, size: int) -> RateCandidates:
        others = [groups[0] for groups in self._groups.values()]
        seed = self._seeds[len(self._groups.get(size, ()))]
        return among(others, self._make_candidates, size, seed)


def _explained(values: Floats, seen: Floats) -> float:
    """The variance of `values` that knowing `seen` would explain, going by bins of it."""
    bins = np.searchsorted(np.quantile(seen, np.arange(1, _BINS) / _BINS), seen, "right")
    sums, counts = np.bincount(bins, values - values.mean()), np.bincount(bins)
    return float((sums**2 / np.maximum(counts, 1)).sum() / len(values))
