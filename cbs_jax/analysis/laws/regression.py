"""Robust least squares with priors, in which each sweep has random effects of its own.

Priors and effects are further rows of one least-squares problem. Every variance is estimated from
its rows' residuals and leverages, as in restricted maximum likelihood.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from cbs_jax.core.run import Floats

# Residuals follow Student's t with so many degrees of freedom, so that a wild run counts little.
_TAILS = 4
# The prior of a variance weighs as much as so many observations.
_PRIOR_WEIGHT = 1.5
_ROUNDS, _STEP = 12, 1e-6

# (parameters, effects) -> values. Both have their kinds on the first axis, and broadcast.
Predict = Callable[[Floats, Floats], Floats]


class Values(NamedTuple):
    """Means of some `runs` each. `sweeps` numbers them from 0; one that `is_bound` may be more."""

    values: Floats
    sweeps: np.ndarray
    runs: Floats
    is_bound: np.ndarray


class Priors(NamedTuple):
    """What is expected before the runs are seen, with every spread as a standard deviation.

    Attributes:
        parameters: The mean and spread of each.
        effects: The spread of each kind between sweeps.
        noise: That of one run at its sweep's least value.
        misfit: A further error, as a share of how far a value is above that least.
    """

    parameters: Sequence[tuple[float, float]]
    effects: Sequence[float]
    noise: float
    misfit: float


class Regression(NamedTuple):
    """A fitted model. `errors` is the standard deviation that each residual should have."""

    parameters: Floats
    covariance: Floats
    spreads: Floats
    residuals: Floats
    errors: Floats
    log_evidence: float

    def draws(self, count: int, rng: np.random.Generator) -> Floats:
        """Plausible parameters, as columns."""
        errors = rng.standard_normal((len(self.parameters), count))
        return np.asarray(self.parameters[:, None] + np.linalg.cholesky(self.covariance) @ errors)

    def linearised(self, function: Callable[[Floats], Floats]) -> tuple[Floats, Floats]:
        """A function of the parameters, with its covariance. It takes and gives columns."""
        steps = 1e-2 * np.linalg.cholesky(self.covariance)
        values = function(self.parameters[:, None] + np.hstack([0 * steps[:, :1], steps]))
        slopes = (values[..., 1:] - values[..., :1]) * 1e2
        return values[..., 0], slopes @ slopes.T


def regress(predict: Predict, sample: Values, priors: Priors) -> Regression:
    """The most probable parameters, with Laplace's approximation to the posterior around them."""
    problem = _LeastSquares(predict, sample, priors)
    n, count = len(sample.values), len(priors.parameters)
    expected = np.square([priors.noise, priors.misfit, *priors.effects])
    # With loose variances at first, the fit finds the broad shape before it rejects any run.
    variances, unknowns = 25 * expected, problem.means
    loads, weights = problem.loads(np.ones(n)), problem.first_weights()
    for _ in range(_ROUNDS):
        total = variances @ loads + problem.known_variances
        unknowns = problem.solve(unknowns, np.sqrt(weights / total))
        residuals, slopes = problem.residuals(unknowns), problem.jacobian(unknowns)
        loads = problem.loads(problem.excess(sample.values + residuals[:n]))
        total = variances @ loads + problem.known_variances
        squares = residuals**2 / total
        weights[:n] = (_TAILS + 1) / (_TAILS + squares[:n])
        scaled = slopes * np.sqrt(weights / total)[:, None]
        covariance = np.linalg.inv(scaled.T @ scaled)
        # A bound that the curve respects has no slopes, and says nothing of the noise.
        shares = variances[:, None] * loads / total * slopes.any(1)
        freedom = shares @ (1 - np.sum(scaled @ covariance * scaled, 1))
        seen = variances * (shares @ (weights * squares))
        variances = (_PRIOR_WEIGHT * expected + seen) / (_PRIOR_WEIGHT + freedom)

    misses = (_TAILS + 1) * np.log1p(squares[:n] / _TAILS).sum() + squares[n:].sum()
    log_evidence = (np.linalg.slogdet(covariance)[1] - misses - np.log(total).sum()) / 2
    # Student's t holds less information than its weights say, and its scale is an estimate too.
    scaled[:n] /= np.sqrt((_TAILS + 3) / (_TAILS + 1) * (1 + 2 / (_PRIOR_WEIGHT + freedom[0])))
    own = np.linalg.inv(scaled.T @ scaled)[:count, :count]
    spreads, errors = np.sqrt(variances[2:]), np.sqrt(total[:n])
    return Regression(
        unknowns[:count], (own + own.T) / 2, spreads, residuals[:n], errors, float(log_evidence)
    )


