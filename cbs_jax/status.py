"""How a run stands."""

import enum


class Status(enum.StrEnum):
    """Each member equals its name in lower case, which is how files and JSON spell it."""

    RUNNING = enum.auto()
    REACHED = enum.auto()
    EXHAUSTED = enum.auto()  # It used up its budget short of the target.
    DIVERGED = enum.auto()
    STOPPED = enum.auto()  # A strategy paused it, and it could go on.
    COMPLETED = enum.auto()  # It trained to the end of a fixed budget.
    FAILED = enum.auto()  # A user's own trainer gave no measurement.

    @property
    def code(self) -> int:
        """The number that stands for this status in compiled programs and in checkpoints."""
        return list(Status).index(self)

    @property
    def has_ended(self) -> bool:
        """Whether the run can go no further within its budget."""
        return self not in (Status.RUNNING, Status.STOPPED)

    def __repr__(self) -> str:
        return repr(self.value)
