"""What a user asks of a set of runs."""

import dataclasses
import math
from collections.abc import Iterable

from cbs_jax.analysis.use import Tried
from cbs_jax.core.option_types import OVERHEAD
from cbs_jax.errors import check_count


@dataclasses.dataclass(frozen=True)
class Question:
    """Which size to use, within this overhead and on these devices.

    Attributes:
        overhead: The share of extra examples to accept.
        multiple_of: What the size to use must be a multiple of; None for any round size.
        goal: The target in words, to follow "to reach".
        hyper_scaling: The rule by which the runs' hyperparameters follow their size.
        largest_batch: No size above this is suggested for the next runs.
        is_rate_held: Whether the runs had one rate at every size. Until `of_runs` has looked at
            them, it says whether to take that for so of runs that name no rate.
    """

    overhead: float = 0.2
    multiple_of: int | None = None
    goal: str = "the target"
    hyper_scaling: str = "none"
    largest_batch: float = math.inf
    is_rate_held: bool = False

    def __post_init__(self) -> None:
        OVERHEAD.check("overhead", self.overhead)
        if self.multiple_of is not None:
            object.__setattr__(self, "multiple_of", check_count("multiple_of", self.multiple_of))

    def of_runs(self, runs: Iterable[Tried]) -> "Question":
        """The same question, knowing whether the rate of these runs was held."""
        rates = {run.learning_rate for run in runs}
        is_held = self.is_rate_held if rates == {None} else len(rates) == 1
        return dataclasses.replace(self, is_rate_held=is_held)

    @property
    def share(self) -> str:
        """The overhead in words."""
        return f"{100 * self.overhead:g}%"
