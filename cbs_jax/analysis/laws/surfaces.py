"""The forms that a final loss, or the log of the examples to a target, may have across scales.

Here n, d and b are the logs of the parameters, the data and the batch size, each less its mean over
the sweeps. A form's first parameters set the level, and the rest the shape.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cbs_jax.core.run import Floats

# The priors, as a mean and a standard deviation. Published exponents of the batch size are near
# 0.5 in the data and near 0 in the parameters.
_LEVEL, _IN_PARAMETERS, _IN_DATA = (0.0, 1e3), (0.0, 0.4), (0.5, 0.5)
_KNEE = [(1.5, 3.0), _IN_PARAMETERS, _IN_DATA]
# The lower knee and how its exponents differ from the upper one's, then the log of each's power.
_BENDS = [(-3.0, 3.0), (0.0, 0.2), (0.0, 0.2), (0.3, 0.3), (0.0, 0.4)]
# E, A and a in E + A / N^a.
_MODEL = [_LEVEL, _LEVEL, (0.3, 0.3)]
# A further term of the loss: the log of its slope, that slope's exponent in N, and its power.
_TERM = [(1.0, 2.0), (0.0, 0.3), (0.35, 0.25)]


class Place(NamedTuple):
    """Where a surface is read. A run may have less data than its sweep, by `shortened` in logs."""

    n: Floats | float
    d: Floats | float
    b: Floats | float
    shortened: Floats | float = 0.0


class Surface(NamedTuple):
    """A form. `value` takes its parameters, a place, and how far the sweep's level is off."""

    name: str
    formula: str
    priors: Sequence[tuple[float, float]]
    value: Callable[[Floats, Place, Floats | float], Floats]
    has_least: bool = True
    prior: float = 1.0  # Its odds against the other forms.


def _power_law(parameters: Floats, at: Place) -> Floats:
    return np.asarray(parameters[0] + parameters[1] * at.n + parameters[2] * at.d)


def _log_cost(shape: Floats, at: Place) -> Floats:
    """The log of the data that a size needs over the least. Three parameters give McCandlish's."""
    above = at.b - _power_law(shape, at)
    if len(shape) == len(_KNEE):
        return np.asarray(np.logaddexp(0, above))
    below = _power_law(shape[3:], at) + _power_law(shape, at) - shape[0] - at.b
    bends = np.logaddexp(np.exp(shape[6]) * above, np.exp(shape[7]) * below)
    return np.asarray(np.logaddexp(0, bends))


def _falling(x: Floats | float, power: Floats) -> Floats:
    """exp(-power x), moved and scaled to pass through 0 with a slope of -1 whatever the power."""
    return np.asarray(-x * special.exprel(-power * x))


def _term(parameters: Floats, at: Place, x: Floats | float) -> Floats:
    return np.asarray(np.exp(parameters[0] + parameters[1] * at.n) * _falling(x, parameters[2]))


def _model_term(parameters: Floats, at: Place, offset: Floats | float) -> Floats:
    """E + A / N^a. The offset counts in what a factor of e in the data or the steps is worth."""
    level = parameters[0] + parameters[1] * _falling(at.n, parameters[2])
    return np.asarray(level + np.exp(parameters[3]) * offset)


def _loss_by_cost(parameters: Floats, at: Place, offset: Floats | float) -> Floats:
    useful = at.d - at.shortened - _log_cost(parameters[6:], at)
    return _model_term(parameters, at, offset) + _term(parameters[3:], at, useful)


def _loss_by_theorem(parameters: Floats, at: Place, offset: Floats | float) -> Floats:
    steps = at.d - at.shortened - at.b
    terms = _term(parameters[3:], at, steps) + _term(parameters[6:], at, at.b)
    return _model_term(parameters, at, offset) + terms


def _examples_by_cost(parameters: Floats, at: Place, offset: Floats | float) -> Floats:
    return np.asarray(_power_law(parameters, at) + offset + _log_cost(parameters[3:], at))


def _examples_by_theorem(parameters: Floats, at: Place, offset: Floats | float) -> Floats:
    above = at.b - _power_law(parameters[3:], at)
    # Below its pole the theorem lets no run reach the target. A steep line stands for that.
    safe = np.maximum(above, 0.05)
    cost = safe - np.log(-np.expm1(-safe)) + 18.5 * (safe - above)
    return np.asarray(_power_law(parameters, at) + offset + cost)


_ONE_KNEE, _TWO_KNEES = "(1 + b/b1)", "(1 + (b/b1)^s + (b0/b)^t)"
_EXAMPLES = [_LEVEL, (0.0, 1.0), (1.0, 1.0)]

OF_FINAL_LOSS = (
    Surface("theorem", "L = E + A/N^a + C1/K^p + C2/b^q", _MODEL + 2 * _TERM, _loss_by_theorem),
    Surface(
        "mccandlish",
        f"L = E + A/N^a + B ({_ONE_KNEE} / D)^c",
        _MODEL + _TERM + _KNEE,
        _loss_by_cost,
        has_least=False,
        prior=0.25,  # Real annealed runs are flat for longer, and then rise more steeply.
    ),
    Surface(
        "two-sided",
        f"L = E + A/N^a + B ({_TWO_KNEES} / D)^c",
        _MODEL + _TERM + _KNEE + _BENDS,
        _loss_by_cost,
    ),
)
OF_EXAMPLES = (
    Surface(
        "theorem",
        "K = K_inf b / (b - b0)",
        [*_EXAMPLES, (-3.0, 3.0), *_KNEE[1:]],
        _examples_by_theorem,
    ),
    Surface(
        "mccandlish", f"b K = E {_ONE_KNEE}", _EXAMPLES + _KNEE, _examples_by_cost, has_least=False
    ),
    Surface("two-sided", f"b K = E {_TWO_KNEES}", _EXAMPLES + _KNEE + _BENDS, _examples_by_cost),
)
