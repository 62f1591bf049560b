"""The likelihood of a form, and a map of it around its maximum.

Log steps are normal about the curve, and a censored run contributes the chance of needing more
steps than it took (a Tobit model). Intervals come from the map, by profile likelihood, so they
follow its skew and need no random numbers.
"""

import dataclasses
import functools
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from cbs_jax.analysis.forms import Form
from cbs_jax.analysis.results import CONFIDENCE
from cbs_jax.analysis.sample import Sample, hazard
from cbs_jax.core.run import Floats

# Keeps the likelihood finite where a curve passes through every point.
NOISE_FLOOR = 0.003
_NEWTON_STEPS = 4
_ZOOMS = 6
_FEWEST_TO_ZOOM_ON = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Surface:
    """A form's deviance (-2 log likelihood) at many shapes, the best first.

    Attributes:
        shapes: Coordinates by shapes.
        scale, noise: Those of the best shape.
    """

    form: Form
    shapes: Floats
    deviances: Floats
    scale: float
    noise: float

    @property
    def best(self) -> Floats:
        return self.shapes[:, 0]

    def steps(self, batch_size: ArrayLike) -> Floats:
        """The best curve."""
        return self.scale * self.form.steps(self.best, np.asarray(batch_size, dtype=np.float64))

    def within(self, slack: float) -> Floats:
        """The shapes whose deviance exceeds the least by at most `slack`."""
        return self.shapes[:, self.deviances <= self.deviances[0] + slack]


def interval_slack(n: int, n_parameters: int, inflation: float = 1.0) -> float:
    """The rise in deviance that bounds an interval. It is Student's, exactly, for a linear model.

    `inflation` multiplies the variance of the estimates.
    """
    freedom = n - n_parameters
    t = special.stdtrit(freedom, (1 + CONFIDENCE) / 2)
    return n * math.log1p(inflation * t**2 / freedom)


def profile(form: Form, sample: Sample, shapes: Floats) -> tuple[Floats, Floats, Floats]:
    """The deviance of each shape at its best log scale and noise, and those two."""
    n = sample.n
    gaps = sample.means - np.log(form.steps(shapes[..., None], sample.sizes))
    centre = gaps @ sample.counts / n
    squares = (gaps - centre[:, None]) ** 2 @ sample.counts + sample.scatter + n * NOISE_FLOOR**2
    if not sample.bounds.size:
        return n * np.log(squares / n) + n, centre, np.sqrt(squares / n)

    # How far each bound lies above the curve. Below a pole that is -inf, and -100 does as well.
    at_bounds = np.log(form.steps(shapes[..., None], sample.bound_sizes))
    over = np.maximum(sample.bounds - at_bounds - centre[:, None], -100)
    weights = sample.bound_counts
    # The likelihood is concave in h = 1 / noise and g = shift / noise (Olsen 1978). Newton's method
    # starts from the answer that treats the bounds above the curve as measurements.
    excess = np.maximum(over, 0)
    shift = excess @ weights / (n + (over > 0) @ weights)
    h = np.sqrt(n / (squares + excess**2 @ weights - shift * (excess @ weights)))
    g = shift * h
    for _ in range(_NEWTON_STEPS):
        z = h[:, None] * over - g[:, None]
        pull = hazard(z)
        bend = pull * (pull - z)
        slope_g = pull @ weights - n * g
        slope_h = n / h - h * squares - (pull * over) @ weights
        gg = n + bend @ weights
        gh = (bend * over) @ weights
        hh = n / h**2 + squares + (bend * over**2) @ weights
        determinant = gg * hh - gh**2
        g = g + (hh * slope_g + gh * slope_h) / determinant
        h = np.maximum(h + (gh * slope_g + gg * slope_h) / determinant, h / 4)
    tails = special.log_ndtr(g[:, None] - h[:, None] * over) @ weights
    return h**2 * squares + n * g**2 - 2 * n * np.log(h) - 2 * tails, centre + g / h, 1 / h


def explore(form: Form, sample: Sample) -> Surface:
    """Covers all of the form's shapes, then again and again those that remain plausible."""
    low, high = np.array(form.limits).T[..., None]
    lattice = _lattice(len(form.limits))
    shapes = (low + high) / 2 + (high - low) / 2 * lattice
    deviances = profile(form, sample, shapes)[0]
    slack = 1.5 * interval_slack(sample.n, form.n_parameters)
    for _ in range(_ZOOMS):
        plausible = np.count_nonzero(deviances <= deviances.min() + slack)
        kept = shapes[:, np.argsort(deviances)[: max(plausible, _FEWEST_TO_ZOOM_ON)]]
        closer = np.clip(_cover(kept, lattice), low, high)
        shapes = np.hstack([shapes, closer])
        deviances = np.append(deviances, profile(form, sample, closer)[0])
        if plausible > lattice.shape[1] / 3:
            break

    best = _polish(form, sample, shapes[:, deviances.argmin()])[:, None]
    least, log_scale, noise = profile(form, sample, best)
    shapes, deviances = np.hstack([best, shapes]), np.append(least, deviances)
    order = np.argsort(deviances, kind="stable")
    return Surface(form, shapes[:, order], deviances[order], math.exp(log_scale[0]), noise.item())


@functools.cache
def _lattice(dimensions: int) -> Floats:
    """Evenly spread points in [-1, 1]^dimensions: a Fibonacci lattice in two."""
    if dimensions == 1:
        return np.linspace(-1, 1, 233)[None]
    index = np.arange(610)
    return 2 * np.stack([index, index * 377 % 610]) / 609 - 1


def _cover(shapes: Floats, lattice: Floats) -> Floats:
    """Lays the lattice over `shapes` and a margin, along their own axes: ridges run diagonally."""
    centre = shapes.mean(axis=1, keepdims=True)
    axes = np.linalg.eigh(np.atleast_2d(np.cov(shapes))).eigenvectors
    along = axes.T @ (shapes - centre)
    low, high = along.min(axis=1, keepdims=True), along.max(axis=1, keepdims=True)
    return np.asarray(centre + axes @ ((low + high) / 2 + 0.6 * (high - low) * lattice))


def _polish(form: Form, sample: Sample, start: Floats) -> Floats:
    step = 1e-5
    unit = np.eye(len(start))
    stencil = step * np.hstack([np.zeros((len(start), 1)), unit, -unit])

    def value_and_gradient(shape: Floats) -> tuple[float, Floats]:
        deviances = profile(form, sample, shape[:, None] + stencil)[0]
        ahead, behind = np.split(deviances[1:], 2)
        return deviances[0], (ahead - behind) / (2 * step)

    options = {"ftol": 1e-11, "maxfun": 40}
    found = optimize.minimize(
        value_and_gradient, start, jac=True, method="L-BFGS-B", bounds=form.limits, options=options
    )
    return np.asarray(found.x)
