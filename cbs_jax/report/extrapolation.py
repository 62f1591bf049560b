"""The figure of a prediction across scales, and its files."""

import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from cbs_jax.analysis.laws import text
from cbs_jax.analysis.laws.extrapolation import Extrapolation
from cbs_jax.analysis.laws.results import GroupExtrapolation
from cbs_jax.analysis.laws.sweeps import Scale, Sweep, amount
from cbs_jax.analysis.results import CONFIDENCE
from cbs_jax.errors import InputError
from cbs_jax.report import style
from cbs_jax.report.figures import MOST_SERIES, Sheet
from cbs_jax.report.labels import literal, missing_fonts
from cbs_jax.report.page import PAGE, page_figure, render
from cbs_jax.report.sheet import draw, png
from cbs_jax.report.style import axes_or_new, explain, finish, use_log
from cbs_jax.store.folder import write_atomically

_NAMES = {"recommended": "limit", "b_star": "b⋆"}
_COLOURS = {"recommended": style.COLOURS[1], "b_star": style.COLOURS[0]}
_MARKS = {"recommended": style.DIAMOND, "b_star": style.STAR}
_CAPTION = (
    "First each sweep, with every size at its best rate, and the curve that is predicted. Then the "
    f"law, with its {CONFIDENCE:.0%} band. Small marks are the answers of each sweep alone; where "
    "the law has an exponent for both parameters and data, they are moved to the predicted model."
)


def plot_law(source: Extrapolation, ax: Axes | None = None, *, label: str | None = None) -> Axes:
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
    if not isinstance(source, Extrapolation):
        raise InputError(f"a {type(source).__name__} has no law; give what extrapolate returns")
    groups = {group.label: group for group in source.groups if group.law}
    if not groups or label not in (None, *groups):
        raise InputError(f"there is no such prediction to draw; the labels are {list(groups)}")
    return _plot_law(groups[label or next(iter(groups))], axes_or_new(ax))


def write_extrapolation(found: Extrapolation, folder: Path) -> None:
    """Writes the figure, the JSON and the page."""
    groups = [group for group in found.groups if group.law][:MOST_SERIES]
    labels, figures = "".join(group.label for group in groups), {}
    for number, group in enumerate(groups, 1):
        name = "extrapolation" + f".{number}" * (number > 1)
        panels = [functools.partial(plot, group) for plot in (_plot_sweeps, _plot_law)]
        drawing = draw(panels, labels)
        write_atomically(folder / f"{name}.png", png(drawing.whole))
        write_atomically(folder / f"{name}.pdf", drawing.pdf())
        figures[group.label] = page_figure(Sheet(name, "answer", panels, _CAPTION), drawing)
    write_atomically(folder / "extrapolation.json", json.dumps(found.to_dict(), indent=1))
    notes = *found.notes, *missing_fonts(labels)
    page = render(
        "extrapolation.html.jinja", groups=found.groups, notes=notes, figures=figures, text=text
    )
    write_atomically(folder / PAGE, page)


def _plot_sweeps(group: GroupExtrapolation, ax: Axes) -> Axes:
    is_final, tops = group.sweeps[0].has_final_losses, []
    ordered = sorted(group.sweeps, key=lambda sweep: (sweep.data, sweep.parameters or 0))
    shades = matplotlib.colormaps["viridis"](np.linspace(0.85, 0.1, len(ordered)))
    for sweep, shade in zip(ordered, shades, strict=True):
        sizes, values = np.transpose([(cell.batch_size, cell.value) for cell in sweep.measured])
        heights = values - values.min() if is_final else np.exp(values - values.min())
        is_end = sweep is ordered[0] or sweep is ordered[-1]
        label = sweep.scale.describe(sweep.unit) if is_end else None
        ax.plot(sizes, heights, color=shade, marker="o", ms=2.5, lw=0.9, label=label)
        tops.append(heights.max())
    if len(ordered) > 2:
        ax.plot([], [], color=shades[len(shades) // 2], lw=0.9, label="the sweeps between those")
    sizes, excess = group.curve
    heights = excess if is_final else np.exp(excess)
    ax.plot(sizes, heights, color="black", ls="--", label="predicted", gid="predicted")
    for name in _NAMES:
        if size := group.answers[name].value:
            _mark(ax, name, size, float(np.interp(math.log(size), np.log(sizes), heights)))
    use_log(ax, x=2)
    # The sizes far from the best would flatten all that matters.
    bottom, top = (0, float(np.median(tops))) if is_final else (1, min(max(tops), 3))
    ax.set_ylim(bottom - 0.05 * (top - bottom or 1), top + 0.05 * (top - bottom or 1))
    ax.set_title(literal(group.label), fontsize="medium")
    ylabel = "final loss above the least" if is_final else "examples over the least"
    return finish(axes_or_new(ax), "batch size b", ylabel, if_empty="")


def _plot_law(group: GroupExtrapolation, ax: Axes) -> Axes:
    assert group.law
    variables = next(iter(group.law.exponents.values()))
    axis = group.unit if group.unit in variables else "parameters"

    def along(scales: Sequence[Scale]) -> list[float]:
        return [scale.data if axis == group.unit else scale.parameters or 0 for scale in scales]

    for name in (name for name in _NAMES if name in group.bands):
        band, colour = group.bands[name], _COLOURS[name]
        ax.plot(along(band.scales), band.values, color=colour, gid=f"law of {name}")
        ends = np.maximum([band.lows, band.highs], 1)
        ax.fill_between(along(band.scales), *ends, color=colour, alpha=0.15, lw=0)
        own = [_own_answer(group, sweep, name) for sweep in group.sweeps]
        look = _MARKS[name] | {"markersize": 0.55 * _MARKS[name]["markersize"]}
        ax.plot(along([x.scale for x in group.sweeps]), own, color=colour, gid="sweeps", **look)
        _mark(ax, name, group.anchors[axis], group.answers[name].value or 0)
    explain(ax, f"the law's {CONFIDENCE:.0%} band", lw=6, alpha=0.15)
    if len(variables) > 1:
        model = amount(group.anchors["parameters"])
        ax.set_title(f"all moved to {model} parameters", fontsize="medium")
    use_log(ax, x=10, y=2)
    return finish(axes_or_new(ax), axis, "batch size b", if_empty="")


def _own_answer(group: GroupExtrapolation, sweep: Sweep, name: str) -> float:
    """What one sweep says alone, for the predicted model where the law can move it there."""
    assert group.law
    answer, exponents = sweep.fit.answers[name], group.law.exponents[name]
    value = answer.value if answer.value and not answer.edge else math.nan
    if len(exponents) == 1:
        return value
    ratio = group.anchors["parameters"] / (sweep.parameters or 1)
    return float(value * ratio ** (exponents["parameters"].value or 0))


def _mark(ax: Axes, name: str, x: float, y: float) -> None:
    look: dict[str, Any] = _MARKS[name] | {"color": _COLOURS[name], "mec": "black", "zorder": 4}
    ax.plot(x, y, label=f"predicted {_NAMES[name]}", gid=name, **look)
