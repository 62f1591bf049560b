"""What a strategy asks for, and what it is told."""

import math
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Floats, Fork, Status

T = TypeVar("T")
# As a limit: this trial will not be asked for again, so its state can go.
RELEASE = 0
# A noisy curve is read as its mean over this last share of the steps.
_WINDOW = 0.25
# A run has stalled if doubling its steps closed less than this share of its gap to the target.
_STALLED = 0.1


class Trial(NamedTuple):
    """A run, as a strategy knows it."""

    series: int  # Which optimizer, which of its given rates, and which fixed budget.
    learning_rate: float | None
    batch_size: int
    seed: int
    fork: Fork | None = None
    shortened_by: float | None = None  # What its fixed budget is divided by.
    ramp: Ramp | None = None  # If it has one, `batch_size` is the first.


class Outcome(NamedTuple):
    """A trial as far as it was asked for. `stopped` means that it could go on."""

    status: Status = Status.STOPPED
    steps: int = 0
    # At each check: the steps so far, and how far from the target the run was.
    checked: Floats = np.empty(0)
    gaps: Floats = np.empty(0)
    # At the end of a fixed budget; infinite unless the run got there.
    final_loss: float = math.inf

    def gap(self, share: float = 1.0) -> float:
        """The distance to the target after this `share` of the steps; infinite if unknown."""
        end = share * self.steps
        near = self.gaps[(self.checked >= (1 - _WINDOW) * end) & (self.checked <= end)]
        usable = near.size and np.isfinite(near).all() and self.status != Status.DIVERGED
        return float(near.mean()) if usable else math.inf

    @property
    def has_stalled(self) -> bool:
        return not self.gap() < (1 - _STALLED) * self.gap(0.5)


Limits: TypeAlias = dict[Trial, int]
Strategy: TypeAlias = Generator[Limits, dict[Trial, Outcome], T]


def middle(sizes: Sequence[int]) -> int:
    """The size to start at when nothing is known."""
    return sizes[(len(sizes) - 1) // 2]


def ask(limits: Limits) -> Strategy[dict[Trial, Outcome]]:
    """Requests some trials, and returns their outcomes once all have come in."""
    outcomes: dict[Trial, Outcome] = {}
    new = limits
    while len(outcomes) < len(limits):
        outcomes |= {trial: x for trial, x in (yield new).items() if trial in limits}
        new = {}
    return outcomes


def every_trial(trials: Iterable[Trial]) -> Strategy[None]:
    """The strategy of a plain scan, which trains each trial to its end."""
    yield from ask(dict.fromkeys(trials, MAX_STEPS))


def together(strategies: Sequence[Strategy[None]]) -> Strategy[None]:
    """Joins the requests of independent strategies, so that their runs share the machine."""
    asking = {x: limits for x in strategies if (limits := next(x, None)) is not None}
    while asking:
        outcomes = yield {trial: n for limits in asking.values() for trial, n in limits.items()}
        for strategy in list(asking):
            try:
                asking[strategy] = strategy.send(outcomes)
            except StopIteration:
                del asking[strategy]
