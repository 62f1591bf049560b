"""Draws the curves K(b) that some runs leave plausible, so that no one form decides an answer.

A curve is S ((B / b)^pq + (b / B)^rq)^(1/q) / (1 − b0 / b), which holds all four forms, times a
misfit that is a Gaussian process in log b. Curves from the prior are resampled by their likelihood.
The misfit is integrated out, and sizes that fell short of the target are drawn one by one above
their bounds (the GHK simulator: Hajivassiliou, McFadden and Ruud 1996).

Training may also break down at large sizes, as it does at a rate that is too large. No form lets K
jump with b, so that has a term of its own; one expensive run would otherwise bend the whole curve.
`experiments/intervals.md` has the priors.
"""

import itertools
import math
from collections.abc import Iterable

import numpy as np
from scipy import special

from cbs_jax.analysis.noise import FLOOR, NOISES, STEEPNESS, MeanSteps
from cbs_jax.core.curves import CostCurves
from cbs_jax.core.run import Floats

# The misfit's standard deviation in log K where scaling is perfect, and its prior probabilities
# for each of the three kinds of curve below.
MISFITS = np.array([0.005, 0.02, 0.06, 0.2])
MISFIT_PRIOR = np.array([[0.3, 0.55, 0.13, 0.02], [0.05, 0.3, 0.5, 0.15], [0.6, 0.35, 0.04, 0.01]])
# The misfit varies over this distance in log b. Beside that, each size has a share more variance
# of its own: one that was run, whose settings may suit it well or badly, and one that was not.
MISFIT_LENGTH, MISFIT_OWN = 1.0, (0.4, 0.08)
# The mean and spread of log p and of log q: where small batches scale perfectly; where they are too
# noisy for the rate, which alone gives a pole b0; and where perfect scaling ends abruptly.
SCALING = (0.0, 0.04), (0.35, 0.4)
TOO_NOISY = (0.25, 0.4), (0.2, 0.6)
ABRUPT = (0.0, 0.01), (1.1, 0.7)
# The prior probability of the third kind, and the most that its K then rises: r.
ABRUPT_SHARE, STEEPEST_RISE = 0.25, 3
# The second kind's share of the rest: for one rate, and for a rate that follows the size.
NOISY_SHARE, NOISY_SHARE_IF_TUNED = 0.6, 0.05
# How far in log b the knee B may lie beyond the sizes that were run. A sharp one acts only nearby.
KNEE_REACH, ABRUPT_REACH = 3.0, 1.0
_SHAPES, _DRAWS, _POINTS = 1536, 1000, 128
# A shape's knee is drawn from so many cells, and this share of the time without regard to the runs.
_KNEE_CELLS, _BLIND_SHARE = 32, 0.15
# The prior variance of log S, which is to say that nothing is known of it.
_VAGUE = 25.0
# A breakdown is considered where the slope of log N in log b jumps by this much.
JUMP = 0.5
# It sets in at one of these shares of the way from the last sound size, with these probabilities.
ONSETS, ONSET_PRIOR = np.array([0, 0.9]), np.array([0.035, 0.015])
# The spread of what it adds to log K, from each size to the next.
RISE = 2.0


def draw_curves(means: MeanSteps, smallest: int, largest: int) -> CostCurves:
    """The curves from one size to another. The same means always give the same curves."""
    rng, count = np.random.default_rng(0), len(means.sizes)
    order = np.argsort(means.is_bound, kind="stable")
    noisy_share = NOISY_SHARE_IF_TUNED if means.rate_varies else NOISY_SHARE
    shapes, kinds, importance = _shapes(means, noisy_share)
    misses = means.log_steps[order, None] - _log_steps(shapes, means.sizes[order, None])
    centres = misses[: count - means.is_bound.sum()].mean(0)
    chances = np.log(rng.uniform(size=misses.shape))
    knots = np.union1d(_knots(means.sizes, smallest, largest), _onsets(means))

    covariances, priors = _misfits(means, knots)
    log_priors = importance + np.log(priors)[:, kinds]
    measured = np.searchsorted(knots, means.sizes)
    factors, errors, weights = list[Floats](), list[Floats](), list[Floats]()
    # A setting is one noise with one misfit.
    for noise in NOISES:
        variances, likelihood = means.variances(noise)
        factor = _joint_factors(covariances, measured, variances, order)
        error, fit = _whiten(
            factor[:, :count, :count], misses - centres, means.is_bound[order], chances
        )
        factors.extend(factor[:, count:])
        errors.extend(error)
        weights.extend(log_priors + fit + likelihood + math.log(noise.prior))

    cumulative = special.softmax(weights).cumsum()
    picks = np.searchsorted(cumulative, (np.arange(_DRAWS) + 0.5) / _DRAWS)
    setting, shape = np.divmod(picks, _SHAPES)
    chosen = np.unique(setting)
    at_sizes = np.vstack([errors[x][:, shape[setting == x]].T for x in chosen])
    normal = np.hstack([at_sizes, rng.standard_normal((_DRAWS, len(knots)))])
    misfits = np.vstack([normal[setting == x] @ factors[x].T for x in chosen])

    kinks = np.append(means.sizes, _onsets(means))
    inside = kinks[(smallest <= kinks) & (kinks <= largest)]
    sizes = np.union1d(np.geomspace(smallest, largest, _POINTS), inside)
    forms = _log_steps(shapes[:, shape, None], sizes) + centres[shape, None]
    misfits = CostCurves(sizes=knots, draws=misfits).at(sizes)
    return CostCurves(sizes=sizes, draws=misfits + forms + np.log(sizes))


