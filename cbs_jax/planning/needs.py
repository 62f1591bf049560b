"""The examples that each batch size needs to reach a plan's loss, whatever the evidence."""

import math
import re
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.analysis.laws.sweeps import largest
from cbs_jax.analysis.points import summarise
from cbs_jax.core.answer import Answer
from cbs_jax.core.curves import CostCurves
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.run import Floats

DRAWS = 2000
# A loss that is c above the least, in units of log data, takes about log(1 + k c) / k more log
# data to make up, since more data also raises the efficient size. This is k, and its range.
_EASING, _EASINGS = 0.7, (0.1, 1.6)
# The standard deviation of log examples where the evidence has no measure of its own noise.
_ASSUMED_NOISE = 0.05
# The same of what a seed does to all its runs alike, which weighs as so many further seeds.
_SEEDS_LUCK, _PRIOR_SEEDS = 0.05, 2
# On a fixed budget, the standard deviation of one seed's excess loss, as a share of that excess.
_STEEPNESS = 0.15
# A run's distance from the fitted curve may be luck or the curve's fault, so this share is kept.
_KEPT = 0.5
# A law's sweeps seldom show sizes above so many times the largest efficient one.
_LAW_REACH = 8
# Groups are ways to train one model if each label that they differ in has a word of the first kind,
# and none of the second.
_OF_AN_OPTIMIZER = re.compile(
    r"optim\w*|opt|name|source|hyper\w*|variant|method|algo\w*|schedul\w*|warm\w*|lr|rate|decay|wd"
    r"|momentum|beta\w*|b[12]|eps|epsilon|clip\w*|nesterov"
)
_OF_A_TASK = re.compile(r"model|arch\w*|net\w*|data\w*|task|workload|benchmark|corpus|dropout")


class Needs:
    """Those of one answer, to reach the loss of the best among `rivals`, which include it.

    Attributes:
        parameters: Those of the model to train, if they are known.
        is_known: Whether they are in examples. If not, only their ratios mean anything.
        size_range: The sizes that the evidence speaks for.
    """

    def __init__(self, answer: Answer, rivals: Sequence[Answer]) -> None:
        assert answer.curves
        self.answer, self._curves = answer, answer.curves
        law, smallest, most = answer.basis_of(LawFit), *self._curves.size_range
        self.parameters = law.scale.parameters if law and law.scale else answer.sweep.parameters
        if law:
            most = min(most, _LAW_REACH * (answer.recommended.value or math.inf))
        self.size_range = math.ceil(smallest - 1e-6), int(most + 1e-6)
        self._is_relative = bool(law or self._curves.losses)
        self._budget = budget_of(answer) if self._is_relative else None
        self.is_known = bool(self._budget or not self._is_relative)
        # Each rival has random numbers of its own, or their errors would cancel.
        place = next(i for i, rival in enumerate(rivals) if rival is answer)
        self._picks, rng = _picks(self._curves, place), np.random.default_rng([1, place])
        # What a loss is worth in data is one doubt that they share, so it favours none of them.
        self._easings = np.append(_EASING, np.random.default_rng(0).uniform(*_EASINGS, DRAWS))
        self._least, self._prices = _best_losses(rivals)
        self._luck = np.append(0, rng.standard_normal(DRAWS))[:, None]
        self._level = _errors_of_level(answer, place)[:, None]
        seeds = min((point.runs for point in answer.points), default=math.inf)
        self._steepness = np.exp(_STEEPNESS / math.sqrt(seeds) * self._luck)

    @property
    def has_noise(self) -> bool:
        """Whether the evidence shows how far it may be off."""
        return bool(len(self._curves.draws))

    def central(self, sizes: ArrayLike) -> Floats:
        """The log examples to count on."""
        costs = self._curves.log_examples(sizes) + self._misfit(sizes)
        return np.asarray(self._examples(costs[None], slice(1))[0])

    def rows(self, sizes: ArrayLike) -> Floats:
        """`central`, and below it `DRAWS` plausible rows."""
        costs = self._curves.rows_at(sizes)[self._picks] + self._misfit(sizes)
        return self._examples(costs, slice(None))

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

    def _misfit(self, sizes: ArrayLike) -> Floats | float:
        """What is kept of the measured examples' distance from the curve, in logs."""
        points = [x for x in self.answer.points if x.examples and x.reached == x.runs]
        if self._is_relative or not points:
            return 0.0
        run, examples = np.transpose([(x.batch_size, x.examples) for x in points])
        misses = np.nan_to_num(np.log(examples) - self._curves.log_examples(run), neginf=0)
        return np.asarray(_KEPT * np.interp(np.log(sizes), np.log(run), misses))

    def _examples(self, costs: Floats, rows: slice) -> Floats:
        curves, picks = self._curves, self._picks[rows]
        if not self._is_relative:
            return np.asarray(costs + self._level[rows])
        level = math.log(self._budget or 1)
        if curves.losses is None:
            assert curves.centre is not None
            least = np.append(curves.centre.min(), curves.draws.min(axis=1))
            return np.asarray(level + costs - least[picks, None])
        if not curves.is_priced:
            return np.full_like(costs, level)
        least, per_cost = (x[picks, None] for x in curves.losses)
        # A draw's price can be near 0, which says little about a gap between two optimizers.
        gaps = (least - self._least[rows, None]) / self._prices[0] + self._level[rows]
        costs = costs * self._steepness[rows] * per_cost / self._prices[rows, None] + gaps
        return level + self._eased(costs, self._easings[rows, None])

    def _eased(self, costs: Floats, easings: Floats) -> Floats:
        """Up to the overhead, the price of a loss was measured."""
        measured = math.log1p(self.answer.question.overhead)
        beyond = np.maximum(costs - measured, 0)
        return np.asarray(np.minimum(costs, measured) + np.log1p(easings * beyond) / easings)


