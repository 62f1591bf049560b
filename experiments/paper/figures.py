"""The paper's Figures 1-4, under both stopping rules, from the kept results."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cbs_jax.report import sheet, style
from cbs_jax.results.run import Run
from experiments.paper.evidence import costs, sweep
from experiments.paper.rules import under
from experiments.paper.studies import MAIN, OPTIMIZERS, Workload, full_loss_runs, load_results

_LABELS = {"steps": "steps K", "sfo": "examples N"}


def figures(folder: Path) -> Iterator[tuple[str, bytes]]:
    """PNG files, by name. The headline has Figures 2 and 4."""
    results = load_results(folder)
    panels = {
        (x.study, column): partial(
            _plot,
            x,
            under(results[x.study], "epoch-mean").runs,
            full_loss_runs(folder, x.study),
            column,
        )
        for x in MAIN
        for column in _LABELS
    }
    sheets = {x.study: [panels[x.study, column] for column in _LABELS] for x in MAIN}
    for name, chosen in (sheets | {"paper": [panels[x.study, "sfo"] for x in MAIN]}).items():
        yield f"{name}.png", sheet.png(sheet.draw(chosen).whole)


def _plot(
    workload: Workload, theirs: Sequence[Run], full: Sequence[Run], column: str, ax: Axes
) -> None:
    """`theirs` are the runs by the authors' rule, and `full` those by the full loss."""
    style.axes_or_new(ax).set_title(workload.title)
    for index, (name, title) in enumerate(OPTIMIZERS.items()):
        if not sweep(theirs, name):
            continue
        pen = style.Pen.number(index)
        ax.plot([], [], color=pen.color, marker=pen.marker, markersize=4, label=title)
        for either, dashes, face in (theirs, "-", pen.color), (full, ":", "white"):
            runs = sweep(either, name)
            heights = style.floats(map(costs(runs, column).get, runs))
            ax.plot(list(runs), heights, pen.marker, color=pen.color, ls=dashes, ms=4, mfc=face)
            short = [x for x in runs.values() if x.status in ("exhausted", "stopped")]
            bounds = [x.batch_size for x in short], [getattr(x, column) for x in short]
            look: dict[str, Any] = style.SHORT | {"markersize": 5 + index}
            ax.plot(*bounds, color=pen.color, **look)
    if adam := costs(sweep(theirs, "adam")):
        sizes = np.array([min(adam), max(adam)])
        least = min(adam.values()) / (sizes if column == "steps" else np.ones(2))
        ax.plot(sizes, least, color=style.INK, ls="--", lw=0.8)
    ax.axvline(workload.b_star, color=style.INK, alpha=0.25, lw=4, zorder=0)

    style.explain(ax, "by the authors' rule", ls="-")
    if full:
        style.explain(ax, "by the full loss", ls=":")
    style.explain(ax, "perfect scaling", ls="--", lw=0.8)
    if any(run.status != "reached" for run in (*theirs, *full)):
        style.explain(ax, "fell short: needs more", **style.SHORT)
    style.explain(ax, "the paper's b⋆ for Adam", alpha=0.25, lw=4)
    style.use_log(ax, x=2, y=2)
    style.finish(ax, "batch size b", _LABELS[column], if_empty="Nothing was run")
