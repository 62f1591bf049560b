"""Draws ramps beside the constant sizes that they are compared with."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from cbs_jax.analysis.ramps import RampComparison
from cbs_jax.core.ramp import Ramp
from cbs_jax.report.labels import literal
from cbs_jax.report.style import INK, Pen, axes_or_new, explain, finish, use_log

_MARKERS, _DASHES = ("P", "X", "*", "d", "H"), ("-", "--", ":", "-.")


def name_of(ramp: Ramp, ramps: Sequence[Ramp]) -> str:
    """A short name that tells a ramp from the others."""
    distinct = list(dict.fromkeys(ramps))
    number = f" {distinct.index(ramp) + 1}" * (len(distinct) > 1)
    return f"ramp{number}: {ramp.stages[0].batch_size} to {ramp.stages[-1].batch_size}"


def mark_ramps(
    ax: Axes, comparisons: Sequence[RampComparison], pens: dict[str, Pen], x: str, y: str
) -> None:
    """Marks each ramp at its results `x` and `y`, joined to the constant size that does as well."""
    ramps = list(dict.fromkeys(found.ramp for found in comparisons if found.ramp))
    for found in comparisons:
        if not (found.ramp and found.steps):
            continue
        colour = pens[found.label].color if found.label in pens else INK
        look = {"marker": _MARKERS[ramps.index(found.ramp) % len(_MARKERS)], "ms": 8, "ls": ""}
        place = getattr(found, x), getattr(found, y)
        ax.plot(*place, color=colour, mec="black", mew=0.7, zorder=5, gid="ramp", **look)  # type: ignore[arg-type]
        explain(ax, name_of(found.ramp, ramps), **look)
        if equal := found.constant:
            ends = zip(place, (getattr(equal, x), getattr(equal, y)), strict=True)
            ax.plot(*ends, color=colour, ls=":", lw=1, gid="saved")
            explain(ax, "to the constant size that does as well", ls=":", lw=1)


def plot_against_constants(comparisons: Sequence[RampComparison], cost: str, ax: Axes) -> Axes:
    """Draws steps against the `cost`, loss or examples, for the ramps and the constant sizes."""
    curves = {found.label: found.constants for found in comparisons}
    pens, ax = {label: Pen.number(index) for index, label in enumerate(curves)}, axes_or_new(ax)
    for label, constants in curves.items():
        points = [getattr(x, cost) for x in constants], [x.steps for x in constants]
        pen = pens[label]
        ax.plot(*points, color=pen.color, marker=pen.marker, ms=4, lw=0.9, label=literal(label))
        for x, y, constant in zip(*points, constants, strict=True):
            text = f" {constant.batch_size:.0f}"
            ax.annotate(text, (x, y), fontsize=7, color=pen.color, va="bottom")
    mark_ramps(ax, comparisons, pens, cost, "steps")
    use_log(ax, x=None if cost == "loss" else 2, y=2)
    xlabel = "final loss" if cost == "loss" else "examples N"
    return finish(ax, xlabel, "steps K", if_empty="No ramp has ended")


def plot_stages(comparisons: Sequence[RampComparison], ax: Axes) -> Axes:
    """Draws the batch size against the examples seen, for each ramp as far as it was run."""
    ax, ramps = (
        axes_or_new(ax),
        list(dict.fromkeys(found.ramp for found in comparisons if found.ramp)),
    )
    labels = list(dict.fromkeys(found.label for found in comparisons))
    for found in comparisons:
        end = found.examples
        if end and found.ramp:
            stages = [stage for stage in found.ramp.by_step.values() if stage.examples < end]
            sizes, edges = [x.batch_size for x in stages], [*(x.examples for x in stages), end]
            dashes = _DASHES[ramps.index(found.ramp) % len(_DASHES)]
            colour = Pen.number(labels.index(found.label)).color
            ax.stairs(sizes, edges, baseline=None, color=colour, ls=dashes, lw=1.2)
            explain(ax, f"sizes of {name_of(found.ramp, ramps)}", ls=dashes, lw=1.2)
    use_log(ax, y=2)
    ax.locator_params("x", nbins=4)
    return finish(ax, "examples seen", "batch size b", if_empty="No ramp has ended")
