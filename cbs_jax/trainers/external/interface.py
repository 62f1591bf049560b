"""What a user's own trainer is given, and what comes back from it."""

from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, Protocol, TextIO

# How long a run that is no longer wanted gets to end by itself.
GRACE_SECONDS = 10
# In a run's log, each of its starts has a line that begins so.
START = "cbs_jax starts: "


class Trial(NamedTuple):
    """The settings of one run. `job` counts from 0, and differs between simultaneous runs."""

    batch_size: int
    learning_rate: float | None
    seed: int
    max_steps: int
    hyperparameters: Mapping[str, Any]
    job: int


class Failure(Exception):
    """A run gave no measurement. The message completes the sentence "The trainer …"."""


class Training(Protocol):
    """One run of a user's trainer."""

    def reports(self, log: TextIO) -> Generator[tuple[Any, Any], None, None]:
        """Starts it, and yields each step and loss. Closing this ends it."""

    def end(self, grace: float) -> None:
        """Ends it from another thread, as far as that can be done."""


class UserTrainer(Protocol):
    """A function or a command."""

    @property
    def name(self) -> str: ...

    @property
    def knows_budget(self) -> bool:
        """Whether it is told a run's `max_steps`."""

    def identity(self) -> dict[str, str]:
        """Its `text` and a digest of its `code`, by which a folder recognises it."""

    def training(self, trial: Trial) -> Training: ...