class _LeastSquares:
    """The unknowns are the parameters and then the effects. Their rows follow the values'."""

    def __init__(self, predict: Predict, sample: Values, priors: Priors) -> None:
        self._predict, self._sample = predict, sample
        self._count, self._kinds = len(priors.parameters), len(priors.effects)
        self._members = np.eye(sample.sweeps.max() + 1)[sample.sweeps]
        means, spreads = np.transpose(priors.parameters)
        effects = np.zeros(self._kinds * self._members.shape[1])
        self.means = np.concatenate([means, effects])
        self.known_variances = np.concatenate([0 * sample.values, spreads**2, effects])

    def solve(self, start: Floats, scales: Floats) -> Floats:
        found = optimize.least_squares(
            lambda x: scales * self.residuals(x),
            start,
            lambda x: scales[:, None] * self.jacobian(x),
            ftol=1e-4,
            max_nfev=30,
        )
        return np.asarray(found.x)

    def residuals(self, unknowns: Floats) -> Floats:
        (misses,) = self._misses(unknowns, np.zeros((self._count + self._kinds, 1)))
        return np.concatenate([misses, unknowns - self.means])

    def jacobian(self, unknowns: Floats) -> Floats:
        """A value has only its own sweep's effects, so one difference serves all the sweeps."""
        size = self._count + self._kinds
        misses = self._misses(unknowns, _STEP * np.eye(size, size + 1, 1))
        slopes = (misses[1:] - misses[0]) / _STEP
        effects = (own[:, None] * self._members for own in slopes[self._count :])
        return np.vstack([np.hstack([slopes[: self._count].T, *effects]), np.eye(len(unknowns))])

    def loads(self, excess: Floats) -> Floats:
        """For the noise, the misfit and each kind of effect: how much of it each row has."""
        n, sweeps = self._members.shape
        loads = np.zeros((2 + self._kinds, len(self.known_variances)))
        loads[:2, :n] = 1 / self._sample.runs, excess**2
        loads[2:, n + self._count :] = np.repeat(np.eye(self._kinds), sweeps, 1)
        return loads

    def excess(self, values: Floats) -> Floats:
        """How far each value is above the least of its sweep."""
        least = np.where(self._members, values[:, None], np.inf).min(0)
        return np.asarray(values - least[self._sample.sweeps])

    def first_weights(self) -> Floats:
        """Before any fit, a value counts little if it is far from the others of its sweep."""
        values, sweeps = self._sample.values, self._sample.sweeps
        gaps = values - np.nanmedian(np.where(self._members, values[:, None], np.nan), 0)[sweeps]
        usual = 3 * np.median(np.abs(gaps)) or 1
        return np.concatenate([1 / (1 + (gaps / usual) ** 2), np.ones(len(self.means))])

    def _misses(self, unknowns: Floats, changes: Floats) -> Floats:
        """Fitted less measured, with a row for each column of `changes`."""
        parameters = unknowns[: self._count, None, None] + changes[: self._count, :, None]
        effects = unknowns[self._count :].reshape(self._kinds, 1, -1)[..., self._sample.sweeps]
        with np.errstate(all="ignore"):  # The solver steps back from what is not finite.
            fitted = self._predict(parameters, effects + changes[self._count :, :, None])
        misses = fitted - self._sample.values
        return np.where(self._sample.is_bound, np.minimum(misses, 0), misses)
