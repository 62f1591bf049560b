"""Which runs to make when each trains to the end of a fixed budget.

An annealed run cannot be judged before its end, so runs are saved only by not starting them.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from cbs_jax.analysis.budget_results import BudgetGroup, FinalLoss
from cbs_jax.analysis.final_loss import fit_budget
from cbs_jax.analysis.question import Question
from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Status
from cbs_jax.core.scaling import MAX_CANDIDATES, RateGrid, shortening
from cbs_jax.strategy.guesses import Guess
from cbs_jax.strategy.rates import beyond
from cbs_jax.strategy.searching import FEWEST_RUNS, MOST_SHARE
from cbs_jax.strategy.trials import Strategy, Trial, ask, middle, together

# A search steps over so many sizes of the grid until it has passed what it looks for.
STRIDE = 2
# It adds no more seeds once the whole interval is within this factor of the limit.
SURE_FACTOR = 1.4


class FixedBudget:
    """The strategies for one optimizer, rate and budget. With a `grid`, the rate is tuned."""

    def __init__(
        self,
        trial_at: Callable[[int, int], Trial],
        grid: RateGrid | None,
        sizes: Sequence[int],
        seeds: Sequence[int],
        overhead: float,
        guess: Guess | None = None,
    ) -> None:
        """`trial_at` gives the trial of a batch size and a seed, at the untuned rate."""
        self._trial_at, self._grid, self._overhead = trial_at, grid, overhead
        self._sizes, self._seeds = list(sizes), list(seeds)
        self._guess = guess or Guess(middle(sizes), {})
        self._losses: dict[Trial, float] = {}
        self._failed: set[Trial] = set()
        # For each size that has been tried, the place of its best rate in the grid.
        self._positions: dict[int, int] = {}

    def scan(self) -> Strategy[None]:
        """Trains every size and seed, and then the shorter run, which a ramp has no need of."""
        if self._grid:
            centre = self._sizes.index(middle(self._sizes))
            yield from self._try([self._sizes[centre]])
            paths = self._sizes[:centre][::-1], self._sizes[centre + 1 :]
            yield from together([self._try(path) for path in paths])
        yield from self._train(self._at(b, seed) for seed in self._seeds for b in self._sizes)
        if not any(trial.ramp for trial in self._losses):
            yield from self._shorten()

    def search(self) -> Strategy[None]:
        """Goes downhill to the least loss, then bisects for the size that passes the limit."""
        yield from self._try([self._guess.batch_size])
        while size := self._downhill():
            yield from self._try([size])
        yield from self._shorten()
        for count in range(1, len(self._seeds) + 1):
            yield from self._bracket(self._seeds[:count])
            # One seed cannot show the noise, so a second is always due.
            if count > 1 and self._is_sure():
                return

    def _bracket(self, seeds: Sequence[int]) -> Strategy[None]:
        """Bisects for the limit, and gives these seeds to the sizes that decide it."""
        most = max(MOST_SHARE * len(self._sizes), FEWEST_RUNS)
        while True:
            known = len(self._losses)
            yield from self._train(self._at(b, seed) for seed in seeds for b in self._deciding())
            yield from self._shorten()
            limit = self._answer().recommended_measured
            size = self._downhill()
            if not size and limit.value and (len(self._positions) < most or limit.edge == "upper"):
                size = self._above(int(limit.value))
            if size:
                yield from self._try([size])
            if len(self._losses) == known:
                return

    def _deciding(self) -> list[int]:
        """The best size, and those on either side of the limit."""
        group = self._answer()
        best, within = group.b_star_measured.value, group.recommended_measured.value
        larger = [x.batch_size for x in group.points if x.batch_size > (within or best or math.inf)]
        return sorted({int(size) for size in (best, within, *larger[:1]) if size})

    def _is_sure(self) -> bool:
        limit = self._answer().recommended
        if not (limit.value and limit.interval):
            return False
        low, high = max(limit.interval[0], self._sizes[0]), limit.interval[1] or self._sizes[-1]
        return limit.value / SURE_FACTOR <= low and high <= limit.value * SURE_FACTOR

    def rung(self) -> Strategy[None]:
        """A search for a law across scales, which has several sizes and every seed at each."""
        yield from self.search()
        while len(self._positions) < FEWEST_RUNS and (size := self._beside()):
            yield from self._try([size])
        yield from self._train(self._at(b, seed) for seed in self._seeds for b in self._positions)
        yield from self._shorten()

    def _beside(self) -> int | None:
        """The nearest size above the best that has not been tried, or else the nearest below."""
        best = self._answer().b_star_measured.value or 0
        left = [size for size in self._sizes if size not in self._positions]
        return next((size for size in left if size > best), max(left, default=None))

    def _downhill(self) -> int | None:
        """A size beyond those tried, on a side where the loss has not yet clearly risen."""
        group, smallest = self._answer(), min(self._positions)
        # If all have diverged, a larger batch is the likelier cure.
        best = int(group.b_star_measured.value or max(self._positions))
        below = self._sizes[: self._sizes.index(smallest)][-STRIDE:]
        is_within_limit = (group.points[0].final_loss or math.inf) <= (group.limit or -math.inf)
        if below and (best == smallest or is_within_limit):
            return below[0]
        return self._above(best) if best == max(self._positions) else None

    def _above(self, size: int) -> int | None:
        """A size between this one and the next that has been tried."""
        tried = min((x for x in self._positions if x > size), default=math.inf)
        if not (between := [x for x in self._sizes if size < x < tried]):
            return None
        return middle(between) if tried < math.inf else between[:STRIDE][-1]

    def _try(self, sizes: Sequence[int]) -> Strategy[None]:
        """Trains the first seed at each size in turn, at rates around the nearest size's best."""
        for size in sizes:
            positions = [*self._grid.around(self._first_position(size))] if self._grid else [0]
            while True:
                trials = {x: self._at(size, self._seeds[0], x) for x in positions}
                yield from self._train(trials.values())
                _, best = min((self._losses[trial], x) for x, trial in trials.items())
                failed = {x for x, trial in trials.items() if trial in self._failed}
                following = beyond(best, trials.keys() - failed, failed)
                # A tie between finite losses points in no direction.
                losses = [self._losses[trial] for trial in trials.values()]
                is_tied = min(losses) < math.inf and losses.count(min(losses)) > 1
                if not self._grid or following is None or is_tied or len(trials) >= MAX_CANDIDATES:
                    break
                positions.append(following)
            self._positions[size] = best

    def _first_position(self, size: int) -> int:
        """The place of the nearest size's best rate, moved as the guessed rates move from there."""
        near = min(self._positions, key=lambda x: abs(math.log(x / size)), default=0)
        here, there = (
            self._grid.nearest(rate) if self._grid and (rate := self._guess.rates.get(x)) else 0
            for x in (size, near)
        )
        return self._positions.get(near, 0) + here - there

    def _shorten(self) -> Strategy[None]:
        """Trains the best size again on less data, with each seed that it has had."""
        if best := self._answer().b_star_measured.value:
            done = (
                x for x in (self._at(int(best), seed) for seed in self._seeds) if x in self._losses
            )
            yield from self._train(
                x._replace(shortened_by=shortening(self._overhead)) for x in done
            )

    def _train(self, trials: Iterable[Trial]) -> Strategy[None]:
        outcomes = yield from ask({x: MAX_STEPS for x in trials if x not in self._losses})
        self._losses |= {trial: outcome.final_loss for trial, outcome in outcomes.items()}
        self._failed |= {trial for trial, x in outcomes.items() if x.status == Status.FAILED}

    def _at(self, size: int, seed: int, position: int | None = None) -> Trial:
        """The trial at that place in the grid of rates, or else at the size's best rate."""
        trial = self._trial_at(size, seed)
        if not self._grid:
            return trial
        position = self._positions[size] if position is None else position
        return trial._replace(learning_rate=self._grid[position])

    def _answer(self) -> BudgetGroup:
        runs = [
            FinalLoss(x.batch_size, loss, x.learning_rate, x.seed, x.shortened_by)
            for x, loss in self._losses.items()
        ]
        return fit_budget(runs, Question(self._overhead))
