"""The learning rate at each batch size: fixed, scaled by a rule, or tuned."""

import dataclasses
import math
from collections.abc import Callable

from cbs_jax.strategy.trials import RELEASE, Outcome, Strategy, Trial, middle, together

_POWERS = {"none": 0.0, "linear": 1.0, "sqrt": 0.5}
SCALINGS = (*_POWERS, "tuned")
# Candidates stay within this factor of each other's steps, which bounds what the losers overrun.
IN_STEP = 1.2
# Before this many steps the highest rate nearly always leads, so a lead says little.
FIRST_LOOK = 32
FIRST_CANDIDATES, MAX_CANDIDATES = 3, 24


def scaled_rate(rate: float, scaling: str, batch_size: int, reference_batch: int) -> float:
    """`rate` is the one at `reference_batch`."""
    power = _POWERS.get(scaling)
    return _tidy(rate * (batch_size / reference_batch) ** power) if power else rate


def _tidy(rate: float) -> float:
    return float(f"{rate:.10g}")


@dataclasses.dataclass(frozen=True)
class Ladder:
    """The rates to tune among: those given, and more beyond each end at its own spacing."""

    given: tuple[float, ...]  # In rising order.

    def __getitem__(self, rung: int) -> float:
        rates, last = self.given, len(self.given) - 1
        if 0 <= rung <= last:
            return rates[rung]
        end, inner = (0, min(1, last)) if rung < 0 else (last, max(last - 1, 0))
        ratio = rates[end] / rates[inner] if last else 2.0 ** math.copysign(1, rung)
        return _tidy(rates[end] * ratio ** abs(rung - end))

    def around(self, rung: int | None) -> range:
        """The first candidates: the given rates if several, or else a rate and its neighbours."""
        first = (rung or 0) - FIRST_CANDIDATES // 2
        return range(len(self.given)) if self.given[1:] else range(first, first + FIRST_CANDIDATES)


class Race:
    """The candidate rates of one batch size and seed. Without a `ladder` there is just `trial`'s.

    They advance in step, so the first to reach the target is the best, and ends the rest.
    """

    def __init__(self, trial: Trial, ladder: Ladder | None = None, near: "Race | None" = None):
        """`near` is a race at a similar size, whose best rate is the first guess."""
        self.batch_size, self._trial, self._ladder = trial.batch_size, trial, ladder
        rungs = ladder.around(near.leader if near else None) if ladder else [0]
        self._outcomes = dict.fromkeys(rungs, Outcome())
        self._level = FIRST_LOOK
        if near and near.reached:
            # Steps fall no faster than the batch grows, so no candidate should arrive sooner.
            floor = near.best.steps * min(near.batch_size / self.batch_size, 1) / 2
            self._level = max(int(floor), 1)

    @property
    def leader(self) -> int:
        """The rung that arrived first, or else the nearest to the target."""

        def rank(rung: int) -> tuple[float, float, int]:
            outcome = self._outcomes[rung]
            if outcome.status == "reached":
                return outcome.steps, 0, rung
            return math.inf, outcome.gap(), rung

        return min(self._outcomes, key=rank)

    @property
    def best(self) -> Outcome:
        return self._outcomes[self.leader]

    @property
    def reached(self) -> bool:
        return self.best.status == "reached"

    @property
    def ended(self) -> bool:
        return self.reached or all(x.status != "stopped" for x in self._outcomes.values())

    @property
    def examples(self) -> int:
        """N if the target was reached, and otherwise a bound on it."""
        return self.batch_size * self.best.steps

    def advance(self, steps: float = math.inf) -> Strategy[None]:
        """Goes on to about so many steps, unless a candidate reaches the target sooner."""
        while True:
            goal = min(steps, self._level if self._ladder else 2**31 - 2)
            goal = self.best.steps if self.reached else math.ceil(goal)
            waiting = [rung for rung, x in self._outcomes.items() if x.status == "stopped"]
            if behind := [rung for rung in waiting if self._outcomes[rung].steps < goal]:
                outcomes = yield {self._at(rung): goal for rung in behind}
                self._outcomes |= {rung: outcomes[self._at(rung)] for rung in behind}
            elif (rung := self._next_rung(goal)) is not None:
                self._outcomes[rung] = Outcome()
            elif self.ended or goal >= steps:
                break
            else:
                self._level = math.ceil(IN_STEP * goal)
        if self.reached and waiting:
            yield {self._at(rung): RELEASE for rung in waiting}

    def _next_rung(self, steps: int) -> int | None:
        """One more candidate, if the best is at an end of those tried."""
        early = steps < FIRST_LOOK and not self.ended
        if not self._ladder or early or len(self._outcomes) >= MAX_CANDIDATES:
            return None
        if self.leader == min(self._outcomes):
            # No rate can beat one step.
            return None if self.reached and self.best.steps == 1 else self.leader - 1
        return self.leader + 1 if self.leader == max(self._outcomes) else None

    def _at(self, rung: int) -> Trial:
        return (
            self._trial._replace(learning_rate=self._ladder[rung]) if self._ladder else self._trial
        )


# batch size, seed, a race to take a first guess from -> a new race
Entrant = Callable[[int, int, Race | None], Race]


def every_size(enter: Entrant, sizes: list[int], seeds: list[int]) -> Strategy[None]:
    """A whole scan. It spreads out from the middle size, so each race has a neighbour's answer."""

    def outwards(path: list[int], seed: int, near: Race | None) -> Strategy[None]:
        for size in path:
            race = enter(size, seed, near)
            yield from race.advance()
            near = race if race.reached else near

    def one(seed: int) -> Strategy[None]:
        centre = sizes.index(middle(sizes))
        first = enter(sizes[centre], seed, None)
        yield from first.advance()
        paths = sizes[:centre][::-1], sizes[centre + 1 :]
        yield from together(
            [outwards(path, seed, first if first.reached else None) for path in paths]
        )

    yield from together([one(seed) for seed in seeds])
