"""From loss curves to the steps that any target takes."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

import numpy as np

from cbs_jax.core.objective import Target
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.core.sweep import Sweep

_LOOSER_TARGETS, _FEWEST_SIZES = 7, 3
# In log steps. On a grid 3% apart it averages about a dozen values.
_BANDWIDTH = 0.1
_NEIGHBOURS = 12
# A target met within this many logged values is timed too coarsely to fit.
_EARLIEST_VALUE = 4


def at_target(runs: Iterable[Run], target: Target) -> list[Run]:
    """What the same runs would have shown with another target, going by their curves."""
    assert target.value is not None
    sign = -1 if target.higher_is_better else 1
    return [_at_level(run, sign * target.value, *_records(run, sign)) for run in runs]


def looser_sweeps(sweep: Sweep, target: Target) -> dict[float, Sweep]:
    """The sweep at each of some targets, which span the losses that its runs reached."""
    runs = sweep.runs
    if target.value is None or any(run.reached and not run.curve for run in runs):
        return {}
    sign = -1 if target.higher_is_better else 1
    records = [_records(run, sign) for run in runs]
    early = [best[_EARLIEST_VALUE] for _, best in records if best.size > _EARLIEST_VALUE]
    lowest: dict[int, float] = {}
    for run, (_, best) in zip(runs, records, strict=True):
        lowest[run.batch_size] = min([*best[-1:], lowest.get(run.batch_size, math.inf)])
    # A target that too few sizes reached leaves a stretch of losses that the runs say nothing of.
    reached = sorted(level for level in lowest.values() if level < math.inf)[:_FEWEST_SIZES]
    tightest = max([sign * target.value, *reached[-1:]])

    def at(level: float) -> Sweep:
        moved = [_at_level(run, level, *own) for run, own in zip(runs, records, strict=True)]
        return dataclasses.replace(sweep, runs=moved)

    levels = _levels_between(tightest, min(early, default=tightest))
    return {sign * level: at(level) for level in levels}


def _levels_between(tightest: float, loosest: float) -> list[float]:
    if loosest <= tightest:
        return []
    space = np.geomspace if tightest > 0 else np.linspace
    levels = space(tightest, loosest, _LOOSER_TARGETS + 2)[1:-1]
    # They are rounded, to digits enough to tell them apart.
    spacing = levels[-1] - levels[-2] or 1
    digits = max(3, math.ceil(math.log10(np.abs(levels).max() / spacing)) + 1)
    rounded = {float(f"{level:.{digits}g}") for level in levels}
    return [level for level in sorted(rounded) if tightest < level < loosest]


def _records(run: Run, sign: int) -> tuple[Floats, Floats]:
    """The steps of a run's curve, and the least `sign * loss` up to each."""
    if not run.curve:
        return np.empty(0), np.empty(0)
    steps, loss = denoise(run.curve)
    return steps, np.minimum.accumulate(sign * loss)


def _at_level(run: Run, level: float, steps: Floats, best: Floats) -> Run:
    if not steps.size:
        status = Status.FAILED if run.steps and not run.diverged else run.status
        return dataclasses.replace(run, status=status, steps=0, seconds=None)
    reached = bool(best[-1] <= level)
    taken = float(steps[np.argmax(best <= level) if reached else -1])
    short = Status.EXHAUSTED if run.status in (Status.REACHED, Status.FAILED) else run.status
    return dataclasses.replace(
        run,
        steps=taken,
        status=Status.REACHED if reached else short,
        seconds=run.seconds * taken / run.steps if run.seconds and run.steps else None,
    )


def denoise(curve: Mapping[str, np.ndarray]) -> tuple[Floats, Floats]:
    """Drops gaps, and replaces noisy values by a local straight line in log steps.

    A noisy curve first crosses a level too early. A line, unlike a running mean, does not lag.
    A curve with no errors, or a value whose error is 0, is taken as it stands.
    """
    keep = np.flatnonzero(np.isfinite(curve["value"]) & np.isfinite(curve["steps"]))
    keep = keep[np.argsort(curve["steps"][keep], kind="stable")]
    steps, loss = curve["steps"][keep].astype(float), curve["value"][keep].astype(float)
    if "error" not in curve or not keep.size:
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
    return steps, np.where(curve["error"][keep] == 0, loss, mean_loss - slope * mean_x)
