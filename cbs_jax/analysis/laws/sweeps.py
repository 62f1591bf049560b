"""The runs of one model on one amount of data, with each batch size at its best rate."""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, cast

from cbs_jax.analysis.budget_results import BudgetGroup, FinalLoss, Setting
from cbs_jax.analysis.final_loss import fit_budget
from cbs_jax.analysis.fitting import fit_observations, label_of
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import GroupFit
from cbs_jax.analysis.sample import by_batch_size

FEWEST_SIZES = 3


class Scale(NamedTuple):
    """A model's parameters, where they are known, and its data in tokens or examples."""

    parameters: float | None
    data: float

    def describe(self, unit: str) -> str:
        model = f"{amount(self.parameters)} parameters on " if self.parameters else ""
        return f"{model}{amount(self.data)} {unit}"


def amount(count: float) -> str:
    """A large count to three digits, in a form that a flag accepts."""
    return f"{count:.0f}" if count < 1e5 else f"{count:.3g}".replace("e+0", "e").replace("+", "")


class Cell(NamedTuple):
    """The seeds of one batch size at its best rate.

    Attributes:
        value: Their final loss, or the log of the examples that they took to the target.
        is_bound: Whether they were stopped short of the target, so that it would take more.
        rates_tried: The rates that were tried at that size, this one included.
        shortened_by: What the sweep's budget was divided by.
    """

    batch_size: int
    value: float
    runs: int
    learning_rate: float | None
    rates_tried: tuple[float, ...] = ()
    is_bound: bool = False
    shortened_by: float = 1.0

    @property
    def is_tuned(self) -> bool:
        """Whether both a lower and a higher rate did worse."""
        return self.learning_rate in self.rates_tried[1:-1] and not self.is_bound


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Runs that differ only in batch size, rate and seed.

    Attributes:
        name: What its runs share with those of other scales, such as their optimizer.
        budget: Its data, in `unit`. Steps to a target need not have one.
        unit: "tokens" or "examples".
        question: What is asked of it, with the rule by which its hyperparameters follow the size.
        least: The least final loss of its model on each budget, which prices data for `fit`.
        target: The loss that its runs had to reach, as text, if that is known.
    """

    name: str
    parameters: int | None
    budget: float | None
    unit: str
    tokens_per_example: int | None
    runs: Sequence[FinalLoss] | Sequence[Observation] = dataclasses.field(repr=False)
    question: Question
    least: dict[int, float] | None = None
    target: str | None = None

    @property
    def has_final_losses(self) -> bool:
        return isinstance(self.runs[0], FinalLoss)

    @property
    def data(self) -> float:
        """The budget, or else the least data with which any size reached the target."""
        if self.budget:
            return self.budget
        return math.exp(min(cell.value for cell in self.measured)) * (self.tokens_per_example or 1)

    @property
    def scale(self) -> Scale:
        return Scale(self.parameters, self.data)

    @functools.cached_property
    def fit(self) -> BudgetGroup | GroupFit:
        """What `fit` says of these runs alone."""
        if self.has_final_losses:
            return fit_budget(cast(Sequence[FinalLoss], self.runs), self.question, self.least)
        runs = cast(Sequence[Observation], self.runs)
        varies = len({run.learning_rate for run in runs}) > 1
        alike = (dataclasses.replace(x, group={}, curve=None, rate_varies=varies) for x in runs)
        return fit_observations(alike, self.question).groups[0]

    @functools.cached_property
    def cells(self) -> tuple[Cell, ...]:
        """A cell for each batch size that did not diverge, and one for each run on less data."""
        rates_tried = {
            size: tuple(sorted({run.learning_rate for run in runs if run.learning_rate}))
            for size, runs in by_batch_size(cast(Sequence[Observation], self.runs)).items()
        }
        if isinstance(self.fit, GroupFit):
            cells = [
                Cell(b, math.log(b * steps), x.runs, x.learning_rate, rates_tried[b], not x.steps)
                for x in self.fit.points
                if (b := x.batch_size) and (steps := x.steps or x.at_least)
            ]
            return tuple(cells)
        cells = [
            Cell(x.batch_size, x.final_loss, x.runs, x.learning_rate, rates_tried[x.batch_size])
            for x in self.fit.points
            if x.final_loss is not None
        ]
        return *cells, *_shorter(cast(Sequence[FinalLoss], self.runs), cells)

    @property
    def measured(self) -> list[Cell]:
        """The cells that went all the way, in order of size."""
        return [cell for cell in self.cells if not cell.is_bound and cell.shortened_by == 1]

    @property
    def has_shape(self) -> bool:
        """Whether enough sizes have a result to show how the batch size matters."""
        sizes = {cell.batch_size for cell in self.cells}
        return len(sizes) >= FEWEST_SIZES and len(self.measured) > 1

    @property
    def unstable_from(self) -> float:
        """The size from which every run diverged; infinite if the largest size has a result."""
        last = max(cell.batch_size for cell in self.cells)
        return min((x.batch_size for x in self.runs if x.batch_size > last), default=math.inf)

    def without(self, cells: Collection[Cell]) -> "Sweep":
        """The sweep less these cells, at every rate, so that no worse rate takes their place."""
        places = {(cell.batch_size, cell.shortened_by) for cell in cells}
        runs = [
            run
            for run in self.runs
            if places.isdisjoint((run.batch_size, x) for x in (1, getattr(run, "shortened_by", 1)))
        ]
        return dataclasses.replace(self, runs=cast(Sequence[FinalLoss], runs)) if cells else self


def largest(sweeps: Sequence[Sweep]) -> Sweep:
    """The sweep with the most data, and among equals the most parameters."""
    return max(sweeps, key=lambda sweep: (sweep.data, sweep.parameters or 0))


def sweeps_of_final_losses(
    runs: Sequence[FinalLoss], parameters: int | None, question: Question
) -> Iterator[Sweep]:
    """A sweep for each optimizer and budget among the runs of one model."""
    settings: dict[Setting, list[FinalLoss]] = {}
    for run in runs:
        settings.setdefault(run.setting, []).append(run)
    for setting, own in settings.items():
        budget = setting.budget, "tokens" if setting.tokens else "examples"
        yield Sweep(setting.name, parameters, *budget, setting.tokens_per_example, own, question)


def sweeps_of_steps(
    runs: Sequence[Observation],
    parameters: int | None,
    length: int | None,
    target: str | None,
    question: Question,
) -> Iterator[Sweep]:
    """A sweep for each group among the runs of one model and target. `length` is in tokens."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[label_of(run.group)].append(run)
    unit = "tokens" if length else "examples"
    for name, own in groups.items():
        yield Sweep(name, parameters, None, unit, length, own, question, target=target)


def _shorter(runs: Sequence[FinalLoss], cells: Sequence[Cell]) -> Iterator[Cell]:
    """Cells for the runs on less data, each set against the full run whose seed it shares."""
    losses = {(x.batch_size, x.learning_rate, x.seed): x.loss for x in runs if not x.shortened_by}
    for cell in cells:
        setup = cell.batch_size, cell.learning_rate
        own = [x for x in runs if x.shortened_by and (x.batch_size, x.learning_rate) == setup]
        for factor in {run.shortened_by or 1 for run in own}:
            pairs = (
                (x.loss, losses.get((*setup, x.seed))) for x in own if x.shortened_by == factor
            )
            if rises := [a - b for a, b in pairs if b is not None and math.isfinite(a - b)]:
                value = cell.value + statistics.fmean(rises)
                yield Cell(cell.batch_size, value, len(rises), None, shortened_by=factor)
