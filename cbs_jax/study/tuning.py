"""Finds the best learning rate at one batch size and seed, for every kind of study."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Sequence

import numpy as np

from cbs_jax.analysis.landscape import Landscape, RateGuess
from cbs_jax.core.objective import FixedData, Objective
from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.ramp import Ramp, first_size
from cbs_jax.core.run import Run, RunSpec, Status
from cbs_jax.core.scaling import MAX_CANDIDATES, POWER_ABOVE, POWER_BELOW, RateGrid
from cbs_jax.study.requests import RELEASE, Strategy, ask

# Candidates stay within this factor of each other's steps, which bounds what the losers overrun.
IN_STEP = 1.2
# Before this many steps the highest rate nearly always leads, so a lead says little.
FIRST_LOOK = 32
# A run has stalled if doubling its steps closed less than this share of its gap to the target.
_STALLED = 0.1
# Where the best rate is the last that was tried, a round tries those so many positions further.
_BEYOND_AN_END = 1, 2, 4
# A guided candidate lies at most so many positions from the best, and has to promise this saving
# in log examples.
_FURTHEST, _WORTH_A_RUN = 4, 0.035
# That saving doubles once a search has made so many runs.
MANY_RUNS = 9
# A rate that was given is more often too low than too high, so the best is expected this far above.
_RAISED = 3


@dataclasses.dataclass(frozen=True)
class Series:
    """One optimizer, objective and given or tuned rate, for which a strategy chooses runs.

    Attributes:
        rate_at: The rate that was given, as any rule scales it to a size.
        grid: The rates to tune among; None if the rate is not tuned.
        in_turn: Whether its runs cannot pause, and so should start as seldom as can be.
    """

    objective: Objective
    number: int = 0
    rate_at: Callable[[int], float | None] = lambda size: None
    grid: RateGrid | None = None
    in_turn: bool = False

    @property
    def first_steps(self) -> int:
        """How far a first run goes before it is compared with any other."""
        return 256 if self.in_turn else 64

    def spec(self, size: int | Ramp, seed: int) -> RunSpec:
        """The run at the rate that was given."""
        ramp, batch_size = size if isinstance(size, Ramp) else None, first_size(size)
        return RunSpec(self.number, self.rate_at(batch_size), batch_size, seed, ramp=ramp)


class RateTuner:
    """The candidate rates of one run, by their positions in the series' grid.

    It adds a candidate whenever the best is at an end of those tried, or else as its `guide` says.
    To a target they race: the first to reach it is the best, and ends the rest. Without a grid
    there is just one candidate.
    """

    def __init__(
        self,
        series: Series,
        spec: RunSpec,
        near: "RateTuner | None" = None,
        *,
        start: int | None = None,
        most: int = MAX_CANDIDATES,
        positions: Sequence[int] | None = None,
        guide: "Guide | None" = None,
    ) -> None:
        """It starts at `positions`, or around `start`, or at the best of a similar size, `near`."""
        self.series, self.spec, self._most, self._guide = series, spec, most, guide
        start = near.leader if start is None and near else start
        positions = positions or (series.grid.around(start) if series.grid else [0])
        self._runs = {position: self._unstarted(position) for position in positions}
        self._guess = positions[len(positions) // 2]
        self._level = FIRST_LOOK
        self._is_well_guessed = bool(guide and near)
        if near and near.best.reached:
            # Steps fall no faster than the batch grows, so no candidate should finish sooner.
            floor = near.best.steps * min(near.spec.batch_size / spec.batch_size, 1) / 2
            self._level = max(int(floor), 1)

    @property
    def leader(self) -> int:
        """The position that reached the target first, or else that is doing best."""
        return min(self._runs, key=self._rank)

    @property
    def best(self) -> Run:
        return self._runs[self.leader]

    @property
    def runs(self) -> dict[RunSpec, Run]:
        return {self._spec_at(position): run for position, run in self._runs.items()}

    @property
    def ended(self) -> bool:
        return self.best.reached or not self._paused()

    @property
    def examples(self) -> float:
        """N if the target was reached, and otherwise a bound on it."""
        return self.spec.batch_size * self.best.steps

    @property
    def gap(self) -> float:
        """How far the best candidate is from the target."""
        return self.series.objective.gap(self.best)

    @property
    def has_stalled(self) -> bool:
        return not self.gap < (1 - _STALLED) * self.series.objective.gap(self.best, share=0.5)

    def add(self, position: int) -> None:
        """Makes it a candidate, if it is not one yet."""
        self._runs.setdefault(position, self._unstarted(position))

    def advance(self, steps: float = math.inf) -> Strategy[None]:
        """Takes the race to about so many steps, unless a candidate reaches the target sooner."""
        if isinstance(self.series.objective, FixedData):  # Only a run's end can be judged.
            yield from self.finish()
        elif not self.series.grid:
            yield from self._catch_up(steps)
        elif self._is_well_guessed:
            # How far the first candidate gets shows whether another is worth starting.
            yield from self._train(self._paused(), math.ceil(min(steps, MAX_STEPS)))
            yield from self._catch_up(steps)
            if self.best.reached:
                yield from self._release()
        elif self.series.in_turn:
            # One candidate trains for as long as it gains. The others then only have to beat it.
            level = max(self._level, self.series.first_steps)
            while level < steps and not self.ended:
                yield from self.lead(level)
                level *= 4 if self.has_stalled else 2
            yield from self._catch_up(steps)
        else:
            yield from self._catch_up(min(steps, self._level))
            while self._level < steps and not self.ended:
                self._level = math.ceil(IN_STEP * self._level)
                yield from self._catch_up(min(steps, self._level))
            if self.best.reached:
                yield from self._release()

    def lead(self, steps: float) -> Strategy[None]:
        """As `advance`, where it is enough that the best candidate gets that far."""
        if not self.series.in_turn:
            return (yield from self.advance(steps))
        if self.best.status == Status.STOPPED and self.best.steps < steps:
            yield from self._train([self.leader], math.ceil(steps))
        if self.best.status != Status.STOPPED or self.has_stalled:
            yield from self._catch_up(steps)

    def finish(self, steps: int = MAX_STEPS) -> Strategy[None]:
        """Trains each candidate to its end, or gives it up after so many steps, with no race."""
        yield from self._catch_up(steps, is_race=False)
        yield from self._release()

    def one_round(self) -> Strategy[None]:
        """Trains at once, to their ends, the candidates that wait, or else the best's neighbours.

        It is for a queue, where a further round costs more than a further run.
        """
        if self.series.grid and not self._paused() and self._may_improve():
            leader = self.leader
            for way in -1, 1:
                is_at_end = not any((position - leader) * way > 0 for position in self._runs)
                for distance in _BEYOND_AN_END if is_at_end else [1]:
                    self.add(leader + way * distance)
        yield from self._train(self._paused(), MAX_STEPS)

    def _catch_up(self, steps: float, *, is_race: bool = True) -> Strategy[None]:
        """Brings every candidate to so many steps, or in a race to those of the winner."""
        while True:
            has_winner = is_race and self.best.reached
            goal = math.ceil(min(self.best.steps if has_winner else steps, MAX_STEPS))
            behind = [x for x in self._paused() if self._runs[x].steps < goal]
            if behind and is_race and self.series.in_turn:
                likeliest = min(
                    behind, key=lambda position: (abs(position - self.leader), -position)
                )
                yield from self._train([likeliest], goal)
            elif behind:
                yield from self._train(behind, goal)
            elif (position := self._next_position(goal)) is not None:
                self.add(position)
            else:
                return

    def _train(self, positions: Sequence[int], steps: int) -> Strategy[None]:
        runs = yield from ask({self._spec_at(position): steps for position in positions})
        self._runs |= {position: runs[self._spec_at(position)] for position in positions}

    def _release(self) -> Strategy[None]:
        if paused := self._paused():
            yield {self._spec_at(position): RELEASE for position in paused}

    def _paused(self) -> list[int]:
        return [position for position, run in self._runs.items() if run.status == Status.STOPPED]

    def _rank(self, position: int) -> tuple[float, ...]:
        run = self._runs[position]
        steps = run.steps if run.reached else math.inf
        gap = 0 if run.reached else self.series.objective.gap(run)
        if not self.series.in_turn:
            return steps, gap, position
        # Rare reports make for ties, which go to the lower loss and then to the first guess.
        distance = position if run.diverged else abs(position - self._guess)
        return steps, run.curve["value"][-1] if run.reached else gap, not run.diverged, distance

    def _next_position(self, steps: int) -> int | None:
        """One more candidate, if no rate on one side of the best has been measured."""
        is_early = steps < FIRST_LOOK and not (self.ended or self._is_well_guessed)
        if not self.series.grid or is_early or not self._may_improve():
            return None
        # The steps of a run that short are mostly luck, which no model can foresee.
        if self._guide and (steps >= FIRST_LOOK or isinstance(self.series.objective, FixedData)):
            return self._guide.next_position(self, self._runs.keys())
        leader = self.leader
        failed = {position for position, run in self._runs.items() if run.status == Status.FAILED}
        measured = self._runs.keys() - failed
        for way in -1, 1:
            if not any((position - leader) * way > 0 for position in measured):
                # A failure says nothing of its rate, so one is stepped over. Two end that side.
                for position in leader + way, leader + 2 * way:
                    if position not in failed:
                        return position
        return None

    def _may_improve(self) -> bool:
        best = self.best
        if len(self._runs) >= self._most or best.status == Status.FAILED:
            return False
        if best.reached and best.steps == 1 and self.leader == min(self._runs):
            return False  # No rate can beat one step.
        # A tie points in no direction.
        losses = [run.final_loss for run in self._runs.values() if run.status == Status.COMPLETED]
        return losses.count(best.final_loss) <= 1

    def _spec_at(self, position: int) -> RunSpec:
        grid = self.series.grid
        return self.spec._replace(learning_rate=grid[position]) if grid else self.spec

    def _unstarted(self, position: int) -> Run:
        _, rate, size, seed, *_ = self._spec_at(position)
        return Run(learning_rate=rate, batch_size=size, seed=seed, status=Status.STOPPED)


class Guide:
    """Makes the tuners of one search, and chooses their rates by one model of all their runs.

    Attributes:
        other_runs: Those of the search that belong to no tuner.
        spare: How many more candidates it may add, beyond the first of each tuner.
    """

    def __init__(self, series: Series, guess: RateGuess | None = None) -> None:
        self._series, self._guess = series, guess
        self._tuners: list[RateTuner] = []
        self._fitted: tuple[object, Landscape] | None = None
        self.other_runs: Collection[Run] = ()
        self.spare = math.inf

    @property
    def runs_made(self) -> int:
        return len(self.other_runs) + sum(len(tuner.runs) for tuner in self._tuners)

    def tuner(self, size: int, seed: int) -> RateTuner:
        """A new one, which starts at the rate that is likeliest to be the best."""
        grid, positions = self._series.grid, None
        is_first = not (self._tuners or self._guess)
        if grid and not is_first:
            positions = [grid.nearest(self._landscape().best_rate(size))]
        elif grid:
            positions = list(range(len(grid.given)))
            self._guess = RateGuess(size, _RAISED * statistics.geometric_mean(grid.given))
        begun = [x for x in self._tuners if x.best.reached]
        near = min(begun, key=lambda x: abs(math.log(x.spec.batch_size / size)), default=None)
        spec = self._series.spec(size, seed)
        tuner = RateTuner(self._series, spec, near, positions=positions, guide=self)
        self._tuners.append(tuner)
        # A lone final loss cannot sway the choice of the next rate, so both train at once.
        is_lone = is_first and positions == [0] and isinstance(self._series.objective, FixedData)
        if is_lone and self.spare >= 1:
            self.spare -= 1
            tuner.add(_FURTHEST)
        return tuner

    def next_position(self, tuner: RateTuner, tried: Collection[int]) -> int | None:
        """The candidate that promises most, if that is worth a run."""
        grid = self._series.grid
        assert grid
        near = range(tuner.leader - _FURTHEST, tuner.leader + _FURTHEST + 1)
        positions = [position for position in near if position not in tried]
        least = min((x.examples for x in self._tuners if x.best.reached), default=0)
        # Where the most steps allowed are too few for any size, no rate can help.
        is_hopeless = tuner.best.status == Status.EXHAUSTED and tuner.examples < least
        if is_hopeless or not positions or self.spare < 1:
            return None
        gains = self._landscape().gains(tuner.spec.batch_size, [grid[x] for x in positions])
        if gains.max() < _WORTH_A_RUN * (1 if self.runs_made < MANY_RUNS else 2):
            return None
        self.spare -= 1
        return positions[gains.argmax()]

    def _landscape(self) -> Landscape:
        assert self._guess
        runs = [run for tuner in self._tuners for run in tuner.runs.values()]
        runs += self.other_runs
        # A race asks often, and little changes until its steps have doubled.
        state = [(run.status, int(run.steps).bit_length()) for run in runs]
        if self._fitted is None or self._fitted[0] != state:
            self._fitted = state, Landscape(runs, self._series.objective, self._guess)
        return self._fitted[1]


def tuner_among(others: Sequence[RateTuner], series: Series, size: int, seed: int) -> RateTuner:
    """A new tuner, which starts at the rate that those of `others`' sizes suggest."""
    begun = [x for x in others if x.best.steps and x.best.status != Status.FAILED]
    known = [tuner for tuner in begun if tuner.best.reached] or begun
    if not known:
        return RateTuner(series, series.spec(size, seed))
    known.sort(key=lambda tuner: tuner.spec.batch_size)
    logs, here = np.log2([tuner.spec.batch_size for tuner in known]), math.log2(size)
    beyond = min(here - logs[0], 0) * POWER_BELOW + max(here - logs[-1], 0) * POWER_ABOVE
    start = round(np.interp(here, logs, [tuner.leader for tuner in known]) + beyond)
    near = known[np.abs(logs - here).argmin()]
    return RateTuner(series, series.spec(size, seed), near, start=start)
