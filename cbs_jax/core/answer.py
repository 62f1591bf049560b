"""What a user asks of some runs, and the answer."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypedDict, TypeVar

from cbs_jax.core.curves import UNKNOWN, CostCurves, Estimate
from cbs_jax.core.hardware import Hardware, Setup
from cbs_jax.core.option_types import OVERHEAD, SWITCH
from cbs_jax.core.options import DEFAULT_OVERHEAD, DEFAULT_REFERENCE_BATCH
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError, check_count, check_number, option

T = TypeVar("T")
ESTIMATES = (
    "recommended",
    "recommended_measured",
    "b_star",
    "b_star_measured",
    "b_crit",
    "b_overhead",
    "fastest",
)
_LARGEST_AMOUNT = 1e30


@dataclasses.dataclass(frozen=True)
class Question:
    """Which size to use, within this overhead and on these devices.

    Attributes:
        overhead: The share of extra examples to accept.
        multiple_of: What the size to use must be a multiple of; None for any round size.
        reference_batch: B_ref in `b_overhead`.
        target: One to answer for, in place of that at which the runs stopped.
        parameters, tokens, examples: Those of a larger run to predict for.
        hardware: The devices to plan for; None if no plan is asked for.
        ramp: Whether that plan is to have a ramp.
    """

    overhead: float = DEFAULT_OVERHEAD
    multiple_of: int | None = None
    reference_batch: int = DEFAULT_REFERENCE_BATCH
    target: float | None = None
    parameters: float | None = None
    tokens: float | None = None
    examples: float | None = None
    hardware: Hardware | None = None
    ramp: bool = False

    @property
    def names_a_run(self) -> bool:
        """Whether it is about a larger run, and not about those that were made."""
        return bool(self.parameters or self.tokens or self.examples)

    def changed(self, **values: Any) -> Self:
        """With a user's `values`, checked. One that is None stays as it is."""
        given = {name: _checked(name, x) for name, x in values.items() if x is not None}
        return dataclasses.replace(self, **given)


def _checked(name: str, value: Any) -> Any:
    if name == "hardware":
        return value
    if name == "ramp":
        return SWITCH.read(name, value)
    if name == "overhead":
        return OVERHEAD.check(name, value)
    if name == "multiple_of":
        return check_count(option(name), value)
    if name == "target":
        return check_number("the target", value)
    if name == "reference_batch":
        if not (isinstance(value, numbers.Real) and 1 <= float(value) < math.inf):
            raise InputError(f"the reference batch size must be at least 1, not {value!r}")
        return int(float(value))
    if not 1 <= check_number(option(name), value) <= _LARGEST_AMOUNT:
        raise InputError(f"{option(name)} must be a count from 1 to 1e30, not {value!r}")
    return float(value)


class Use(TypedDict):
    """A batch size with its settings. The rate is None where the runs do not tell it."""

    batch_size: int
    learning_rate: float | None
    hyperparameters: dict[str, Any]


class Doubling(NamedTuple):
    """Going from `batch_size` to twice that, in shares. A fixed budget adds loss, not examples."""

    batch_size: int
    steps_saved: float
    examples_added: float | None = None
    loss_added: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Point:
    """The runs at one batch size and its best rate, summed up.

    Attributes:
        reached: How many reached the target, or the end of their budget.
        steps: To a target, a geometric mean that allows for the runs that fell short. None if
            none reached it or most diverged.
        at_least: Where none reached the target, the steps that the longest one took.
        seconds: The time that `steps` steps take.
        final_loss: On a fixed budget, the mean, corrected for seeds that other sizes lack. None if
            any run diverged.
        above_least: How far that is above the least of any size.
        losses: The final losses of the runs that did not diverge.
    """

    batch_size: int
    runs: int
    reached: int
    diverged: int
    learning_rate: float | None
    steps: float | None
    at_least: float | None = None
    seconds: float | None = None
    final_loss: float | None = None
    above_least: float | None = None
    losses: tuple[float, ...] = ()

    @property
    def examples(self) -> float | None:
        """N = b K."""
        return None if self.steps is None else self.batch_size * self.steps

    @property
    def examples_at_least(self) -> float:
        """N where it is known, and otherwise a bound on it."""
        return self.batch_size * (self.steps or self.at_least or 0)


