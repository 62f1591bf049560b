"""Fits the law without the largest scale, and compares what it predicts there with the runs."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.analysis.laws.law import Law
from cbs_jax.analysis.laws.rates import RateLaw
from cbs_jax.analysis.laws.span import DISTINCT
from cbs_jax.analysis.laws.sweeps import ScaledSweep
from cbs_jax.analysis.laws.trend import Normal
from cbs_jax.core.curves import CONFIDENCE, Estimate
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import Scale

# How many standard deviations an interval reaches either way.
REACH = float(special.ndtri((1 + CONFIDENCE) / 2))
_ROOM = 4


class HeldOutAnswer(NamedTuple):
    """A prediction beside what a held-out sweep shows. `variance` is that of the log error."""

    predicted: float
    measured: float
    variance: float

    @property
    def error(self) -> float:
        """The prediction over the measurement."""
        return self.predicted / self.measured


@dataclasses.dataclass(frozen=True)
class HeldOut:
    """One sweep that the law did not see.

    Attributes:
        distance: The log of the factor by which it lies beyond the others.
        answers: Those that both the law and the sweep give, by name.
        regret: For final losses, the share by which the loss at the predicted `b_star` exceeds the
            least. For steps, the share by which the examples at the predicted `recommended` exceed
            what the overhead allows. None if the sweep has no sizes around that prediction.
    """

    scale: Scale
    distance: float
    answers: dict[str, HeldOutAnswer]
    regret: float | None


@dataclasses.dataclass(frozen=True)
class Backtest:
    """How the law did on the largest scale. Without `has_trend`, it saw at most one other."""

    sweeps: tuple[HeldOut, ...]
    has_trend: bool

    @property
    def regret(self) -> float | None:
        """The mean regret of the sweeps that have one."""
        known = [sweep.regret for sweep in self.sweeps if sweep.regret is not None]
        return statistics.fmean(known) if known else None

    def error(self, name: str) -> float | None:
        """The factor by which an answer was off, either way, as a geometric mean."""
        logs = [abs(math.log(x.answers[name].error)) for x in self.sweeps if name in x.answers]
        return math.exp(statistics.fmean(logs)) if logs else None

    def drift(self, name: str) -> float:
        """The variance of an exponent's change that shows where it missed its interval."""
        if not self.has_trend:  # It has tested only the prior, which the law itself allows for.
            return 0.0
        unexplained = [
            (math.log(own.error) ** 2 - REACH**2 * own.variance) / max(sweep.distance, 0.7) ** 2
            for sweep in self.sweeps
            if (own := sweep.answers.get(name))
        ]
        return max(statistics.fmean(unexplained or [0]), 0)


def backtest(law: Law, names: Sequence[str], rates: RateLaw | None) -> Backtest:
    """Holds out the largest budgets, or the largest model if that leaves more of a trend."""
    points = law.span.points
    if law.span.is_one_scale:
        return Backtest((), has_trend=False)

    def largest(axis: int) -> np.ndarray:
        return np.asarray(points[:, axis] > points[:, axis].max() - math.log(DISTINCT))

    def trend(axis: int) -> tuple[bool, bool]:
        left = points[~largest(axis), axis]
        return bool(left.size), bool(left.size and np.ptp(left) >= math.log(DISTINCT))

    axis = max((1, 0), key=trend)
    held_out, seen = (
        [sweep for sweep, x in zip(law.sweeps, largest(axis), strict=True) if x == is_held]
        for is_held in (True, False)
    )
    smaller = Law(seen)
    names = [name for name in names if name == "b_star" or smaller.prices_data]
    has_rates = rates and rates.is_tuned and any(x.is_tuned for own in seen for x in own.measured)
    rates = RateLaw(seen) if has_rates else None
    return Backtest(tuple(_compare(smaller, rates, x, names) for x in held_out), trend(axis)[1])


def regret(sweep: ScaledSweep, size: float) -> float | None:
    """The regret that `HeldOut` defines, with the measured sizes joined by lines in log b."""
    sizes, values = np.transpose([(cell.batch_size, cell.value) for cell in sweep.measured])
    if not sizes[0] / 1.1 <= size <= 1.1 * sizes[-1]:
        return None
    excess = float(np.interp(math.log(size), np.log(sizes), values) - values.min())
    if sweep.has_final_losses:
        return excess / values.min() if values.min() > 0 else None
    return max(math.exp(excess) / (1 + sweep.question.overhead) - 1, 0)


def _compare(law: Law, rates: RateLaw | None, sweep: ScaledSweep, names: Sequence[str]) -> HeldOut:
    point = law.span.point(sweep.scale)
    predicted = {name: law.log_size(name, point) for name in names}
    measured = {name: sweep.answer.estimates[name] for name in names}
    answers = {
        name: _beside(predicted[name], x.value, _variance(x))
        for name, x in measured.items()
        if x.value and not x.edge
    }
    # A sweep that starts near its limit has not seen the least cost, and so overstates the limit.
    first, limit = sweep.measured[0], answers.get("recommended")
    is_cheapest = first.value == min(cell.value for cell in sweep.measured)
    if limit and is_cheapest and limit.measured < _ROOM * first.batch_size:
        del answers["recommended"]
    if rates:
        answers |= _compare_rate(rates, sweep, point)
    judged = predicted.get("b_star" if sweep.has_final_losses else "recommended")
    lost = regret(sweep, math.exp(judged.mean)) if judged else None
    return HeldOut(sweep.scale, law.span.distance(sweep.scale), answers, lost)


def _compare_rate(
    rates: RateLaw, sweep: ScaledSweep, point: Floats
) -> Iterator[tuple[str, HeldOutAnswer]]:
    """Compares geometric means over the sizes, since one size's best rate is mostly rounding."""
    if tuned := [cell for cell in sweep.measured if cell.is_tuned]:
        means, variances = np.transpose([rates.log_rate(point, x.batch_size) for x in tuned])
        measured = statistics.geometric_mean(cell.learning_rate or 0 for cell in tuned)
        predicted = Normal(means.mean(), variances.min())
        yield "learning_rate", _beside(predicted, measured, rates.noise**2 / len(tuned))


def _beside(predicted: Normal, measured: float, variance: float) -> HeldOutAnswer:
    return HeldOutAnswer(math.exp(predicted.mean), float(measured), predicted.variance + variance)


def _variance(estimate: Estimate) -> float:
    """The variance of an estimate's log, by the wider side of its interval or else an octave."""
    ends = [x for x in estimate.interval or () if x and x > 1]
    reach = max((abs(math.log(x / (estimate.value or 1))) for x in ends), default=math.log(2))
    return (reach / REACH) ** 2
