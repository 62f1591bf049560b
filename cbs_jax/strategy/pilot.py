"""The strategy of `estimate`: a pilot, then a few branches of it, or tuned runs, at other sizes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cbs_jax.analysis.forecast import Branch, BranchForecast, Pilot
from cbs_jax.core.run import Fork, Status
from cbs_jax.engine.timetable import GRID, gradients_within
from cbs_jax.strategy.rates import MakeCandidates, RateCandidates, among
from cbs_jax.strategy.trials import RELEASE, Strategy, Trial, ask, together

MAX_BRANCHES = 3
# No branch starts that could take the branches past this share of a scan's predicted examples.
MOST_SHARE = 0.3
# A tuned pilot is compared with a size so many times as large. Between these ratios of their N,
# the knee of the curve lies between the two.
TUNED_STRIDE, FLAT, STEEP = 16, 1.4, 8.0
# The checks at which a pilot pauses, so that its state can be kept for a branch to start from.
MARKS = GRID[np.searchsorted(GRID, 2 ** np.arange(1, 31))]


class Pilots:
    """Trains all the pilots, and then the branches of each while the budget lasts.

    Args:
      read: gives what a forecast needs of a pilot that has ended, or None if it cannot branch.
      examples_left: gives what the pilots have left of the budget.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        overhead: float,
        read: Callable[[Trial], Pilot | None],
        examples_left: Callable[[], float],
    ) -> None:
        self._sizes, self._overhead = sizes, overhead
        self._read, self._examples_left = read, examples_left
        # By series: the branches so far, and the series that need no more of them.
        self.branches: dict[int, list[Branch]] = {}
        self.decided: set[int] = set()

    def run(self, pilots: Sequence[RateCandidates]) -> Strategy[None]:
        yield from together([_pausing_at_marks(x) for x in pilots])
        for pilot in pilots:
            if pilot.reached:
                yield from self._branch_out(pilot.trial)
                yield {pilot.trial: RELEASE}
            self.decided.add(pilot.trial.series)

    def run_tuned(self, pilot: RateCandidates, make_candidates: MakeCandidates) -> Strategy[None]:
        """A tuned pilot has no one run to branch from, so one or two more sizes are tuned."""
        tuned = [pilot]

        def tune(wanted: float) -> Strategy[float]:
            size = min(self._sizes, key=lambda size: abs(math.log(size / wanted)))
            if size in (x.batch_size for x in tuned):
                return math.inf
            tuned.append(among(tuned, make_candidates, size, pilot.trial.seed))
            yield from tuned[-1].advance(1.2 * STEEP * pilot.examples / size)
            return tuned[-1].examples / pilot.examples if tuned[-1].reached else math.inf

        yield from pilot.advance()
        if pilot.reached:
            ratio = yield from tune(pilot.batch_size * TUNED_STRIDE)
            if ratio < FLAT:
                yield from tune(4 * tuned[-1].batch_size)
            elif tuned[-1].ended and not tuned[-1].reached:
                # It ran out of epochs or diverged, which tells little of its N.
                yield from tune(pilot.batch_size * TUNED_STRIDE**0.5)
            elif ratio > STEEP * min(tuned[-1].batch_size / pilot.batch_size / TUNED_STRIDE, 1):
                yield from tune(pilot.batch_size / TUNED_STRIDE)
        self.decided.add(pilot.trial.series)

    def _branch_out(self, trial: Trial) -> Strategy[None]:
        branches = self.branches[trial.series] = []
        pilot = self._read(trial)
        while pilot and len(branches) < MAX_BRANCHES:
            forecast = BranchForecast(pilot, branches)
            if (size := forecast.next_branch(self._sizes, self._overhead)) is None:
                return
            latest, end = pilot.window(size)
            start, speed = (
                int(MARKS[np.searchsorted(MARKS, latest, "right") - 1]),
                pilot.speed(size),
            )
            limit = int(GRID[np.searchsorted(GRID, start + math.ceil((end - start) / speed))])
            longest = Branch(size, start, limit - start, False)
            if branch_examples([*branches, longest]) > MOST_SHARE * forecast.scan_cost(self._sizes):
                return
            if branch_examples(sum(self.branches.values(), [longest])) > self._examples_left():
                return
            fork = trial._replace(batch_size=size, fork=Fork(trial.batch_size, start, float(speed)))
            outcome = (yield from ask({fork: limit}))[fork]
            branches.append(
                Branch(size, start, outcome.steps - start, outcome.status == Status.REACHED)
            )


def branch_examples(branches: Sequence[Branch]) -> int:
    """The examples that the steps and probes of some branches take."""
    return sum(
        size * (steps + gradients_within(start + steps) - gradients_within(start))
        for size, start, steps, _ in branches
    )


def _pausing_at_marks(pilot: RateCandidates) -> Strategy[None]:
    for mark in MARKS:
        if not pilot.ended:
            yield from pilot.advance(int(mark))