def _knots(measured: Floats, smallest: int, largest: int) -> Floats:
    """The sizes between which the misfit is a straight line: about half an octave apart."""
    ends = np.union1d(measured, [smallest, largest])
    parts = np.clip(np.round(2 * np.diff(np.log2(ends))), 1, 8).astype(int)
    between = map(np.geomspace, ends, ends[1:], parts + 1)
    return np.union1d(ends, [size for sizes in between for size in sizes[1:-1]])


def _shapes(means: MeanSteps, noisy_share: float) -> tuple[Floats, np.ndarray, Floats]:
    """B, p, q, r and b0, in rows; each shape's kind; and its log weight under the prior."""
    reached = means.sizes[~means.is_bound]
    # Weyl's sequence spreads the shapes more evenly than random numbers would.
    knee, *exponents, pole, kind, rise = (
        np.sqrt([[2], [3], [5], [7], [11], [13]]) * np.arange(1, _SHAPES + 1) % 1
    )
    usual = 1 - ABRUPT_SHARE
    kinds = np.searchsorted([usual * (1 - noisy_share), usual], kind)
    is_noisy, is_abrupt = kinds == 1, kinds == 2
    low = math.log(reached[0]) - np.where(is_abrupt, 0, KNEE_REACH)
    high = math.log(reached[-1]) + np.where(is_abrupt, ABRUPT_REACH, KNEE_REACH)
    mean, spread = np.array([SCALING, TOO_NOISY, ABRUPT])[kinds].T
    powers = np.exp(mean + spread * special.ndtri(exponents))
    # A third of the abrupt curves level off, and most of the others rise gently.
    rises = is_abrupt * STEEPEST_RISE * np.maximum(1.5 * rise - 0.5, 0) ** 2
    others = np.stack([*powers, rises, is_noisy * reached[0] * pole**2])
    places, importance = _place_knees(means, others, low, high, knee)
    return np.vstack([np.exp(low + (high - low) * places), others]), kinds, importance


