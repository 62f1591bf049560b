"""Sets a ramp against the constant batch size that gives the same loss on the same data.

A run's *cost* is its final loss on a fixed budget, or the log of its examples to a target.
"""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cbs_jax.analysis import loss_curve
from cbs_jax.analysis.budget_results import FinalLoss
from cbs_jax.analysis.results import CONFIDENCE, Estimate, flatten
from cbs_jax.core.ramp import Ramp, as_list
from cbs_jax.core.run import Floats

_POINTS, _NEAREST = 512, 4
_TAIL = (1 - CONFIDENCE) / 2


class Ending(NamedTuple):
    """How one run ended. Its cost is infinite if it diverged or missed the target."""

    seed: int
    cost: float


class Goal(NamedTuple):
    """What the runs had to do: train on a fixed `budget` of examples, or reach a `target`."""

    budget: int | None
    target: float | None

    def examples(self, cost: Any) -> Any:
        return self.budget or np.exp(cost)

    def loss(self, cost: float) -> float:
        return cost if self.target is None else self.target


class Constant(NamedTuple):
    """A constant batch size with its mean results. It need not be one that was run."""

    batch_size: float
    steps: float
    loss: float
    examples: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class RampComparison:
    """What a ramp was measured to give. The results are None unless every seed ended well.

    Attributes:
        label: The optimizer in words. It is the user's text, so escape it for markup.
        steps, loss, examples: Means over the `seeds`.
        constant: The largest constant size that does as well, read between the sizes that were
            run. If none does, it is the best of them.
        steps_saved: The share of that size's steps. Its edge is "upper" if that is the largest
            size, so that the true saving may be less, and else "lower" if no size does as well.
        needs_larger: Whether a size above those that were run may do as well. The saving then has
            no lower end, and so no interval.
        constants: The sizes that were run, and ended well.
        learning_rate: The ramp's, if it was tuned and all the seeds had the same.
    """

    label: str
    ramp: Ramp
    seeds: int
    steps: float | None = None
    loss: float | None = None
    examples: float | None = None
    constant: Constant | None = None
    steps_saved: Estimate = Estimate()  # noqa: RUF009 (it is immutable)
    needs_larger: bool = False
    constants: tuple[Constant, ...] = ()
    learning_rate: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        return {
            "label": self.label,
            "ramp": as_list(self.ramp),
            "learning_rate": self.learning_rate,
            **{name: getattr(self, name) for name in ("seeds", "steps", "loss", "examples")},
            "constant": self.constant and self.constant._asdict(),
            **flatten({"steps_saved": self.steps_saved}),
        }


def compare(
    label: str,
    ramp: Ramp,
    endings: Sequence[Ending],
    by_size: dict[int, Sequence[Ending]],
    goal: Goal,
) -> RampComparison:
    """Compares the `endings` of a ramp's runs with those of each constant size."""
    cells = {size: by_size[size] for size in sorted(by_size) if _ended_well(by_size[size])}
    found = RampComparison(label=label, ramp=ramp, seeds=len(endings))
    if not _ended_well(endings):
        constants = (_constant(b, _mean(cell), goal) for b, cell in cells.items())
        return dataclasses.replace(found, constants=tuple(constants))
    rows = _possible_means([*cells.values()], endings)
    theirs, costs = rows[:, :-1], rows[:, -1]
    if goal.budget:
        steps = np.full_like(costs, ramp.steps_within(goal.budget))
    else:
        steps = _steps(ramp, goal.examples(costs))
    found = dataclasses.replace(
        found,
        steps=float(steps[0]),
        loss=goal.loss(float(costs[0])),
        examples=float(ramp.examples_at(steps[0])),
        constants=tuple(_constant(b, x, goal) for b, x in zip(cells, theirs[0], strict=True)),
    )
    if len(cells) < 2:
        return found
    equal, their_costs = _equal_sizes(np.array(list(cells), float), theirs, costs)
    saved, beyond = 1 - steps / (goal.examples(their_costs) / equal), equal == max(cells)
    needs_larger = bool(beyond[0] or beyond.mean() >= _TAIL)
    # Where the largest size does as well, the true saving may be any amount less.
    low = np.quantile(np.where(beyond, saved.min(), saved), _TAIL)
    interval = float(min(low, saved[0])), float(max(np.quantile(saved, 1 - _TAIL), saved[0]))
    edge: Any = "upper" if beyond[0] else "lower" if costs[0] < their_costs[0] else None
    has_interval = len(rows) > 1 and not needs_larger
    return dataclasses.replace(
        found,
        constant=_constant(equal[0], their_costs[0], goal),
        steps_saved=Estimate(float(saved[0]), interval if has_interval else None, edge),
        needs_larger=needs_larger,
    )


