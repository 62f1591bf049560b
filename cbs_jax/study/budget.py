"""Counts the examples that a study's trials use, and holds them to its budget."""

import math

import numpy as np

from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Run, Status
from cbs_jax.engine.timetable import GRID, gradients_within
from cbs_jax.strategy.trials import Trial
from cbs_jax.trainers.protocol import Trainer


class Budget:
    """It counts the examples of steps and of probes, but not those of checks or branches."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._repeated, options = trainer, dict[Trial, int](), trainer.options
        self._total, self._has_probes = options.budget or math.inf, options.statistics
        # For each trial: what it has used, or while it is being trained, what it may use.
        self.spent: dict[Trial, int] = {}
        self.used, self.ran_out, self._trained = 0, False, dict[Trial, int]()

    @property
    def left(self) -> float:
        return self._total - self.used

    def grant(self, trial: Trial, limit: int, run: Run) -> int | None:
        """`limit` moved up to a check, or as far as the budget pays; None if that is no step."""
        spent, most = self.spent.get(trial, 0), run.max_steps
        # What an earlier command has trained is read, whatever the budget is now.
        free = 0 if run.status == Status.FAILED else most if run.status.has_ended else run.steps
        again = self._trainer.examples_to_repeat(run)
        last = int(np.searchsorted(GRID, min(limit, most)))
        # A user's own trainer has checks of its own, which our grid could only delay.
        first = GRID[last] if self._trainer.can_pause else limit
        for steps in (min(int(check), most) for check in (first, *GRID[:last][::-1])):
            extra = self._examples(trial, steps) - spent
            if steps <= free or extra + again <= self.left:
                if extra > 0:
                    self._set(trial, steps)
                # A strategy may ask again for what it has had, and must be answered.
                return steps if extra > 0 or steps == min(first, most) else None
            self.ran_out = True
        return None

    def charge(self, trial: Trial, steps: int, repeated: int = 0) -> None:
        """Sets what a trial has used to that of so many steps, and of its earlier starts."""
        self.used += max(repeated - self._repeated.get(trial, 0), 0)
        self._repeated[trial] = max(repeated, self._repeated.get(trial, 0))
        self._trained[trial] = max(steps, self._trained.get(trial, 0))
        self._set(trial, self._trained[trial])

    def _set(self, trial: Trial, steps: int) -> None:
        examples = self._examples(trial, steps)
        self.used += examples - self.spent.get(trial, 0)
        self.spent[trial] = examples

    def _examples(self, trial: Trial, steps: int) -> int:
        def gradients(steps: int) -> int:
            return steps + (gradients_within(steps) if self._has_probes else 0)

        total = before = 0
        for first, stage in (trial.ramp or Ramp({0: trial.batch_size})).by_step.items():
            if first < steps:
                total += (stage.batch_size - before) * (gradients(steps) - gradients(first))
                before = stage.batch_size
        return total
