"""Steps, examples and time against batch size, from a scan or from a fit of anyone's logs."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cbs_jax.core.answer import Answer
from cbs_jax.core.curves import CONFIDENCE, Estimate
from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.errors import InputError
from cbs_jax.report import style
from cbs_jax.report.labels import literal
from cbs_jax.report.ramps import mark_ramps
from cbs_jax.report.result import Result, checked_result
from cbs_jax.report.style import Pen, axes_or_new, explain, finish, floats, positive, use_log

_SIZE, _STEPS, _EXAMPLES = "batch size b", "steps K", "examples N = bK"
_NOTHING = "No run reached the target"


def plot_steps(source: Result, ax: Axes | None = None, *, rates: bool = False) -> Axes:
    """Draws K(b) on log₂ axes, with the seeds' range, the fit and a line of perfect scaling.

    Args:
      source: Any result of runs to a target.
      ax: Where to draw; by default a new pyplot figure.
      rates: Also draw each learning rate, beside the envelope of the best ones.

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_steps(cbs.load("results")).get_ylabel()
      'steps K'
    """
    curves, ax = _curves(source, rates), axes_or_new(ax)
    _draw_costs(ax, curves, lambda sizes, steps: steps)
    for group, pen in curves:
        sizes, steps = _measured(group)
        if group.is_headline and np.isfinite(steps).sum() > 1:
            # Through the cheapest size, and only a little below the fewest steps.
            least = np.nanmin(sizes * steps)
            first = sizes[np.isfinite(steps)][0]
            ends = np.array([first, min(sizes[-1], 2 * least / np.nanmin(steps))])
            ax.plot(ends, least / ends, color=pen.color, ls="--", lw=1, gid="perfect scaling")
            explain(ax, "perfect scaling", ls="--", lw=1)
    use_log(ax, x=2, y=2)
    return finish(ax, _SIZE, _STEPS, if_empty=_NOTHING)


def plot_sfo(source: Result, ax: Axes | None = None, *, rates: bool = False) -> Axes:
    """Draws N(b) = b K(b), with b⋆, the largest efficient size and the size to use marked.

    Args:
      source: Any result of runs to a target.
      ax: Where to draw; by default a new pyplot figure.
      rates: Also draw each learning rate, beside the envelope of the best ones.

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_sfo(cbs.load("results")).get_ylabel()
      'examples N = bK'
    """
    curves, ax = _curves(source, rates), axes_or_new(ax)
    _draw_costs(ax, curves, lambda sizes, steps: sizes * steps)
    for group, pen in curves:
        if group.is_headline:
            _mark_answers(ax, group, pen)
    use_log(ax, x=2, y=2)
    return finish(ax, _SIZE, _EXAMPLES, if_empty=_NOTHING)


def plot_tradeoff(source: Result, ax: Axes | None = None, *, rates: bool = False) -> Axes:
    """Draws steps against examples, which shows what fewer steps cost, and marks any ramps.

    Args:
      source: Any result of runs to a target.
      ax: Where to draw; by default a new pyplot figure.
      rates: Also draw each learning rate, beside the envelope of the best ones.

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_tradeoff(cbs.load("results")).get_xlabel()
      'examples N = bK'
    """
    curves, ax = _curves(source, rates), axes_or_new(ax)
    for group, pen in curves:
        sizes, steps = _measured(group)
        _draw_points(ax, sizes * steps, steps, group, pen, joined=False)
        grid, fitted = _fitted(group)
        ax.plot(grid * fitted, fitted, color=pen.color, gid="fit")
    for group, pen in curves:
        if size := group.recommended.value:
            there = _steps_at(group, size)
            ax.plot(size * there, there, color=pen.color, mec="black", zorder=4, **style.DIAMOND)
            explain(ax, "largest efficient size", **style.DIAMOND)
    mark_ramps(ax, source.ramps, {group.label: pen for group, pen in curves}, "examples", "steps")
    use_log(ax, x=2, y=2)
    return finish(ax, "examples N" if source.ramps else _EXAMPLES, _STEPS, if_empty=_NOTHING)


def plot_time(source: Result, ax: Axes | None = None, *, rates: bool = False) -> Axes:
    """Draws the wall-clock time to the target against batch size.

    Args:
      source: Any result of runs to a target.
      ax: Where to draw; by default a new pyplot figure.
      rates: Also draw each learning rate, beside the envelope of the best ones.

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_time(cbs.load("results")).get_ylabel()
      'seconds to the target'
    """
    curves, ax = _curves(source, rates), axes_or_new(ax)
    for group, pen in curves:
        seconds = positive(floats(point.seconds for point in group.points))
        _draw_points(ax, _measured(group)[0], seconds, group, pen, joined=True)
    use_log(ax, x=2, y=10)
    return finish(ax, _SIZE, "seconds to the target", if_empty="No times are known")


def plot_targets(source: Result, ax: Axes | None = None, *, rates: bool = False) -> Axes:
    """Draws b⋆ and the largest efficient size at looser targets.

    Args:
      source: Any result of runs to a target.
      ax: Where to draw; by default a new pyplot figure.
      rates: Also draw each learning rate, beside the envelope of the best ones.

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_targets(cbs.load("results")).get_xlabel()
      'target'
    """
    curves, ax = _curves(source, rates), axes_or_new(ax)
    curves = [(group, pen) for group, pen in curves if getattr(group, "looser_targets", ())]
    for group, pen in curves:
        rungs = group.looser_targets
        targets = [rung.target for rung in rungs]
        _draw_points(ax, targets, floats(r.b_star.value for r in rungs), group, pen, joined=True)
        low, high = (floats((r.b_star.interval or (None,) * 2)[i] for r in rungs) for i in (0, 1))
        ax.fill_between(targets, low, high, color=pen.color, alpha=0.15, lw=0)
        ax.plot(targets, floats(r.recommended.value for r in rungs), color=pen.color, ls=":")
    if curves:
        explain(ax, f"b⋆, in its {CONFIDENCE:.0%} band", marker="o", markersize=4)
        explain(ax, "largest efficient size", ls=":")
    low, high = ax.dataLim.intervalx
    use_log(ax, x=10 if 0 < 4 * low < high else None, y=2)
    return finish(ax, "target", _SIZE, if_empty="The curves resolve no looser target")


def _curves(source: Result, rates: bool) -> list[tuple[Answer, Pen]]:
    groups = checked_result(source).groups
    if any(isinstance(sweep.objective, FixedData) for sweep in source.evidence.sweeps):
        raise InputError("runs with a fixed budget have no steps to a target; use plot_final_loss")
    shown = [group for group in groups if rates or group.is_headline]
    envelopes = [group for group in shown if rates and getattr(group, "is_envelope", False)]
    return [
        (group, Pen("black", ".") if envelopes == [group] else Pen.number(index))
        for index, group in enumerate(shown)
    ]


def _measured(group: Answer) -> tuple[Floats, Floats]:
    return floats(p.batch_size for p in group.points), floats(p.steps for p in group.points)


def _fitted(group: Answer) -> tuple[Floats, Floats]:
    """The median curve over the sizes that it speaks for, cut short of any pole."""
    if group.curves is None:
        return np.empty(0), np.empty(0)
    grid = group.curves.sizes[group.curves.sizes >= group.curves.size_range[0]]
    steps = group.curves.steps(grid)
    return grid, np.where(steps < 4 * np.nanmax(_measured(group)[1]), steps, np.nan)


def _steps_at(group: Answer, size: float) -> float:
    return float(group.curves.steps(size)) if group.curves else np.nan


def _draw_points(
    ax: Axes, x: Iterable[float], y: Floats, group: Answer, pen: Pen, *, joined: bool
) -> None:
    look: dict[str, Any] = {"color": pen.color, "marker": pen.marker, "markersize": 4, "zorder": 3}
    ax.plot(list(x), y, ls="-" if joined else "", lw=0.8, label=literal(group.label), **look)


def _draw_costs(
    ax: Axes, curves: list[tuple[Answer, Pen]], cost: Callable[[Floats, Floats], Floats]
) -> None:
    """Each group's points, seed band, fit and failed runs, as `cost(batch sizes, steps)`."""
    for group, pen in curves:
        sizes, steps = _measured(group)
        _draw_points(ax, sizes, cost(sizes, steps), group, pen, joined=False)
        grid, fitted = _fitted(group)
        ax.plot(grid, cost(grid, fitted), color=pen.color, gid="fit")
    # Runs that share a budget stop at one point, so their marks nest to stay visible.
    nested = itertools.cycle((6, 9, 12))
    for group, pen in curves:
        sizes, steps = _measured(group)
        fewest, most, short = _spread(group)
        low, high = (cost(sizes, np.where(np.isnan(steps), np.nan, x)) for x in (fewest, most))
        ax.fill_between(sizes, low, high, color=pen.color, alpha=0.18, lw=0, gid="seeds")
        # A band has no width at a size whose neighbours failed.
        ax.vlines(sizes, low, high, color=pen.color, lw=0.8)
        if np.isfinite(short).any():
            look: dict[str, Any] = style.SHORT | {"markersize": next(nested)}
            ax.plot(sizes, cost(sizes, short), color=pen.color, gid="short", **look)
            explain(ax, "fell short: needs more", **style.SHORT)
    _mark_unplaced(ax, curves)


