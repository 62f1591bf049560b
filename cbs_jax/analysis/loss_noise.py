"""The mean score of some seeds, and how far it may lie from that of all seeds.

It serves final losses, whose noise is small beside the differences between sizes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from cbs_jax.core.run import Floats, Run

DRAWS = 4000
# The noise is measured at so many sizes, and the others weigh this much in a seed's effect.
_DECIDING, _FAR_WEIGHT = 4, 1e-3
# Over a wider range of sizes than this, a parabola's misfit would swamp the noise.
_WIDEST_PARABOLA = 10
# The noise as a share of what a sixth less data adds to the loss, with the prior of each share. On
# real runs it is mostly near a quarter. One seed cannot rule out four times that.
NOISE_SHARES = np.geomspace(0.02, 1.6, 20)
_NOISE_PRIOR = -0.5 * (np.log(NOISE_SHARES / 0.3) / 1.1) ** 2
# Sizes whose losses lie within so many of those rises of the least show the noise by their scatter.
_NEAR_RISES = 6


class MeanScores(NamedTuple):
    """The mean score of each set of seeds. Their covariance is `noise`² times `spread`."""

    values: Floats
    spread: Floats
    noise: float
    degrees: int  # Of freedom in `noise`; 0 if it is unknown.


def plausible_noises(means: MeanScores, rise: float, rise_spread: float) -> Floats:
    """Equally likely values of the noise; none if nothing is known of it.

    Args:
        rise: What a sixth less data was seen to add to the loss, which sets the prior's scale.
            It is 0 if unknown.
        rise_spread: Its variance, over the square of the noise.
    """
    chances = (np.arange(DRAWS) + 0.5) / DRAWS
    if rise <= 0:
        if not means.degrees:
            return np.empty(0)
        return np.asarray(
            means.noise * np.sqrt(means.degrees / special.chdtri(means.degrees, chances))
        )
    # Where the noise is large, the rise that was seen says little of the true one.
    true_rises = rise * np.geomspace(1 / 4, 16, 61)[:, None]
    noises = true_rises * NOISE_SHARES
    variance = noises**2 * rise_spread + (0.1 * true_rises) ** 2
    weights = _NOISE_PRIOR - 0.5 * ((rise - true_rises) ** 2 / variance + np.log(variance))
    weights -= means.degrees * (np.log(noises) + 0.5 * (means.noise / noises) ** 2)
    picks = np.searchsorted(special.softmax(weights).cumsum(), chances)
    return np.asarray(noises.ravel()[picks])


def redrawn(means: MeanScores, noises: Floats, rng: np.random.Generator) -> Floats:
    """For each of `noises`, a row of means that the runs cannot tell from their own."""
    errors = rng.standard_normal((len(noises), len(means.values)))
    return np.asarray(means.values + noises[:, None] * errors @ np.linalg.cholesky(means.spread).T)


def mean_scores(
    cells: Sequence[Sequence[Run]], score: Callable[[Run], float], deciding: Sequence[int]
) -> MeanScores:
    """Least squares, in which a seed that several cells share moves them all alike.

    The noise is that of the `deciding` cells, since sizes far from the best are much noisier.
    """
    places = [place for place, cell in enumerate(cells) for _ in cell]
    runs = [run for cell in cells for run in cell]
    losses, design = np.array(list(map(score, runs))), np.eye(len(cells))[places]
    _, *seeds = dict.fromkeys(run.seed for run in runs)
    # Centred, so that a cell's value is its mean over all the seeds.
    effects = [[(run.seed == seed) - 1 / (len(seeds) + 1) for seed in seeds] for run in runs]
    paired = np.hstack([design, np.array(effects)])
    if np.linalg.matrix_rank(paired) == paired.shape[1] < len(runs):
        design = paired
    near = np.isin(places, deciding)
    weighted = design.T * np.where(near, 1, _FAR_WEIGHT)
    solution = np.linalg.solve(weighted @ design, weighted)
    fitted, spread = solution @ losses, solution @ solution.T
    degrees = round(near.sum() - np.einsum("ij,ji->i", design, solution)[near].sum())
    noise = np.linalg.norm((losses - design @ fitted)[near]) / max(degrees, 1) ** 0.5
    return MeanScores(
        fitted[: len(cells)], spread[: len(cells), : len(cells)], float(noise), degrees
    )


def around_best(losses: Floats) -> range:
    """The places of the sizes that decide the answers: from the one below the best, upwards."""
    first = max(min(int(losses.argmin()) - 1, len(losses) - _DECIDING), 0)
    return range(first, min(first + _DECIDING, len(losses)))


def with_scatter(means: MeanScores, sizes: Floats, rise: float) -> MeanScores:
    """`means`, whose first cells have these `sizes`, with their scatter as noise if it has none.

    That is around a convex curve, where many sizes end alike, or else around a parabola. The
    parabola's own misfit counts as noise, so this errs on the wide side.
    """
    if means.degrees:
        return means
    losses, x = means.values[: len(sizes)], np.log(sizes)
    alike = losses <= losses.min() + _NEAR_RISES * rise
    misfit, degrees = _convex_misfit(x[alike], losses[alike])
    near = around_best(losses)
    if degrees < 2 and len(near) == _DECIDING and np.ptp(x[near]) <= np.log(_WIDEST_PARABOLA):
        parabola = np.polynomial.Polynomial.fit(x[near], losses[near], 2)
        misfit, degrees = float(np.linalg.norm(losses[near] - parabola(x[near]))), _DECIDING - 3
    return means._replace(noise=misfit / max(degrees, 1) ** 0.5, degrees=degrees)


def _convex_misfit(x: Floats, y: Floats) -> tuple[float, int]:
    """The distance from `y` to the nearest convex curve, and the degrees of freedom in that."""
    if len(x) < _DECIDING:
        return 0.0, 0
    # Such a curve is a constant plus hinges that rise to either side.
    hinges = np.maximum(np.hstack([x[:, None] - x[:-1], x[1:] - x[:, None]]), 0)
    centred = hinges - hinges.mean(axis=0)
    weights, misfit = optimize.nnls(centred, y - y.mean())
    return float(misfit), max(len(x) - 2 - int(np.count_nonzero(weights)), 0)