def _mean(endings: Sequence[Ending]) -> float:
    return statistics.fmean(x.cost for x in endings)


def _ended_well(endings: Sequence[Ending]) -> bool:
    """A mean over just the lucky seeds would flatter."""
    return bool(endings) and all(math.isfinite(x.cost) for x in endings)


def _possible_means(constants: Sequence[Sequence[Ending]], ramp: Sequence[Ending]) -> Floats:
    """The mean cost of each size and then of the ramp, above rows that the seeds allow as well.

    The noise is that of the ramp and the sizes nearest in cost, since dear ones are much noisier.
    """
    cells, rng = [*constants, ramp], np.random.default_rng(0)
    order = sorted(range(len(constants)), key=lambda x: abs(_mean(constants[x]) - _mean(ramp)))
    nearest = order[: _NEAREST - 1]
    runs = [[FinalLoss(0, x.cost, seed=x.seed) for x in cell] for cell in cells]
    means = loss_curve.means_of(runs, [*nearest, len(constants)])
    if not means.degrees:
        return means.values[None]
    # By Student's t.
    scales = np.sqrt(means.degrees / rng.chisquare(means.degrees, loss_curve.DRAWS))
    draws = loss_curve.redrawn(means, means.noise * scales, rng)
    # A ramp may be noisier than they are. What its gaps to them show beyond that is added.
    near = [dict(constants[x]) for x in nearest]
    shared = [x for x in ramp if near and all(x.seed in cell for cell in near)]
    if len(gaps := [x.cost - statistics.fmean(y[x.seed] for y in near) for x in shared]) > 1:
        excess = max(statistics.variance(gaps) - means.noise**2 * (1 + 1 / len(near)), 0)
        draws[:, -1] += (excess / len(ramp)) ** 0.5 * rng.standard_t(len(gaps) - 1, len(draws))
    return np.vstack([means.values, draws])


def _equal_sizes(sizes: Floats, rows: Floats, costs: Floats) -> tuple[Floats, Floats]:
    """For each row, the largest size within its cost or else the best size, and what that costs.

    The curve is convex, so straight lines in log b would flatter the ramp.
    """
    from scipy import interpolate  # Slow to import, and most fits have no ramps.

    grid = np.union1d(np.geomspace(sizes[0], sizes[-1], _POINTS)[1:-1], sizes)
    if len(sizes) > 2:
        curves = interpolate.Akima1DInterpolator(np.log(sizes), rows, axis=1)(np.log(grid))
    else:
        curves = interpolate.make_interp_spline(sizes, rows, k=1, axis=1)(grid)
    limits = np.maximum(costs, curves.min(1))
    last = len(grid) - 1 - (curves <= limits[:, None])[:, ::-1].argmax(1)
    return grid[last], np.where(last == len(grid) - 1, rows[:, -1], limits)


def _steps(ramp: Ramp, examples: Floats) -> Floats:
    """The steps in which a ramp sees so many examples, as fractions."""
    firsts = np.array([*ramp.by_step, max(ramp.by_step) + examples.max()], float)
    return np.asarray(np.interp(examples, ramp.examples_at(firsts), firsts))


def _constant(size: float, cost: float, goal: Goal) -> Constant:
    examples = float(goal.examples(cost))
    return Constant(float(size), examples / float(size), goal.loss(float(cost)), examples)
