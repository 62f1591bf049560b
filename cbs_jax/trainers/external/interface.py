"""What a user's own trainer is given, and what comes back from it."""

from collections.abc import Generator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TextIO

from cbs_jax.trainers.external.reachable import Reach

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
    run_id: str = ""


class Training(Protocol):
    """One run of a user's trainer."""

    def reports(self, log: TextIO) -> Generator[object, None, None]:
        """Starts it, and yields each report. Closing this ends it."""

    def end(self, grace: float) -> None:
        """Ends it from another thread, as far as that can be done."""


class UserTrainer(Protocol):
    """A function or a command.

    Attributes:
        knows_budget: Whether it is told a run's `max_steps`.
        uses_budget: Whether it is also seen to read that.
        is_python: Whether its program is Python, which can report the files that it opens.
        named_paths: What a command's arguments would name, if they were paths.
        folders: Those of its project.
    """

    name: str
    knows_budget: bool
    uses_budget: bool
    is_python: bool
    named_paths: list[Path]
    folders: list[Path]

    def identity(self) -> dict[str, str]:
        """Its `text`, to be shown; and for a command a `digest` of that, by which it is known."""

    def format_2_digest(self) -> str:
        """What a folder of format 2 has as its `code`."""

    def reach(self) -> Reach: ...

    def running(self, notes: Path) -> AbstractContextManager[None]:
        """Within this it can train, and it notes the files that it opens in the file `notes`."""

    def training(self, trial: Trial) -> Training: ...
