"""An estimate: a pilot, then a few branches of it, or tuned runs, at other sizes."""

import contextlib
import json
import math
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from cbs_jax.analysis.forecast import Branch, BranchForecast, Pilot
from cbs_jax.analysis.pilots import predict, predict_for_loop, read_pilot
from cbs_jax.core.answer import NoAnswer, Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import Target
from cbs_jax.core.options import Options
from cbs_jax.core.run import Fork, Run, Status
from cbs_jax.core.statistics import Statistics
from cbs_jax.core.sweep import Sweep
from cbs_jax.engine.timetable import GRID
from cbs_jax.errors import InputError, option
from cbs_jax.report.result import Result
from cbs_jax.store.folder import write_atomically
from cbs_jax.study.driver import Driver
from cbs_jax.study.kind import Demands, Study
from cbs_jax.study.requests import RELEASE, Strategy, ask, middle, together
from cbs_jax.study.spending import branch_examples
from cbs_jax.study.tuning import RateTuner, tuner_among

MAX_BRANCHES = 3
# No branch starts that could take the branches past this share of a scan's predicted examples.
MOST_SHARE = 0.3
# A tuned pilot is compared with a size so many times as large. Between these ratios of their N,
# the knee of the curve lies between the two.
TUNED_STRIDE, FLAT, STEEP = 16, 1.4, 8.0
# The evaluations at which a pilot pauses, so that its state can be kept for a branch.
MARKS = GRID[np.searchsorted(GRID, 2 ** np.arange(1, 31))]


class PilotStudy(Study):
    kind = "estimate"
    analyse = staticmethod(predict)
    only_predicts = True

    def __init__(self, options: Options) -> None:
        self._sizes = options.batch_sizes
        super().__init__(options)
        self._pilot_batch = options.pilot_batch or middle(self._sizes)
        trained = tuple(sorted({*self._sizes, self._pilot_batch}))
        self.options = msgspec.structs.replace(options, batch_sizes=trained)
        self._branches: list[Branch] = []

    def check(self) -> None:
        options = self.options
        if options.target is None:
            raise InputError(
                "a pilot predicts the steps to a target, and cannot tell the final loss of an "
                "annealed run at another size; for a fixed budget, use search"
            )
        if options.hyper_scaling != "none":
            raise InputError("a pilot cannot tell what other settings would do; use search")
        if options.lr_scaling in ("linear", "sqrt"):
            raise InputError("a pilot cannot tell where a scaled rate turns unstable; use search")
        if not options.statistics:
            raise InputError("estimate reads its pilot's statistics; keep them on")
        if options.seeds[1:]:
            raise InputError(
                f"a pilot has one seed; drop {option('seeds')}, or give a list of just one"
            )
        super().check()

    def demands(self) -> Demands:
        return Demands(forks=self.options.lr_scaling != "tuned")

    def record(self) -> dict[str, Any]:
        return super().record() | {
            "batch_sizes": list(self._sizes),
            "pilot_batch": self._pilot_batch,
        }

    def strategy(self, driver: Driver) -> Strategy[None]:
        if held := [x.name for x in driver.trainer.optimizers if x.holds_rate]:
            raise InputError(f"the rate of {held[0]!r} cannot be tuned; estimate for it apart")
        if accumulating := [run.label for run in driver.trainer.runs if run.accumulation]:
            raise InputError(
                f"{accumulating[0]} accumulates gradients, which a forecast does not allow for; "
                "estimate for the optimizer inside it, or use search"
            )
        (seed,) = self.options.seeds
        pilots = [RateTuner(x, x.spec(self._pilot_batch, seed)) for x in driver.series]
        if self.options.lr_scaling == "tuned":
            return together([_with_other_sizes(pilot, self._sizes) for pilot in pilots])
        return self._with_branches(pilots, driver)

    @staticmethod
    def save(result: Result) -> None:
        assert result.folder
        write_atomically(result.folder / "prediction.json", json.dumps(result.to_dict(), indent=1))

    def _with_branches(self, pilots: Sequence[RateTuner], driver: Driver) -> Strategy[None]:
        """Trains all the pilots, and then the branches of each while the budget lasts."""
        yield from together([_pausing_at_marks(pilot) for pilot in pilots])
        for tuner in (tuner for tuner in pilots if tuner.best.reached):
            if pilot := _to_branch_from(tuner, driver):
                yield from self._branch_out(tuner, pilot, driver.spending.left)
            yield {tuner.spec: RELEASE}

    def _branch_out(self, tuner: RateTuner, pilot: Pilot, examples_left: float) -> Strategy[None]:
        branches: list[Branch] = []
        while len(branches) < MAX_BRANCHES:
            forecast = BranchForecast(pilot, branches)
            size = forecast.next_branch(self._sizes, self.options.overhead)
            if size is None:
                return
            latest, end = pilot.window(size)
            start = int(MARKS[np.searchsorted(MARKS, latest, "right") - 1])
            speed = float(pilot.speed(size))
            limit = int(GRID[np.searchsorted(GRID, start + math.ceil((end - start) / speed))])
            longest = Branch(size, start, limit - start, False)
            if branch_examples([*branches, longest]) > MOST_SHARE * forecast.scan_cost(self._sizes):
                return
            if branch_examples([*self._branches, longest]) > examples_left:
                return
            spec = tuner.spec._replace(batch_size=size, fork=Fork(pilot.batch_size, start, speed))
            run = (yield from ask({spec: limit}))[spec]
            branches.append(Branch(size, start, int(run.steps) - start, run.reached))
            self._branches.append(branches[-1])


