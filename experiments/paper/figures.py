"""The paper's Figures 1-4, under both stopping rules, from the kept results."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

import cbs_jax as cbs
from cbs_jax.report import sheet, style
from experiments.paper.evidence import costs, sweep
from experiments.paper.rules import under
from experiments.paper.studies import MAIN, OPTIMIZERS, RULE_NAMES, Results, Workload

_LABELS = {"steps": "steps K", "sfo": "examples N"}
_DASHES = {"epoch-mean": "-", "full": ":"}


def figures(results: Results) -> Iterator[tuple[str, bytes]]:
    """PNG files, by name. The headline has Figures 2 and 4."""
    panels = {
        (x.study, column): partial(_plot, x, results[x.study], column)
        for x in MAIN
        for column in _LABELS
    }
    sheets = {x.study: [panels[x.study, column] for column in _LABELS] for x in MAIN}
    for name, chosen in (sheets | {"paper": [panels[x.study, "sfo"] for x in MAIN]}).items():
        yield f"{name}.png", sheet.png(sheet.draw(chosen).whole)


def _plot(workload: Workload, result: cbs.ScanResult, column: str, ax: Axes) -> None:
    style.axes_or_new(ax).set_title(workload.title)
    for index, (name, title) in enumerate(OPTIMIZERS.items()):
        if not sweep(result.runs, name):
            continue
        pen = style.Pen.number(index)
        ax.plot([], [], color=pen.color, marker=pen.marker, markersize=4, label=title)
        for rule, dashes in _DASHES.items():
            runs = sweep(under(result, rule).runs, name)
            reached = costs(runs, column)
            face = pen.color if rule == "epoch-mean" else "white"
            heights = style.floats(reached.get(size) for size in runs)
            ax.plot(list(runs), heights, pen.marker, color=pen.color, ls=dashes, ms=4, mfc=face)
            short = [x for x in runs.values() if x.status in ("exhausted", "stopped")]
            bounds = [x.batch_size for x in short], [getattr(x, column) for x in short]
            look: dict[str, Any] = style.SHORT | {"markersize": 5 + 2 * index}
            ax.plot(*bounds, color=pen.color, **look)
            if (name, rule) == ("adam", "epoch-mean") and reached:
                sizes = np.array([min(runs), max(runs)])
                least = min(costs(runs).values()) / (sizes if column == "steps" else np.ones(2))
                ax.plot(sizes, least, color=style.INK, ls="--", lw=0.8)
    ax.axvline(workload.b_star, color=style.INK, alpha=0.25, lw=4, zorder=0)

    for rule, dashes in _DASHES.items():
        style.explain(ax, f"by {RULE_NAMES[rule]}", ls=dashes)
    style.explain(ax, "perfect scaling", ls="--", lw=0.8)
    if any(run.status != "reached" for run in result.runs):
        style.explain(ax, "fell short: needs more", **style.SHORT)
    style.explain(ax, "the paper's b⋆ for Adam", alpha=0.25, lw=4)
    style.use_log(ax, x=2, y=2)
    style.finish(ax, "batch size b", _LABELS[column], if_empty="Nothing was run")