class Caveat(NamedTuple):
    """Something that the runs cannot tell, as data. `report/caveats.py` has its sentence.

    Attributes:
        values: What the sentence mentions.
        about: The estimate that it bears on.
        next_sizes: The sizes whose runs would lift it.
    """

    kind: str
    values: Mapping[str, Any] = {}
    about: str = "recommended"
    next_sizes: Sequence[float] = ()


class NoAnswer(Exception):
    """The runs support no answer, for the reason in `caveat`."""

    def __init__(self, kind: str, **values: Any) -> None:
        super().__init__(kind)
        self.caveat = Caveat(kind, values)


def _no_setting(size: int) -> None:
    return None


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Answer:
    """The batch size for one optimizer and objective, whatever the evidence.

    The attributes of its `basis` are its own too, such as a fit's `forms` or a prediction's `law`.

    Attributes:
        label: The group in words. It is the user's text, so escape it for markup.
        use: The largest practical size within `recommended`, with its settings. Where the runs
            were timed, it is no slower than a smaller one.
        setting: Gives any size with its settings, or None for one that is not to be used.
        setups: In a plan, the fastest way to its loss on each number of devices.
        recommended: The largest efficient size: its examples are within the overhead of the least.
        b_star: The size that needs the fewest examples.
        recommended_measured, b_star_measured: The same two, among the sizes that were run.
        b_crit: McCandlish et al.'s E_min / S_min.
        b_overhead: Zhang et al.'s (1 + overhead) B_ref + overhead b_crit.
        fastest: The size, among those run, with the least wall-clock time.
        doublings: What the doublings around the size to use save and cost.
        points: What was measured at each batch size, in order.
        warnings: What the runs cannot tell.
        refusal: Why there is no size to use, if the runs support no answer at all.
        is_headline: False for a single rate that the best rate at each size sums up.
        basis: Whatever is particular to its kind of evidence.
        recommendation, verdict, caveats: The advice, its grounds and the warnings, in words.

    Examples:
      >>> cbs.fit({16: 6600, 64: 1800, 256: 600, 1024: 300, 4096: 225}).groups[0]
      Answer('all runs': use 96, recommended ...)
    """

    label: str
    sweep: Sweep = dataclasses.field(compare=False)
    question: Question
    curves: CostCurves | None = dataclasses.field(default=None, compare=False)
    use: Use | None = None
    setting: Callable[[int], Use | None] = dataclasses.field(default=_no_setting, compare=False)
    setups: tuple[Setup, ...] = ()
    recommended: Estimate = UNKNOWN
    recommended_measured: Estimate = UNKNOWN
    b_star: Estimate = UNKNOWN
    b_star_measured: Estimate = UNKNOWN
    b_crit: Estimate = UNKNOWN
    b_overhead: Estimate = UNKNOWN
    fastest: Estimate = UNKNOWN
    doublings: tuple[Doubling, ...] = ()
    points: tuple[Point, ...] = ()
    warnings: tuple[Caveat, ...] = ()
    refusal: Caveat | None = None
    is_headline: bool = True
    basis: tuple[Any, ...] = ()
    recommendation: str = ""
    verdict: str = ""
    caveats: tuple[str, ...] = ()

    @property
    def estimates(self) -> dict[str, Estimate]:
        """Every definition of the answer, the headline first."""
        return {name: getattr(self, name) for name in ESTIMATES}

    @property
    def next_batch_sizes(self) -> tuple[int, ...]:
        """The sizes whose runs would lift the warnings."""
        wanted = (size for warning in self.warnings for size in warning.next_sizes)
        return tuple(sorted({round(x) for x in wanted if 1 <= x <= self.sweep.largest_batch}))

    def basis_of(self, kind: type[T]) -> T | None:
        """The part of its basis of that type, if it has one."""
        return next((part for part in self.basis if isinstance(part, kind)), None)

    def __getattr__(self, name: str) -> Any:
        for part in vars(self).get("basis", ()):
            if not name.startswith("_") and hasattr(part, name):
                return getattr(part, name)
        raise AttributeError(f"this answer has no {name!r}")

    def __repr__(self) -> str:
        size: object = self.use["batch_size"] if self.use else None
        if getattr(self, "wins", False):
            size = f"a ramp from {self.ramp.stages[0].batch_size}, or else {size}"
        cheapest = self.b_star.value and round(self.b_star.value)
        found = f"use {size}, recommended {self.recommended.value}, b_star {cheapest}"
        return f"Answer({self.label!r}: {found})"