def _to_branch_from(tuner: RateTuner, driver: Driver) -> Pilot | None:
    run, target = tuner.best, tuner.series.objective
    assert isinstance(target, Target)
    # A branch would anneal over another number of steps, and so tell nothing.
    anneals = run.optimizer_name in driver.store.settings["annealed"]
    if driver.trainer.can_branch(run) and not anneals:
        with contextlib.suppress(NoAnswer):
            return read_pilot(run, target)
    return None


def _pausing_at_marks(pilot: RateTuner) -> Strategy[None]:
    for mark in MARKS:
        if not pilot.ended:
            yield from pilot.advance(int(mark))


def _with_other_sizes(pilot: RateTuner, sizes: Sequence[int]) -> Strategy[None]:
    """A tuned pilot has no one run to branch from, so one or two more sizes are tuned."""
    tuned, first = [pilot], pilot.spec.batch_size

    def tune(wanted: float) -> Strategy[float]:
        """Returns the N of the size nearest to that one, over the pilot's."""
        size = min(sizes, key=lambda size: abs(math.log(size / wanted)))
        if size in (tuner.spec.batch_size for tuner in tuned):
            return math.inf
        tuned.append(tuner_among(tuned, pilot.series, size, pilot.spec.seed))
        yield from tuned[-1].advance(1.2 * STEEP * pilot.examples / size)
        return tuned[-1].examples / pilot.examples if tuned[-1].best.reached else math.inf

    yield from pilot.advance()
    if not pilot.best.reached:
        return
    ratio = yield from tune(first * TUNED_STRIDE)
    second = tuned[-1]
    if ratio < FLAT:
        yield from tune(4 * second.spec.batch_size)
    elif second.ended and not second.best.reached:
        # It ran out of epochs or diverged, which tells little of its N.
        yield from tune(first * TUNED_STRIDE**0.5)
    elif ratio > STEEP * min(second.spec.batch_size / first / TUNED_STRIDE, 1):
        yield from tune(first / TUNED_STRIDE)


def of_a_loop(
    statistics: Statistics, losses: Any, sizes: Sequence[int], question: Question
) -> Result:
    """The prediction from a user's own loop. `losses` has the mini-batch loss of each step."""
    curve = {}
    if losses is not None:
        steps = statistics.steps + statistics.skipped
        try:
            values = np.asarray(losses, float)
        except (TypeError, ValueError):
            raise InputError("losses must be numbers, one for each step") from None
        if values.shape != (steps,):
            raise InputError(
                f"losses must hold one value for each of {steps} steps, not {values.shape}"
            )
        curve = {"steps": np.arange(1.0, steps + 1), "value": values, "batch_loss": values}
    run = Run(
        optimizer=statistics.rule or "your loop",
        learning_rate=statistics.learning_rate,
        batch_size=statistics.batch_size or 1,
        status=Status.REACHED,
        steps=statistics.steps,
        sfo=statistics.steps * (statistics.batch_size or 0),
        curve=curve,
        statistics=statistics,
    )
    sweep = Sweep(
        Target(metric="loss that the loop has now"), [run], run.optimizer, rate_is_held=True
    )
    study = {"batch_sizes": sizes, "asked": {run.run_id: run.sfo}, "examples_checked": 0}
    return Result(
        Evidence([run], {"study": study}, given_sweeps=[sweep]), question, predict_for_loop
    )


STUDY = PilotStudy
