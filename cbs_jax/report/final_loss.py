"""The final loss of a fixed budget against batch size, from a scan or from anyone's table."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cbs_jax.analysis.budget_results import BudgetGroup
from cbs_jax.analysis.fit import BudgetFit, Fit
from cbs_jax.analysis.results import CONFIDENCE
from cbs_jax.errors import InputError
from cbs_jax.report import style
from cbs_jax.report.labels import literal
from cbs_jax.report.style import Pen, axes_or_new, explain, finish, floats, use_log
from cbs_jax.results.scan import ScanResult


def plot_final_loss(
    source: ScanResult | Fit, ax: Axes | None = None, *, budget: int | None = None
) -> Axes:
    """Draws the final loss against batch size, with the limit, b⋆ and the recommended size.

    Args:
      source: A scan with a fixed budget, or a fit of one or of a table of final losses.
      ax: Where to draw; by default a new pyplot figure.
      budget: Draw only this one, in tokens if the runs have them and otherwise in examples.

    Returns:
      The axes. Sizes are in tokens if the runs have them.

    Examples:
      >>> losses = {"batch_size": [8, 16, 32], "final_loss": [1.79, 1.80, 1.86]}
      >>> cbs.report.plot_final_loss(cbs.fit(losses)).get_ylabel()
      'final loss'
    """
    fit = source.fit() if isinstance(source, ScanResult) else source
    if not isinstance(fit, BudgetFit):
        raise InputError("only runs with a fixed budget have final losses to plot; try plot_sfo")
    groups = [x for x in fit.groups if budget in (None, x.setting.budget)]
    if fit.groups and not groups:
        known = sorted({x.setting.budget or 0 for x in fit.groups})
        raise InputError(f"there is no budget of {budget!r}; choose from {known}")
    in_tokens = bool(groups) and all(x.setting.tokens_per_example for x in groups)
    has_one_budget, ax = len({x.setting.budget for x in groups}) == 1, axes_or_new(ax)
    # A name keeps its colour from one budget's panel to the next.
    names = list(dict.fromkeys(x.setting.name for x in fit.groups))
    for index, group in enumerate(groups):
        pen = Pen.number(names.index(group.setting.name) if has_one_budget else index)
        label = group.setting.name if has_one_budget else group.label
        _draw(
            ax, group, pen, label or "runs", (in_tokens and group.setting.tokens_per_example) or 1
        )
    if has_one_budget:
        ax.set_title(f"Runs on {groups[0].setting.budget_text}", fontsize="medium")
    use_log(ax, x=2)
    xlabel = "batch size, in tokens" if in_tokens else "batch size b"
    return finish(ax, xlabel, "final loss", if_empty="No run has a final loss")


def _draw(ax: Axes, group: BudgetGroup, pen: Pen, label: str, unit: int) -> None:
    """`unit` is what a batch size is multiplied by on the axis."""
    sizes = unit * floats(point.batch_size for point in group.points)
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
        ax.axvline(unit * group.use["batch_size"], color=pen.color, lw=1, ls=":", gid="use")
        explain(ax, "size to use", lw=1, ls=":")
    marks = ("b⋆", group.b_star, style.STAR), ("limit", group.recommended, style.DIAMOND)
    for name, answer, look in marks:
        if answer.value:
            size, known = unit * answer.value, np.isfinite(losses)
            height = np.interp(np.log(size), np.log(sizes[known]), losses[known])
            face = "white" if answer.edge else pen.color
            ax.plot(size, height, mfc=face, mec="black", zorder=4, gid=name, **look)
            explain(ax, name, **look)
    if group.limit is not None and (interval := group.recommended.interval):
        ends = unit * interval[0], unit * interval[1] if interval[1] else sizes[-1]
        ax.plot(ends, [group.limit] * 2, color=pen.color, lw=1.4, marker="|", gid="interval")
        explain(ax, f"its {CONFIDENCE:.0%} interval", lw=1.4, marker="|")