def _place_knees(
    means: MeanSteps, others: Floats, low: Floats, high: Floats, chances: Floats
) -> tuple[Floats, Floats]:
    """Where each knee lies, as a share of the way from `low` to `high`, and its log weight.

    Knees are drawn where they suit the runs. From the prior alone, hardly any would fit clean runs.
    """
    known = np.flatnonzero(~means.is_bound)
    known = known[:: len(known) // 13 + 1]
    centres = (np.arange(_KNEE_CELLS)[:, None] + 0.5) / _KNEE_CELLS
    shapes = [np.exp(low + (high - low) * centres), *others]
    misses = means.log_steps[known, None, None] - _log_steps(shapes, means.sizes[known, None, None])
    fits = -(len(known) - 1) / 3 * np.log(misses.var(axis=0) + 0.03**2)
    density = (1 - _BLIND_SHARE) * special.softmax(fits, axis=0) + _BLIND_SHARE / _KNEE_CELLS
    cumulative, every = density.cumsum(axis=0), np.arange(_SHAPES)
    cells = np.minimum((cumulative < chances).sum(axis=0), _KNEE_CELLS - 1)
    within = 1 - (cumulative[cells, every] - chances) / density[cells, every]
    return (cells + within) / _KNEE_CELLS, -np.log(_KNEE_CELLS * density[cells, every])


def _log_steps(shapes: Iterable[Floats], sizes: Floats) -> Floats:
    """log K for S = 1. Near a pole and below it, K stays finite but out of any run's reach."""
    knee, power, sharpness, rise, pole = shapes
    beyond = np.log(sizes) - np.log(knee)
    # This is a `logaddexp`, which NumPy does not vectorise.
    rounding = np.log1p(np.exp(-(rise + power) * sharpness * np.abs(beyond))) / sharpness
    bend = np.maximum(rise * beyond, -power * beyond) + rounding
    return np.asarray(bend - np.log(np.maximum(1 - pole / sizes, 1e-3)))


def _misfits(means: MeanSteps, knots: Floats) -> tuple[Floats, Floats]:
    """For each misfit and breakdown: the covariance at `knots`, and each kind of curve's prior."""
    usual = _misfit_covariance(means, knots)
    pairs = itertools.product(zip(MISFITS, MISFIT_PRIOR.T, strict=True), _breakdowns(means, knots))
    found = [(misfit**2 * usual + added, b * c) for (misfit, b), (added, c) in pairs]
    covariances, priors = map(np.array, zip(*found, strict=True))
    return covariances, priors


def _misfit_covariance(means: MeanSteps, knots: Floats) -> Floats:
    """At `knots`, for a misfit of 1."""
    x = np.log(knots)
    smooth = np.exp(-0.5 * ((x[:, None] - x) / MISFIT_LENGTH) ** 2)
    # The forms miss by more where K is steep.
    scales = np.sqrt(np.interp(x, np.log(means.sizes), means.spread) / (FLOOR + STEEPNESS))
    own = np.where(np.isin(knots, means.sizes), *MISFIT_OWN)
    return np.asarray(np.outer(scales, scales) * (smooth + np.diag(own)))


def _joint_factors(
    covariances: Floats, measured: np.ndarray, variances: Floats, order: np.ndarray
) -> Floats:
    """Cholesky factors for the means less the form, in `order`, and its misfit at each knot."""
    knots = covariances.shape[-1]
    places = np.append(measured[order], np.arange(knots))
    noise = np.diag(np.append(variances[order], np.zeros(knots)))
    return np.linalg.cholesky(_VAGUE + covariances[:, places[:, None], places] + noise).astype(
        float
    )


def _whiten(
    factors: Floats, misses: Floats, is_bound: np.ndarray, chances: Floats
) -> tuple[Floats, Floats]:
    """For each factor, and each shape's column of `misses`: normal errors and a log likelihood.

    The bounds come last. Each is replaced by a draw from above it, at the log quantile `chances`.
    """
    errors = np.linalg.inv(factors) @ misses
    scales = np.diagonal(factors, axis1=1, axis2=2)[..., None]
    known = np.count_nonzero(~is_bound)
    likelihood = -0.5 * (errors[:, :known] ** 2).sum(1) - np.log(scales[:, :known]).sum(1)
    for row in range(known, len(is_bound)):
        expected = (factors[:, row, None, :row] @ errors[:, :row])[:, 0]
        above = special.log_ndtr((expected - misses[row]) / scales[:, row])
        errors[:, row] = -special.ndtri_exp(above + chances[row])
        likelihood += above
    return errors, likelihood


def _onsets(means: MeanSteps) -> Floats:
    """The sizes at which a breakdown may set in; none unless the means suggest one."""
    x = np.log(means.sizes)
    examples = means.log_steps + x
    slopes = np.diff(examples) / np.diff(x)
    jumps = slopes[1:] - np.maximum(slopes[:-1], 0)
    cheapest = np.where(means.is_bound, np.inf, examples).argmin()
    for last, jump in enumerate(jumps, 1):
        if last >= cheapest and jump > JUMP:
            sound, broken = means.sizes[last : last + 2]
            return np.asarray(sound * (broken / sound) ** ONSETS)
    return np.empty(0)


def _breakdowns(means: MeanSteps, knots: Floats) -> list[tuple[Floats | float, float]]:
    """The covariance that each onset, or none, adds to log K at `knots`, and its probability."""
    found: list[tuple[Floats | float, float]] = []
    for onset, prior in zip(_onsets(means), ONSET_PRIOR, strict=False):
        ends = np.log([onset, *means.sizes[means.sizes > onset]])
        rises = RISE * np.clip((np.log(knots)[:, None] - ends[:-1]) / np.diff(ends), 0, 1)
        found.append((rises @ rises.T, prior))
    return [(0.0, 1 - sum(prior for _, prior in found)), *found]
