"""Counts the examples that a study's runs use, and holds them to its budget."""

import math
from collections.abc import Iterable

import numpy as np

from cbs_jax.analysis.forecast import Branch
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Run, RunSpec, Status
from cbs_jax.engine.timetable import GRID, gradients_within
from cbs_jax.trainers.protocol import Trainer


class Spending:
    """It counts the examples of steps and noise samples, but not of evaluations or branches."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._total = trainer.options.budget or math.inf
        self._samples_noise = trainer.options.statistics
        self._trained: dict[RunSpec, int] = {}
        self._repeated: dict[RunSpec, int] = {}
        # For each run: what it has used, or while it is being trained, what it may use.
        self.spent: dict[RunSpec, int] = {}
        self.used, self.ran_out = 0, False

    @property
    def left(self) -> float:
        return self._total - self.used

    def total_of(self, spec: RunSpec) -> int:
        """What a run has used, with its earlier starts."""
        return self.spent[spec] + self._repeated.get(spec, 0)

    def grant(self, spec: RunSpec, limit: int, run: Run) -> int | None:
        """`limit` moved up to an evaluation, or as far as the budget pays; None for no step."""
        spent, most = self.spent.get(spec, 0), run.max_steps
        # What an earlier command has trained is read, whatever the budget is now.
        free = 0 if run.status == Status.FAILED else most if run.status.has_ended else run.steps
        again = self._trainer.examples_to_repeat(run)
        last = int(np.searchsorted(GRID, min(limit, most)))
        # A user's own trainer has evaluations of its own, which our grid could only delay.
        first = GRID[last] if self._trainer.can_pause else limit
        for steps in (min(int(evaluation), most) for evaluation in (first, *GRID[:last][::-1])):
            extra = self._examples(spec, steps) - spent
            if steps <= free or extra + again <= self.left:
                if extra > 0:
                    self._set(spec, steps)
                # A strategy may ask again for what it has had, and must be answered.
                return steps if extra > 0 or steps == min(first, most) else None
            self.ran_out = True
        return None

    def charge(self, spec: RunSpec, steps: int, repeated: int = 0) -> None:
        """Sets what a run has used to that of so many steps, and of its earlier starts."""
        self.used += max(repeated - self._repeated.get(spec, 0), 0)
        self._repeated[spec] = max(repeated, self._repeated.get(spec, 0))
        self._trained[spec] = max(steps, self._trained.get(spec, 0))
        self._set(spec, self._trained[spec])

    def _set(self, spec: RunSpec, steps: int) -> None:
        examples = self._examples(spec, steps)
        self.used += examples - self.spent.get(spec, 0)
        self.spent[spec] = examples

    def _examples(self, spec: RunSpec, steps: int) -> int:
        def gradients(steps: int) -> int:
            return steps + (gradients_within(steps) if self._samples_noise else 0)

        total = before = 0
        for first, stage in (spec.ramp or Ramp({0: spec.batch_size})).by_step.items():
            if first < steps:
                total += (stage.batch_size - before) * (gradients(steps) - gradients(first))
                before = stage.batch_size
        return total


def branch_examples(branches: Iterable[Branch]) -> int:
    """The examples that the steps and noise samples of some branches take."""
    return sum(
        size * (steps + gradients_within(start + steps) - gradients_within(start))
        for size, start, steps, _ in branches
    )