def _picks(curves: CostCurves, seed: int) -> np.ndarray:
    """Rows of `CostCurves.rows_at`: the central one, and then `DRAWS` plausible ones."""
    count = len(curves.draws)
    drawn = np.random.default_rng(seed).integers(1, count + 1, DRAWS) if count else [0] * DRAWS
    return np.append(0, drawn)


def _best_losses(rivals: Sequence[Answer]) -> tuple[Floats, ...]:
    """On a fixed budget, the least loss of any, and the loss that a unit of log data is worth."""
    found = [
        tuple(own[_picks(x.curves, place)] for own in losses)
        for place, x in enumerate(rivals)
        if x.curves and x.curves.is_priced and (losses := x.curves.losses)
    ]
    return min(found, key=lambda own: own[0][0], default=(np.ones(DRAWS + 1),) * 2)


def _errors_of_level(answer: Answer, seed: int) -> Floats:
    """0, and then plausible errors that all sizes share, as a lucky seed is lucky at them all."""
    assert answer.curves
    if not (answer.points and answer.curves.is_priced):
        return np.zeros(DRAWS + 1)
    score, price = answer.sweep.objective.score, answer.curves.loss_per_cost or 1
    by_seed: dict[int, list[float]] = {}
    for runs in answer.sweep.best_runs.values():
        costs = {run.seed: score(run) / price for run in runs if score(run) < math.inf}
        for own, cost in costs.items():
            by_seed.setdefault(own, []).append(cost - statistics.fmean(costs.values()))
    # Sizes far from the best are noisier, which a median ignores.
    lucks = np.array([statistics.median(own) for own in by_seed.values()] or [0])
    freedom = _PRIOR_SEEDS + len(lucks) - 1
    variance = (_PRIOR_SEEDS * _SEEDS_LUCK**2 + np.sum(lucks**2)) / freedom
    errors = np.random.default_rng([2, seed]).standard_normal(DRAWS)
    return np.append(0, math.sqrt(variance / len(lucks)) * errors)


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


def _is_of_an_optimizer(label: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+\d*|[A-Z]+\d*", label)]
    has_word = any(map(_OF_AN_OPTIMIZER.fullmatch, words))
    return has_word and not any(map(_OF_A_TASK.fullmatch, words))


def contests_among(answers: Sequence[Answer]) -> list[list[Answer]]:
    """The answers in sets that train one model to one end, and so can be compared."""
    found: dict[object, list[Answer]] = {}
    for place, answer in enumerate(answers):
        sweep, law = answer.sweep, answer.basis_of(LawFit)
        labels = {x for x in sweep.labels.items() if not _is_of_an_optimizer(x[0])}
        end: object = sweep.objective, sweep.parameters, sweep.task, frozenset(labels)
        if law:
            # A law of steps measures its data by its own optimizer, so each has another loss.
            swept = law.sweeps and largest(law.sweeps).scale
            end = (law.scale, swept) if answer.curves and answer.curves.losses else place
            end = end, frozenset(x for x in labels if x[0] != "parameters")
        found.setdefault((end, sweep.tokens_per_example), []).append(answer)
    return list(found.values())
