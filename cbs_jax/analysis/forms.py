"""Fits the four published forms of K(b). They describe the runs, and one defines `b_crit`.

Each form is a scale times a shape with one or two coordinates. The likelihood solves for the
scale, so only the shape is searched. Log steps are normal about the curve, and a censored run
contributes the chance of needing more steps than it took (a Tobit model). Intervals come from a map
of the likelihood, so they follow its skew and need no random numbers.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from cbs_jax.analysis.points import LogSteps, hazard
from cbs_jax.core.curves import CONFIDENCE, UNKNOWN, Estimate
from cbs_jax.core.run import Floats

FEWEST_SIZES = 3
# A form fails with a residual above the first, or above the second if seeds cannot explain it.
WORST_RESIDUAL, WORST_SYSTEMATIC_RESIDUAL = 0.2, 0.1
_MISFIT_LEVEL = 0.01
_PENALTY = 2.0
# A knee e^9 times beyond the measured sizes bends the curve by less than any run could show.
_FAR = 9.0
# Keeps the likelihood finite where a curve passes through every point.
NOISE_FLOOR = 0.003
_NEWTON_STEPS = 4
_ZOOMS = 6
_FEWEST_TO_ZOOM_ON = 12


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """A family of curves, in coordinates that suit the sizes which reached the target.

    Each method takes `shape` with the coordinates on its first axis, and broadcasts over the rest.
    """

    smallest: float
    largest: float

    name: ClassVar[str]
    formula: ClassVar[str]

    @property
    @abc.abstractmethod
    def limits(self) -> list[tuple[float, float]]:
        """The range of each coordinate."""

    @abc.abstractmethod
    def steps(self, shape: Floats, b: Floats) -> Floats:
        """K(b) at a scale of one."""

    @abc.abstractmethod
    def parameters(self, shape: Floats, scale: float) -> dict[str, float]:
        """The values of the symbols in `formula`."""

    @property
    def n_parameters(self) -> int:
        return len(self.limits) + 1

    @property
    def _knee_limits(self) -> tuple[float, float]:
        return math.log(self.smallest) - _FAR, math.log(self.largest) + _FAR

    def _pole(self, log_gap: Floats) -> Floats:
        """A pole is placed by its distance below the smallest size that reached the target."""
        return np.asarray(self.smallest * (1 - np.exp(log_gap)))


class Paper(Form):
    """Equation (3) of arXiv 2208.09814."""

    name = "paper"
    formula = "K_inf b / (b - b0)"

    @property
    def limits(self) -> list[tuple[float, float]]:
        return [(-_FAR, 0.0)]

    def steps(self, shape: Floats, b: Floats) -> Floats:
        return _over_gap(b, b - self._pole(shape[0]))

    def parameters(self, shape: Floats, scale: float) -> dict[str, float]:
        return {"K_inf": scale, "b0": float(self._pole(shape[0]))}


class McCandlish(Form):
    """McCandlish et al. 2018 (arXiv 1812.06162). The coordinate is log b_crit."""

    name = "mccandlish"
    formula = "S_min + E_min / b"

    @property
    def limits(self) -> list[tuple[float, float]]:
        return [self._knee_limits]

    def steps(self, shape: Floats, b: Floats) -> Floats:
        return np.asarray(1 + np.exp(shape[0]) / b)

    def parameters(self, shape: Floats, scale: float) -> dict[str, float]:
        return {"S_min": scale, "E_min": scale * math.exp(shape[0])}


class Nested(Form):
    """The paper's form at E = 0, and McCandlish's at b0 = 0. Here b0 may be negative."""

    name = "nested"
    formula = "(A b + E) / (b - b0)"

    @property
    def limits(self) -> list[tuple[float, float]]:
        return [self._knee_limits, (-_FAR, 3.0)]

    def steps(self, shape: Floats, b: Floats) -> Floats:
        return _over_gap(b + np.exp(shape[0]), b - self._pole(shape[1]))

    def parameters(self, shape: Floats, scale: float) -> dict[str, float]:
        return {"A": scale, "E": scale * math.exp(shape[0]), "b0": float(self._pole(shape[1]))}


class PowerLaw(Form):
    """The coordinates are the log ratio of the two terms at the smallest size, and log p."""

    name = "power"
    formula = "A + E / b^p"

    @property
    def limits(self) -> list[tuple[float, float]]:
        return [(-_FAR, _FAR + 2 * math.log(self.largest / self.smallest)), (-2.5, 1.8)]

    def steps(self, shape: Floats, b: Floats) -> Floats:
        return np.asarray(1 + np.exp(shape[0] - np.exp(shape[1]) * np.log(b / self.smallest)))

    def parameters(self, shape: Floats, scale: float) -> dict[str, float]:
        p = math.exp(shape[1])
        return {"A": scale, "E": scale * math.exp(shape[0]) * self.smallest**p, "p": p}


FORMS = (Paper, McCandlish, Nested, PowerLaw)


def _over_gap(numerator: Floats, gap: Floats) -> Floats:
    """At or below the pole, no number of steps is enough."""
    with np.errstate(divide="ignore"):
        return numerator / np.maximum(gap, 0.0)


@dataclasses.dataclass(frozen=True)
class FormFit:
    """One form of K(b), fitted. Call it with batch sizes to get steps, infinite below a pole.

    Attributes:
        residual: Root mean square, over batch sizes, of log(measured / fitted). A size that is
            only bounded counts where the curve passes below the bound.
        score: The information criterion, less that of the best form.
    """

    name: str
    formula: str
    parameters: Mapping[str, float]
    residual: float
    score: float
    steps: Callable[[ArrayLike], Floats] = dataclasses.field(repr=False, compare=False)

    def __call__(self, batch_size: ArrayLike) -> Floats:
        return self.steps(batch_size)


@dataclasses.dataclass(frozen=True, eq=False)
class LikelihoodMap:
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


@dataclasses.dataclass(frozen=True)
class RankedForm:
    """A fitted form and how well it does.

    Attributes:
        slack: The rise in deviance that bounds its intervals.
        fits: Whether it passes close to the points.
    """

    likelihood: LikelihoodMap
    summary: FormFit
    slack: float
    fits: bool


def rank_forms(sample: LogSteps) -> list[RankedForm]:
    """Fits each form that has fewer parameters than there are sizes. The best comes first."""
    if len(sample.sizes) < FEWEST_SIZES:
        return []
    forms = [form(float(sample.sizes[0]), float(sample.sizes[-1])) for form in FORMS]
    maps = [explore(form, sample) for form in forms if form.n_parameters < len(sample.sizes)]
    scores = np.array([s.deviances[0] + _PENALTY * s.form.n_parameters for s in maps])
    order = np.argsort(scores, kind="stable")
    return [_judge(maps[i], sample, float(scores[i] - scores.min())) for i in order]


def _judge(likelihood: LikelihoodMap, sample: LogSteps, score: float) -> RankedForm:
    form = likelihood.form
    misses = sample.measured - np.log(likelihood.steps(sample.sizes))
    bounded = [point for point in sample.points if point.at_least]
    ratios = [(point.at_least or 0) / likelihood.steps(point.batch_size) for point in bounded]
    broken_bounds = [math.log(ratio) for ratio in ratios if ratio > 1]
    residual = math.sqrt(np.mean(np.square([*misses, *broken_bounds])))

    # The F test for lack of fit. Seeds do not average a systematic error away, so where there is
    # one, the intervals take their variance from the misses and not from the pooled noise.
    systematic, inflation = False, 1.0
    if sample.repeats:
        freedom = len(sample.sizes) - form.n_parameters
        between = (misses**2 @ sample.counts + np.square(broken_bounds).sum()) / freedom
        within = sample.scatter / sample.repeats + NOISE_FLOOR**2
        systematic = special.fdtrc(freedom, sample.repeats, between / within) < _MISFIT_LEVEL
        if systematic:
            pooled = (between * freedom + within * sample.repeats) / (freedom + sample.repeats)
            inflation = between / pooled

    parameters = form.parameters(likelihood.best, likelihood.scale)
    return RankedForm(
        likelihood,
        FormFit(form.name, form.formula, parameters, residual, score, likelihood.steps),
        slack=interval_slack(sample.n, form.n_parameters, inflation),
        fits=residual <= (WORST_SYSTEMATIC_RESIDUAL if systematic else WORST_RESIDUAL),
    )


def critical_size(ranked: list[RankedForm]) -> Estimate:
    """`b_crit` with its profile-likelihood interval, whether or not that form is the best."""
    for candidate in ranked:
        form = candidate.likelihood.form
        if isinstance(form, McCandlish):
            knees = np.exp(candidate.likelihood.within(candidate.slack)[0])
            # A knee this far out stands for none: K shows no sign of levelling off, or of falling.
            knees[knees > 1000 * form.largest] = math.inf
            knees[knees < form.smallest / 1000] = 0
            value, high = (float(x) if x < math.inf else None for x in (knees[0], knees.max()))
            low = float(min(knees.min(), 1000 * form.largest))
            return Estimate(value, (low, high), "upper" if value is None else None)
    return UNKNOWN


def interval_slack(n: int, n_parameters: int, inflation: float = 1.0) -> float:
    """The rise in deviance that bounds an interval. It is Student's, exactly, for a linear model.

    `inflation` multiplies the variance of the estimates.
    """
    freedom = n - n_parameters
    t = special.stdtrit(freedom, (1 + CONFIDENCE) / 2)
    return n * math.log1p(inflation * t**2 / freedom)


def profile(form: Form, sample: LogSteps, shapes: Floats) -> tuple[Floats, Floats, Floats]:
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


def explore(form: Form, sample: LogSteps) -> LikelihoodMap:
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
    return LikelihoodMap(
        form, shapes[:, order], deviances[order], math.exp(log_scale[0]), noise.item()
    )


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


def _polish(form: Form, sample: LogSteps, start: Floats) -> Floats:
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
