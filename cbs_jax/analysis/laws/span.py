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
# In logs, how far from the sweeps' line a prediction may be: a factor of 2 in tokens a parameter.
_OFF_LINE = 0.5
# A line with less than this share of its direction along an axis hardly moves on it.
_STILL = 0.15
# No law is followed further than this factor. Counts in millions would lie further.
_FARTHEST = 1e5


class Span:
    """The sweeps' scales as points (n, d): the logs of parameters and data, less their means.

    Attributes:
        line: If the points lie along one line, its direction; otherwise None.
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
        is_line = np.ptp(self.points @ across) < math.log(DISTINCT)
        self.line: Floats | None = along * np.sign(along.sum() or 1) if is_line else None
        self.varies = np.full(2, True) if self.line is None else np.abs(self.line) > _STILL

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
        if self.is_one_scale:
            raise self._one_scale(parameters)
        if parameters and not self.scales[0].parameters:
            raise NoAnswer("parameters unknown")
        given = self.point(Scale(parameters, data or 1))
        if not (data and (parameters or not self.scales[0].parameters)):
            axis = 1 if data else 0
            if self.line is None or not self.varies[axis]:
                raise NoAnswer("scale incomplete", missing="parameters" if data else self.unit)
            found = self.scale(self.line * given[axis] / self.line[axis])
            return Scale(parameters or found.parameters, data or found.data, self.unit)
        scale = Scale(parameters, data, self.unit)
        if self.line is not None and abs(given @ [self.line[1], -self.line[0]]) > _OFF_LINE:
            raise self._off_line(scale, self.line)
        return scale

    def _one_scale(self, parameters: float | None) -> NoAnswer:
        """It suggests the sweeps to add."""
        scale = self._largest
        values = {"scale": scale, "less": scale.data / 4, "least": scale.data / 16}
        if scale.parameters and parameters and parameters > DISTINCT * scale.parameters:
            return NoAnswer("one scale and model", **values, model=scale.parameters / 4)
        return NoAnswer("one scale", **values)

    def _off_line(self, scale: Scale, line: Floats) -> NoAnswer:
        axis = 0 if self.varies[0] else 1
        near = self.scale(line * self.point(scale)[axis] / line[axis])
        kind = "off the line"
        if not self.varies.all():
            kind = "one amount of data" if self.varies[0] else "one model size"
        return NoAnswer(kind, scale=scale, near=near)
