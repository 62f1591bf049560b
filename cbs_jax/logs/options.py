"""What a user can say about a log."""

import dataclasses
import re
from typing import Any

from cbs_jax.errors import InputError, check_choice, check_count, check_number

UNITS = "updates", "epochs", "examples", "tokens"


@dataclasses.dataclass
class ReadingOptions:
    """The keywords of `fit` that are about reading, checked. `docs/logs.md` explains each."""

    target: float | None = None
    overhead: float | None = None  # It says how short a budget's shorter run was asked to be.
    last_loss: bool = False
    higher_is_better: bool | None = None
    by: tuple[str, ...] = ()
    batch_column: str | None = None
    steps_column: tuple[str, ...] = ()
    loss_column: str | None = None
    run_column: str | None = None
    lr_column: str | None = None
    time_column: str | None = None
    runs: Any = None
    pattern: str | None = None
    line_pattern: str | None = None
    steps_unit: str | None = None
    updates_per_step: float = 1
    examples_per_epoch: int | None = None
    tokens_per_example: int | None = None
    first_epoch: int | None = None
    devices: int | str | None = None
    smooth: float = 0
    decimal: str | None = None

    def __post_init__(self) -> None:
        self.by, self.steps_column = (
            (x,) if isinstance(x, str) else tuple(x or ()) for x in (self.by, self.steps_column)
        )
        check_number("--updates-per-step", self.updates_per_step, above=0)
        for name in "examples_per_epoch", "tokens_per_example", "devices":
            value = getattr(self, name)
            if value is not None and not (name == "devices" and isinstance(value, str)):
                setattr(self, name, check_count(f"--{name.replace('_', '-')}", value))
        if not 0 <= check_number("--smooth", self.smooth) < 1:
            check_count("--smooth, unless it is a weight below 1,", self.smooth)
        if self.first_epoch not in (None, 0, 1):
            raise InputError(f"--first-epoch must be 0 or 1, not {self.first_epoch!r}")
        if self.steps_unit is not None:
            check_choice("unit", self.steps_unit, UNITS)
        if self.decimal is not None:
            check_choice("decimal mark", self.decimal, (".", ","))
        if self.pattern is not None and _groups(self.pattern) >= {"step", "loss"}:
            self.pattern, self.line_pattern = None, self.pattern
        if self.line_pattern is not None and len(_groups(self.line_pattern)) < 2:
            raise InputError(
                "--line-pattern needs named groups for both a step and a loss, as in "
                r"'(?P<step>\d+) (?P<loss>\S+)'"
            )

    @property
    def columns(self) -> dict[str, str]:
        """The columns that are named for a run's settings and its time, by their roles."""
        named = {
            "batch size": self.batch_column,
            "run": self.run_column,
            "learning rate": self.lr_column,
            "time": self.time_column,
        }
        return {role: name for role, name in named.items() if name is not None}

    @property
    def wants_curves(self) -> bool:
        return self.target is not None or self.last_loss


def _groups(pattern: str) -> set[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"the pattern {pattern!r} is no regular expression: {error}") from None
    if not compiled.groups:
        raise InputError(rf"the pattern {pattern!r} needs brackets around a value, as in 'bs(\d+)'")
    return set(compiled.groupindex)
