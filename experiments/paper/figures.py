"""The paper's Figures 1-4, under both stopping rules, from the kept results."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cbs_jax.core.run import Run
from cbs_jax.report import sheet, style
from experiments.paper.evidence import costs, sweep
from experiments.paper.rules import under
from experiments.paper.studies import (
    EPOCHS,
    GRID,
    MAIN,
    OPTIMIZERS,
    Workload,
    full_loss_runs,
    load_results,
    published_stand_ins,
)

_LABELS = {"steps": "steps K", "sfo": "examples N, in epochs"}
_SHORT: dict[str, tuple[str, dict[str, Any]]] = {
    "exhausted": (f"missed in {EPOCHS} epochs", style.DIVERGED),
    "stopped": ("stopped early: needs more", style.SHORT),
}


def figures(folder: Path) -> Iterator[tuple[str, bytes]]:
    """PNG files, by name. The headline has Figures 2 and 4."""
    results = load_results(folder)
    panels = {
        (x.study, column): partial(
            _plot,
            x,
            under(results[x.study], "epoch-mean").runs,
            full_loss_runs(folder, x.study),
            x.study in published_stand_ins(folder),
            column,
        )
        for x in MAIN
        for column in _LABELS
    }
    sheets = {x.study: [panels[x.study, column] for column in _LABELS] for x in MAIN}
    for name, chosen in (sheets | {"paper": [panels[x.study, "sfo"] for x in MAIN]}).items():
        yield f"{name}.png", sheet.png(sheet.draw(chosen).whole)


def _plot(
    workload: Workload,
    theirs: Sequence[Run],
    full: Sequence[Run],
    is_published: bool,
    column: str,
    ax: Axes,
) -> None:
    """Draws `column` for `theirs`, by the authors' rule, and `full`, by the full loss."""
    style.axes_or_new(ax).set_title(workload.title + " (published runs)" * is_published)
    unit = workload.n if column == "sfo" else 1
    for index, (name, title) in enumerate(OPTIMIZERS.items()):
        if not sweep(theirs, name):
            continue
        # Later marks are smaller, so that equal runs do not hide each other.
        pen, size = style.Pen.number(index), 6.5 - index
        ax.plot([], [], color=pen.color, marker=pen.marker, markersize=size, label=title)
        for either, dashes, face in (theirs, "-", pen.color), (full, ":", "white"):
            runs = sweep(either, name)
            heights = style.floats(map(costs(runs, column).get, runs)) / unit
            ax.plot(list(runs), heights, pen.marker, color=pen.color, ls=dashes, ms=size, mfc=face)
            for status, (_, look) in _SHORT.items():
                short = {
                    b: getattr(x, column) / unit for b, x in runs.items() if x.status == status
                }
                ax.plot(list(short), list(short.values()), color=pen.color, **look)
    if column == "steps" and (adam := costs(sweep(theirs, "adam"))):
        sizes = np.array([min(adam), max(adam)])
        ax.plot(sizes, min(adam.values()) / sizes, color=style.INK, ls="--", lw=0.8)
        style.explain(ax, "perfect scaling", ls="--", lw=0.8)
    ax.axvline(workload.b_star, color=style.INK, alpha=0.25, lw=4, zorder=0)

    if full:
        style.explain(ax, "by the authors' rule", ls="-")
        style.explain(ax, "by the full loss", ls=":", marker="o", mfc="white")
    for status, (words, look) in _SHORT.items():
        if any(run.status == status for run in (*theirs, *full)):
            style.explain(ax, words, **look)
    style.explain(ax, "the paper's b⋆ for Adam", alpha=0.25, lw=4)
    style.use_log(ax, x=2, y=10 if column == "steps" else None)
    if column == "sfo":
        ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    low, high = ax.get_xlim()
    ticks = GRID[GRID.index(workload.b_star) % 2 :: 2]
    ax.set_xticks([size for size in ticks if low <= size <= high])
    style.finish(ax, "batch size b", _LABELS[column], if_empty="Nothing was run")
