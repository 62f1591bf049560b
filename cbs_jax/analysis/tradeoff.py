"""What each batch size saves and costs, and the answers that follow from many plausible curves."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cbs_jax.core.run import Floats

# The doublings that are shown start at these multiples of the size to use.
_STARTS = 0.5, 1, 2, 4
# Examples that differ by rounding alone are equal.
_TIE = 1e-9


class Doubling(NamedTuple):
    """Going from `batch_size` to twice that, in shares. A fixed budget adds loss, not examples."""

    batch_size: int
    steps_saved: float
    examples_added: float | None = None
    loss_added: float | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Tradeoff:
    """At each of `sizes`, the medians of log N and of its excess over the least."""

    sizes: Floats
    log_examples: Floats
    excess: Floats

    @classmethod
    def of(cls, sizes: Floats, log_examples: Floats) -> "Tradeoff":
        """From equally likely curves, with a row of log N for each."""
        excess = log_examples - log_examples.min(1, keepdims=True)
        return cls(sizes, np.median(log_examples, 0), np.median(excess, 0))

    def steps(self, size: ArrayLike) -> Floats:
        return np.asarray(np.exp(self._at(size, self.log_examples)) / size)

    def extra(self, size: float) -> float:
        """The share of examples that `size` needs beyond the least; infinite out of range."""
        is_known = self.sizes[0] <= size <= self.sizes[-1]
        return math.expm1(self._at(size, self.excess)) if is_known else math.inf

    def doublings(self, size: int) -> tuple[Doubling, ...]:
        """Those around `size` that lie within the range."""
        starts = doubling_starts(size, self.sizes)
        ratios = {b: float(self.steps(2 * b) / self.steps(b)) for b in starts}
        return tuple(Doubling(b, 1 - ratio, 2 * ratio - 1) for b, ratio in ratios.items())

    def _at(self, size: ArrayLike, values: Floats) -> Floats:
        return np.asarray(np.interp(np.log(size), np.log(self.sizes), values))


def doubling_starts(size: int, sizes: Sequence[float] | Floats) -> list[int]:
    """The sizes around `size` whose doubling is shown, between the first and last of `sizes`."""
    starts = (int(size * factor) for factor in _STARTS if size * factor % 1 == 0)
    return [start for start in starts if sizes[0] <= start <= sizes[-1] / 2]


def read_off(sizes: Floats, examples: Floats, overhead: float) -> tuple[Floats, Floats, Floats]:
    """For each row of log N at `sizes`: the cheapest size, and the largest within the overhead.

    That comes first as one of `sizes`, and then between them.
    """
    extra = examples - examples.min(axis=1, keepdims=True)
    allowed = math.log1p(overhead)
    least = np.argmax(extra <= _TIE, axis=1)
    last = len(sizes) - 1
    largest = last - np.argmax(extra[:, ::-1] <= allowed + _TIE, axis=1)

    following = np.minimum(largest + 1, last)
    inside, outside = (extra[np.arange(len(extra)), index] for index in (largest, following))
    share = np.clip((allowed - inside) / np.maximum(outside - inside, _TIE), 0, 1)
    between = sizes[largest] * (sizes[following] / sizes[largest]) ** share
    return sizes[least], sizes[largest], between
