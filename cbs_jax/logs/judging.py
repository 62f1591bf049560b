"""Decides, from the losses that a user's trainer reports, how its run stands.

A noisy loss is judged by its trend: a line in log steps through its latest reports.
"""

import bisect
import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.logs.reports import Failure, Report, checked

# The curve keeps reports that are this share of the steps apart. A final loss may be as far off.
_SPACING = 0.01
# A noisy final loss is read from this last share of the run.
_FINAL_SHARE = 0.1
# That a noisy run has reached the target is confirmed over this last share of it.
_LONG_SHARE = 0.7
# A fall of this many times the recent ones may be a glitch, and the next report has to confirm it.
_SUDDEN = 6
_RECENT = 8
# A loss may fall to exactly 0 from below this share of its first value.
_NEAR_ZERO = 0.05
# A sudden fall to below this share of the last loss is a collapse, and no training.
_COLLAPSE = 1e-3
# A trainer may round its budget down to this share, as to whole epochs.
_SHORT = 0.9

# The last shares of the steps that a line may span. A longer one averages more noise away, and a
# shorter one follows a bend.
_SHARES = 0.2, 0.4, 0.6, 0.8
# The error, in log steps, at which a line is long enough.
_PRECISION = 0.03
_FEWEST = 8
_MOST_SHARED = 0.99
# The chance, at one look, that noise alone passes for reaching the target.
_FALSE_ALARM = 0.005


class LossLine(NamedTuple):
    """A line from `first_step` to `step`, where it has that `loss` and `error`."""

    first_step: int
    step: int
    loss: float
    slope: float
    error: float
    degrees: int

    def step_reached(self, target: float, *, needs_proof: bool) -> int | None:
        """The step at which it met the target, if it has. For proof, it must be clearly past it."""
        margin = special.stdtrit(self.degrees, 1 - _FALSE_ALARM) * self.error if needs_proof else 0
        if self.loss + margin > target:
            return None
        back = (target - self.loss) / self.slope if self.slope < 0 else -math.inf
        return max(math.ceil((1 + self.step) * math.exp(back) - 1), self.first_step, 1)


