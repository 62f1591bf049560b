"""Tunes the rate for a trainer whose runs cannot pause, and so should start as seldom as can be."""

import math

from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Status
from cbs_jax.strategy.rates import RateCandidates
from cbs_jax.strategy.trials import Outcome, Strategy, ask


class RatesInTurn(RateCandidates):
    """One candidate trains for as long as it gains. The others only have to beat it after that."""

    first_steps = 256

    @property
    def leader(self) -> int:
        """Rare reports make for ties, which go to the lower loss and then to the first guess."""

        def rank(position: int) -> tuple[float, float, bool, int]:
            outcome, distance = self._outcomes[position], abs(position - self._guess)
            if outcome.status == Status.REACHED:
                return outcome.steps, outcome.gaps[-1], False, distance
            is_diverged = outcome.status == Status.DIVERGED
            return math.inf, outcome.gap(), not is_diverged, position if is_diverged else distance

        return min(self._outcomes, key=rank)

    def advance(self, steps: float = math.inf) -> Strategy[None]:
        if not self._grid:
            return (yield from super().advance(steps))
        level = max(self._level, self.first_steps)
        while level < steps and not self.ended:
            yield from self.lead(level)
            level *= 4 if self.best.has_stalled else 2
        yield from self._catch_up(steps)

    def lead(self, steps: float) -> Strategy[None]:
        if self.best.status == Status.STOPPED:
            yield from self._train(self.leader, steps)
        if self.best.status != Status.STOPPED or self.best.has_stalled:
            yield from self._catch_up(steps)

    def _catch_up(self, steps: float) -> Strategy[None]:
        """Brings each candidate, the likeliest first, to so many steps or to the best arrival."""
        while True:
            goal = min(self.best.steps if self.reached else steps, MAX_STEPS)
            outcomes = self._outcomes.items()
            behind = [i for i, x in outcomes if x.status == Status.STOPPED and x.steps < goal]
            if behind:
                yield from self._train(min(behind, key=lambda i: (abs(i - self.leader), -i)), goal)
            elif (position := self._next_position(math.ceil(goal))) is not None:
                self._outcomes[position] = Outcome()
            else:
                return

    def _train(self, position: int, steps: float) -> Strategy[None]:
        if self._outcomes[position].steps < steps:
            trial = self._at(position)
            self._outcomes[position] = (yield from ask({trial: math.ceil(steps)}))[trial]
