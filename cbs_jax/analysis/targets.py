"""From loss curves to the steps that any target takes."""

import dataclasses
import math
from collections.abc import Iterable, Sequence

import numpy as np

from cbs_jax.analysis.observations import Curve, Observation
from cbs_jax.core.run import Floats
from cbs_jax.errors import InputError

_LOOSER_TARGETS, _FEWEST_SIZES = 7, 3
# In log steps. On a grid 3% apart it averages about a dozen values.
_BANDWIDTH = 0.1
_NEIGHBOURS = 12
# A target met within this many logged values is timed too coarsely to fit.
_EARLIEST_VALUE = 4


def at_target(
    observations: Iterable[Observation], target: float, *, higher_is_better: bool = False
) -> list[Observation]:
    """What the same runs would have shown with another target, going by their curves."""
    if not math.isfinite(target):
        raise InputError(f"the target must be a finite number, not {target}")
    sign = -1 if higher_is_better else 1
    return [_at_target(run, sign * target, *_records(run, sign)) for run in observations]


def looser_targets(
    runs: Sequence[Observation], target: float, higher_is_better: bool
) -> list[tuple[float, list[Observation]]]:
    """Targets over the losses that the runs reached, with the runs at each."""
    if any(run.curve is None and run.reached for run in runs):
        return []
    sign = -1 if higher_is_better else 1
    records = [_records(run, sign) for run in runs]
    early = [best[_EARLIEST_VALUE] for _, best in records if best.size > _EARLIEST_VALUE]
    lowest: dict[int, float] = {}
    for run, (_, best) in zip(runs, records, strict=True):
        lowest[run.batch_size] = min([*best[-1:], lowest.get(run.batch_size, math.inf)])
    # A target that too few sizes reached leaves a stretch of losses that the runs say nothing of.
    reached = sorted(level for level in lowest.values() if level < math.inf)[:_FEWEST_SIZES]
    tightest = max([sign * target, *reached[-1:]])
    if not early or (loosest := min(early)) <= tightest:
        return []
    space = np.geomspace if tightest > 0 else np.linspace
    levels = space(tightest, loosest, _LOOSER_TARGETS + 2)[1:-1]
    # With digits enough to tell them apart.
    digits = max(
        3, math.ceil(math.log10(np.abs(levels).max() / (levels[-1] - levels[-2] or 1))) + 1
    )
    ladder = {float(f"{level:.{digits}g}") for level in levels}
    return [
        (sign * level, [_at_target(r, level, *rec) for r, rec in zip(runs, records, strict=True)])
        for level in sorted(ladder)
        if tightest < level < loosest
    ]


def _records(run: Observation, sign: int) -> tuple[Floats, Floats]:
    """The steps of a run's curve, and the least `sign * loss` up to each."""
    if run.curve is None:
        return np.empty(0), np.empty(0)
    steps, loss = denoise(run.curve)
    return steps, np.minimum.accumulate(sign * loss)


def _at_target(run: Observation, level: float, steps: Floats, best: Floats) -> Observation:
    if not steps.size:
        untried = run.steps == 0
        return dataclasses.replace(run, steps=0 if untried else None, reached=False, seconds=None)
    reached = bool(best[-1] <= level)
    taken = float(steps[np.argmax(best <= level) if reached else -1])
    return dataclasses.replace(
        run,
        steps=taken,
        reached=reached,
        diverged=run.diverged and not reached,
        seconds=run.seconds * taken / run.steps if run.seconds and run.steps else None,
    )


def denoise(curve: Curve) -> tuple[Floats, Floats]:
    """Drops gaps, and replaces noisy values by a local straight line in log steps.

    A noisy curve first crosses a level too early. A line, unlike a running mean, does not lag.
    """
    keep = np.flatnonzero(np.isfinite(curve.loss) & np.isfinite(curve.steps))
    keep = keep[np.argsort(curve.steps[keep], kind="stable")]
    steps, loss = curve.steps[keep], curve.loss[keep]
    if curve.error is None or not keep.size:
        return steps, loss

    index = np.arange(keep.size)[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)
    exists = (index >= 0) & (index < keep.size)
    index = np.clip(index, 0, keep.size - 1)
    x = np.log1p(steps[index]) - np.log1p(steps)[:, None]
    # Not weighted by the errors: they grow with the value, so that would favour the low draws.
    weights = exists * np.exp(-0.5 * (x / _BANDWIDTH) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    mean_x, mean_loss = (weights * x).sum(axis=1), (weights * loss[index]).sum(axis=1)
    x -= mean_x[:, None]
    slope = (weights * x * loss[index]).sum(axis=1) / ((weights * x**2).sum(axis=1) + 1e-12)
    return steps, np.where(curve.error[keep] == 0, loss, mean_loss - slope * mean_x)
