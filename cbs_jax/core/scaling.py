"""How a run's settings follow its batch size: by a rule, or along a grid of rates to tune."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

_POWERS = {"none": 0.0, "linear": 1.0, "sqrt": 0.5}
TUNED = "tuned"
FIRST_CANDIDATES, MAX_CANDIDATES = 3, 24
# Beyond the sizes that are tuned, the best rate is guessed to follow these powers of the size.
POWER_BELOW, POWER_ABOVE = 0.75, 0.5


def scaled_rate(rate: float, scaling: str, batch_size: int, reference_batch: int) -> float:
    """The rate at `batch_size` under a rule of `scaling`, given the `rate` at `reference_batch`."""
    power = _POWERS.get(scaling)
    return _tidy(rate * (batch_size / reference_batch) ** power) if power else rate


def _tidy(rate: float) -> float:
    return float(f"{rate:.10g}")


@dataclasses.dataclass(frozen=True)
class RateGrid:
    """The rates to tune among: those given, and more beyond each end at its own spacing.

    Attributes:
        given: In rising order. A single rate is doubled and halved.
    """

    given: tuple[float, ...]

    def __getitem__(self, position: int) -> float:
        rates, last = self.given, len(self.given) - 1
        if 0 <= position <= last:
            return rates[position]
        if last == 0:
            return _tidy(rates[0] * 2.0**position)
        end, inner = (0, 1) if position < 0 else (last, last - 1)
        return _tidy(rates[end] * (rates[end] / rates[inner]) ** abs(position - end))

    def nearest(self, rate: float) -> int:
        """The position of the rate that is nearest to this one, no further out than tuning goes."""
        positions = range(-MAX_CANDIDATES // 2, len(self.given) + MAX_CANDIDATES // 2)
        return min(positions, key=lambda position: abs(math.log(self[position] / rate)))

    def around(self, position: int | None) -> range:
        """The first candidates: the given rates if several, or else a rate and its neighbours."""
        first = (position or 0) - FIRST_CANDIDATES // 2
        return range(len(self.given)) if self.given[1:] else range(first, first + FIRST_CANDIDATES)


def rescaled(rule: str, values: Mapping[str, Any], ratio: Any, slower: Any = 1) -> dict[str, Any]:
    """The settings that `rule` changes, for `ratio` times the size and the rate over `slower`.

    This is plain arithmetic, so that it also serves inside a compiled program.
    """
    if rule == "half-life":
        return {"b2": values["b2"] ** ratio}
    if rule == "sde":
        decays = {name: 1 - ratio * (1 - values[name]) for name in ("b1", "b2")}
        return decays | {"eps": values["eps"] / ratio**0.5}
    return {"weight_decay": values["weight_decay"] * ratio * slower}


def shortening(overhead: float) -> float:
    """What the budget of the best size's shorter run is divided by."""
    return float(f"{1 + overhead:.10g}")
