"""The arithmetic of final losses: their means and noise, and the sizes that are read off them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from cbs_jax.analysis.budget_results import FinalLoss
from cbs_jax.core.run import Floats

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
# The exponent of the loss in the data, where two budgets cannot tell it (Hoffmann et al. 2022).
_EXPONENT = 0.28
_EXPONENTS = np.linspace(0.05, 1, 96)


class Means(NamedTuple):
    """The mean loss of some cells. Their covariance is `noise`² times `spread`."""

    values: Floats
    spread: Floats
    noise: float
    degrees: int  # Of freedom in `noise`; 0 if it is unknown.


def plausible_noises(means: Means, rise: float | None, rise_spread: float) -> Floats:
    """Equally likely values of the noise; none if nothing is known of it.

    Args:
        rise: What a sixth less data was seen to add to the loss, which sets the prior's scale.
        rise_spread: Its variance, over the square of the noise.
    """
    chances = (np.arange(DRAWS) + 0.5) / DRAWS
    if rise is None or rise <= 0:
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


def redrawn(means: Means, noises: Floats, rng: np.random.Generator) -> Floats:
    """For each of `noises`, a row of means that the runs cannot tell from their own."""
    errors = rng.standard_normal((len(noises), len(means.values)))
    return np.asarray(means.values + noises[:, None] * errors @ np.linalg.cholesky(means.spread).T)


def means_of(cells: Sequence[Sequence[FinalLoss]], deciding: Sequence[int]) -> Means:
    """Least squares, in which a seed that several cells share moves them all alike.

    The noise is that of the `deciding` cells, since sizes far from the best are much noisier.
    """
    places = [place for place, cell in enumerate(cells) for _ in cell]
    runs = [run for cell in cells for run in cell]
    losses, design = np.array([run.loss for run in runs]), np.eye(len(cells))[places]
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
    return Means(fitted[: len(cells)], spread[: len(cells), : len(cells)], float(noise), degrees)


def around_best(losses: Floats) -> range:
    """The places of the sizes that decide the answers: from the one below the best, upwards."""
    first = max(min(int(losses.argmin()) - 1, len(losses) - _DECIDING), 0)
    return range(first, min(first + _DECIDING, len(losses)))


def with_scatter(means: Means, sizes: Floats, rise: float) -> Means:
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


def rise_on_less_data(least: dict[int, float], budget: int, factor: float) -> float:
    """What dividing `budget` by `factor` adds to the loss, given the `least` loss of several.

    The curve is E + A / D^β in the data D.
    """
    shares, losses = np.array(list(least)) / budget, np.array(list(least.values()))

    def fit(exponent: float) -> tuple[float, float]:
        slope, constant = np.polyfit(powers := shares**-exponent, losses, 1)
        misfit = float(np.linalg.norm(losses - constant - slope * powers))
        return misfit, slope * (factor**exponent - 1)

    return float(min(map(fit, _EXPONENTS if len(least) > 2 else [_EXPONENT]))[1])


def least_at(sizes: Floats, losses: Floats) -> Floats:
    """For each row of `losses`, the lowest point of a parabola in log b through the best three."""
    x, rows, best = np.log(sizes), np.arange(len(losses)), losses.argmin(1)
    left, right = np.maximum(best - 1, 0), np.minimum(best + 1, len(sizes) - 1)
    with np.errstate(all="ignore"):  # At an end, or beside a size that diverged, there is none.
        down, up = (
            (losses[rows, i] - losses[rows, best]) / (x[i] - x[best]) for i in (left, right)
        )
        vertex = (x[left] + x[best]) / 2 - down / (up - down) * (x[right] - x[left]) / 2
    return np.asarray(np.where(np.isfinite(vertex + up), np.exp(vertex), sizes[best]))


def depth_between(sizes: Floats, losses: Floats) -> Floats:
    """For each row, how far below the best size's loss the parabola of `least_at` goes."""
    x, rows, best = np.log(sizes), np.arange(len(losses)), losses.argmin(1)
    vertex = np.log(least_at(sizes, losses))
    beside = np.clip(best + np.sign(vertex - x[best]).astype(int), 0, len(sizes) - 1)
    near, far = (x[best] - vertex) ** 2, (x[beside] - vertex) ** 2
    with np.errstate(all="ignore"):
        depth = (losses[rows, beside] - losses[rows, best]) * near / (far - near)
    return np.asarray(np.nan_to_num(depth, nan=0, posinf=0, neginf=0))


def largest_within(
    sizes: Floats, losses: Floats, limits: Floats, chances: Floats
) -> tuple[Floats, Floats]:
    """For each row, the largest size with a loss within its limit: interpolated, and of `sizes`.

    Where none is, it is the best size. Between two sizes a convex curve lies below the straight
    line that joins them, and above the lines that come from their neighbours. A row's chance, from
    0 to 1, places its crossing between those of the two.
    """
    x, rows, limits = np.log(sizes), np.arange(len(losses)), np.maximum(limits, losses.min(1))
    last = len(sizes) - 1 - (losses <= limits[:, None])[:, ::-1].argmax(1)
    before, after, next_after = (np.clip(last + way, 0, len(sizes) - 1) for way in (-1, 1, 2))

    def crossing(one: np.ndarray, other: np.ndarray) -> Floats:
        """Where the line through two sizes rises to the limit; infinite if it does not."""
        with np.errstate(all="ignore"):
            slope = (losses[rows, other] - losses[rows, one]) / (x[other] - x[one])
            found = x[one] + (limits - losses[rows, one]) / slope
        return np.where((slope > 0) & (slope < np.inf), found, np.inf)

    straight = crossing(last, after)
    earliest = np.where(np.isfinite(straight), straight, x[last])
    latest = np.minimum(crossing(before, last), crossing(after, next_after))
    latest = np.clip(latest, earliest, x[after])
    return sizes[last] * np.exp(earliest + chances * (latest - earliest) - x[last]), sizes[last]
