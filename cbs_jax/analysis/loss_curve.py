"""The arithmetic of final losses: their means and noise, and the sizes that are read off them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.budget_results import FinalLoss
from cbs_jax.analysis.observations import Floats

DRAWS = 4000
# The noise is measured at so many sizes, and the others weigh this much in a seed's effect.
_DECIDING, _FAR_WEIGHT = 4, 1e-3
# Over a wider range of sizes than this, a parabola's misfit would swamp the noise.
_WIDEST_PARABOLA = 10
# Measured on real runs: the noise, as a share of what a sixth less data adds to the loss. This
# prior weighs as much as so many degrees of freedom.
PRIOR_NOISE, PRIOR_DEGREES = 0.25, 6
# The exponent of the loss in the data, where two budgets cannot tell it (Hoffmann et al. 2022).
_EXPONENT = 0.28
_EXPONENTS = np.linspace(0.05, 1, 96)


class Means(NamedTuple):
    """The mean loss of some cells. Their covariance is `noise`² times `spread`."""

    values: Floats
    spread: Floats
    noise: float
    degrees: int  # Of freedom in `noise`; 0 if it is unknown.

    def draws(self, rng: np.random.Generator) -> Floats:
        """Rows of means that the runs cannot tell from their own, by Student's t."""
        scales = self.noise * np.sqrt(self.degrees / rng.chisquare(self.degrees, (DRAWS, 1)))
        errors = rng.standard_normal((DRAWS, len(self.values))) @ np.linalg.cholesky(self.spread).T
        return np.asarray(self.values + scales * errors)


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


def with_scatter(means: Means, sizes: Floats) -> Means:
    """`means`, whose first cells have these `sizes`, with their scatter as noise if it has none.

    The parabola's own misfit counts as noise, so this errs on the wide side.
    """
    near = around_best(means.values[: len(sizes)])
    losses, x = means.values[near], np.log(sizes[near])
    if means.degrees or len(near) < 4 or np.ptp(x) > np.log(_WIDEST_PARABOLA):
        return means
    misses = losses - np.polynomial.Polynomial.fit(x, losses, 2)(x)
    degrees = len(near) - 3
    return means._replace(noise=float(np.linalg.norm(misses) / degrees**0.5), degrees=degrees)


def with_prior(means: Means, rise: float) -> Means:
    """`means`, with its noise drawn towards what is usual beside this `rise` on less data."""
    degrees = means.degrees + PRIOR_DEGREES
    squares = means.degrees * means.noise**2 + PRIOR_DEGREES * (PRIOR_NOISE * rise) ** 2
    return means._replace(noise=(squares / degrees) ** 0.5, degrees=degrees)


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


def largest_within(
    sizes: Floats, losses: Floats, limits: Floats, chances: Floats
) -> tuple[Floats, Floats]:
    """For each row, the largest size with a loss within its limit: interpolated, and of `sizes`.

    Where none is, it is the best size. Across a gap of over an octave, or before a size that
    diverged, a straight line errs low; a row's chance, from 0 to 1, says by how much.
    """
    x, rows, limits = np.log(sizes), np.arange(len(losses)), np.maximum(limits, losses.min(1))
    last = len(sizes) - 1 - (losses <= limits[:, None])[:, ::-1].argmax(1)
    after = np.minimum(last + 1, len(sizes) - 1)
    gap = np.where(after > last, losses[rows, after] - losses[rows, last], np.inf)
    width = x[after] - x[last]
    power = 1 + chances * np.clip(width / np.log(2) - 1, 0, 1)
    share = np.where(np.isinf(gap), chances, ((limits - losses[rows, last]) / gap) ** (1 / power))
    return sizes[last] * np.exp(share * width), sizes[last]
