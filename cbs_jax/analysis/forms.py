"""The four forms of K(b).

Each is a scale times a shape with one or two coordinates. The likelihood solves for the scale, so
only the shape is searched. Every method takes `shape` with the coordinates on its first axis, and
broadcasts over the rest.
"""

import abc
import dataclasses
import math
from typing import ClassVar

import numpy as np

from cbs_jax.core.run import Floats

# A knee e^9 times beyond the measured sizes bends the curve by less than any run could show.
_FAR = 9.0


@dataclasses.dataclass(frozen=True)
class Form(abc.ABC):
    """A family of curves, in coordinates that suit the sizes which reached the target."""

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
