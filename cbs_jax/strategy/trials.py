"""What a strategy asks for, and what it is told."""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from cbs_jax.analysis.observations import Floats

T = TypeVar("T")
# As a limit: this trial will not be asked for again, so its state can go.
RELEASE = 0
# A noisy curve is read as its mean over this last share of the steps.
_WINDOW = 0.25


class Trial(NamedTuple):
    series: int  # Which optimizer, and which of its given rates.
    learning_rate: float | None
    batch_size: int
    seed: int


class Outcome(NamedTuple):
    """A trial as far as it was asked for. `stopped` means that it could go on."""

    status: str = "stopped"
    steps: int = 0
    # At each check: the steps so far, and how far from the target the run was.
    checked: Floats = np.empty(0)
    gaps: Floats = np.empty(0)

    def gap(self, share: float = 1.0) -> float:
        """The distance to the target after this `share` of the steps; infinite if unknown."""
        end = share * self.steps
        near = self.gaps[(self.checked >= (1 - _WINDOW) * end) & (self.checked <= end)]
        usable = near.size and np.isfinite(near).all() and self.status != "diverged"
        return float(near.mean()) if usable else math.inf


Limits: TypeAlias = dict[Trial, int]
Strategy: TypeAlias = Generator[Limits, dict[Trial, Outcome], T]


def middle(sizes: Sequence[int]) -> int:
    """Where to start, knowing nothing."""
    return sizes[(len(sizes) - 1) // 2]


def together(strategies: Sequence[Strategy[None]]) -> Strategy[None]:
    """Joins the requests of independent strategies, so that their runs share the machine."""
    asking = {strategy: limits for strategy in strategies if (limits := next(strategy, None))}
    while asking:
        outcomes = yield {trial: n for limits in asking.values() for trial, n in limits.items()}
        for strategy, limits in list(asking.items()):
            try:
                asking[strategy] = strategy.send({t: outcomes[t] for t in limits if t in outcomes})
            except StopIteration:
                del asking[strategy]