class Judge:
    """Follows one run from its start. Without a `target`, it has a fixed budget.

    Attributes:
        step: The latest that was reported.
        report: The one of that step.
    """

    def __init__(self, run: Run, target: float | None) -> None:
        self._run = run
        self._target = target
        self.status = Status.RUNNING
        self.step = 0
        self.report = Report(0, math.nan)
        self._steps: list[int] = []
        self._losses: list[float] = []
        self._kept: list[int] = []  # The places of the curve's reports.
        self._is_restated = False
        # The step at which the target was met, which later reports may have had to confirm.
        self._reached_at: int | None = None
        self._claimed: int | None = None  # Where a noisy loss's trend met it.
        self._next_look = 0.0

    def add(self, given: object, limit: float = math.inf) -> None:
        """Takes in a report. The first at or beyond the step `limit` is kept in the curve."""
        report = checked(given)
        step, loss = report.step, report.loss
        if report.global_batch_size not in (None, self._run.batch_size):
            raise Failure(
                f"took {report.global_batch_size:,} examples for an update, and not "
                f"{self._run.batch_size:,}; divide the batch size by your devices and "
                "accumulation, as {batch_size/4} does in a command"
            )
        if step == loss == 0:  # A meter that has seen nothing yet.
            return None
        if self._steps and step <= self.step:
            return self._take_again(step, loss)
        if self._target is None and step > (1 + _SPACING) * self._run.max_steps:
            return self.finish()
        last_kept = self._steps[self._kept[-1]] if self._kept else -1
        if step >= (1 + _SPACING) * last_kept or step >= limit:
            self._kept.append(len(self._steps))
        self._steps.append(step)
        self._losses.append(loss)
        self.step, self.report = step, report
        if self._has_diverged():
            self.status = Status.DIVERGED
        elif self._target is not None:
            is_last = step >= self._run.max_steps
            self._look(self._target, is_last=is_last)
        return None

    @property
    def has_final_loss(self) -> bool:
        # A trainer may count its steps from 0.
        is_at_end = self.step + 1 >= (1 - _SPACING) * self._run.max_steps
        return self._target is None and bool(self._steps) and is_at_end

    @property
    def has_evaluated_the_end(self) -> bool:
        """Whether its result stands, even if the trainer then crashes as it shuts down."""
        is_at_end = self._target is None and self.step >= self._run.max_steps
        return is_at_end and bool(self.report.held_out)

    def finish(self) -> None:
        """The trainer has nothing more to report."""
        if self._target is None and not self.has_final_loss:
            raise Failure(
                f"reported no loss at the end of its budget, but last at step {self.step:,}; make "
                f"it report at its max_steps, which here is {self._run.max_steps:,}"
            )
        if not self._steps:
            raise Failure('reported nothing such as {"step": 10, "loss": 2.3}')
        if self._target is None:
            self.status = Status.COMPLETED
        else:
            self._look(self._target, is_last=True)

    def record(self) -> Run:
        """The run as it stands."""
        places = sorted({*self._kept, len(self._steps) - 1} - {-1})
        if self._reached_at is not None and self._claimed is None:
            # The curve ends with the report that met the target, without those that confirmed it.
            last = self._steps.index(self._reached_at)
            places = [*(place for place in places if place < last), last]
        steps = np.array([self._steps[place] for place in places], int)
        losses = np.array([self._losses[place] for place in places], float)
        # A curve whose errors are unknown is smoothed wherever it is read.
        errors = np.full(len(losses), math.nan if is_noisy(losses) else 0.0)
        counted = self._reached_at or self.step
        size, pace = self._run.batch_size, self.report.seconds_per_step
        return dataclasses.replace(
            self._run,
            status=self.status,
            steps=counted,
            sfo=counted * size,
            examples_repeated=self._run.examples_repeated + (self.step - counted) * size,
            final_loss=self._final_loss(),
            seconds=pace and pace * counted,
            devices=self.report.devices,
            microbatch_size=self.report.microbatch_size,
            parameters=self.report.parameters,
            tokens_per_example=self.report.tokens_per_example,
            schedule_end=self._frozen_from(),
            curve={"steps": steps, "value": losses, "error": errors, "batch_loss": losses},
        )

    def _take_again(self, step: int, loss: float) -> None:
        """Every rank may print the same loss, and a last evaluation may replace the final one."""
        place = bisect.bisect_left(self._steps, step)
        is_known = self._steps[place] == step
        if is_known and math.isclose(loss, self._losses[place], rel_tol=1e-6):
            return
        if step == self.step and self.has_final_loss and not self._is_restated:
            self._losses[-1] = loss
            self._is_restated = True
            self.status = Status.DIVERGED if self._has_diverged() else self.status
        elif step == self.step:
            raise Failure(
                f"reported several losses for step {step}, as when each rank prints its own; "
                "print one line for a step, from rank 0, with the mean loss of all ranks"
            )
        else:
            raise Failure(
                f"reported step {step} after {self.step}, where a step counts all updates so far, "
                "and only one rank prints it"
            )

    def _has_diverged(self) -> bool:
        """Some trainers print 0 for NaN. So that counts only if the loss was about to get there."""
        loss = self._losses[-1]
        if loss != 0:
            return not math.isfinite(loss) or self._has_collapsed()
        first = abs(self._losses[0])
        recent = np.abs(self._losses[-_RECENT:-1])
        if len(recent) < 2 or recent[-1] >= first:
            return True
        low = recent[recent <= _NEAR_ZERO * first]
        is_near = recent[-1] <= 2 * np.max(low[:-1] - low[1:], initial=0)
        return not (is_near or self._target == 0)

    def _has_collapsed(self) -> bool:
        """Whether a moving loss has jumped to almost 0 or below, and stayed there."""
        before = np.array(self._losses[-_RECENT:-2])
        after = max(self._losses[-2:])
        if len(before) < 3 or before.min() <= 0 or after > _COLLAPSE * before.min():
            return False
        # A loss that converges fast falls by a large factor each time.
        factor = before.min() / self._losses[-2] if self._losses[-2] > 0 else math.inf
        is_steep = math.log(factor) > _SUDDEN * np.abs(np.diff(np.log(before))).max()
        change = np.abs(np.diff(before))[-2:].max()
        return bool(is_steep and 0 < _SUDDEN * change < before[-1] - self._losses[-2])

    def _look(self, target: float, *, is_last: bool) -> None:
        """Sets the status, if the run has met the target or this is its last report."""
        if self._losses[-1] <= target or is_last:
            self._reached_at = self._step_reached(target, is_last)
        if self._reached_at is not None:
            self.status = Status.REACHED
        elif is_last:
            self.status = Status.EXHAUSTED

    def _step_reached(self, target: float, is_last: bool) -> int | None:
        """Noise dips to the target early, and most of all in small batches. Its trend does not."""
        # A smoothed loss can fall steadily for a while, so a longer stretch is looked at too.
        if any(is_noisy(np.array(self._losses[-count * _RECENT :])) for count in (4, 32)):
            if self.step < self._next_look and not is_last:
                return None
            self._next_look = (1 + _SPACING) * self.step
            return self._step_reached_by_trend(target, is_last)
        self._claimed = None
        if self._losses[-1] > target:
            return None
        # A moving average that starts from 0 first has to catch up with the loss.
        is_rising = self._steps[0] <= 1 and bool(np.all(np.diff(self._losses) > 0))
        if is_rising and not is_last:
            return None
        above = (
            place for place in reversed(range(len(self._losses))) if self._losses[place] > target
        )
        first_below = self._steps[next(above, -1) + 1]
        if first_below < self.step:
            return first_below
        changes = np.abs(np.diff(self._losses[-_RECENT:]))
        # A few reports cannot show whether the loss is noisy.
        is_uncertain = len(changes) <= 3 or changes[-1] > _SUDDEN * changes[:-1].max()
        return None if is_uncertain and not is_last else self.step

    def _step_reached_by_trend(self, target: float, is_last: bool) -> int | None:
        """A short line says when. A long one has to agree, since heavy noise can fool the short."""
        short, long = self._trend(), self._trend(_LONG_SHARE)
        if short.loss > target:
            self._claimed = None
        self._claimed = self._claimed or short.step_reached(target, needs_proof=not is_last)
        is_confirmed = len(self._steps) >= _RECENT and long.loss + long.error <= target
        return self._claimed if is_last or is_confirmed else None

    def _trend(self, share: float | None = None) -> LossLine:
        return trend_of(np.array(self._steps), np.array(self._losses), share)

    def _final_loss(self) -> float | None:
        if not self._losses or self.status == Status.DIVERGED:
            return None
        recent = np.array(self._losses[-4 * _RECENT :])
        # However it wavered on the way, an evaluation at the end is that of the final weights.
        is_exact = self._is_restated or self.report.held_out
        if self.status == Status.COMPLETED and is_noisy(recent) and not is_exact:
            return self._trend(_FINAL_SHARE).loss
        return self._losses[-1]

    def _frozen_from(self) -> int | None:
        """The step from which a loss that had been falling has not changed in any digit."""
        if self.status not in (Status.EXHAUSTED, Status.COMPLETED):
            return None
        losses = np.array(self._losses)
        first = int(np.flatnonzero(losses != losses[-1]).max(initial=-1)) + 1
        has_fallen = first > 1 and losses[-1] < np.median(losses[:first])
        return self._steps[first] if has_fallen and len(losses) - first > _RECENT / 2 else None


