"""The examples that each batch size needs to reach a plan's loss, whatever the evidence."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.analysis.points import summarise
from cbs_jax.core.answer import Answer
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.run import Floats

DRAWS = 2000
# A loss that is c above the least, in units of log data, takes about log(1 + k c) / k more log
# data to make up, since more data also raises the efficient size. This is k, and its range.
_EASING, _EASINGS = 0.7, (0.1, 1.6)
# The standard deviation of log examples where the evidence has no measure of its own noise.
_ASSUMED_NOISE = 0.05
# A law's sweeps seldom show sizes above so many times the largest efficient one.
_LAW_REACH = 8
# Groups are ways to train one model if they differ in no other labels than these.
_OF_AN_OPTIMIZER = re.compile(
    r"(?i)optim|^opt$|name|source|hyper|variant|method|algo|schedul|warm|^lr$|rate|decay|^wd$"
    r"|momentum|beta|^b[12]$|eps|clip|nesterov"
)


class Needs:
    """Those of one answer, to reach the loss of the best among its `rivals`.

    Attributes:
        parameters: Those of the model to train, if they are known.
        is_known: Whether they are in examples. If not, only their ratios mean anything.
        size_range: The sizes that the evidence speaks for.
    """

    def __init__(self, answer: Answer, rivals: Sequence[Answer] = ()) -> None:
        assert answer.curves
        self.answer, self._curves = answer, answer.curves
        law, smallest, largest = answer.basis_of(LawFit), *self._curves.size_range
        self.parameters = law.scale.parameters if law and law.scale else answer.sweep.parameters
        if law:
            largest = min(largest, _LAW_REACH * (answer.recommended.value or math.inf))
        self.size_range = math.ceil(smallest - 1e-6), int(largest + 1e-6)
        self._is_relative = bool(law or self._curves.losses)
        self._budget = budget_of(answer) if self._is_relative else None
        self.is_known = bool(self._budget or not self._is_relative)
        losses = [x.curves.losses for x in (answer, *rivals) if x.curves and x.curves.losses]
        self._loss = min((own.least[0] for own in losses), default=0)
        # Each rival has random numbers of its own, or their errors would cancel.
        place = next((i for i, rival in enumerate(rivals) if rival is answer), 0)
        rng, count = np.random.default_rng(place), len(self._curves.draws)
        self._picks = np.append(0, rng.integers(1, count + 1, DRAWS) if count else [0] * DRAWS)
        self._easings = np.append(_EASING, rng.uniform(*_EASINGS, DRAWS))[:, None]
        self._luck = np.append(0, rng.standard_normal(DRAWS))[:, None]

    @property
    def has_noise(self) -> bool:
        """Whether the evidence shows how far it may be off."""
        return bool(len(self._curves.draws))

    def central(self, sizes: ArrayLike) -> Floats:
        """The log examples to count on."""
        return self._examples(self._curves.log_examples(sizes)[None], slice(1))[0]

    def rows(self, sizes: ArrayLike) -> Floats:
        """`central`, and below it `DRAWS` plausible rows."""
        return self._examples(self._curves.rows_at(sizes)[self._picks], slice(None))

    def of_one_run(self, size: int) -> Floats:
        """`rows` at one size, with the luck of a single seed."""
        noise = 0.0 if self.has_noise else _ASSUMED_NOISE
        if isinstance(self.answer.sweep.objective, Target) and self.answer.points:
            sample = summarise(self.answer.sweep.best_runs)
            noise = math.sqrt(sample.scatter / sample.repeats) if sample.repeats else _ASSUMED_NOISE
        return np.asarray(self.rows([size]) + noise * self._luck)[:, 0]

    def losses(self, sizes: ArrayLike) -> Floats:
        """On a fixed budget: `rows`, as the final losses on that budget."""
        assert self._curves.losses
        least, per_cost = (x[self._picks, None] for x in self._curves.losses)
        return np.asarray(least + per_cost * self._curves.rows_at(sizes)[self._picks])

    def _examples(self, costs: Floats, rows: slice) -> Floats:
        curves, picks = self._curves, self._picks[rows]
        if not self._is_relative:
            return costs
        level = math.log(self._budget or 1)
        if curves.losses is None:
            return np.asarray(
                level
                + costs
                - np.vstack([curves.centre, curves.draws])[picks].min(1, keepdims=True)
            )
        if not curves.is_priced:
            return np.full_like(costs, level)
        # A draw's own price can be near 0, which says little about a gap between two optimizers.
        gaps = (curves.losses.least[picks, None] - self._loss) / curves.losses.per_cost[0]
        return level + self._eased(costs + gaps, self._easings[rows])

    def _eased(self, costs: Floats, easings: Floats) -> Floats:
        """Up to the overhead, the price of a loss was measured."""
        measured = math.log1p(self.answer.question.overhead)
        beyond = np.maximum(costs - measured, 0)
        return np.asarray(np.minimum(costs, measured) + np.log1p(easings * beyond) / easings)


def budget_of(answer: Answer) -> float | None:
    """The examples of a larger run or of a fixed budget, if they can be told."""
    law, objective = answer.basis_of(LawFit), answer.sweep.objective
    length = answer.sweep.tokens_per_example
    if law and law.scale:
        return (
            law.scale.data if law.scale.unit == "examples" else length and law.scale.data / length
        )
    assert isinstance(objective, FixedData)
    counted = [point.examples for point in answer.points if point.examples]
    return objective.examples or (counted[0] if counted else None)


def contests_among(answers: Sequence[Answer]) -> list[list[Answer]]:
    """The answers in sets that train one model to one end, and so can be compared."""
    found: dict[object, list[Answer]] = {}
    for place, answer in enumerate(answers):
        sweep, law = answer.sweep, answer.basis_of(LawFit)
        labels = {x for x in sweep.labels.items() if not _OF_AN_OPTIMIZER.search(x[0])}
        end: object = sweep.objective, sweep.parameters, sweep.task, frozenset(labels)
        if law:
            # A law of steps measures its data by its own optimizer, so each has another loss.
            end = law.scale if answer.curves and answer.curves.losses else place
            end = end, frozenset(x for x in labels if x[0] != "parameters")
        found.setdefault((end, sweep.tokens_per_example), []).append(answer)
    return list(found.values())
