"""The final loss of a fixed budget against batch size, from a scan or from anyone's table."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cbs_jax.core.answer import Answer
from cbs_jax.core.curves import CONFIDENCE
from cbs_jax.core.objective import FixedData
from cbs_jax.errors import InputError
from cbs_jax.report import style
from cbs_jax.report.labels import literal
from cbs_jax.report.result import Result, checked_result
from cbs_jax.report.style import Pen, axes_or_new, explain, finish, floats, use_log


def plot_final_loss(source: Result, ax: Axes | None = None, *, budget: int | None = None) -> Axes:
    """Draws the final loss against batch size, with the loss allowed and the answers.

    Args:
      source: Any result of runs on a fixed budget.
      ax: Where to draw; by default a new pyplot figure.
      budget: Draw only this one, in tokens if the runs have them and otherwise in examples.

    Returns:
      The axes.

    Examples:
      >>> losses = {"batch_size": [8, 16, 32], "final_loss": [1.79, 1.80, 1.86]}
      >>> cbs.report.plot_final_loss(cbs.fit(losses)).get_ylabel()
      'final loss'
    """
    if not all(isinstance(x.objective, FixedData) for x in checked_result(source).evidence.sweeps):
        raise InputError("only runs with a fixed budget have final losses to plot; try plot_sfo")
    groups = [group for group in source.groups if budget in (None, budget_of(group))]
    if source.groups and not groups:
        known = sorted({budget_of(group) or 0 for group in source.groups})
        raise InputError(f"there is no budget of {budget!r}; choose from {known}")
    has_one_budget, ax = len(set(map(budget_of, groups))) == 1, axes_or_new(ax)
    # A name keeps its colour from one budget's panel to the next.
    names = list(dict.fromkeys(group.sweep.name for group in source.groups))
    for index, group in enumerate(groups):
        pen = Pen.number(names.index(group.sweep.name) if has_one_budget else index)
        label = group.sweep.name if has_one_budget else group.label
        _draw(ax, group, pen, label or "runs")
    if has_one_budget:
        ax.set_title(f"Runs on {groups[0].sweep.objective.description}", fontsize="medium")
    use_log(ax, x=2)
    return finish(ax, "batch size b", "final loss", if_empty="No run has a final loss")


def budget_of(answer: Answer) -> int | None:
    """The tokens that its runs trained on, or else their examples."""
    budget = answer.sweep.objective
    return budget.amount if isinstance(budget, FixedData) else None


def _draw(ax: Axes, group: Answer, pen: Pen, label: str) -> None:
    sizes = floats(point.batch_size for point in group.points)
    losses = floats(point.final_loss for point in group.points)
    ax.plot(sizes, losses, color=pen.color, marker=pen.marker, ms=4, label=literal(label))
    for size, point in zip(sizes, group.points, strict=True):
        if point.losses[1:]:
            ax.vlines(size, min(point.losses), max(point.losses), color=pen.color, lw=0.8)
    if (diverged := sizes[np.isnan(losses)]).size:
        along_top: dict[str, Any] = {"transform": ax.get_xaxis_transform()} | style.DIVERGED
        ax.plot(diverged, [0.965] * diverged.size, color=pen.color, **along_top)
        explain(ax, "diverged", **style.DIVERGED)
    if group.limit is not None:
        ax.axhline(group.limit, color=pen.color, ls="--", lw=0.8, gid="allowed")
        explain(ax, "allowed: the best size on less data", ls="--", lw=0.8)
    if group.use:
        ax.axvline(group.use["batch_size"], color=pen.color, lw=1, ls=":", gid="use")
        explain(ax, "size to use", lw=1, ls=":")
    marks = (
        ("b⋆", group.b_star, style.STAR),
        ("largest efficient size", group.recommended, style.DIAMOND),
    )
    for name, answer, look in marks:
        if answer.value:
            size, known = answer.value, np.isfinite(losses)
            height = np.interp(np.log(size), np.log(sizes[known]), losses[known])
            face = "white" if answer.edge else pen.color
            ax.plot(size, height, mfc=face, mec="black", zorder=4, gid=name, **look)
            explain(ax, name, **look)
    if group.limit is not None and (interval := group.recommended.interval):
        ends = interval[0], interval[1] or sizes[-1]
        ax.plot(ends, [group.limit] * 2, color=pen.color, lw=1.4, marker="|", gid="interval")
        explain(ax, f"its {CONFIDENCE:.0%} interval", lw=1.4, marker="|")
