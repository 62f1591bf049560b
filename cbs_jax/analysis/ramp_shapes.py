"""The ramps that are worth trying: their shapes, and how fast a scan's curves say to grow."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Floats

# A stage may begin at so many places in the run. Each stands for the share of it at its middle.
_PLACES = 200
_SHARES = (np.arange(_PLACES) + 0.5) / _PLACES
# The shares of the run at which curves are compared. Later, annealing sets their order.
_COMPARED = 2.0 ** -np.arange(1, 5.5, 0.5)
# A size counts as inefficient there if it needs so many times the least examples.
_EXPENSIVE = 1.5
# A mini-batch loss is averaged over this last share of the examples before it.
_WINDOW = 0.3
_GROWTHS = 0.2, 0.5


class RampShape(NamedTuple):
    """After the share t of a run, the size is in proportion to t^early / cos²(πt/2)^late.

    The rate's factor is the size over its typical value, to the power `rate_power`.
    """

    early: float
    late: float
    rate_power: float


def ramp_of(shape: RampShape, sizes: Sequence[int], examples: float, typical: float) -> Ramp:
    """The ramp over `sizes` that takes as many steps on `examples` as the size `typical` would."""
    growth = shape.early * np.log(_SHARES) - 2 * shape.late * np.log(np.cos(np.pi * _SHARES / 2))
    logs = np.log(sizes)
    levels = np.linspace(logs[0] - growth.max(), logs[-1] - growth.min(), 2000)
    places = np.searchsorted((logs[1:] + logs[:-1]) / 2, levels[:, None] + growth)
    options = np.asarray(sizes)[places]
    chosen = options[np.abs((typical / options).mean(1) - 1).argmin()]
    starts = np.flatnonzero(np.diff(chosen, prepend=0))
    stages = {
        int(start * examples / _PLACES): (
            size,
            float(f"{(size / typical) ** shape.rate_power:.3g}"),
        )
        for start, size in zip(starts, chosen[starts].tolist(), strict=True)
    }
    return _in_whole_batches(Ramp(stages), int(examples))


def _in_whole_batches(ramp: Ramp, examples: int) -> Ramp:
    """Each stage begins where a batch ends, and smaller ones take up what the last leaves over."""
    firsts = [*ramp.by_step, math.inf]
    counts = np.diff(np.minimum(firsts, ramp.steps_within(examples))).astype(int).tolist()
    stages, left = [*ramp.by_step.values()], examples - ramp.examples_at(sum(counts))
    for index, stage in reversed(list(enumerate(stages))):
        more, left = divmod(left, stage.batch_size)
        counts[index] += more
    kept = [(x, count) for x, count in zip(stages, counts, strict=True) if count]
    starts = itertools.accumulate((x.batch_size * count for x, count in kept), initial=0)
    return Ramp({n: (x.batch_size, x.rate_factor) for n, (x, _) in zip(starts, kept, strict=False)})


def early_growth(curves: Mapping[int, tuple[Floats, Floats]], examples: float) -> float:
    """The power of the examples with which to grow, from each size's steps and mini-batch losses.

    The best size for a stage goes as the root of the critical one (McCandlish et al. 2018,
    appendix D). So this is half the power with which the largest efficient size is seen to grow.
    """
    smooth = {size: _smoothed(size * steps, losses) for size, (steps, losses) in curves.items()}
    limits = []
    for share in _COMPARED:
        level = min(np.interp(share * examples, *curve) for curve in smooth.values())
        needs = {b: np.interp(-level, -y, x, right=math.inf) for b, (x, y) in smooth.items()}
        limits.append(
            max(b for b, need in needs.items() if need <= _EXPENSIVE * min(needs.values()))
        )
    slope = np.polyfit(np.log(_COMPARED), np.log(limits), 1)[0]
    return float(np.clip(slope / 2, *_GROWTHS))


def _smoothed(examples: Floats, losses: Floats) -> tuple[Floats, Floats]:
    """The least so far of a running mean of `losses`, each a mean since the point before."""
    seen = np.append(0, examples)
    totals, starts = np.append(0, np.cumsum(losses * np.diff(seen))), (1 - _WINDOW) * examples
    means = (totals[1:] - np.interp(starts, seen, totals)) / (examples - starts)
    return (examples + starts) / 2, np.minimum.accumulate(means)
