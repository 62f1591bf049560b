"""On a fixed budget: which runs to make, for a scan, a search or a ladder's rung.

An annealed run cannot be judged before its end, so runs are saved only by not starting them.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cbs_jax.analysis.final_loss import fit_final_losses
from cbs_jax.analysis.landscape import RateGuess
from cbs_jax.core.answer import Answer, Question
from cbs_jax.core.run import Run, RunSpec, Status
from cbs_jax.core.scaling import shortening
from cbs_jax.core.sweep import Sweep
from cbs_jax.study.requests import Strategy, middle, to_the_end, together
from cbs_jax.study.target_search import FEWEST_RUNS, MOST_SHARE
from cbs_jax.study.tuning import Guide, RateTuner, Series

# A search steps over so many sizes of the grid until it has passed what it looks for.
STRIDE = 2
# It adds no more seeds once the whole interval is within this factor of its answer.
SURE_FACTOR = 1.4
# A rung with few runs keeps so many for its sizes and its shorter run. That one has half the data,
# which is cheaper and shows the price of data more clearly.
_RUNS_OF_A_RUNG, _HALVED = 5, 2.0


class Guess(NamedTuple):
    """The batch size to start at, and what is expected of the best rate."""

    batch_size: int
    rate: RateGuess | None = None


class BudgetSearch:
    """The strategies for one series."""

    def __init__(
        self,
        series: Series,
        sizes: Sequence[int],
        seeds: Sequence[int],
        overhead: float,
        guess: Guess | None = None,
    ) -> None:
        self._series, self._sizes, self._seeds = series, list(sizes), list(seeds)
        self._overhead = overhead
        self._guess = guess or Guess(middle(sizes))
        self._guide = Guide(series, self._guess.rate)
        self._shortened_by = shortening(overhead)
        self._runs: dict[RunSpec, Run] = {}
        # For each size that has been tried, the position of its best rate in the grid.
        self._positions: dict[int, int] = {}

    def scan(self) -> Strategy[None]:
        """Trains every size and seed, and then the shorter run."""
        if self._series.grid:
            centre = self._sizes.index(middle(self._sizes))
            yield from self._tune_in_full([self._sizes[centre]])
            paths = self._sizes[:centre][::-1], self._sizes[centre + 1 :]
            yield from together([self._tune_in_full(path) for path in paths])
        yield from self._train(self._at(b, seed) for seed in self._seeds for b in self._sizes)
        yield from self._shorten()

    def search(self) -> Strategy[None]:
        """Goes downhill to the least loss, then bisects for the largest efficient size."""
        yield from self._try(self._guess.batch_size)
        while size := self._downhill():
            yield from self._try(size)
        yield from self._shorten()
        for count in range(1, len(self._seeds) + 1):
            yield from self._bracket(self._seeds[:count])
            # One seed cannot show the noise, so a second is always due.
            if count > 1 and self._is_sure():
                return

    def _bracket(self, seeds: Sequence[int]) -> Strategy[None]:
        """Bisects for the largest efficient size, with these seeds at the sizes that decide it."""
        most = max(MOST_SHARE * len(self._sizes), FEWEST_RUNS)
        while True:
            known = len(self._runs)
            yield from self._train(self._at(b, seed) for seed in seeds for b in self._deciding())
            yield from self._shorten()
            limit = self._answer().recommended_measured
            size = self._downhill()
            if not size and limit.value and (len(self._positions) < most or limit.edge == "upper"):
                size = self._above(int(limit.value))
            if size:
                yield from self._try(size)
            if len(self._runs) == known:
                return

    def _deciding(self) -> list[int]:
        """The best size, and those on either side of the loss allowed."""
        answer = self._answer()
        best, within = answer.b_star_measured.value, answer.recommended_measured.value
        larger = [
            x.batch_size for x in answer.points if x.batch_size > (within or best or math.inf)
        ]
        return sorted({int(size) for size in (best, within, *larger[:1]) if size})

    def _is_sure(self) -> bool:
        limit = self._answer().recommended
        if not (limit.value and limit.interval):
            return False
        low, high = max(limit.interval[0], self._sizes[0]), limit.interval[1] or self._sizes[-1]
        return limit.value / SURE_FACTOR <= low and high <= limit.value * SURE_FACTOR

    def rung(self, most_runs: int | None = None) -> Strategy[None]:
        """A search for a law across scales, which has several sizes and every seed at each."""
        if most_runs:
            self._guide.spare = most_runs - _RUNS_OF_A_RUNG
            self._shortened_by = max(self._shortened_by, _HALVED)
            yield from self._past_the_limit()
        yield from self.search()
        while len(self._positions) < FEWEST_RUNS and (size := self._beside()):
            yield from self._try(size)
        yield from self._train(self._at(b, seed) for seed in self._seeds for b in self._positions)
        yield from self._shorten()

    def _past_the_limit(self) -> Strategy[None]:
        """Goes up until a size is too large, which a rung has to see before its runs are spent."""
        size: int | None = self._guess.batch_size
        while size:
            yield from self._try(size)
            if len(self._positions) > 1:
                yield from self._shorten()
                answer = self._answer()
                good = answer.recommended_measured.value or answer.b_star_measured.value
                if good and good < size:
                    return
            size = self._above(size)

    def _beside(self) -> int | None:
        """The nearest size above the best that has not been tried, or else the nearest below."""
        best = self._answer().b_star_measured.value or 0
        left = [size for size in self._sizes if size not in self._positions]
        return next((size for size in left if size > best), max(left, default=None))

    def _downhill(self) -> int | None:
        """A size beyond those tried, on a side where the loss has not yet clearly risen."""
        answer, smallest = self._answer(), min(self._positions)
        # If all have diverged, a larger batch is the likelier cure.
        best = int(answer.b_star_measured.value or max(self._positions))
        below = self._sizes[: self._sizes.index(smallest)][-STRIDE:]
        first_loss = answer.points[0].final_loss if answer.points else None
        is_efficient = (first_loss or math.inf) <= (answer.limit or -math.inf)
        if below and (best == smallest or is_efficient):
            return below[0]
        return self._above(best) if best == max(self._positions) else None

    def _above(self, size: int) -> int | None:
        """A size between this one and the next that has been tried."""
        tried = min((x for x in self._positions if x > size), default=math.inf)
        between = [x for x in self._sizes if size < x < tried]
        if not between:
            return None
        return middle(between) if tried < math.inf else between[:STRIDE][-1]

    def _try(self, size: int) -> Strategy[None]:
        """Trains the first seed at a size, with as few rates as the other runs allow."""
        if size not in self._positions:
            yield from self._tune(self._guide.tuner(size, self._seeds[0]))

    def _tune_in_full(self, sizes: Sequence[int]) -> Strategy[None]:
        """At each size in turn, tries rates on both sides of the best."""
        for size in sizes:
            near = min(self._positions, key=lambda x: abs(math.log(x / size)), default=0)
            spec = self._series.spec(size, self._seeds[0])
            yield from self._tune(RateTuner(self._series, spec, start=self._positions.get(near, 0)))

    def _tune(self, tuner: RateTuner) -> Strategy[None]:
        yield from tuner.finish()
        self._runs |= tuner.runs
        self._positions[tuner.spec.batch_size] = tuner.leader

    def _shorten(self) -> Strategy[None]:
        """Trains the best size again on less data, with each seed that it has had."""
        shortened = [spec.batch_size for spec in self._runs if spec.shortened_by]
        size = self._answer().b_star_measured.value
        # One tuned size serves as well as another, and there runs are scarce.
        size = shortened[0] if shortened and self._series.grid else size
        specs = [self._at(int(size), seed) for seed in self._seeds] if size else []
        yield from self._train(
            x._replace(shortened_by=self._shortened_by) for x in specs if x in self._runs
        )
        self._guide.other_runs = [run for run in self._runs.values() if run.shortened_by]

    def _train(self, specs: Iterable[RunSpec]) -> Strategy[None]:
        runs = yield from to_the_end(spec for spec in specs if spec not in self._runs)
        self._runs |= runs

    def _at(self, size: int, seed: int) -> RunSpec:
        """The run at the size's best rate."""
        spec, grid = self._series.spec(size, seed), self._series.grid
        return spec._replace(learning_rate=grid[self._positions[size]]) if grid else spec

    def _answer(self) -> Answer:
        # A size whose runs failed is as little use as one that diverged.
        runs = [
            dataclasses.replace(run, status=Status.DIVERGED) if run.status == Status.FAILED else run
            for run in self._runs.values()
        ]
        return fit_final_losses(Sweep(self._series.objective, runs), Question(self._overhead))
