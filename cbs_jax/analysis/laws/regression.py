"""Robust least squares with priors, in which each sweep has random effects of its own.

Priors and effects are further rows of one least-squares problem. Every variance is estimated from
its rows' residuals and leverages, as in restricted maximum likelihood.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.core.run import Floats

# Residuals follow Student's t with so many degrees of freedom, so that a wild run counts little.
_TAILS = 4
# The prior of a variance weighs as much as so many observations.
_PRIOR_WEIGHT = 1.5
_ROUNDS, _STEP = 12, 1e-6
# A round ends after so many tries, or at a step that lowers the squares by less than this share.
_TRIES, _CONVERGED = 30, 1e-4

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
        unknowns = problem.solve(unknowns, weights / total)
        residuals, slopes = problem.residuals(unknowns), problem.jacobian(unknowns)
        loads = problem.loads(problem.excess(sample.values + residuals[:n]))
        total = variances @ loads + problem.known_variances
        squares = residuals**2 / total
        weights[:n] = (_TAILS + 1) / (_TAILS + squares[:n])
        precisions = weights / total
        covariance = np.linalg.inv(slopes.gram(precisions))
        # A bound that the curve respects has no slopes, and says nothing of the noise.
        shares = variances[:, None] * loads / total * slopes.values.any(1)
        freedom = shares @ (1 - precisions * slopes.variances(covariance))
        seen = variances * (shares @ (weights * squares))
        variances = (_PRIOR_WEIGHT * expected + seen) / (_PRIOR_WEIGHT + freedom)

    misses = (_TAILS + 1) * np.log1p(squares[:n] / _TAILS).sum() + squares[n:].sum()
    log_evidence = (np.linalg.slogdet(covariance)[1] - misses - np.log(total).sum()) / 2
    # Student's t holds less information than its weights say, and its scale is an estimate too.
    precisions[:n] /= (_TAILS + 3) / (_TAILS + 1) * (1 + 2 / (_PRIOR_WEIGHT + freedom[0]))
    own = np.linalg.inv(slopes.gram(precisions))[:count, :count]
    spreads, errors = np.sqrt(variances[2:]), np.sqrt(total[:n])
    return Regression(
        unknowns[:count], (own + own.T) / 2, spreads, residuals[:n], errors, float(log_evidence)
    )


class _Slopes(NamedTuple):
    """A Jacobian as the few `values` in each row, with their `columns`. All others are 0."""

    values: Floats
    columns: np.ndarray

    def gram(self, weights: Floats) -> Floats:
        """Jᵀ W J."""
        count = self.columns.max() + 1
        places = self.columns[:, :, None] * count + self.columns[:, None]
        products = (weights[:, None] * self.values)[:, :, None] * self.values[:, None]
        sums = np.bincount(places.ravel(), products.ravel(), count**2)
        return np.asarray(sums, float).reshape(count, count)

    def transposed_times(self, vector: Floats) -> Floats:
        products = self.values * vector[:, None]
        return np.asarray(np.bincount(self.columns.ravel(), products.ravel()), float)

    def variances(self, covariance: np.ndarray) -> Floats:
        """The diagonal of J C Jᵀ."""
        own = covariance[self.columns[:, :, None], self.columns[:, None]]
        return np.asarray(np.einsum("ri,rij,rj->r", self.values, own, self.values))


class _LeastSquares:
    """The unknowns are the parameters and then the effects. Their rows follow the values'."""

    def __init__(self, predict: Predict, sample: Values, priors: Priors) -> None:
        self._predict, self._sample = predict, sample
        self._count, self._kinds = len(priors.parameters), len(priors.effects)
        self._sweeps = sample.sweeps.max() + 1
        means, spreads = np.transpose(priors.parameters)
        effects = np.zeros(self._kinds * self._sweeps)
        self.means = np.concatenate([means, effects])
        self.known_variances = np.concatenate([0 * sample.values, spreads**2, effects])

    def solve(self, unknowns: Floats, weights: Floats) -> Floats:
        """Levenberg and Marquardt's method. SciPy's is either cubic in the sweeps, or inexact."""
        residuals, damping = self.residuals(unknowns), 0.0
        slopes, squares = self.jacobian(unknowns), weights @ residuals**2
        for _ in range(_TRIES):
            gram = slopes.gram(weights)
            gram[np.diag_indices_from(gram)] += damping
            moved = unknowns - np.linalg.solve(gram, slopes.transposed_times(weights * residuals))
            with np.errstate(all="ignore"):
                after = self.residuals(moved)
                gain = 1 - weights @ after**2 / squares
            if abs(gain) < _CONVERGED:
                return moved if gain > 0 else unknowns
            if gain > 0:
                unknowns, residuals, squares, damping = (
                    moved,
                    after,
                    squares * (1 - gain),
                    damping / 4,
                )
                slopes = self.jacobian(unknowns)
            else:
                damping = max(8 * damping, 1)
        return unknowns

    def residuals(self, unknowns: Floats) -> Floats:
        (misses,) = self._misses(unknowns, np.zeros((self._count + self._kinds, 1)))
        return np.concatenate([misses, unknowns - self.means])

    def jacobian(self, unknowns: Floats) -> _Slopes:
        """A value has only its own sweep's effects, so one difference serves all the sweeps."""
        size = self._count + self._kinds
        misses = self._misses(unknowns, _STEP * np.eye(size, size + 1, 1))
        values = ((misses[1:] - misses[0]) / _STEP).T
        columns = np.tile(np.arange(size), (len(values), 1))
        kinds = self._count + self._sweeps * np.arange(self._kinds)
        columns[:, self._count :] = kinds + self._sample.sweeps[:, None]
        # The row of an unknown's prior has a 1 in its column.
        own = np.arange(len(unknowns))[:, None].repeat(size, 1)
        ones = np.eye(1, size).repeat(len(unknowns), 0)
        return _Slopes(np.vstack([values, ones]), np.vstack([columns, own]))

    def loads(self, excess: Floats) -> Floats:
        """For the noise, the misfit and each kind of effect: how much of it each row has."""
        n, sweeps = len(self._sample.values), self._sweeps
        loads = np.zeros((2 + self._kinds, len(self.known_variances)))
        loads[:2, :n] = 1 / self._sample.runs, excess**2
        loads[2:, n + self._count :] = np.repeat(np.eye(self._kinds), sweeps, 1)
        return loads

    def excess(self, values: Floats) -> Floats:
        """How far each value is above the least of its sweep."""
        least = np.full(self._sweeps, np.inf)
        np.minimum.at(least, self._sample.sweeps, values)
        return np.asarray(values - least[self._sample.sweeps])

    def first_weights(self) -> Floats:
        """Before any fit, a value counts little if it is far from the others of its sweep."""
        values, sweeps = self._sample.values, self._sample.sweeps
        medians = np.array([np.median(values[sweeps == x]) for x in range(self._sweeps)])
        gaps = values - medians[sweeps]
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
