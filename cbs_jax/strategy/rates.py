"""The learning rate at each batch size: fixed, scaled by a rule, or tuned."""

import math
from collections.abc import Callable, Sequence, Set

import numpy as np

from cbs_jax.analysis.observations import Observation
from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Status
from cbs_jax.core.scaling import MAX_CANDIDATES, RateGrid
from cbs_jax.strategy.trials import RELEASE, Outcome, Strategy, Trial, ask, middle, together

# Candidates stay within this factor of each other's steps, which bounds what the losers overrun.
IN_STEP = 1.2
# Before this many steps the highest rate nearly always leads, so a lead says little.
FIRST_LOOK = 32
# Beyond the sizes that are tuned, the best rate is guessed to follow these powers of the size.
POWER_BELOW, POWER_ABOVE = 0.75, 0.5


def beyond(best: int, measured: Set[int], failed: Set[int]) -> int | None:
    """The position to try next, if no rate on one side of the `best` has been measured.

    A run that failed says nothing of its rate, so one is stepped over. Two in a row end that side.
    """
    for way in (-1, 1) if best in measured else ():
        if not any((position - best) * way > 0 for position in measured):
            for position in best + way, best + 2 * way:
                if position not in failed:
                    return position
    return None


class RateCandidates:
    """The candidate rates of one batch size and seed. Without a `grid` there is just `trial`'s.

    They advance in step, so the first to reach the target is the best, and ends the rest.
    """

    # The steps of the first run of a search, before it looks at other sizes.
    first_steps = 64

    def __init__(
        self, trial: Trial, grid: RateGrid | None = None, near: "RateCandidates | None" = None
    ):
        """`near` has the candidates at a similar size, whose best rate is the first guess."""
        self.batch_size, self.trial, self._grid = trial.batch_size, trial, grid
        positions = grid.around(near.leader if near else None) if grid else [0]
        self._outcomes = dict.fromkeys(positions, Outcome())
        self._level, self._guess = FIRST_LOOK, positions[len(positions) // 2]
        if near and near.reached:
            # Steps fall no faster than the batch grows, so no candidate should arrive sooner.
            floor = near.best.steps * min(near.batch_size / self.batch_size, 1) / 2
            self._level = max(int(floor), 1)

    def start_around(self, position: int) -> None:
        """Before any has trained, moves the first candidates to a better guess than `near`'s."""
        if self._grid:
            self._outcomes = dict.fromkeys(positions := self._grid.around(position), Outcome())
            self._guess = positions[len(positions) // 2]

    @property
    def leader(self) -> int:
        """The position that arrived first, or else the nearest to the target."""

        def rank(position: int) -> tuple[float, float, int]:
            outcome = self._outcomes[position]
            if outcome.status == Status.REACHED:
                return outcome.steps, 0, position
            return math.inf, outcome.gap(), position

        return min(self._outcomes, key=rank)

    @property
    def best(self) -> Outcome:
        return self._outcomes[self.leader]

    @property
    def reached(self) -> bool:
        return self.best.status == Status.REACHED

    @property
    def ended(self) -> bool:
        return self.reached or all(x.status != Status.STOPPED for x in self._outcomes.values())

    @property
    def examples(self) -> int:
        """N if the target was reached, and otherwise a bound on it."""
        return self.batch_size * self.best.steps

    def observation(self) -> Observation:
        """The leading candidate, as the fit reads it."""
        status = self.best.status
        return Observation(
            self.batch_size,
            None if status == Status.FAILED else self.best.steps,
            self.reached,
            learning_rate=self._at(self.leader).learning_rate,
            seed=self.trial.seed,
            diverged=status == Status.DIVERGED,
            rate_varies=self._grid is not None,
        )

    def advance(self, steps: float = math.inf) -> Strategy[None]:
        """Goes on to about so many steps, unless a candidate reaches the target sooner."""
        while True:
            goal = min(steps, self._level if self._grid else MAX_STEPS)
            goal = self.best.steps if self.reached else math.ceil(goal)
            waiting = [
                position for position, x in self._outcomes.items() if x.status == Status.STOPPED
            ]
            if behind := [
                position for position in waiting if self._outcomes[position].steps < goal
            ]:
                outcomes = yield from ask({self._at(position): goal for position in behind})
                self._outcomes |= {position: outcomes[self._at(position)] for position in behind}
            elif (position := self._next_position(goal)) is not None:
                self._outcomes[position] = Outcome()
            elif self.ended or goal >= steps:
                break
            else:
                self._level = math.ceil(IN_STEP * goal)
        if self.reached and waiting:
            yield {self._at(position): RELEASE for position in waiting}

    def lead(self, steps: float) -> Strategy[None]:
        """As `advance`, where it is enough that the best candidate gets that far."""
        return self.advance(steps)

    def _next_position(self, steps: int) -> int | None:
        """One more candidate, if the best is at an end of those tried."""
        early = steps < FIRST_LOOK and not self.ended
        if not self._grid or early or len(self._outcomes) >= MAX_CANDIDATES:
            return None
        if self.reached and self.best.steps == 1 and self.leader == min(self._outcomes):
            return None  # No rate can beat one step.
        failed = {i for i, outcome in self._outcomes.items() if outcome.status == Status.FAILED}
        return beyond(self.leader, self._outcomes.keys() - failed, failed)

    def _at(self, position: int) -> Trial:
        return self.trial._replace(learning_rate=self._grid[position]) if self._grid else self.trial


# batch size, seed, candidates to take a first guess from -> new candidates
MakeCandidates = Callable[[int, int, RateCandidates | None], RateCandidates]


def among(
    others: Sequence[RateCandidates], make_candidates: MakeCandidates, size: int, seed: int
) -> RateCandidates:
    """New candidates, around the rate that those at `others`' sizes suggest."""
    begun = [x for x in others if x.best.steps and x.best.status != Status.FAILED]
    known = sorted([x for x in begun if x.reached] or begun, key=lambda x: x.batch_size)
    near = min(known, key=lambda x: abs(math.log(x.batch_size / size)), default=None)
    candidates = make_candidates(size, seed, near)
    if near:
        x, here = np.log2([each.batch_size for each in known]), math.log2(size)
        beyond = min(here - x[0], 0) * POWER_BELOW + max(here - x[-1], 0) * POWER_ABOVE
        candidates.start_around(round(np.interp(here, x, [each.leader for each in known]) + beyond))
    return candidates


def every_size(
    make_candidates: MakeCandidates, sizes: list[int], seeds: list[int]
) -> Strategy[None]:
    """A tuned scan. It spreads out from the middle size, so each has a neighbour's best rate."""

    def outwards(path: list[int], seed: int, near: RateCandidates | None) -> Strategy[None]:
        for size in path:
            group = make_candidates(size, seed, near)
            yield from group.advance()
            near = group if group.reached else near

    def one(seed: int) -> Strategy[None]:
        centre = sizes.index(middle(sizes))
        first = make_candidates(sizes[centre], seed, None)
        yield from first.advance()
        paths = sizes[:centre][::-1], sizes[centre + 1 :]
        yield from together(
            [outwards(path, seed, first if first.reached else None) for path in paths]
        )

    yield from together([one(seed) for seed in seeds])
