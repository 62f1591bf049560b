"""The runs of one optimizer, model and objective, across batch sizes, rates and seeds."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cbs_jax.core.objective import Objective, Target
from cbs_jax.core.run import Run, grouped
from cbs_jax.text import amount, with_rate

# The most that one law is fitted to.
MAX_SWEEPS = 200


class Scale(NamedTuple):
    """A model's parameters, where they are known, and its data in "tokens" or "examples"."""

    parameters: float | None
    data: float
    unit: str = "examples"

    def examples(self, tokens_per_example: int | None) -> float:
        """Its data in examples. If their length is unknown, each token counts as one."""
        return self.data / (tokens_per_example or 1) if self.unit == "tokens" else self.data

    def __str__(self) -> str:
        model = f"{amount(self.parameters)} parameters on " if self.parameters else ""
        return f"{model}{amount(self.data)} {self.unit}"


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """Runs of constant sizes, whose sizes and steps are those of whole updates.

    Attributes:
        name: What its runs share, such as their optimizer. It is the user's text.
        labels: The same, by the name of each setting.
        stated_data: For steps to a target, the data that a table gives the sweep, with its unit.
        rate_varies: Whether the rate is scaled or tuned by size, so that all runs make one curve.
        rate_is_held: Whether runs that name no rate are known to have had the same one.
        hyper_scaling: The rule by which the other settings follow the size.
        is_sparse: Whether its runs were chosen to be few, so that gaps are no oversight.
        largest_batch: No size above this can be run.
        is_per_device: Whether its sizes are one device's batch, in logs that count no devices.
        nominal_batch: The size up to which its trainer accumulates by itself, or 0.
        task: A digest of its model and data, where a study knows them.
        named_optimizer: Its optimizer's name in our catalogue, if it came from there.
    """

    objective: Objective
    runs: Sequence[Run] = dataclasses.field(repr=False)
    name: str = ""
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    parameters: int | None = None
    tokens_per_example: int | None = None
    stated_data: tuple[float, str] | None = None
    rate_varies: bool = False
    rate_is_held: bool = False
    hyper_scaling: str = "none"
    is_sparse: bool = False
    largest_batch: float = math.inf
    is_per_device: bool = False
    nominal_batch: int = 0
    task: str | None = None
    named_optimizer: str | None = None

    @property
    def label(self) -> str:
        return self.objective.label(self.name)

    @functools.cached_property
    def by_size(self) -> dict[int, list[Run]]:
        """The runs that count, smallest size first, without those on a shortened budget."""
        full = (run for run in self.runs if self.objective.counts(run) and not run.shortened_by)
        return dict(sorted(grouped(full, lambda run: run.batch_size).items()))

    @functools.cached_property
    def best_runs(self) -> dict[int, list[Run]]:
        """At each size, the runs of its best rate."""
        return {size: self.at_best_rate(runs) for size, runs in self.by_size.items()}

    @property
    def has_one_rate(self) -> bool:
        """Whether one rate served at every size, which can decide the answer."""
        rates = {run.learning_rate for run in self.runs}
        return self.rate_is_held if rates == {None} else len(rates) == 1

    def at_best_rate(self, runs: Sequence[Run]) -> list[Run]:
        """Of some runs that differ only in rate and seed, those of the best rate."""
        if self.rate_varies and isinstance(self.objective, Target):
            # Each seed's rates race to the target, and the losers are stopped.
            seeds = grouped(runs, lambda run: run.seed).values()
            return [min(own, key=lambda run: self.objective.rank([run])) for own in seeds]
        # Two rates are compared on the seeds that both have, and those with the most meet last.
        rates = sorted(_by_rate(runs).values(), key=len)
        return functools.reduce(self._better, rates)

    def rates_tried(self, size: int) -> list[float]:
        """Those at one size, in rising order."""
        return sorted({run.learning_rate for run in self.by_size[size] if run.learning_rate})

    def by_rate(self) -> list["Sweep"]:
        """A sweep for each rate, unless the rate varies by size."""
        if self.rate_varies:
            return [self]
        return [
            dataclasses.replace(self, runs=runs, name=with_rate(self.name, rate))
            for rate, runs in _by_rate(self.runs).items()
        ]

    def _better(self, one: list[Run], other: list[Run]) -> list[Run]:
        shared = {run.seed for run in one} & {run.seed for run in other}

        def rank(runs: list[Run]) -> tuple[float, ...]:
            return self.objective.rank([run for run in runs if run.seed in shared] or runs)

        return min(one, other, key=rank)


def _by_rate(runs: Iterable[Run]) -> dict[float | None, list[Run]]:
    in_order = sorted(runs, key=lambda run: run.learning_rate or 0)
    return grouped(in_order, lambda run: run.learning_rate)
