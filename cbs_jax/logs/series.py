"""One run's logged values: putting them in order, smoothing them and timing them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.core.run import Floats
from cbs_jax.logs.table import Table

# More seconds than this are a date since 1970.
DATE = 1e8


class LoggedCurve(NamedTuple):
    """The x axis in whatever it counts, the metric, and the time. NaN stands for no value."""

    counts: Floats
    values: Floats
    times: Floats

    def at(self, rows: np.ndarray) -> "LoggedCurve":
        return LoggedCurve(*(column[rows] for column in self))

    def in_order(self, called: str, table: Table) -> "LoggedCurve":
        """One value for each count, without those that a restart discarded."""
        own = self.at(np.isfinite(self.values))
        if is_dated := bool(
            (own.times > DATE).all() and np.ptp(own.times) if own.times.size else 0
        ):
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
        if is_as_written and (conflicts or is_dated):
            table.notes.append(f"{called} was restarted, and what it then logged again is used.")
            return own.at(_is_final(own.counts))
        return ordered.at(is_last)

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

    def seconds_to(self, count: float | None) -> float | None:
        if not count:
            return None
        elapsed = self.times[np.searchsorted(self.counts, count)]
        if elapsed > DATE and count > self.counts[0]:
            # Dates leave out the steps before the first value, so those are given the same pace.
            elapsed = (elapsed - self.times[0]) * count / (count - self.counts[0])
        return float(elapsed) if 0 < elapsed < DATE else None


def _is_final(steps: Floats) -> np.ndarray:
    """For steps in the order of writing: which the run never went back to, or before."""
    return np.asarray(steps < np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1][1:])
