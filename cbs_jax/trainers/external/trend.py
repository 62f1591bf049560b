"""The trend of a noisy loss: a line in log steps through its latest reports."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.core.run import Floats

# The last shares of the steps that a line may span. A longer one averages more noise away, and a
# shorter one follows a bend.
_SHARES = 0.2, 0.4, 0.6, 0.8
# The error, in log steps, at which a line is long enough.
_PRECISION = 0.03
_FEWEST = 8
_MOST_SHARED = 0.99
# The chance, at one look, that noise alone passes for an arrival.
_FALSE_ALARM = 0.005


def is_noisy(losses: Floats) -> bool:
    """Whether a quarter of them rose."""
    return len(losses) > 3 and bool(np.mean(losses[1:] > losses[:-1]) >= 0.25)


class Trend(NamedTuple):
    """A line from `first_step` to `step`, where it has that `loss` and `error`."""

    first_step: int
    step: int
    loss: float
    slope: float
    error: float
    degrees: int

    def arrival(self, target: float, *, needs_proof: bool) -> int | None:
        """The step at which it met the target, if it has. For proof, it must be clearly past it."""
        margin = special.stdtrit(self.degrees, 1 - _FALSE_ALARM) * self.error if needs_proof else 0
        if self.loss + margin > target:
            return None
        back = (target - self.loss) / self.slope if self.slope < 0 else -math.inf
        return max(math.ceil((1 + self.step) * math.exp(back) - 1), self.first_step, 1)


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
    residuals = losses - last - slope * x
    # Neighbours in a smoothed loss share their noise, and so count as fewer reports. The added
    # term restores what fitting a line takes out of their correlation.
    correlation = residuals[1:] @ residuals[:-1] / (residuals @ residuals or 1)
    shared = np.clip(correlation + (2 + 4 * correlation) / len(x), 0, _MOST_SHARED)
    variance = residuals @ residuals / degrees * (1 + shared) / (1 - shared)
    error = math.sqrt(variance * (1 / len(x) + x.mean() ** 2 / (centred @ centred)))
    return Trend(int(steps[0]), int(steps[-1]), last, slope, error, degrees)
