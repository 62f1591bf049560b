"""How a ladder shares out what it may spend, and what it can expect for that.

A cost is parameters × data. The data is counted in the unit of the larger run.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.laws.backtest import REACH
from cbs_jax.analysis.laws.trend import spread_beyond
from cbs_jax.core.answer import Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import Run, Status
from cbs_jax.core.sweep import Scale

DEFAULT_SPEND = 0.05
# Each rung costs about four times the one before. The first ones find the rate cheaply.
SHARES = 0.04, 0.16, 0.8
# The most runs of a tuned rung, for each optimizer and seed.
RUNS = 10
# The most of the larger run's data that a rung's run takes.
_MOST_DATA = 0.5
# The standard deviation of the log size that one rung measures.
_ERROR_OF_A_RUNG = 0.3


class Allotment(NamedTuple):
    """A rung: so many runs at most, of one model, each on so much data."""

    model_size: int
    parameters: float
    data: float
    runs: int

    @property
    def cost(self) -> float:
        return self.parameters * self.data * self.runs


def allot(models: Mapping[int, float], run: Scale, cost: float, runs: int) -> Allotment:
    """The rung of at most that cost that lies nearest to the run. `models` has their parameters."""

    def on(size: int) -> Allotment:
        data = min(cost / runs / models[size], _MOST_DATA * run.data)
        return Allotment(size, models[size], data, runs)

    return min(map(on, models), key=lambda rung: math.hypot(*_distance(rung, run)))


def first_size(examples: float) -> float:
    """A batch size to start at, on a budget of which nothing else is known."""
    return float(examples**0.55 / 20)


def expected_factor(rung: Allotment, run: Scale, length: int) -> float:
    """The upper end of the interval over its lower end, to expect after such a rung."""
    examples = math.sqrt(rung.data * run.data) / length
    steps = examples / (2 * first_size(examples))
    return math.exp(2 * REACH * spread_beyond(_distance(rung, run), steps, _ERROR_OF_A_RUNG))


def expected_rungs(
    models: Mapping[int, float], run: Scale, spend: float, runs: int, shares: Sequence[float]
) -> list[Allotment]:
    """Those of a ladder that makes all its runs."""
    total = spend * (run.parameters or 1) * run.data / sum(shares)
    return [allot(models, run, share * total, runs) for share in shares]


def spent(ladder: Evidence, question: Question) -> float | None:
    """What all a ladder's runs cost, as a share of the larger run; None if that is unknown."""
    lengths = [sweep.tokens_per_example or 0 for sweep in ladder.sweeps] if question.tokens else [1]
    length, data = max(lengths, default=0), question.tokens or question.examples
    if ladder.parts and not (length and data):
        return None
    total = 0.0
    for rung in ladder.parts:
        examples = max(sum(map(_examples_of, rung.runs)), rung.examples_used(rung.runs) or 0)
        # A model that never said how large it is counts as the larger run's.
        own = max((sweep.parameters or 0 for sweep in rung.sweeps), default=0)
        share = own / question.parameters if own and question.parameters else 1
        total += share * examples * length / (data or 1)
    return total


def _examples_of(run: Run) -> int:
    """A run that failed may have done so at its end."""
    own = run.max_steps * run.batch_size if run.status == Status.FAILED else run.sfo
    return own + run.examples_repeated


def _distance(rung: Allotment, run: Scale) -> np.ndarray:
    return np.log([(run.parameters or rung.parameters) / rung.parameters, run.data / rung.data])
