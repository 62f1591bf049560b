"""Which scales the sweeps cover, and how far from them a prediction lies."""

import math
from collections.abc import Sequence

import numpy as np

from cbs_jax.analysis.laws.sweeps import ScaledSweep
from cbs_jax.core.answer import NoAnswer
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import Scale

# Scales that differ by less than this factor count as one.
DISTINCT = 1.45
# In logs, how far from the sweeps' line a scale is still on it: a factor of 2 in data a parameter.
_OFF_LINE = 0.5
# A line with less than this share of its direction along an axis hardly moves on it.
_STILL = 0.15
# No law is followed further than this factor. Counts in millions would lie further.
_FARTHEST = 1e5


class Span:
    """The sweeps' scales as points (n, d): the logs of parameters and data, less their means.

    Attributes:
        line: If there are several points, and they lie along one line, its direction.
        blind: Projects a step onto the directions in which the sweeps do not differ.
        varies: Whether the parameters, and whether the data, differ between the sweeps.
    """

    def __init__(self, scales: Sequence[Scale]) -> None:
        self.scales, self.unit = scales, scales[0].unit
        logs = np.log([(float(scale.parameters or 1), float(scale.data)) for scale in scales])
        self._centre = logs.mean(0)
        self.points = logs - self._centre
        across, along = np.linalg.eigh(self.points.T @ self.points)[1].T
        # Beside a thin cloud, a point can lie within the range of each axis and still be far off.
        self._axes = np.column_stack([*np.eye(2), across / np.abs(across).sum()])
        self.is_one_scale = bool(np.ptp(self.points, axis=0).max() < math.log(DISTINCT))
        is_line = self.is_one_scale or np.ptp(self.points @ across) < math.log(DISTINCT)
        self.line: Floats | None = None
        self.varies, self.blind = np.full(2, not is_line), np.eye(2) * self.is_one_scale
        if is_line and not self.is_one_scale:
            self.line = along * np.sign(along.sum() or 1)
            self.varies, self.blind = np.abs(self.line) > _STILL, np.outer(across, across)

    @classmethod
    def of(cls, sweeps: Sequence[ScaledSweep]) -> "Span":
        return cls([sweep.scale for sweep in sweeps])

    @property
    def is_confounded(self) -> bool:
        """Whether the parameters and the data changed together."""
        return self.line is not None and bool(self.varies.all())

    def point(self, scale: Scale) -> Floats:
        return np.asarray(np.log([float(scale.parameters or 1), float(scale.data)]) - self._centre)

    def scale(self, point: Floats) -> Scale:
        parameters, data = (float(f"{x:.10g}") for x in np.exp(point + self._centre))
        return Scale(parameters if self.scales[0].parameters else None, data, self.unit)

    def distance(self, scale: Scale) -> float:
        """The log of the largest factor by which its parameters or data lie beyond the sweeps'."""
        point, known = self.point(scale) @ self._axes, self.points @ self._axes
        return float(max(*point - known.max(0), *known.min(0) - point, 0))

    def nearest(self, point: Floats) -> Floats:
        """The point, moved within the range of the sweeps' parameters and of their data."""
        return np.asarray(np.clip(point, self.points.min(0), self.points.max(0)))

    def line_to(self, scale: Scale) -> Floats | None:
        """The sweeps' `line`, if it leads to that scale."""
        return self.line if np.linalg.norm(self.blind @ self.point(scale)) < _OFF_LINE else None

    def locate(self, parameters: float | None, data: float | None) -> Scale:
        """The scale that a user names, if the sweeps can speak for it. Their line fills a gap."""
        scale = self._completed(parameters, data)
        if self.distance(scale) > math.log(_FARTHEST):
            raise NoAnswer("too far", scale=scale, factor=_FARTHEST, swept=self._largest)
        return scale

    @property
    def _largest(self) -> Scale:
        return max(self.scales, key=lambda scale: scale.data)

    def _completed(self, parameters: float | None, data: float | None) -> Scale:
        if parameters and not self.scales[0].parameters:
            raise NoAnswer("parameters unknown")
        if data and (parameters or not self.varies[0]):
            return Scale(parameters or self._largest.parameters, data, self.unit)
        axis = 1 if data else 0
        if self.line is None or not self.varies[axis]:
            raise NoAnswer("scale incomplete", missing="parameters" if data else self.unit)
        given = self.point(Scale(parameters, data or 1))
        found = self.scale(self.line * given[axis] / self.line[axis])
        return Scale(parameters or found.parameters, data or found.data, self.unit)
