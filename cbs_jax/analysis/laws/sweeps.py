"""What a law sees of each sweep: its scale, and a measurement for each batch size."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cbs_jax.analysis.fit import fit_sweep
from cbs_jax.analysis.points import points_of
from cbs_jax.core.answer import Answer, NoAnswer, Question
from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import Run, grouped
from cbs_jax.core.scaling import TUNED
from cbs_jax.core.sweep import Scale, Sweep

FEWEST_SIZES = 3


class Measurement(NamedTuple):
    """The seeds of one batch size at its best rate.

    Attributes:
        value: Their final loss, or the log of the examples that they took to the target.
        is_bound: Whether they were stopped short of the target, so that it would take more.
        rates_tried: The rates that were tried at that size, this one included.
        shortened_by: What the sweep's budget was divided by.
        is_searched: Whether a study tuned its rate, perhaps by the runs of other sizes alone.
    """

    batch_size: int
    value: float
    runs: int
    learning_rate: float | None
    rates_tried: tuple[float, ...] = ()
    is_bound: bool = False
    shortened_by: float = 1.0
    is_searched: bool = False

    @property
    def is_guided(self) -> bool:
        """Whether its rate rests more on a search's model than on its own runs."""
        return self.is_searched and len(self.rates_tried) < 3

    @property
    def is_tuned(self) -> bool:
        """Whether it was searched, or both a lower and a higher rate did worse."""
        is_bracketed = self.learning_rate in self.rates_tried[1:-1]
        return (self.is_searched or is_bracketed) and not self.is_bound


@dataclasses.dataclass(frozen=True, eq=False)
class ScaledSweep:
    """A sweep among `others` at other scales, which may show what less data costs."""

    sweep: Sweep
    question: Question
    others: Sequence[Sweep] = dataclasses.field(default=(), repr=False)

    @property
    def has_final_losses(self) -> bool:
        return isinstance(self.sweep.objective, FixedData)

    @property
    def unit(self) -> str:
        stated = _stated_data(self.sweep)
        return stated[1] if stated else "tokens" if self.sweep.tokens_per_example else "examples"

    @functools.cached_property
    def scale(self) -> Scale:
        """Its data is its budget, or else the least with which any size reached the target."""
        sweep, stated = self.sweep, _stated_data(self.sweep)
        if stated:
            return Scale(sweep.parameters, *stated)
        least = math.exp(min(x.value for x in self.measured))
        return Scale(sweep.parameters, least * (sweep.tokens_per_example or 1), self.unit)

    @functools.cached_property
    def answer(self) -> Answer:
        """What `fit` says of these runs alone."""
        return fit_sweep(self.sweep, self.question, self.others)

    @functools.cached_property
    def measurements(self) -> tuple[Measurement, ...]:
        """One for each batch size that did not diverge, and one for each run on less data."""
        found = []
        for point in self.answer.points if self.has_final_losses else points_of(self.sweep):
            size, value = point.batch_size, point.final_loss
            if not self.has_final_losses and point.examples_at_least:
                value = math.log(point.examples_at_least)
            if value is not None:
                rates, is_bound = tuple(self.sweep.rates_tried(size)), bool(point.at_least)
                cell = Measurement(size, value, point.runs, point.learning_rate, rates, is_bound)
                is_searched = self.sweep.best_runs[size][0].rate_rule == TUNED
                found.append(cell._replace(is_searched=is_searched))
        return *found, *(short for full in found for short in _shortened(self.sweep, full))

    @property
    def measured(self) -> list[Measurement]:
        """Those that went all the way, in order of size."""
        return [x for x in self.measurements if not x.is_bound and x.shortened_by == 1]

    @property
    def has_shape(self) -> bool:
        """Whether enough sizes have a result to show how the batch size matters."""
        sizes = {x.batch_size for x in self.measurements}
        return len(sizes) >= FEWEST_SIZES and len(self.measured) > 1

    @property
    def unstable_from(self) -> float:
        """The size from which every run diverged; infinite if the largest size has a result."""
        last = max(x.batch_size for x in self.measurements)
        return min((size for size in self.sweep.by_size if size > last), default=math.inf)

    def without(self, unsound: Collection[Measurement]) -> "ScaledSweep":
        """Less these measurements, at every rate, so that no worse rate takes their place."""
        if not unsound:
            return self
        places = {(x.batch_size, x.shortened_by) for x in unsound}
        runs = [
            run
            for run in self.sweep.runs
            if places.isdisjoint({(run.batch_size, 1), (run.batch_size, run.shortened_by)})
        ]
        return dataclasses.replace(self, sweep=dataclasses.replace(self.sweep, runs=runs))


def largest(sweeps: Sequence[ScaledSweep]) -> ScaledSweep:
    """The sweep with the most data, and among equals the most parameters."""
    return max(sweeps, key=lambda own: (own.scale.data, own.scale.parameters or 0))


def joined(sweeps: Iterable[Sweep]) -> list[Sweep]:
    """One sweep for each optimizer and scale. A run that is given twice counts once."""
    found: dict[object, Sweep] = {}
    for number, sweep in enumerate(sweeps):
        data = _stated_data(sweep)
        scale = sweep.parameters, data, getattr(sweep.objective, "value", None)
        kind = type(sweep.objective), sweep.tokens_per_example, sweep.hyper_scaling
        key: object = sweep.name, scale, kind
        if first := found.get(key):
            known = set(map(_with_result, first.runs))
            new = [run for run in sweep.runs if _with_result(run) not in known]
            if set(map(_setup, new)).isdisjoint(map(_setup, first.runs)):
                sweep = dataclasses.replace(first, runs=[*first.runs, *new])
            elif data:
                raise NoAnswer("sources disagree", scale=Scale(sweep.parameters, *data))
            else:  # One target can be another task's, which shows in the data that it takes.
                key = number
        found[key] = sweep
    return list(found.values())


def _stated_data(sweep: Sweep) -> tuple[float, str] | None:
    budget = sweep.objective
    if isinstance(budget, FixedData) and budget.amount:
        return budget.amount, "tokens" if budget.tokens else "examples"
    return sweep.stated_data


def _setup(run: Run) -> Hashable:
    return run.batch_size, run.learning_rate, run.seed, run.shortened_by


def _with_result(run: Run) -> Hashable:
    return _setup(run), run.steps, FixedData().score(run)


def _shortened(sweep: Sweep, full: Measurement) -> Iterator[Measurement]:
    """The runs of one size on less data, each set against the full run of its rate and seed."""
    score, size = sweep.objective.score, full.batch_size
    own = [run for run in sweep.runs if run.batch_size == size]
    losses = {(x.learning_rate, x.seed): score(x) for x in own if not x.shortened_by}
    shorter = (x for x in own if x.shortened_by and (x.learning_rate, x.seed) in losses)
    for factor, runs in grouped(shorter, lambda run: run.shortened_by or 1).items():
        every = (score(run) - losses[run.learning_rate, run.seed] for run in runs)
        rises = list(filter(math.isfinite, every))
        if rises:
            value = full.value + statistics.fmean(rises)
            yield Measurement(size, value, len(rises), None, shortened_by=factor)