def _spread(group: Answer) -> Floats:
    """At each size: the fewest and the most steps that reached the target, and the most in vain."""
    rows = []
    for runs in group.sweep.best_runs.values():
        reached = [max(run.steps, 1) for run in runs if run.reached]
        short = [run.steps for run in runs if _is_bound(run)]
        ends = min(reached, default=None), max(reached, default=None), max(short, default=None)
        rows.append(floats(ends))
    return np.array(rows).reshape(-1, 3).T


def _is_bound(run: Run) -> bool:
    return bool(run.steps) and run.status not in (Status.REACHED, Status.DIVERGED, Status.FAILED)


def _mark_unplaced(ax: Axes, curves: list[tuple[Answer, Pen]]) -> None:
    """Runs that have no height go in rows along the top, above all the data."""
    unknown = {"marker": "o", "markersize": 5, "markerfacecolor": "none", "ls": ""}
    rows = 0
    for group, pen in curves:
        runs = [run for own in group.sweep.best_runs.values() for run in own if not run.reached]
        diverged = {run.batch_size for run in runs if run.diverged}
        blank = {run.batch_size for run in runs if not (_is_bound(run) or run.diverged)}
        for name, sizes, look in (
            ("diverged", diverged, style.DIVERGED),
            ("no result", blank, unknown),
        ):
            if sizes:
                x, y = sorted(sizes), [0.965 - 0.04 * (rows % 6)] * len(sizes)
                ax.plot(x, y, color=pen.color, transform=ax.get_xaxis_transform(), gid=name, **look)
                explain(ax, name, **look)
        rows += bool(diverged or blank)
    low, high = ax.dataLim.intervaly
    if rows and 0 < low <= high:
        headroom = max(high / low, 4) ** (0.06 * min(rows, 6) + 0.03)
        ax.update_datalim([(1, high * headroom)], updatex=False)


def _mark_answers(ax: Axes, group: Answer, pen: Pen) -> None:
    def mark(answer: Estimate, name: str, look: dict[str, Any]) -> float | None:
        if answer.value is None:
            return None
        examples = answer.value * _steps_at(group, answer.value)
        look = look | {"markerfacecolor": "white"} if answer.edge else look
        outline = pen.color if answer.edge else "black"
        ax.plot(answer.value, examples, color=pen.color, mec=outline, zorder=4, gid=name, **look)
        explain(ax, f"{name}, at the edge" if answer.edge else name, **look)
        return examples

    if group.use:
        ax.axvline(group.use["batch_size"], color=pen.color, lw=1, ls=":", gid="use")
        explain(ax, "size to use", lw=1, ls=":")
    mark(group.b_star, "b⋆", style.STAR)
    height, interval = (
        mark(group.recommended, "largest efficient size", style.DIAMOND),
        group.recommended.interval,
    )
    if height and interval:
        ends = interval[0], interval[1] or group.points[-1].batch_size
        ax.plot(ends, [height] * 2, color=pen.color, lw=1, marker="|", gid="interval")
