"""What a run is for: to reach a target, or to do its best on a fixed amount of data.

Either way a run gets a score, which is lower for a better run and infinite for one that did not
finish. So most code need not know which objective it serves.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cbs_jax.core.run import REPORTED, Run, Status, examples_at

# A noisy curve is read as its mean over this last share of the steps.
_WINDOW = 0.25


@dataclasses.dataclass(frozen=True)
class Target:
    """A run ends when its metric reaches `value`. Its score is the log of the examples it took.

    Attributes:
        value: None for a table of steps that does not say what its runs reached.
        metric: What is watched, such as "training loss", if that is known.
    """

    value: float | None = None
    metric: str | None = None
    higher_is_better: bool = False

    @property
    def description(self) -> str:
        """The target in words, to follow "to reach"."""
        if self.value is None:
            return f"the {self.metric or 'target'}"
        return f"{f'a {self.metric}' if self.metric else 'the target'} of {self.value:g}"

    def label(self, name: str) -> str:
        """What to call the runs of that name."""
        return name or "all runs"

    def counts(self, run: Run) -> bool:
        """Whether a run is evidence. One that fell short still bounds the steps that it needs."""
        return True

    def score(self, run: Run) -> float:
        return math.log(examples_at(run, max(run.steps, 1))) if run.reached else math.inf

    def rank(self, runs: Sequence[Run]) -> tuple[float, ...]:
        """Orders the rates of one size. If none reached the target, the lowest bound is first."""
        missed = statistics.fmean(not run.reached for run in runs)
        spoilt = statistics.fmean(run.diverged or run.status == Status.FAILED for run in runs)
        return missed, spoilt, statistics.geometric_mean(max(run.steps, 1) for run in runs)

    def gap(self, run: Run, share: float = 1.0) -> float:
        """How far a run was from the target after a `share` of its steps; infinite if unknown."""
        if self.value is None or not run.curve or run.diverged:
            return math.inf
        # An epoch's mean is unknown in the first epoch, and lags after it.
        column = "batch_loss" if run.stopping_rule in ("epoch-mean", "both") else "value"
        steps, end = run.curve["steps"], share * run.steps
        values = run.curve[column][(steps >= (1 - _WINDOW) * end) & (steps <= end)]
        if self.higher_is_better:
            gaps = self.value - values
        elif self.value > 0:
            gaps = np.log(np.maximum(values / self.value, 1e-9))
        else:
            gaps = values - self.value
        return float(gaps.mean()) if gaps.size and np.isfinite(gaps).all() else math.inf

    def examples_at(self, score: Any) -> Any:
        """The examples that a run with this score takes."""
        return np.exp(score)

    def loss_at(self, score: float) -> float:
        """The loss at which a run with this score ends."""
        return math.nan if self.value is None else self.value


@dataclasses.dataclass(frozen=True)
class FixedData:
    """A run trains on a budget, to its end. Its score is its final loss.

    A table may give the budget in examples, in tokens, or not at all.
    """

    examples: int | None = None
    tokens: int | None = None

    @property
    def amount(self) -> int | None:
        return self.tokens or self.examples

    @property
    def description(self) -> str:
        """The budget in words, to follow "to train on"."""
        unit = "tokens" if self.tokens else "examples"
        return f"{self.amount:,} {unit}" if self.amount else "one budget"

    def label(self, name: str) -> str:
        """What to call the runs of that name."""
        return f"{name or 'Runs'} on {self.description}"

    def counts(self, run: Run) -> bool:
        """Whether a run is evidence. An annealed run cannot be judged before its end."""
        return run.status in (Status.COMPLETED, Status.DIVERGED)

    def score(self, run: Run) -> float:
        if run.status != Status.COMPLETED or run.final_loss is None:
            return math.inf
        return run.final_loss

    def rank(self, runs: Sequence[Run]) -> tuple[float, ...]:
        """Orders the rates of one size."""
        return (statistics.fmean(map(self.score, runs)),)

    def gap(self, run: Run, share: float = 1.0) -> float:
        """How well a run is doing, which only its end shows."""
        return self.score(run)

    def examples_at(self, score: Any) -> Any:
        """The examples that a run takes, whatever its score."""
        return np.full_like(score, self.examples, float)

    def loss_at(self, score: float) -> float:
        """The loss at which a run with this score ends."""
        return score


Objective: TypeAlias = Target | FixedData


def objective_of(run: Run, options: Mapping[str, Any], length: int | None = None) -> Objective:
    """That of a run in a study with these `options`, whose examples have `length` tokens."""
    if run.fixed_examples:
        return FixedData(run.fixed_examples, length and length * run.fixed_examples)
    return Target(options["target"], watched(options), options["metric"] == "accuracy")


def watched(options: Mapping[str, Any]) -> str:
    """What a study's runs are judged by, in words."""
    rule = options["stopping_rule"]
    return f"{rule if rule in ('validation', REPORTED) else 'training'} {options['metric']}"
