"""One run's logged values: their order, their NaNs, their times, and a restart's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.core.run import Floats, Run
from cbs_jax.logs import names
from cbs_jax.logs.judging import Judge
from cbs_jax.logs.table import Table

# More seconds than this are a date since 1970.
DATE = 1e8
# A fall to this share of the last loss is shown to the judge, with so many values before it.
_SUSPECT, _RECENT = 1e-3, 8
_FALSE_ZERO = (
    "A jump to about 0 is taken for NaN. If it is real, add 1 to the losses and the target."
)


class LoggedCurve(NamedTuple):
    """The x axis in whatever it counts, the metric, and the time.

    Until it is `in_order`, NaN stands for no value, and infinity for a NaN that was logged.

    Attributes:
        furthest: The last count of any of the run's metrics.
        diverged: Whether it ends in NaN, or in what a tool logs for that.
    """

    counts: Floats
    values: Floats
    times: Floats
    furthest: float = 0
    diverged: bool = False

    def at(self, rows: np.ndarray) -> "LoggedCurve":
        return self._replace(
            counts=self.counts[rows], values=self.values[rows], times=self.times[rows]
        )

    def without_fillers(self, metric: str) -> "LoggedCurve":
        """Loops write -1 where they have no loss, and 0 between evaluations. Both are like NaN."""
        values, is_filler = self.values, self.values == -1
        if not names.is_loss(metric) or (values[~is_filler] < 0).any():
            return self
        last = np.flatnonzero((values > 0) & np.isfinite(values)).max(initial=0)
        if names.having([metric], "held-out loss") and (values[:last] == 0).any():
            is_filler |= values == 0
        return self._replace(values=np.where(is_filler, np.inf, values))

    def in_order(self, called: str, table: Table, *, is_loss: bool) -> "LoggedCurve":
        """A finite value for each count, without those that a restart discarded."""
        own = self.at(np.isfinite(self.values))._ordered(called, table)
        lost = self.counts[np.isinf(self.values)]
        if is_loss and (is_false := _stand_for_nan(own.values)).any():
            own, lost = own.at(~is_false), np.append(lost, own.counts[is_false])
            table.notes.append(_FALSE_ZERO)
        if not lost.size:
            return own
        # It may go on after a skipped update, and some write NaN between their evaluations.
        places = np.searchsorted(own.counts, np.setdiff1d(lost, own.counts))
        *earlier, last = np.bincount(places, minlength=own.counts.size + 1)
        return own._replace(diverged=last > max(earlier[own.counts.size > 2 :], default=0))

    def _ordered(self, called: str, table: Table) -> "LoggedCurve":
        own = self
        is_dated = bool(own.times.size and (own.times > DATE).all() and np.ptp(own.times))
        if is_dated:
            own = own.at(np.argsort(own.times, kind="stable"))
        if (np.diff(own.counts) > 0).all():
            return own
        ordered = own.at(np.argsort(own.counts, kind="stable"))
        is_last = np.diff(ordered.counts, append=np.inf) != 0
        conflicts = np.count_nonzero(~is_last[:-1] & (np.diff(ordered.values) != 0))
        # A restart goes back, where two metrics under one name stand side by side.
        twins = np.count_nonzero((np.diff(own.counts) == 0) & (np.diff(own.values) != 0))
        if conflicts and (not is_last[0] or conflicts > is_last.sum() / 2 or twins > 2):
            raise table.error(
                f"{called} has several values at step {ordered.counts[~is_last][0]:g}; tell its "
                "runs or splits apart with --run-column or --by, or give steps that count on from "
                "epoch to epoch with --steps-column"
            )
        is_as_written = np.count_nonzero(np.diff(own.counts) < 0) <= max(own.counts.size / 10, 1)
        if not (is_as_written and (conflicts or is_dated)):
            return ordered.at(is_last)
        table.notes.append(f"{called} was restarted, and what it then logged again is used.")
        least_later = np.minimum.accumulate(np.append(own.counts, np.inf)[::-1])[::-1][1:]
        return own.at(own.counts < least_later)

    def first_at(self, level: float, rising: bool) -> float:
        """The first count at which it is at that level or beyond, or NaN."""
        reached = self.counts[self.values >= level if rising else self.values <= level]
        return float(reached[0]) if reached.size else math.nan

    def after(self, earlier: "LoggedCurve", start: float) -> "LoggedCurve":
        """Joined to the curve that it resumed at `start`. The wait between them is unknown."""
        kept = earlier.at(earlier.counts < start)
        return self._replace(
            counts=np.append(kept.counts, self.counts),
            values=np.append(kept.values, self.values),
            times=np.append(kept.times, np.full(self.times.size, np.nan)),
        )

    def smoothed(self, amount: float) -> Floats:
        """Below 1, `amount` is an exponential average's weight, and from 1 a window's width."""
        if amount < 1:
            return np.asarray(pd.Series(self.values).ewm(alpha=1 - amount).mean())
        # The window narrows at the ends, so that it stays centred and does not lag.
        index = np.arange(self.values.size)
        reach = np.minimum(min(int(amount) // 2, index.size), np.minimum(index, index[::-1]))
        totals = np.append(0, np.cumsum(self.values))
        means = (totals[index + reach + 1] - totals[index - reach]) / (2 * reach + 1)
        return np.where(reach > 0, means, self.values)

    def seconds_to(self, count: float) -> float | None:
        if not count:
            return None
        elapsed = np.interp(count, self.counts, self.times)
        if elapsed > DATE and count > self.counts[0]:
            # Dates leave out the steps before the first value, so those are given the same pace.
            elapsed = (elapsed - self.times[0]) * count / (count - self.counts[0])
        return float(elapsed) if 0 < elapsed < DATE else None


def judged(steps: Sequence[int], losses: Floats, target: float | None) -> Run:
    """What a driven study would make of these losses."""
    judge = Judge(Run(batch_size=1, max_steps=steps[-1]), target)
    for report in zip(steps, losses.tolist(), strict=True):
        if not judge.status.has_ended:
            judge.add(report)
    return judge.record()


def starts_late(steps: Floats) -> bool:
    """Whether a log begins on the way, as that of a resumed run does."""
    return steps.size > 1 and bool(steps[0] > 1.5 * gap_in(steps))


def gap_in(steps: Floats) -> float:
    """The updates between a log's first entries."""
    return float(np.diff(steps[:4]).max(initial=0))


def _stand_for_nan(losses: Floats) -> np.ndarray:
    """Which are the 0, or almost 0, that some tools log for NaN, and not the end of a descent."""
    before = np.append(math.inf, losses)[:-1]
    suspects = np.flatnonzero((losses == 0) | (np.abs(losses) < _SUSPECT * before))
    for place in (x for x in suspects[:_RECENT].tolist() if x or losses[0] == 0):
        shown = np.unique([0, *range(max(place - _RECENT, 0), min(place + 2, losses.size))])
        if judged((shown + 1).tolist(), losses[shown], None).diverged:
            level = _SUSPECT * before[place] if place else 0
            is_false = (np.arange(losses.size) >= place) & (np.abs(losses) <= level)
            # Trainer logs means, so the one in which NaN began is too low by its share of zeros.
            if place > 1 and losses[place] == 0 and losses[place - 1] < losses[place - 2]:
                is_false[place - 1] = True
            return np.asarray(is_false)
    return np.full(losses.size, False)
