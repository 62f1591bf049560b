"""For a queue, where a run may wait for hours: a study in a few rounds of many runs each.

The first round finds the rate at one size, and the second spreads out over the sizes. The next ones
close in on the answer, and the last adds the other seeds. A round with nothing to ask is passed.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cbs_jax.analysis.fit import fit_sweep
from cbs_jax.core.answer import Question
from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import Run, RunSpec, Status
from cbs_jax.core.scaling import shortening
from cbs_jax.core.sweep import Sweep
from cbs_jax.study.requests import Strategy, middle, to_the_end, together
from cbs_jax.study.tuning import RateTuner, Series, tuner_among

ROUNDS = 5
# A search starts from so many sizes, evenly spread.
_FIRST_SIZES = 4
# Around one given rate, the first round tries those that are so many doublings away.
_FIRST_POSITIONS = -4, -2, 0, 2, 4


class Rounds:
    """The strategies for one series, to a target or on a fixed budget."""

    def __init__(
        self, series: Series, sizes: Sequence[int], seeds: Sequence[int], overhead: float
    ) -> None:
        self._series, self._sizes, self._seeds = series, list(sizes), list(seeds)
        self._overhead = overhead
        # For each size that has been tried, the rates of its first seed.
        self._tuners: dict[int, RateTuner] = {}
        self._other_runs: dict[RunSpec, Run] = {}

    def scan(self) -> Strategy[None]:
        yield from self._explore(self._sizes)
        yield from self._add_seeds(self._tuners)

    def search(self) -> Strategy[None]:
        places = np.linspace(0, len(self._sizes) - 1, _FIRST_SIZES).round().astype(int)
        yield from self._explore([self._sizes[place] for place in places])
        yield from self._add_seeds(self._deciding(self._tuners))

    def _explore(self, first_sizes: Sequence[int]) -> Strategy[None]:
        """All the rounds but the last, with the first seed."""
        grid, centre = self._series.grid, middle(self._sizes)
        if grid:
            positions = None if grid.given[1:] else _FIRST_POSITIONS
            spec = self._series.spec(centre, self._seeds[0])
            self._tuners[centre] = RateTuner(self._series, spec, positions=positions)
            yield from self._round([], [])
        yield from self._round(first_sizes, [])
        for _ in range(ROUNDS - (3 if grid else 2)):
            yield from self._round(self._next_sizes(), self._shorter(self._seeds[:1]))

    def _round(self, sizes: Iterable[int], specs: Iterable[RunSpec]) -> Strategy[None]:
        """Tries these sizes and runs, and more rates wherever the best is still in doubt."""
        known, best = list(self._tuners.values()), self._best_size() or math.inf
        # Above a size that failed, as by running out of memory, the others would too.
        failed = (b for b, x in self._tuners.items() if x.best.status == Status.FAILED and b > best)
        too_large = min(failed, default=math.inf)
        for size in sorted({size for size in sizes if size < too_large} - self._tuners.keys()):
            self._tuners[size] = tuner_among(known, self._series, size, self._seeds[0])
        tunings = [tuner.one_round() for tuner in self._tuners.values()]
        yield from together([self._train(specs), *tunings])

    def _add_seeds(self, sizes: Iterable[int]) -> Strategy[None]:
        if self._best_size():
            tried = (x for x in sizes if self._tuners[x].best.status != Status.FAILED)
            specs = [self._at(size, seed) for size in tried for seed in self._seeds[1:]]
            yield from self._train([*specs, *self._shorter(self._seeds)])

    def _train(self, specs: Iterable[RunSpec]) -> Strategy[None]:
        new = [spec for spec in specs if spec not in self._other_runs]
        self._other_runs |= yield from to_the_end(new)

    def _next_sizes(self) -> Iterator[int]:
        """Those that would decide the answer so far, and one in each gap beside the best size."""
        yield from self._deciding(self._sizes)
        if best := self._best_size():
            below = max((size for size in self._tuners if size < best), default=best)
            above = min((size for size in self._tuners if size > best), default=best)
            for low, high in (below, best), (best, above):
                gap = [size for size in self._sizes if low < size < high]
                yield from [middle(gap)] if gap else []

    def _deciding(self, sizes: Iterable[int]) -> list[int]:
        """The best size, and those of `sizes` on either side of the largest efficient one."""
        best = self._best_size()
        if best is None:
            return []
        runs = [run for tuner in self._tuners.values() for run in tuner.runs.values()]
        runs += self._other_runs.values()
        sweep = Sweep(self._series.objective, runs, rate_varies=self._series.grid is not None)
        limit = fit_sweep(sweep, Question(self._overhead)).recommended.value or best
        below = max((size for size in sizes if size <= limit), default=best)
        above = min((size for size in sizes if size > limit), default=best)
        return sorted({best, below, above})

    def _best_size(self) -> int | None:
        """None until some run has ended well."""
        scores = {size: self._series.objective.score(x.best) for size, x in self._tuners.items()}
        best = min(sorted(scores), key=scores.__getitem__, default=None)
        return best if best and scores[best] < math.inf else None

    def _shorter(self, seeds: Sequence[int]) -> list[RunSpec]:
        """On a fixed budget, the runs of the best size on less data."""
        best = self._best_size()
        if not (best and isinstance(self._series.objective, FixedData)):
            return []
        factor = shortening(self._overhead)
        return [self._at(best, seed)._replace(shortened_by=factor) for seed in seeds]

    def _at(self, size: int, seed: int) -> RunSpec:
        """The run at the size's best rate."""
        tuner = self._tuners[size]
        return tuner.spec._replace(seed=seed, learning_rate=tuner.best.learning_rate)
