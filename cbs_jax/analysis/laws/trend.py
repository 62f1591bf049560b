"""How a batch size changes with the scale: what is published, updated by any sweeps.

A scale is a point (n, d), the logs of its parameters and data. Sweeps measure a log size and its
exponents where they lie. Those exponents differ by a drift from the ones that hold beyond them, of
which there is a prior. So the less that the sweeps show, the more the prior decides.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.core.run import Floats

# The prior of the exponent in the parameters, as a mean and a standard deviation.
_IN_PARAMETERS = 0.0, 0.1
# That of the exponent in the data: for runs of many steps, as published, and for those of few.
_IN_MUCH_DATA, _IN_LITTLE_DATA = (0.44, 0.1), (0.7, 0.2)
# The steps, at the largest efficient size, around which the one gives way to the other.
_FEW_STEPS = 3000
# The drift of an exponent, as a share of its prior's standard deviation.
_DRIFT = 0.65
# The priors have the tails of Student's t, so that clear evidence overrules them.
_TAILS = 3
# The variance of what is not known at all.
UNKNOWN = 1e4


class Normal(NamedTuple):
    """What is known of a number, such as the log of a batch size."""

    mean: float
    variance: float


class Measured(NamedTuple):
    """A log size at the point 0 and its two exponents there, with their covariance."""

    means: Floats = np.zeros(3)
    covariance: Floats = UNKNOWN * np.eye(3)


class Trend:
    """The posterior of five numbers: those three, and the two exponents beyond the sweeps."""

    def __init__(self, measured: Measured, steps: float, level: Normal | None = None) -> None:
        """`steps` are those of a run halfway along, and `level` is a prior of the log size."""
        little = shortness(steps)
        in_data = little * np.array(_IN_LITTLE_DATA) + (1 - little) * np.array(_IN_MUCH_DATA)
        mean, variance = level or (measured.means[0], UNKNOWN)
        means, spreads = np.transpose([(mean, math.sqrt(variance)), _IN_PARAMETERS, in_data])
        drifts = np.append(0, _DRIFT * spreads[1:]) ** 2
        # Where sweeps are exact, a drift is as likely to lead away from the prior as back to it.
        outward = np.maximum(drifts - 1 / np.diag(np.linalg.inv(measured.covariance)), 0)
        drifts -= outward

        misses, doubts = measured.means - means, np.diag(spreads**2 + drifts) + measured.covariance
        surprises = misses * np.linalg.solve(doubts, misses)
        variances = spreads**2 * np.maximum((_TAILS + surprises) / (_TAILS + 1), 1)
        twice = [0, 1, 2, 1, 2]
        prior = np.diag(variances)[twice][:, twice] + np.diag([*drifts, 0, 0])
        gain = prior[:, :3] @ np.linalg.inv(prior[:3, :3] + measured.covariance)
        self._means = means[twice] + gain @ misses
        self._covariance = prior - gain @ prior[:3] + np.diag([0, 0, *outward])

    def at(self, point: Floats, nearest: Floats) -> Normal:
        """The log size at a point. The sweeps reach as far as `nearest`."""
        return self._linear(np.array([1, *nearest, *point - nearest]))

    def exponent(self, direction: Floats) -> Normal:
        """The slope in that direction, beyond the sweeps."""
        return self._linear(np.array([0, 0, 0, *direction]))

    def _linear(self, terms: Floats) -> Normal:
        return Normal(float(terms @ self._means), float(terms @ self._covariance @ terms))


def shortness(steps: float) -> float:
    """From 1 for a run of few steps, to 0 for one as long as those that are published."""
    return float(special.expit(2 * math.log(_FEW_STEPS / steps)))


def spread_beyond(distance: Floats, steps: float, error: float) -> float:
    """The standard deviation of a log size, this far beyond one sweep that has that `error`."""
    measured = Measured(covariance=np.diag([error**2, UNKNOWN, UNKNOWN]))
    return math.sqrt(Trend(measured, steps).at(distance, np.zeros(2)).variance)
