"""The learning rate at any scale and batch size, from the best rates of the sweeps."""

import math
from collections.abc import Sequence

import numpy as np

from cbs_jax.analysis.laws.regression import Priors, Values, regress
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.sweeps import Measurement, ScaledSweep
from cbs_jax.analysis.laws.trend import Normal, shortness
from cbs_jax.core.run import Floats

# The prior mean of the rate's exponent in the data, at a size that moves with the data: for runs of
# few steps, and for those of many.
_IN_DATA = 0.05, 0.17
# For the same two, the standard deviation by which an exponent changes beyond the sweeps.
_DRIFT = 0.13, 0.07
# Rates that follow a rule of scaling have no bend, and are off it by their rounding at most.
_OF_A_RULE = Priors(
    parameters=[(-6.0, 10.0), (0.0, 0.6), (0.0, 0.4), (0.5, 1.0), (0.0, 1e-6)],
    effects=[1e-3],
    noise=1e-3,
    misfit=1e-4,
)
_ROUNDING = 0.05
# The best sizes move up with about this power of the data.
_MOVING = 0.55
# SGD's best rate is in proportion to the size, and much the same at any width. Adam's grows with
# the root of the size, and falls with the width. So this share of one exponent adds to the other.
_LIKE_SGD = 1.1
# A size was not tuned if its best rate is the last one tried, and is this far from the law's.
_FAR = 2.5


class RateLaw:
    """A power law in the parameters and the data, which may bend in the batch size.

    Attributes:
        is_tuned: Whether it is the law of the best rates.
        holds: Whether it is that, or the rates that were given follow it exactly.
        noise: The standard deviation of the log of one size's best rate.
        drift: That by which an exponent is expected to change beyond the sweeps.
    """

    def __init__(self, sweeps: Sequence[ScaledSweep]) -> None:
        self._span = Span.of(sweeps)
        cells = [(i, x) for i, own in enumerate(sweeps) for x in own.measured if x.rates_tried]
        tuned = [pair for pair in cells if pair[1].is_tuned]
        self.is_tuned = len({i for i, _ in tuned}) >= min(2, len(sweeps)) and (
            3 * len(tuned) >= len(cells)
        )
        cells = tuned if self.is_tuned else cells
        owners = np.array([index for index, _ in cells])
        sizes, rates = np.log([(x.batch_size, x.learning_rate or 0) for _, x in cells]).T
        self._centre = float(sizes.mean())
        terms = self._terms(self._span.points[owners].T, sizes)
        numbers = np.unique(owners, return_inverse=True)[1]
        sample = Values(rates, numbers, np.ones(len(cells)), np.full(len(cells), False))
        examples = self._span.scale(np.zeros(2)).examples(sweeps[0].sweep.tokens_per_example)
        short = shortness(examples / math.exp(self._centre))
        in_data, self.drift = np.dot([_IN_DATA, _DRIFT], [short, 1 - short])
        priors = self._priors(sweeps, in_data) if self.is_tuned else _OF_A_RULE
        self._fit = regress(lambda x, effects: x[..., 0].T @ terms + effects[0], sample, priors)
        self.noise = float(np.median(self._fit.errors))
        misses = self._fit.parameters @ terms - rates
        self.holds = self.is_tuned or bool(np.abs(misses).max() < _ROUNDING)

    def log_rate(self, point: Floats, size: float) -> Normal:
        """The log of the rate at that scale and size, allowing for a new sweep's own offset."""
        mean, variance = self._linear(self._terms(point, math.log(size)))
        return Normal(mean, variance + self._fit.spreads[0] ** 2)

    def exponent(self, point: Floats, size: float, direction: Floats, in_size: float = 0) -> Normal:
        """The slope of the log rate there, along a direction of the span or in the log size."""
        ends = (
            self._terms(point + x * direction, math.log(size) + x * in_size) for x in (0.5, -0.5)
        )
        return self._linear(np.subtract(*ends))

    def untuned(self, sweep: ScaledSweep) -> list[Measurement]:
        """The cells whose rates all lie far to one side of the best, which would do better."""
        point = self._span.point(sweep.scale)

        def is_far(cell: Measurement) -> bool:
            gap = math.log(cell.learning_rate or 0) - self.log_rate(point, cell.batch_size).mean
            is_last = cell.learning_rate == cell.rates_tried[0 if gap > 0 else -1]
            return is_last and abs(gap) > math.log(_FAR)

        return [x for x in sweep.measured if self.is_tuned and x.rates_tried and is_far(x)]

    def _priors(self, sweeps: Sequence[ScaledSweep], in_data: float) -> Priors:
        """Of the log rate, its exponents in the parameters, data and size, and its bend."""
        # The rates that a search's model chose for one sweep share an error.
        is_guided = any(cell.is_guided for own in sweeps for cell in own.measured)
        parameters = [(-6.0, 10.0), (-0.9, 0.22), (in_data, 0.13), (0.45, 0.25), (-0.02, 0.04)]
        return Priors(parameters, effects=[0.25 if is_guided else 0.1], noise=0.2, misfit=0.01)

    def _terms(self, point: Floats, log_size: Floats | float) -> Floats:
        (n, d), b = point, log_size - self._centre
        if not self.is_tuned:
            return np.array([np.ones_like(b), n, d, b, b**2])
        b = b - _MOVING * d
        return np.array([np.ones_like(b), n, d, b + _LIKE_SGD * n, b**2])

    def _linear(self, terms: Floats) -> Normal:
        return Normal(
            float(terms @ self._fit.parameters), float(terms @ self._fit.covariance @ terms)
        )


def rate_law(sweeps: Sequence[ScaledSweep]) -> RateLaw | None:
    """None where the runs have no rates, or all have the same one."""
    rates = {rate for sweep in sweeps for cell in sweep.measured for rate in cell.rates_tried}
    has_each = all(
        x.learning_rate and x.learning_rate > 0 for s in sweeps for x in s.measured if x.rates_tried
    )
    return RateLaw(sweeps) if len(rates) > 1 and has_each else None