def is_cut_short(run: Run, others: Iterable[Run], is_told_budget: bool) -> bool:
    """Whether a run that ended by itself did so well before its budget, or the trainer's own.

    A trainer's own budget is in steps or in epochs, so no other run goes further in both.
    """
    last_gap = np.diff(run.curve["steps"], prepend=0)[-1]
    next_report = (run.steps + last_gap) / _SHORT
    if next_report >= run.max_steps:
        return False
    return is_told_budget or any(
        other.steps > next_report and other.sfo > next_report * run.batch_size
        for other in others
        if other.optimizer_name == run.optimizer_name
    )


def is_noisy(losses: Floats) -> bool:
    """Whether a quarter of them rose."""
    return len(losses) > 3 and bool(np.mean(losses[1:] > losses[:-1]) >= 0.25)


def trend_of(steps: np.ndarray, losses: Floats, share: float | None = None) -> LossLine:
    """Over that last `share` of the steps, or else over as few as place it well."""
    for each in [share] if share else _SHARES:
        count = max(int(np.sum(steps >= (1 - each) * steps[-1])), _FEWEST)
        trend = _line(steps[-count:], losses[-count:])
        if trend.error <= -trend.slope * _PRECISION:
            break
    return trend


def _line(steps: np.ndarray, losses: Floats) -> LossLine:
    x = np.log1p(steps) - np.log1p(steps[-1])
    centred = x - x.mean()
    degrees = len(x) - 2
    slope = float(centred @ losses / (centred @ centred))
    last = float(losses.mean() - slope * x.mean())
    residuals = losses - last - slope * x
    # Neighbours in a smoothed loss share their noise, and so count as fewer reports. The added
    # term restores what fitting a line takes out of their correlation.
    correlation = residuals[1:] @ residuals[:-1] / (residuals @ residuals or 1)
    shared = np.clip(correlation + (2 + 4 * correlation) / len(x), 0, _MOST_SHARED)
    variance = residuals @ residuals / degrees * (1 + shared) / (1 - shared)
    error = math.sqrt(variance * (1 / len(x) + x.mean() ** 2 / (centred @ centred)))
    return LossLine(int(steps[0]), int(steps[-1]), last, slope, error, degrees)
