"""One training run, whoever trained it or logged it."""

import dataclasses
import enum
import hashlib
import json
import math
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from cbs_jax.core.ramp import Ramp, as_list
from cbs_jax.core.statistics import Statistics
from cbs_jax.text import with_rate

T = TypeVar("T")
Floats: TypeAlias = NDArray[np.float64]
# In place of a stopping rule, for the loss that a user's own trainer reports.
REPORTED = "reported"
# The seed of a logged run that names none. It shares its luck with no other run.
NO_SEED = -1


class Status(enum.StrEnum):
    """Each member equals its name in lower case, which is how files and JSON spell it."""

    RUNNING = enum.auto()
    REACHED = enum.auto()
    EXHAUSTED = enum.auto()  # It used up its budget short of the target.
    DIVERGED = enum.auto()
    STOPPED = enum.auto()  # A strategy paused it, and it could go on.
    COMPLETED = enum.auto()  # It trained to the end of a fixed budget.
    FAILED = enum.auto()  # It gave no measurement, so not even its steps bound those it needs.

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


class Fork(NamedTuple):
    """Where a trial starts, if it takes up another's state: at this `step` of that `batch_size`."""

    batch_size: int
    step: int
    # How many times as fast an adaptive optimizer is expected to move at the new size.
    speed: float


class RunSpec(NamedTuple):
    """What a strategy wants trained."""

    series: int  # Which optimizer, which of its given rates, and which fixed budget.
    learning_rate: float | None
    batch_size: int
    seed: int
    fork: Fork | None = None
    shortened_by: float | None = None  # What its fixed budget is divided by.
    ramp: Ramp | None = None  # If it has one, `batch_size` is the first.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Run:
    """One run: the columns of `runs.csv`, and its curve. None stands for what is unknown.

    Examples:
      >>> run = cbs.load("results").runs[0]
      >>> run.label, run.batch_size, run.status, run.steps
      ('adam (lr=0.2)', 2, 'exhausted', 70)
    """

    run_id: str = ""
    optimizer: str = ""
    learning_rate: float | None = None
    hyperparameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int
    seed: int = NO_SEED
    stopping_rule: str = ""
    status: Status = Status.RUNNING
    # A trainer counts whole steps. Those that are read from a curve or a log need not be.
    steps: int | float = 0
    sfo: int = 0
    final_loss: float | None = None
    train_accuracy: float | None = None
    seconds: float | None = None
    train_loss: float | None = None
    validation_accuracy: float | None = None
    epoch_mean_steps: int | None = None
    full_loss_steps: int | None = None
    examples_checked: int = 0
    max_steps: int = 0
    # Where the rate depends on the batch size: "tuned", or a formula such as "0.1*b/256".
    rate_rule: str | None = None
    # The batches behind one update, where the optimizer accumulates several.
    accumulation: int | None = None
    # The fixed budget that the run belongs to. A shorter run has that divided by `shortened_by`.
    fixed_examples: int | None = None
    shortened_by: float | None = None
    # The values that `hyper_scaling` gave this run, in place of those in `hyperparameters`.
    scaled_hyperparameters: dict[str, float] | None = None
    # Where the batch size changes: its stages. `batch_size` and `learning_rate` are the first's.
    ramp: Ramp | None = None
    # For a user's own trainer: the examples beyond `sfo`, of earlier starts or of the steps that
    # confirmed a noisy loss at the target; and if it failed, why, with its last lines.
    examples_repeated: int = 0
    failure: str | None = None
    # If the run went on after its rate had decayed for good: the step at which that was.
    schedule_end: int | None = None
    # What a user's own trainer, or its log, reports of itself.
    devices: int | None = None
    microbatch_size: int | None = None
    parameters: int | None = None
    tokens_per_example: int | None = None
    # At each evaluation: "steps", the watched "value" with its "error", "batch_loss" and
    # "epoch_mean". A log has only the first two.
    curve: dict[str, np.ndarray] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )
    statistics: Statistics | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.ramp, list):  # As JSON has it.
            object.__setattr__(self, "ramp", Ramp(self.ramp))

    @property
    def label(self) -> str:
        """The optimizer, its hyperparameters and its rate, in words."""
        return describe(self.optimizer, self.hyperparameters, self.rate_rule or self.learning_rate)

    @property
    def optimizer_name(self) -> str:
        """The optimizer and its hyperparameters in words, without the rate."""
        return describe(self.optimizer, self.hyperparameters, None)

    @property
    def series(self) -> str:
        """Its label, with any fixed budget. The runs of one series differ in size or seed."""
        if not self.fixed_examples:
            return self.label
        return f"{self.label} on {self.fixed_examples / (self.shortened_by or 1):,.0f} examples"

    @property
    def reached(self) -> bool:
        """Whether it reached its target."""
        return self.status == Status.REACHED

    @property
    def diverged(self) -> bool:
        """Whether it blew up, so that no number of steps would have been enough."""
        return self.status == Status.DIVERGED

    @property
    def seconds_per_step(self) -> float | None:
        """The mean time of its steps, if it was timed and did not diverge."""
        if self.diverged or not (self.seconds and self.steps and 0 < self.seconds < math.inf):
            return None
        return self.seconds / self.steps

    @property
    def own_hyperparameters(self) -> dict[str, Any]:
        """The hyperparameters as they were in this run, after any scaling."""
        return self.hyperparameters | (self.scaled_hyperparameters or {})

    def to_dict(self) -> dict[str, Any]:
        """The columns of `runs.csv`."""
        plainer = {"status": str(self.status), "ramp": plain(self.ramp)}
        return {name: getattr(self, name) for name in COLUMNS} | plainer

    def __repr__(self) -> str:
        shown = "label", "batch_size", "seed", "status", "steps", "final_loss"
        return f"Run({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


