"""What a scan leaves behind for each run. Nothing here needs JAX."""

import dataclasses
import enum
import hashlib
import json
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cbs_jax.core.ramp import Ramp, as_list
from cbs_jax.core.statistics import Statistics
from cbs_jax.text import with_rate

Floats: TypeAlias = NDArray[np.float64]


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


class Fork(NamedTuple):
    """Where a trial starts, if it takes up another's state: at this `step` of that `batch_size`."""

    batch_size: int
    step: int
    # How many times as fast an adaptive optimizer is expected to move at the new size.
    speed: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """One run: the columns of `runs.csv`, and its curve. None stands for what is unknown.

    Examples:
      >>> run = cbs.load("results").runs[0]
      >>> run.label, run.batch_size, run.status, run.steps
      ('adam (lr=0.2)', 2, 'exhausted', 70)
    """

    run_id: str
    optimizer: str
    learning_rate: float | None
    hyperparameters: dict[str, Any]
    batch_size: int
    seed: int
    stopping_rule: str
    status: Status = Status.RUNNING
    steps: int = 0
    sfo: int = 0
    final_loss: float | None = None
    train_accuracy: float | None = None
    seconds: float | None = None
    train_loss: float | None = None
    validation_accuracy: float | None = None
    epoch_mean_steps: int | None = None
    full_loss_steps: int | None = None
    examples_checked: int = 0
    max_steps: int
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
    # confirmed a noisy arrival; and if it failed, why, with its last lines.
    examples_repeated: int = 0
    failure: str | None = None
    # If the run went on after its rate had decayed for good: the step at which that was.
    schedule_end: int | None = None
    # At each check: "steps", the watched "value" with its "error", "batch_loss" and "epoch_mean".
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
    def own_hyperparameters(self) -> dict[str, Any]:
        """The hyperparameters as they were in this run, after any scaling."""
        return self.hyperparameters | (self.scaled_hyperparameters or {})

    def to_dict(self) -> dict[str, Any]:
        """The columns of `runs.csv`."""
        plainer = {"status": str(self.status), "ramp": plain(self.ramp)}
        return {name: getattr(self, name) for name in COLUMNS} | plainer


COLUMNS = tuple(field.name for field in dataclasses.fields(Run) if field.repr)
# The optional columns that say what a run is.
SETUP_COLUMNS = (
    "rate_rule",
    "accumulation",
    "fixed_examples",
    "shortened_by",
    "scaled_hyperparameters",
    "ramp",
)


def listing(run: Run) -> dict[str, Any]:
    """What a run is, without what became of it."""
    fields = (field for field in dataclasses.fields(run) if field.repr)
    names = [field.name for field in fields if field.default is dataclasses.MISSING]
    return {name: getattr(run, name) for name in (*names, *SETUP_COLUMNS)}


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
