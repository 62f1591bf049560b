"""One fit of every surface to all the sweeps, and the batch sizes that follow at any scale."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.analysis.laws import published, surfaces
from cbs_jax.analysis.laws.regression import Priors, Regression, Values, regress
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.surfaces import Place, Surface
from cbs_jax.analysis.laws.sweeps import Measurement, ScaledSweep, largest
from cbs_jax.analysis.laws.trend import UNKNOWN, Measured, Normal, Trend
from cbs_jax.core.curves import CostCurves, Losses, largest_within, least_at
from cbs_jax.core.run import Floats

SIZES = "recommended", "b_star", "b_crit"
# The priors of how far a sweep is off the surface: in its level, and in its log batch size. The
# first is a seed's usual luck, in log data.
_EFFECTS = 0.05, 0.05
# The same for a search, whose few rates suit some sizes better than others.
_EFFECTS_OF_A_SEARCH = 0.05, 0.25
# No form is exact, so their evidence overstates the odds between them; this power tempers it.
_TEMPERING = 0.5
# A run is wild if it is off by so many standard deviations, and by more than a usual size costs.
_WILD = 8
# b_crit is a knee, which shows in sizes down to this factor below it.
_KNEE_SHOWS = 4
# A search ends at the first size that looks too large, so an answer may lie this far beyond them.
_ROOM_OF_A_SEARCH = 4
# There is a b⋆ if the surfaces that have one carry this much of the weight.
_SURE = 0.95
# Beyond the sweeps, a loss drifts by this much log data for each unit of log distance.
_LEVEL_DRIFT = 0.06
# Sizes below 1 count too, since on a small budget the least size would hide how the answer scales.
_LOG_SIZES = np.arange(-5, 40, 0.05)
# So many curves are drawn, over this distance in log b either side of an answer.
_DRAWS, _REACH = 1000, 12
# An unpriced limit is taken to be so many times b⋆, only to judge whether a run has few steps.
_LIMIT_OVER_LEAST = 3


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

        is_guided = any(x.is_guided for _, x in self._cells)
        effects = _EFFECTS_OF_A_SEARCH if is_guided else _EFFECTS

        def fit(surface: Surface) -> Regression:
            def predict(parameters: Floats, own: Floats) -> Floats:
                return surface.value(parameters, place._replace(b=place.b - own[1]), own[0])

            noise = 0.1 if self.has_final_losses else 0.03
            return regress(predict, sample, Priors(surface.priors, effects, noise, misfit=0.02))

        forms = surfaces.OF_FINAL_LOSS if self.has_final_losses else surfaces.OF_EXAMPLES
        fits = list(map(fit, forms))
        odds = np.log([form.prior for form in forms])
        weights = special.softmax(odds + [_TEMPERING * x.log_evidence for x in fits]).tolist()
        self.fitted = sorted(map(FittedSurface, forms, fits, weights), key=lambda x: -x.weight)
        self._measured = functools.cache(self._measure)
        self._shapes = functools.cache(self._draw_shapes)

    def log_size(self, name: str, point: Floats) -> Normal:
        """One of `SIZES` at any point, for a new sweep with an effect of its own."""
        mean, variance = self.trend(name, point).at(point, self.span.nearest(point))
        return Normal(mean, variance + self.fitted[0].regression.spreads[1] ** 2)

    def trend(self, name: str, point: Floats) -> Trend:
        """That of one of `SIZES`, on the way from the sweeps to a point."""
        middle, length = self.span.scale(np.zeros(2)), self.sweeps[0].sweep.tokens_per_example
        level = None
        if length and published.covers(middle, length):
            tokens = published.size(middle.data, 0 if name == "b_star" else self.overhead_of(name))
            level = Normal(math.log(tokens / length), published.SPREAD**2)
        limit = math.exp(self._measured("recommended" if self.prices_data else "b_star").means[0])
        limit *= 1 if self.prices_data else _LIMIT_OVER_LEAST
        examples = middle.examples(length)
        # Steps grow with about the root of the data.
        return Trend(self._measured(name), examples / limit * math.exp(point[1] / 4), level)

    def curves(self, point: Floats, name: str = "recommended", doubt: float = 0.0) -> CostCurves:
        """The largest sweep's cost curves, moved to where one of `SIZES` lies at a point.

        Args:
            doubt: The variance of a further error in every log size.
        """
        log_sizes, rows, own = self._shapes(name)
        mean, variance = self.log_size(name, point)
        sizes = np.exp(log_sizes + mean - own.mean)
        is_size = sizes >= min(1, sizes[-2])
        spread = math.sqrt(max(variance - own.variance, 0) + doubt)
        return CostCurves(
            sizes=np.append(1, sizes[is_size][1:]) if sizes[0] < 1 else sizes,
            draws=rows[1:, is_size],
            centre=rows[0, is_size],
            stretch=np.exp(spread * evenly_normal(len(rows) - 1)),
            is_smooth=True,
            losses=self._losses(name, point) if self.has_final_losses else None,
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
            size = size if name == "b_star" else max(size, 1)
            # A run that was stopped early says nothing of its size.
            expensive = min(x.value for x in sweep.measured) + math.log1p(sweep.question.overhead)
            run = [
                x.batch_size for x in sweep.measurements if not x.is_bound or x.value > expensive
            ]
            room = _ROOM_OF_A_SEARCH if sweep.sweep.is_sparse and name != "b_star" else 1
            most = max(run) * max(_KNEE_SHOWS if name == "b_crit" else 1, room)
            sides.append((size > most) - (size < min(run) / room))
        return 0 if sides.count(0) >= min(2, len(sides)) else 1 if sum(sides) > 0 else -1

    @property
    def prices_data(self) -> bool:
        """Whether it is known what less data costs, which a limit on final losses needs."""
        if not self.has_final_losses or self.assumes_price:
            return True
        return bool(self._price_slopes) and bool(np.median(self._price_slopes) > 0)

    @functools.cached_property
    def assumes_price(self) -> bool:
        """Whether that is the published one, since the runs do not show it."""
        own = largest(self.sweeps)
        is_published = published.covers(own.scale, own.sweep.tokens_per_example)
        return self.has_final_losses and is_published and self._level > 0 and not self._price_slopes

    @functools.cached_property
    def _price_slopes(self) -> list[float]:
        slopes = [
            (short.value - cell.value) / math.log(short.shortened_by)
            for sweep in self.sweeps
            for short in sweep.measurements
            for cell in sweep.measured
            if short.shortened_by > 1 and short.batch_size == cell.batch_size
        ]
        if self.span.varies[1] and not self.span.is_confounded:
            least = [min(cell.value for cell in sweep.measured) for sweep in self.sweeps]
            points = self.span.points * self.span.varies
            slopes = [-np.linalg.lstsq(points, np.subtract(least, np.mean(least)))[0][1]]
        return slopes

    def _forms(self, name: str) -> list[FittedSurface]:
        """The surfaces that have a say in an answer. McCandlish's form defines b_crit for steps."""
        if name == "b_crit" and not self.has_final_losses:
            return [x._replace(weight=1) for x in self.fitted if x.surface.name == "mccandlish"]
        return [x for x in self.fitted if x.surface.has_least or name != "b_star"]

    def _likely(self, name: str) -> list[FittedSurface]:
        forms = self._forms(name)
        return [x for x in forms if x.weight >= 1e-3 * forms[0].weight]

    def _at(self, name: str, points: Floats) -> tuple[Floats, Floats]:
        """What the surfaces alone say of a log size at some points, with its covariance."""

        def under(fitted: FittedSurface) -> tuple[Floats, Floats]:
            read = functools.partial(self._read, name, fitted.surface)
            return fitted.regression.linearised(lambda x: np.array([read(x, at) for at in points]))

        forms = self._likely(name)
        weights = np.array([x.weight for x in forms]) + np.finfo(float).tiny
        means, covariances = map(np.array, zip(*map(under, forms), strict=True))
        between = np.cov(means.T, aweights=weights, ddof=0) if forms[1:] else 0
        return np.average(means, 0, weights), np.average(covariances, 0, weights) + between

    def _measure(self, name: str) -> Measured:
        seen = np.eye(2) - self.span.blind
        means, covariance = self._at(name, np.vstack([np.zeros(2), seen / 2, -seen / 2]))
        slopes = np.block([[1, np.zeros(4)], [np.zeros((2, 1)), np.eye(2), -np.eye(2)]])
        covariance = slopes @ covariance @ slopes.T
        covariance[1:, 1:] += UNKNOWN * self.span.blind
        if self.assumes_price and name != "b_star":  # A limit moves with about the price's root.
            covariance[0, 0] += (published.PRICE_SPREAD / 2) ** 2
        return Measured(slopes @ means, covariance)

    def _draw(self, name: str, point: Floats, log_sizes: Floats) -> tuple[Floats, Floats, Floats]:
        """The mean curve and then plausible ones: their costs, least values and prices."""
        forms = self._likely("recommended" if name == "b_star" else name)
        weights = np.array([x.weight for x in forms]) / sum(x.weight for x in forms)
        rng, found = np.random.default_rng(0), []
        for (surface, regression, _), weight in zip(forms, weights, strict=True):
            draws = regression.draws(math.ceil(weight * _DRAWS), rng)
            columns = np.hstack([regression.parameters[:, None], draws])
            values, prices = self._costs(name, surface, columns, point, log_sizes)
            least = values.min(1) if self.has_final_losses else np.zeros(len(values))
            costs = (values - least[:, None]) / prices[:, None]
            found.append(np.column_stack([costs, least, prices]))
        rows = np.vstack([weights @ [own[0] for own in found], *(own[1:] for own in found)])
        return rows[:, :-2], rows[:, -2], rows[:, -1]

    def _draw_shapes(self, name: str) -> tuple[Floats, Floats, Normal]:
        """At the largest sweep: some log sizes, the curves there, and what they say of a size."""
        point = self.span.point(largest(self.sweeps).scale)
        means, covariance = self._at(name, point[None])
        log_sizes = _LOG_SIZES[np.abs(_LOG_SIZES - means[0]) < _REACH][::2]
        return log_sizes, self._draw(name, point, log_sizes)[0], Normal(means[0], covariance[0, 0])

    def _losses(self, name: str, point: Floats) -> Losses:
        """At a point, as far as the sweeps differ in its direction."""
        seen = point - self.span.blind @ point
        middle = max(self.log_size(name, seen).mean, 0)
        _, least, prices = self._draw(name, seen, np.maximum(middle + np.arange(-6, 2, 0.4), 0))
        # A new sweep has a level of its own, which drifts too.
        drift = _LEVEL_DRIFT * self.span.distance(self.span.scale(point))
        spread = math.hypot(self.fitted[0].regression.spreads[0], drift)
        least[1:] += prices[1:] * spread * np.random.default_rng(1).standard_normal(len(least) - 1)
        return Losses(self._level + self.unit * least, self.unit * prices)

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
        if self.assumes_price:
            return values, np.full(len(values), published.PRICE * self._level / self.unit)
        less = math.log1p(self.overhead_of(name))
        rises = curves(less).min(1) - values.min(1)
        return values, np.maximum(rises, 1e-12) / less


def _usual_gap(sweeps: Sequence[ScaledSweep]) -> float:
    """How far a size's loss is, as a rule, from the median of its sweep."""
    losses = [np.array([cell.value for cell in sweep.measured]) for sweep in sweeps]
    gaps = np.abs(np.concatenate([own - np.median(own) for own in losses]))
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0


def evenly_normal(count: int) -> Floats:
    """So many normal quantiles in a random order, which scatter less than random values would."""
    levels = (np.random.default_rng(0).permutation(count) + 0.5) / count
    return np.asarray(special.ndtri(levels))
