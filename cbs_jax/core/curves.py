"""Plausible curves of the examples needed against the batch size, and the sizes read from them.

A fit, a fixed budget, a pilot and a law each make `CostCurves`. Every answer and its interval is
then read here, in one way.
"""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cbs_jax.core.run import Floats

CONFIDENCE = 0.9
# Costs that differ by rounding alone are equal.
_TIE = 1e-9


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A value, such as a batch size, with its 90% interval.

    Attributes:
        value: None where the runs cannot tell.
        interval: None where the noise is unknown. Its upper end is None where there is no bound.
        edge: Set when the value is an end of the range of sizes, so the truth may lie beyond it.
    """

    value: float | None = None
    interval: tuple[float, float | None] | None = None
    edge: Literal["lower", "upper"] | None = None

    def leaning(self, share: float) -> float | None:
        """The value, moved this share of the way in logs to the lower end of its interval."""
        if not (self.value and self.interval):
            return self.value
        return float(self.value * (self.interval[0] / self.value) ** share)


UNKNOWN = Estimate()


class Calibration(NamedTuple):
    """How draws become an interval that holds 90% of the time. Each kind of evidence has its own.

    Attributes:
        tail: The share of the draws that is left out at each end.
        upper_tail: The same, above the largest efficient size.
        slack: In log examples, how much too low the least of a noisy curve may be.
        open_below: An interval that starts below this size starts at 1.
        open_from: An interval that comes to this size has no upper end.
    """

    tail: float = (1 - CONFIDENCE) / 2
    upper_tail: float = (1 - CONFIDENCE) / 2
    slack: float = 0.0
    open_below: float = 0.0
    open_from: float = math.inf


class Losses(NamedTuple):
    """What turns curves on a fixed budget back into losses. The central curve's values are first.

    Attributes:
        least: Each curve's least loss.
        per_cost: The loss that one unit of its log N stands for.
    """

    least: Floats
    per_cost: Floats


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CostCurves:
    """Equally likely curves of N(b), the examples that a size needs.

    Attributes:
        sizes: In rising order.
        draws: A row of log N for each curve, with a column for each size.
        centre: The best single curve. Without one, an answer is the median over the draws.
        smallest: No answer lies below this size, though a lower cost there widens its interval.
        stretch: For each draw, a further factor by which its answers are off.
        bow: For each draw, from 0 to 1, how far it sags below a straight line between two sizes.
        is_smooth: Whether the least of a curve may lie between two of its sizes.
        losses: For a fixed budget, whose curves count from their own least and not in examples.
        is_priced: False for losses whose worth in data is unknown, which show only the best size.
    """

    sizes: Floats
    draws: Floats
    centre: Floats | None = None
    smallest: float = 0.0
    stretch: Floats | float = 1.0
    bow: Floats | float = 0.0
    is_smooth: bool = False
    losses: Losses | None = None
    is_priced: bool = True
    calibration: Calibration = Calibration()  # noqa: RUF009 (it is immutable)

    @property
    def size_range(self) -> tuple[float, float]:
        """The sizes between which answers are sought."""
        return max(self.smallest, float(self.sizes[0])), float(self.sizes[-1])

    @property
    def loss_per_cost(self) -> float | None:
        """On a fixed budget, the loss that one unit of log N stands for."""
        return None if self.losses is None else float(self.losses.per_cost[0])

    def cheapest(self) -> Estimate:
        """b⋆, the size that needs the fewest examples."""
        sizes, draws = self._in_range
        read = least_at if self.is_smooth else _least_of
        found = read(sizes, draws)
        value = np.median(found) if self.centre is None else read(sizes, self.centre[None])[0]
        return self.estimate(float(value), found * self.stretch)

    def largest_efficient(self, overhead: float) -> Estimate:
        """The largest size that needs at most this share more examples than the cheapest."""
        if not self.is_priced:
            return UNKNOWN
        sizes, draws = self._in_range
        allowed = math.log1p(overhead)
        central = draws if self.centre is None else self.centre[None]
        value = np.median(largest_within(sizes, central, allowed))
        lows = largest_within(self.sizes, self.draws, allowed, self.bow)
        highs = largest_within(sizes, draws, allowed + self.calibration.slack, self.bow)
        return self.estimate(whole(value), whole(lows * self.stretch), whole(highs * self.stretch))

    def estimate(self, value: float, lows: ArrayLike, highs: ArrayLike | None = None) -> Estimate:
        """`value`, with an interval from the answers of the draws. Each end may have its own."""
        rule, (smallest, largest) = self.calibration, self.size_range
        edge: Literal["lower", "upper"] | None = None
        if value <= smallest or value >= largest:
            edge = "lower" if value <= smallest else "upper"
        if not np.size(lows):
            return Estimate(value, None, edge)
        upper_tail = rule.tail if highs is None else rule.upper_tail
        low = _quantile(lows, rule.tail)
        high = _quantile(lows if highs is None else highs, 1 - upper_tail)
        low = min(max(low, whole(self.sizes[0])), value)
        high = max(min(high, whole(largest)), value)
        interval = 1 if low < rule.open_below else low, high if high < rule.open_from else None
        return Estimate(value, interval, edge)

    def moved(self, estimate: Estimate, value: float) -> Estimate:
        """`estimate` with another value, which its interval is widened to hold."""
        low, high = estimate.interval or (value, value)
        return self.estimate(value, [low], [high or self.sizes[-1]])

    def at(self, sizes: ArrayLike) -> Floats:
        """The draws at other sizes within their range."""
        count = len(self.sizes)
        places = np.interp(np.log(sizes), np.log(self.sizes), np.arange(count))
        shares = np.maximum(1 - np.abs(places - np.arange(count)[:, None]), 0)
        return np.asarray(self.draws @ shares)

    def rows_at(self, sizes: ArrayLike) -> Floats:
        """The central curve and then each draw, with its `stretch`, at these sizes."""
        stretch = np.broadcast_to(self.stretch, len(self.draws))[:, None]
        count, logs = len(self.sizes), np.log(np.asarray(sizes) / stretch)
        places = np.interp(logs, np.log(self.sizes), np.arange(count))
        below, above = (
            np.take_along_axis(self.draws, ends.astype(int), axis=1)
            for ends in (np.floor(places), np.ceil(places))
        )
        with np.errstate(invalid="ignore"):  # Beside a size that diverged.
            draws = np.nan_to_num(below + places % 1 * (above - below), nan=np.inf, posinf=np.inf)
        return np.vstack([self.log_examples(sizes), draws])

    def log_examples(self, size: ArrayLike) -> Floats:
        """log N on the central curve."""
        sizes, central, _ = self._central
        return np.asarray(np.interp(np.log(size), np.log(sizes), central))

    def steps(self, size: ArrayLike) -> Floats:
        """K = N / b on the central curve."""
        return np.asarray(np.exp(self.log_examples(size)) / size)

    def extra(self, size: float) -> float:
        """The share of examples that `size` needs beyond the least; infinite if unknown."""
        sizes, _, excess = self._central
        if not (self.is_priced and sizes[0] <= size <= sizes[-1]):
            return math.inf
        return math.expm1(min(np.interp(math.log(size), np.log(sizes), excess), 700))

    @functools.cached_property
    def _in_range(self) -> tuple[Floats, Floats]:
        if self.smallest <= self.sizes[0]:
            return self.sizes, self.draws
        sizes = np.append(self.smallest, self.sizes[self.sizes > self.smallest])
        return sizes, self.at(sizes)

    @functools.cached_property
    def _central(self) -> tuple[Floats, Floats, Floats]:
        """Some sizes, the log N at each, and its excess over the least."""
        sizes, draws = self._in_range
        rows = draws if self.centre is None else self.centre[None]
        excess = rows - rows.min(axis=1, keepdims=True)
        return sizes, np.median(rows, axis=0), np.median(excess, axis=0)


def least_at(sizes: Floats, curves: Floats) -> Floats:
    """For each curve, the lowest point of a parabola in log b through its best three sizes."""
    x, rows, best = np.log(sizes), np.arange(len(curves)), curves.argmin(1)
    left, right = np.maximum(best - 1, 0), np.minimum(best + 1, len(sizes) - 1)
    with np.errstate(all="ignore"):  # At an end, or beside a size that diverged, there is none.
        down = (curves[rows, left] - curves[rows, best]) / (x[left] - x[best])
        up = (curves[rows, right] - curves[rows, best]) / (x[right] - x[best])
        vertex = (x[left] + x[best]) / 2 - down / (up - down) * (x[right] - x[left]) / 2
    return np.asarray(np.where(np.isfinite(vertex + up), np.exp(vertex), sizes[best]))


def last_within(curves: Floats, limits: Floats) -> np.ndarray:
    """For each curve, the place of the last size at which it is within its limit."""
    is_within = curves <= limits[:, None] + _TIE
    return np.asarray(curves.shape[1] - 1 - is_within[:, ::-1].argmax(1))


def largest_within(
    sizes: Floats, curves: Floats, allowed: Floats | float, bow: Floats | float = 0.0
) -> Floats:
    """For each curve, the largest size at which it is at most `allowed` above its least.

    Between two sizes a convex curve lies below the straight line that joins them, and above the
    lines that come from their neighbours. `bow` places its crossing between those of the two.
    """
    x, rows, limits = np.log(sizes), np.arange(len(curves)), curves.min(1) + allowed
    last = last_within(curves, limits)
    before, after, next_after = (np.clip(last + way, 0, len(sizes) - 1) for way in (-1, 1, 2))

    def crossing(one: np.ndarray, other: np.ndarray) -> Floats:
        """Where the line through two sizes rises to the limit; infinite if it does not."""
        with np.errstate(all="ignore"):
            slope = (curves[rows, other] - curves[rows, one]) / (x[other] - x[one])
            found = x[one] + (limits - curves[rows, one]) / slope
        return np.where((slope > 0) & (slope < np.inf), found, np.inf)

    straight = crossing(last, after)
    earliest = np.where(np.isfinite(straight), np.maximum(straight, x[last]), x[last])
    latest = np.minimum(crossing(before, last), crossing(after, next_after))
    latest = np.clip(latest, earliest, x[after])
    return np.asarray(sizes[last] * np.exp(earliest + bow * (latest - earliest) - x[last]))


def whole(sizes: ArrayLike) -> Any:
    """Rounded down to sizes that one can train with."""
    return np.floor(np.add(sizes, 1e-6).clip(max=2.0**62)).astype(int).tolist()


def _least_of(sizes: Floats, curves: Floats) -> Floats:
    """For each curve, the first of `sizes` at which it is least."""
    excess = curves - curves.min(axis=1, keepdims=True)
    return np.asarray(sizes[np.argmax(excess <= _TIE, axis=1)])


def _quantile(values: ArrayLike, level: float) -> float:
    quantile: float = np.quantile(np.asarray(values), level, method="nearest").item()
    return quantile
