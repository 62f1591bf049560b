"""What a fit starts from: one record for each training run."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from cbs_jax.core.run import Floats
from cbs_jax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """A run's loss at increasing steps.

    Attributes:
        steps: Updates taken when each value was measured.
        loss: The values, NaN where there is none.
        error: Each value's standard error, NaN if unknown. A curve that has errors is smoothed
            before it is compared with a target. One without is taken as it stands.
    """

    steps: Floats
    loss: Floats
    error: Floats | None = None

    def __post_init__(self) -> None:
        shape = (np.size(self.steps),)
        for name in ("steps", "loss", "error"):
            if getattr(self, name) is not None:
                values = np.asarray(getattr(self, name), dtype=np.float64)
                if values.shape != shape:
                    raise InputError(f"a curve's {name} has shape {values.shape}; give {shape}")
                object.__setattr__(self, name, values)


# Not frozen, which would make a table of a million runs take seconds longer to read.
@dataclasses.dataclass(slots=True)
class Observation:
    """How long one run took to reach the target, or how long it tried.

    Attributes:
        batch_size: Examples in one update, over all devices.
        steps: Updates taken. For a run that has not reached the target they are a lower bound on
            the steps it needs (it is *censored*), or None if nobody recorded them.
        reached: Whether the run met the target.
        group: Labels such as the optimizer. Runs with equal labels are fitted together.
        learning_rate: Each rate in a group gets its own fit.
        seed: What tells repeats apart.
        seconds: The time that the run would take alone.
        curve: The loss along the way, from which looser targets are answered.
        diverged: Whether the run blew up, so that no number of steps would have been enough.
        stopped: Whether it was ended on purpose, as by a search.
        searched: Whether a search chose it, so that few sizes are no oversight.
        rate_varies: Whether the group's rate is scaled or tuned by batch size. The group is then
            one curve, of the first run to arrive at each size and seed.
        hyperparameters: The optimizer's other settings, as they were in this run.
    """

    batch_size: int
    steps: float | None
    reached: bool
    group: Mapping[str, object] = dataclasses.field(default_factory=dict)
    learning_rate: float | None = None
    seed: int | str | None = None
    seconds: float | None = None
    curve: Curve | None = None
    diverged: bool = False
    stopped: bool = False
    searched: bool = False
    rate_varies: bool = False
    hyperparameters: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.batch_size < math.inf:
            raise InputError(f"a batch size must be at least 1, not {self.batch_size}")
        if self.steps is not None and not 0 <= self.steps < math.inf:
            raise InputError(f"steps must be finite and not negative, or None, not {self.steps}")
        if self.reached and (self.steps is None or self.diverged):
            raise InputError("a run that reached the target needs its steps and has not diverged")