COLUMNS = tuple(field.name for field in dataclasses.fields(Run) if field.repr)
# The columns that say what a run is, and not what became of it.
SETUP_COLUMNS = (
    "run_id",
    "optimizer",
    "learning_rate",
    "hyperparameters",
    "batch_size",
    "seed",
    "stopping_rule",
    "max_steps",
    "rate_rule",
    "accumulation",
    "fixed_examples",
    "shortened_by",
    "scaled_hyperparameters",
    "ramp",
)


def listing(run: Run) -> dict[str, Any]:
    """What a run is, without what became of it."""
    return {name: getattr(run, name) for name in SETUP_COLUMNS}


def examples_at(run: Run, steps: Any) -> Any:
    """The examples in so many steps of a run, if its batches are whole."""
    return run.ramp.examples_at(steps) if run.ramp else run.batch_size * steps


def constant(runs: Iterable[Run]) -> list[Run]:
    """The runs that have one batch size, which are those that a fit or the theorem can use."""
    return [run for run in runs if not run.ramp]


def describe(optimizer: str, hyperparameters: dict[str, Any], rate: float | str | None) -> str:
    """A run's label, or without a `rate`, the name of its optimizer and hyperparameters."""
    settings = ", ".join(f"{key}={value}" for key, value in sorted(hyperparameters.items()))
    return with_rate(f"{optimizer} ({settings})" if settings else optimizer, rate)


def run_id(
    optimizer: str, hyperparameters: dict[str, Any], rate: float | None, size: int | Ramp, seed: int
) -> str:
    """A name that is safe for a file, and the same in every scan that holds this run."""
    name = re.sub(r"[^a-z0-9]+", "-", optimizer.lower()).strip("-")[:24] or "run"
    batches = f"ramp{digest(size)}" if isinstance(size, Ramp) else f"b{size}"
    return f"{name}-{digest([optimizer, hyperparameters, rate])}-{batches}-s{seed}"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(plain(value), sort_keys=True).encode()).hexdigest()[:8]


def plain(value: Any) -> Any:
    """`value` as strict JSON data, with None for NaN and the infinities."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(vars(value))
    if isinstance(value, Ramp):
        return as_list(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return getattr(value, "__name__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def place_of(run: Run) -> str:
    """Which run of a user's own trainer this is."""
    rate = f", rate {run.learning_rate:g}" if run.learning_rate else ""
    return f"{run.optimizer_name} at b = {run.batch_size}{rate} and seed {run.seed}"


def failure_of(run: Run) -> str:
    """Which run failed, why, and what it printed last, on one line."""
    cause, *lines = (run.failure or "").split("\n")
    lines = [line for line in lines if re.search(r"\w", line)]  # Not a rule under a report.
    last_line = f" Its last line: {lines[-1]}" if lines else ""
    return f"{place_of(run)}: {cause}{last_line}"


def grouped(runs: Iterable[Run], key: Callable[[Run], T]) -> dict[T, list[Run]]:
    """The runs by their `key`, in the order in which the keys first appear."""
    groups: dict[T, list[Run]] = {}
    for run in runs:
        groups.setdefault(key(run), []).append(run)
    return groups
