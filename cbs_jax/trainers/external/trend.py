"""The trend of a noisy loss: a line in log steps through its latest reports."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.analysis.observations import Floats

# The line spans the first of these last shares of the steps that places it to within that error in
# log steps. A longer one averages more noise away, and a shorter one follows a bend.
_SHARES, _PRECISION = (0.2, 0.4, 0.6, 0.8), 0.03
_FEWEST = 8
# The chance, at one look, that noise alone passes for an arrival.
_FALSE_ALARM = 0.005


def is_noisy(losses: Floats) -> bool:
    """Whether a quarter of them rose."""
    return len(losses) > 3 and bool(np.mean(losses[1:] > losses[:-1]) >= 0.25)


class Trend(NamedTuple):
    """A line from the step `first` to `step`, where it has the value `last` with that `error`."""

    first: int
    step: int
    last: float
    slope: float
    error: float
    degrees: int

    def arrival(self, target: float, *, needs_proof: bool) -> int | None:
        """The step at which it met the target, if it has. For proof, it must be clearly past it."""
        margin = special.stdtrit(self.degrees, 1 - _FALSE_ALARM) * self.error if needs_proof else 0
        if self.last + margin > target:
            return None
        back = (target - self.last) / self.slope if self.slope < 0 else -math.inf
        return max(math.ceil((1 + self.step) * math.exp(back) - 1), self.first, 1)


def trend_of(steps: np.ndarray, losses: Floats, share: float | None = None) -> Trend:
    """Over that last `share` of the steps, or else over as few as place it well."""
    for each in [share] if share else _SHARES:
        count = max(int(np.sum(steps >= (1 - each) * steps[-1])), _FEWEST)
        trend = _line(steps[-count:], losses[-count:])
        if trend.error <= -trend.slope * _PRECISION:
            break
    return trend


def _line(steps: np.ndarray, losses: Floats) -> Trend:
    x = np.log1p(steps) - np.log1p(steps[-1])
    centred, degrees = x - x.mean(), len(x) - 2
    slope = float(centred @ losses / (centred @ centred))
    last = float(losses.mean() - slope * x.mean())
    variance = np.sum((losses - last - slope * x) ** 2) / degrees
    error = math.sqrt(variance * (1 / len(x) + x.mean() ** 2 / (centred @ centred)))
    return Trend(int(steps[0]), int(steps[-1]), last, slope, error, degrees)
