"""One fit of every surface to all the sweeps, and the batch sizes that follow at any scale."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.analysis.laws import surfaces
from cbs_jax.analysis.laws.regression import Priors, Regression, Values, regress
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.surfaces import Place, Surface
from cbs_jax.analysis.laws.sweeps import Measurement, ScaledSweep
from cbs_jax.core.curves import CostCurves, Losses, largest_within, least_at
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
# Beyond the sweeps, a loss drifts so many times as far, in log data, as a size does in logs.
_LEVEL_DRIFT = 2
_LOG_SIZES = np.arange(0, 40, 0.05)
# So many curves are drawn, over this distance in log b either side of an answer.
_DRAWS, _REACH = 1000, 12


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

    def __init__(self, sweeps: Sequence[ScaledSweep]) -> None:
        self.sweeps, self.has_final_losses = sweeps, sweeps[0].has_final_losses
        self.span = Span.of(sweeps)
        self._cells = [
            (index, cell) for index, sweep in enumerate(sweeps) for cell in sweep.measurements
        ]
        owners = np.array([index for index, _ in self._cells])
        sizes, values, runs, bounds, factors = np.transpose(
            [(x.batch_size, x.value, x.runs, x.is_bound, x.shortened_by) for _, x in self._cells]
        )
        self._centre = float(np.log(sizes).mean())
        self.unit = _usual_gap(sweeps) if self.has_final_losses else 1.0
        self._level = float(np.median(values))
        sample = Values((values - self._level) / self.unit, owners, runs, bounds > 0)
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

    def curves(self, point: Floats, name: str = "recommended", drift: float = 0.0) -> CostCurves:
        """The cost curves of a new sweep at a point, around one of `SIZES`.

        Args:
            drift: The variance of a further error in every log size.
        """
        rng, forms = (
            np.random.default_rng(0),
            self._likely("recommended" if name == "b_star" else name),
        )
        middle = max(self.log_size(name, point).mean, 0)
        log_sizes = _LOG_SIZES[np.abs(_LOG_SIZES - middle) < _REACH][::2]
        weights = np.array([x.weight for x in forms]) / sum(x.weight for x in forms)

        def costs(surface: Surface, parameters: Floats) -> tuple[Floats, Floats]:
            return self._costs(name, surface, parameters, point, log_sizes)

        centre, price, least = 0.0, 0.0, 0.0
        draws, spreads, leasts, prices = [], [], [], []
        for (surface, regression, _), weight in zip(forms, weights, strict=True):
            count = math.ceil(weight * _DRAWS)
            columns = np.hstack([regression.parameters[:, None], regression.draws(count, rng)])
            values, own_prices = costs(surface, columns)
            lowest = values.min(1) if self.has_final_losses else np.zeros(len(values))
            rows = (values - lowest[:, None]) / own_prices[:, None]
            centre, least = centre + weight * rows[0], least + weight * lowest[0]
            price += weight * own_prices[0]
            # A new sweep has a level of its own, which drifts as its sizes do.
            level = math.sqrt(regression.spreads[0] ** 2 + _LEVEL_DRIFT**2 * drift)
            leasts += [*lowest[1:] + own_prices[1:] * level * rng.standard_normal(count)]
            prices += [*own_prices[1:]]
            draws.append(rows[1:])
            spreads += [math.sqrt(regression.spreads[1] ** 2 + drift)] * count
        losses = Losses(
            self._level + self.unit * np.array([least, *leasts]),
            self.unit * np.array([price, *prices]),
        )
        return CostCurves(
            sizes=np.exp(log_sizes),
            draws=np.vstack(draws),
            centre=np.asarray(centre),
            stretch=np.exp(spreads * special.ndtri(rng.permutation(_evenly(len(spreads))))),
            is_smooth=True,
            losses=losses if self.has_final_losses else None,
            is_priced=self.prices_data,
        )

    def overhead_of(self, name: str) -> float:
        """The share of extra examples that defines an answer. At b_crit they have doubled."""
        return 1.0 if name == "b_crit" else self.sweeps[0].question.overhead

    def wild_cells(self) -> Iterator[tuple[int, Measurement]]:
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
            expensive = min(x.value for x in sweep.measured) + math.log1p(sweep.question.overhead)
            run = [
                x.batch_size for x in sweep.measurements if not x.is_bound or x.value > expensive
            ]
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
            for short in sweep.measurements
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

    def _likely(self, name: str) -> list[FittedSurface]:
        forms = self._forms(name)
        return [x for x in forms if x.weight >= 1e-3 * forms[0].weight]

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

        weights, means, variances = np.transpose([under(x) for x in self._likely(name)])
        weights = weights + np.finfo(float).tiny
        mean = np.average(means, weights=weights)
        return Normal(mean, np.average(variances + (means - mean) ** 2, weights=weights))

    def _read(self, name: str, surface: Surface, parameters: Floats, point: Floats) -> Floats:
        """A log size, for each column of `parameters`."""
        values, prices = self._costs(name, surface, parameters, point, _LOG_SIZES)
        sizes = np.exp(_LOG_SIZES)
        if name == "b_star":
            return np.log(least_at(sizes, values))
        return np.log(largest_within(sizes, values, prices * math.log1p(self.overhead_of(name))))

    def _costs(
        self, name: str, surface: Surface, parameters: Floats, point: Floats, log_sizes: Floats
    ) -> tuple[Floats, Floats]:
        """For each column of `parameters`: a curve, and how far it rises for a unit of log N."""

        def curves(shortened: float) -> Floats:
            place = Place(point[0], point[1], log_sizes - self._centre, shortened)
            with np.errstate(all="ignore"):
                values = surface.value(parameters[..., None], place, 0)
            return np.nan_to_num(values, nan=1e100, posinf=1e100)

        values = curves(0)
        if not self.has_final_losses:
            return values + self._level, np.ones(len(values))
        less = math.log1p(self.overhead_of(name))
        rises = curves(less).min(1) - values.min(1)
        return values, np.maximum(rises, 1e-12) / less


def _usual_gap(sweeps: Sequence[ScaledSweep]) -> float:
    """How far a size's loss is, as a rule, from the median of its sweep."""
    losses = [np.array([cell.value for cell in sweep.measured]) for sweep in sweeps]
    gaps = np.abs(np.concatenate([own - np.median(own) for own in losses]))
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0


def _evenly(count: int) -> Floats:
    """So many quantiles, which scatter less than random ones would."""
    return np.asarray((np.arange(count) + 0.5) / count)
