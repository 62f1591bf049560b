"""The figure of a prediction across scales."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.analysis.laws.sweeps import ScaledSweep
from cbs_jax.core.answer import Answer
from cbs_jax.core.curves import CONFIDENCE
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import Scale
from cbs_jax.errors import InputError
from cbs_jax.report import style
from cbs_jax.report.labels import literal
from cbs_jax.report.result import Result, checked_result
from cbs_jax.report.style import axes_or_new, explain, finish, use_log
from cbs_jax.report.wording import anchors
from cbs_jax.text import amount

_NAMES = {"recommended": "largest efficient size", "b_star": "b⋆"}
_COLOURS = {"recommended": style.COLOURS[1], "b_star": style.COLOURS[0]}
_MARKS = {"recommended": style.DIAMOND, "b_star": style.STAR}


def plot_law(source: Result, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """Draws the law across scales, with its band, the sweeps' own answers and the prediction.

    Args:
      source: What `extrapolate` or `ladder` returns.
      ax: Where to draw; by default a new pyplot figure.
      label: That of the group to draw; by default the first that has a prediction.

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_law(cbs.extrapolate(sweeps, examples=1e8)).get_xlabel()
      'examples'
    """
    groups = {group.label: group for group in predictions_of(checked_result(source))}
    if not groups or label not in (None, *groups):
        raise InputError(f"there is no such prediction to draw; the labels are {list(groups)}")
    return draw_law(groups[label or next(iter(groups))], axes_or_new(ax))


def predictions_of(result: Result) -> list[Answer]:
    """The answers that have a law."""
    return [group for group in result.groups if group.basis_of(LawFit) and group.law]


def _predicted_curve(group: Answer) -> tuple[Floats, Floats]:
    """Some sizes around the answers, and their loss or log examples above the least."""
    assert group.curves
    limit = group.recommended.value or group.b_star.value or 1
    sizes = np.geomspace(max((group.b_star.value or limit / 4) / 4, 1), 4 * limit)
    costs = group.curves.log_examples(sizes)
    return sizes, (costs - costs.min()) * (group.curves.loss_per_cost or 1)


def draw_sweeps(group: Answer, ax: Axes) -> Axes:
    is_final, tops = group.sweeps[0].has_final_losses, []
    ordered = sorted(
        group.sweeps, key=lambda sweep: (sweep.scale.data, sweep.scale.parameters or 0)
    )
    shades = matplotlib.colormaps["viridis"](np.linspace(0.85, 0.1, len(ordered)))
    for sweep, shade in zip(ordered, shades, strict=True):
        sizes, values = np.transpose([(cell.batch_size, cell.value) for cell in sweep.measured])
        heights = values - values.min() if is_final else np.exp(values - values.min())
        is_end = sweep is ordered[0] or sweep is ordered[-1]
        label = str(sweep.scale) if is_end else None
        ax.plot(sizes, heights, color=shade, marker="o", ms=2.5, lw=0.9, label=label)
        tops.append(heights.max())
    if len(ordered) > 2:
        ax.plot([], [], color=shades[len(shades) // 2], lw=0.9, label="the sweeps between those")
    sizes, excess = _predicted_curve(group)
    heights = excess if is_final else np.exp(excess)
    ax.plot(sizes, heights, color="black", ls="--", label="predicted", gid="predicted")
    for name in _NAMES:
        if size := group.estimates[name].value:
            _mark(ax, name, size, float(np.interp(math.log(size), np.log(sizes), heights)))
    use_log(ax, x=2)
    # The sizes far from the best would flatten all that matters.
    bottom, top = (0, float(np.median(tops))) if is_final else (1, min(max(tops), 3))
    ax.set_ylim(bottom - 0.05 * (top - bottom or 1), top + 0.05 * (top - bottom or 1))
    ax.set_title(literal(group.label), fontsize="medium")
    ylabel = "final loss above the least" if is_final else "examples over the least"
    return finish(axes_or_new(ax), "batch size b", ylabel, if_empty="")


def draw_law(group: Answer, ax: Axes) -> Axes:
    assert group.law
    variables = next(iter(group.law.exponents.values()))
    axis = group.scale.unit if group.scale.unit in variables else "parameters"

    def along(scales: Sequence[Scale]) -> list[float]:
        return [
            scale.data if axis == group.scale.unit else scale.parameters or 0 for scale in scales
        ]

    band = group.band()
    for name in (name for name in _NAMES if name in group.law.exponents):
        colour, path = _COLOURS[name], [estimates[name] for estimates in band.values()]
        ax.plot(along(list(band)), [x.value for x in path], color=colour, gid=f"law of {name}")
        ends = np.transpose([x.interval for x in path])
        ax.fill_between(along(list(band)), *ends, color=colour, alpha=0.15, lw=0)
        own = [_own_answer(group, sweep, name) for sweep in group.sweeps]
        look = _MARKS[name] | {"markersize": 0.55 * _MARKS[name]["markersize"]}
        ax.plot(along([x.scale for x in group.sweeps]), own, color=colour, gid="sweeps", **look)
        _mark(ax, name, anchors(group)[axis], group.estimates[name].value or 0)
    explain(ax, f"the law's {CONFIDENCE:.0%} band", lw=6, alpha=0.15)
    if len(variables) > 1:
        model = amount(anchors(group)["parameters"])
        ax.set_title(f"all moved to {model} parameters", fontsize="medium")
    use_log(ax, x=10, y=2)
    return finish(axes_or_new(ax), axis, "batch size b", if_empty="")


def _own_answer(group: Answer, sweep: ScaledSweep, name: str) -> float:
    """What one sweep says alone, for the predicted model where the law can move it there."""
    assert group.law
    answer, exponents = sweep.answer.estimates[name], group.law.exponents[name]
    value = answer.value if answer.value and not answer.edge else math.nan
    if len(exponents) == 1:
        return value
    ratio = anchors(group)["parameters"] / (sweep.scale.parameters or 1)
    return float(value * ratio ** (exponents["parameters"].value or 0))


def _mark(ax: Axes, name: str, x: float, y: float) -> None:
    look: dict[str, Any] = _MARKS[name] | {"color": _COLOURS[name], "mec": "black", "zorder": 4}
    ax.plot(x, y, label=f"predicted {_NAMES[name]}", gid=name, **look)
