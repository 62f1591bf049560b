"""One fit of every surface to all the sweeps, and the batch sizes that follow at any scale."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.analysis.laws import surfaces
from cbs_jax.analysis.laws.regression import Priors, Regression, Sample, regress
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.surfaces import Place, Surface
from cbs_jax.analysis.laws.sweeps import Cell, Sweep
from cbs_jax.core.run import Floats

SIZES = "recommended", "b_star", "b_crit"
# The priors of how far a sweep is off the surface: in its level, and in its log batch size. The
# first is a seed's usual luck, in log data.
_EFFECTS = 0.05, 0.05
# No form is exact, so their evidence overstates the odds between them; this power tempers it.
_TEMPERING = 0.5
# A run is wild if it is off by so many standard deviations, and by more than a usual size costs.
_WILD = 8
# b_crit is a knee, which shows in sizes down to this factor below it.
_KNEE_SHOWS = 4
# There is a b⋆ if the surfaces that have one carry this much of the weight.
_SURE = 0.95
_LOG_SIZES = np.arange(0, 40, 0.05)


class Normal(NamedTuple):
    """What is known of a number, such as the log of a batch size."""

    mean: float
    variance: float


class FittedSurface(NamedTuple):
    """A form with its fitted parameters, and its share in the answers."""

    surface: Surface
    regression: Regression
    weight: float


class Law:
    """The surfaces that fit some sweeps, each with its weight.

    Attributes:
        fitted: The surfaces, the likeliest first.
        unit: What a surface's values are multiples of.
    """

    def __init__(self, sweeps: Sequence[Sweep]) -> None:
        self.sweeps, self.has_final_losses = sweeps, sweeps[0].has_final_losses
        self.span = Span.of(sweeps)
        self._cells = [(index, cell) for index, sweep in enumerate(sweeps) for cell in sweep.cells]
        owners = np.array([index for index, _ in self._cells])
        sizes, values, runs, bounds, factors = np.transpose(
            [(x.batch_size, x.value, x.runs, x.is_bound, x.shortened_by) for _, x in self._cells]
        )
        self._centre = float(np.log(sizes).mean())
        self.unit = _usual_gap(sweeps) if self.has_final_losses else 1.0
        sample = Sample((values - np.median(values)) / self.unit, owners, runs, bounds > 0)
        n, d = self.span.points[owners].T
        place = Place(n, d, np.log(sizes) - self._centre, np.log(factors))

        def fit(surface: Surface) -> Regression:
            def predict(parameters: Floats, effects: Floats) -> Floats:
                return surface.value(parameters, place._replace(b=place.b - effects[1]), effects[0])

            noise = 0.1 if self.has_final_losses else 0.03
            return regress(predict, sample, Priors(surface.priors, _EFFECTS, noise, misfit=0.02))

        forms = surfaces.OF_FINAL_LOSS if self.has_final_losses else surfaces.OF_EXAMPLES
        fits = list(map(fit, forms))
        weights = special.softmax([_TEMPERING * x.log_evidence for x in fits]).tolist()
        self.fitted = sorted(map(FittedSurface, forms, fits, weights), key=lambda x: -x.weight)

    def log_size(self, name: str, point: Floats) -> Normal:
        """One of `SIZES` at a point of the span, for a new sweep with an effect of its own."""
        return self._average(name, lambda read: read(point), with_effect=True)

    def exponent(self, name: str, direction: Floats) -> Normal:
        """The slope of a log size in that direction, at the middle of the span."""
        return self._average(name, lambda read: read(direction / 2) - read(-direction / 2))

    def values(self, point: Floats, sizes: Floats) -> Floats:
        """The final loss or log examples at some batch sizes, up to a constant."""
        place = Place(point[0], point[1], np.log(sizes) - self._centre)
        own = (x.weight * x.surface.value(x.regression.parameters, place, 0) for x in self.fitted)
        return np.asarray(self.unit * sum(own))

    def wild_cells(self) -> Iterator[tuple[int, Cell]]:
        """Yields the index of the sweep and the cell, for each that lies far off the surface."""
        fit = self.fitted[0].regression
        least = 1 if self.has_final_losses else 0.5
        is_wild = np.abs(fit.residuals) > np.maximum(_WILD * fit.errors, least)
        return (pair for pair, wild in zip(self._cells, is_wild, strict=True) if wild)

    def beyond_sizes(self, name: str) -> int:
        """Returns -1 for an answer below the sizes run, 1 above, or 0 if two sweeps span it."""
        if sum(x.weight for x in self._forms(name)) < _SURE:
            return -1
        sides = []
        for sweep, point in zip(self.sweeps, self.span.points, strict=True):
            size = math.exp(self.log_size(name, point).mean)
            # A run that was stopped early says nothing of its size.
            dear = min(x.value for x in sweep.measured) + math.log1p(sweep.question.overhead)
            run = [x.batch_size for x in sweep.cells if not x.is_bound or x.value > dear]
            largest = max(run) * (_KNEE_SHOWS if name == "b_crit" else 1)
            sides.append((size > largest) - (size < min(run)))
        return 0 if sides.count(0) >= min(2, len(sides)) else 1 if sum(sides) > 0 else -1

    @functools.cached_property
    def prices_data(self) -> bool:
        """Whether the runs show what less data costs, which a limit on final losses needs."""
        if not self.has_final_losses:
            return True
        slopes = [
            (short.value - cell.value) / math.log(short.shortened_by)
            for sweep in self.sweeps
            for short in sweep.cells
            for cell in sweep.measured
            if short.shortened_by > 1 and short.batch_size == cell.batch_size
        ]
        if self.span.varies[1] and not (self.span.is_confounded or self.span.is_one_scale):
            least = [min(cell.value for cell in sweep.measured) for sweep in self.sweeps]
            points = self.span.points * self.span.varies
            slopes = [-np.linalg.lstsq(points, np.subtract(least, np.mean(least)))[0][1]]
        return bool(slopes) and bool(np.median(slopes) > 0)

    def _forms(self, name: str) -> list[FittedSurface]:
        """The surfaces that have a say in an answer. McCandlish's form defines b_crit for steps."""
        if name == "b_crit" and not self.has_final_losses:
            return [x._replace(weight=1) for x in self.fitted if x.surface.name == "mccandlish"]
        return [x for x in self.fitted if x.surface.has_least or name != "b_star"]

    def _average(
        self,
        name: str,
        function: Callable[[Callable[[Floats], Floats]], Floats],
        with_effect: bool = False,
    ) -> Normal:
        """Averages `function(read)` over the surfaces, where `read(point)` is a log size."""

        def under(fitted: FittedSurface) -> tuple[float, float, float]:
            mean, variance = fitted.regression.linearised(
                lambda x: function(functools.partial(self._read, name, fitted.surface, x))
            )
            return fitted.weight, mean, variance + with_effect * fitted.regression.spreads[1] ** 2

        forms = self._forms(name)
        likely = (x for x in forms if x.weight >= 1e-3 * forms[0].weight)
        weights, means, variances = np.transpose([under(x) for x in likely])
        weights = weights + np.finfo(float).tiny
        mean = np.average(means, weights=weights)
        return Normal(mean, np.average(variances + (means - mean) ** 2, weights=weights))

    def _read(self, name: str, surface: Surface, parameters: Floats, point: Floats) -> Floats:
        """A log size, for each column of `parameters`."""

        def curves(shortened: float) -> Floats:
            place = Place(point[0], point[1], _LOG_SIZES - self._centre, shortened)
            with np.errstate(all="ignore"):
                values = surface.value(parameters[..., None], place, 0)
            return np.nan_to_num(values, nan=1e100, posinf=1e100)

        if name == "b_star":
            return _least_at(curves(0))
        more = math.log(2) if name == "b_crit" else math.log1p(self.sweeps[0].question.overhead)
        limits = curves(more).min(1) if self.has_final_losses else curves(0).min(1) + more
        return _crossing(curves(0), limits)


def _usual_gap(sweeps: Sequence[Sweep]) -> float:
    """How far a size's loss is, as a rule, from the median of its sweep."""
    losses = [np.array([cell.value for cell in sweep.measured]) for sweep in sweeps]
    gaps = np.abs(np.concatenate([own - np.median(own) for own in losses]))
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0


def _least_at(curves: Floats) -> Floats:
    """The log size at which each curve is least, by a parabola so that it moves smoothly."""
    best = np.clip(curves.argmin(1), 1, len(_LOG_SIZES) - 2)
    left, middle, right = (curves[np.arange(len(curves)), best + way] for way in (-1, 0, 1))
    shift = (left - right) / np.maximum(2 * (left - 2 * middle + right), 1e-300)
    return np.asarray(_LOG_SIZES[best] + _LOG_SIZES[1] * np.clip(shift, -1, 1))


def _crossing(curves: Floats, limits: Floats) -> Floats:
    """The log size at which each curve rises through its limit."""
    pairs = zip(curves, limits, curves.argmin(1), strict=True)
    return np.array([np.interp(limit, x[best:], _LOG_SIZES[best:]) for x, limit, best in pairs])
