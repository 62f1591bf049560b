"""Decides, from the losses that a user's trainer reports, how its run stands."""

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from cbs_jax.analysis.observations import Floats
from cbs_jax.results.run import Run
from cbs_jax.status import Status
from cbs_jax.trainers.external.interface import Failure

# The curve keeps reports that are this share of the steps apart. A final loss may be as far off.
_SPACING = 0.01
# A noisy loss is judged by a line through the reports of this last share of the steps.
_WINDOW, _FEWEST, _MOST = 0.2, 8, 256


class Judge:
    """Follows one run from its start. Without a `target`, it has a fixed budget."""

    def __init__(self, run: Run, target: float | None) -> None:
        self._run, self._target = run, target
        self.status, self.step = Status.RUNNING, 0
        self._kept: list[tuple[int, float]] = []
        self._latest: collections.deque[tuple[int, float]] = collections.deque(maxlen=_MOST)

    def add(self, report: Any, limit: int) -> None:
        """Takes in a step and its loss. The first at or beyond `limit` is kept in the curve."""
        step, loss = _checked(report, self.step)
        if self._target is None and step > (1 + _SPACING) * self._run.max_steps:
            return self.finish()
        if self._latest and step == self.step:
            self._latest.pop()
            self._kept = [x for x in self._kept if x[0] < step]
        self._latest.append((step, loss))
        if not self._kept or step >= (1 + _SPACING) * self._kept[-1][0] or step >= limit:
            self._kept.append((step, loss))
        self.step = step
        if not math.isfinite(loss):
            self.status = Status.DIVERGED
        elif self._target is not None and loss <= self._target and self._trend() <= self._target:
            self.status = Status.REACHED
        elif self._target is not None and step >= self._run.max_steps:
            self.status = Status.EXHAUSTED
        return None

    @property
    def has_final_loss(self) -> bool:
        # A trainer may count its steps from 0.
        is_at_end = self.step + 1 >= (1 - _SPACING) * self._run.max_steps
        return self._target is None and bool(self._latest) and is_at_end

    def finish(self) -> None:
        """The trainer has nothing more to report."""
        if self._target is None and not self.has_final_loss:
            raise Failure(
                f"reported no loss at the end of its budget, but last at step {self.step:,}; make "
                f"it report at its max_steps, which here is {self._run.max_steps:,}"
            )
        if not self._latest:
            raise Failure('reported nothing such as {"step": 10, "loss": 2.3}')
        self.status = Status.COMPLETED if self._target is None else Status.EXHAUSTED

    def record(self) -> Run:
        """The run as it stands."""
        reports = dict([*self._kept, *list(self._latest)[-1:]])
        steps, losses = np.array(list(reports), int), np.array(list(reports.values()), float)
        # A curve whose errors are unknown is smoothed wherever it is read.
        errors = np.full(len(losses), math.nan if _is_noisy(losses) else 0.0)
        return dataclasses.replace(
            self._run,
            status=self.status,
            steps=self.step,
            sfo=self.step * self._run.batch_size,
            final_loss=next((x for x in losses[-1:].tolist() if math.isfinite(x)), None),
            curve={"steps": steps, "value": losses, "error": errors, "batch_loss": losses},
        )

    def _trend(self) -> float:
        """The latest loss without its noise, by which a small batch would arrive too early."""
        steps, losses = np.array(self._latest).T
        count = max(int(np.sum(steps >= (1 - _WINDOW) * self.step)), _FEWEST)
        if not _is_noisy(losses[-count:]):
            return float(losses[-1])
        return float(
            np.polyfit(np.log1p(steps[-count:]) - np.log1p(self.step), losses[-count:], 1)[1]
        )


def _is_noisy(losses: Floats) -> bool:
    return len(losses) >= _FEWEST and bool(np.mean(losses[1:] > losses[:-1]) >= 0.25)


def _checked(report: Any, before: int) -> tuple[int, float]:
    try:
        step, loss = map(float, report)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise Failure(f"gave {report!r:.80}, and not a step and a loss") from None
    if not (step.is_integer() and before <= step < 2**53):
        raise Failure(
            f"reported step {step:g} after {before}, where a step counts all updates so far"
        )
    return int(step), loss
