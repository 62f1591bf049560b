"""One optimizer's runs over the course of training, a colour for each batch size."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from cbs_jax.analysis.crossings import denoise
from cbs_jax.core.objective import Target, objective_of, watched
from cbs_jax.core.run import REPORTED, Floats, Run, Status, examples_at, grouped
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import check_choice, unknown_name
from cbs_jax.report import style
from cbs_jax.report.labels import literal
from cbs_jax.report.ramps import name_of
from cbs_jax.report.result import Result, checked_result
from cbs_jax.report.style import axes_or_new, explain, finish, positive, use_log

STATISTICS = {
    "grad_norm": "batch gradient norm ‖g‖",
    "sigma2": "gradient variance σ²",
    "full_grad_norm2": "full gradient ‖∇f‖²",
    "noise_scale": "noise scale σ² / ‖∇f‖²",
    "update_norm": "update norm",
    "distance": "distance from the start",
    "preconditioned_noise_scale": "preconditioned noise scale",
    "largest_squared_entry": "largest squared entry of g",
    "m_norm": "momentum norm ‖m‖",
    "v_min_positive": "least positive entry of v",
    "v_max": "largest entry of v",
    "breach_share": "share that breaks condition (2)",
    "learning_rate": "learning rate",
}
_MOST_SIZES_NAMED = 16
_RAMP_COLOURS = "#d55e00", "#cc79a7", "#882255"


def plot_loss(
    result: Result,
    ax: Axes | None = None,
    *,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    against: str = "steps",
) -> Axes:
    """The loss or accuracy that the stopping rule watched, smoothed, a line for each run.

    Under a fixed budget, which is scored only at its end, it is the mini-batch loss.

    Args:
      result: any result whose runs have curves.
      ax: where to draw.
      optimizer: an optimizer's name, or a run's whole `label`.
      learning_rate: one of its rates. Of all that match, the one with the least N is drawn.
      against: "steps" or "examples".

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_loss(cbs.load("results")).get_title()
      'adam (lr=0.2)'
    """
    check_choice("axis", against, ("steps", "examples"))
    return draw_loss(result, choose(result, optimizer, learning_rate), against, axes_or_new(ax))


def draw_loss(result: Result, series: Sweep, against: str, ax: Axes) -> Axes:
    goal, options = series.objective, result.evidence.options
    target = goal.value if isinstance(goal, Target) else None
    is_loss = not (isinstance(goal, Target) and goal.higher_is_better)
    is_positive = target is None or target > 0
    curves = [(run, *_watched(run)) for run in series.runs if run.curve]
    is_log = is_loss and is_positive and all((values > 0).all() for *_, values in curves)
    # A diverging run would squash all the others into a line, so it is cut off.
    start = min((abs(values[0]) for *_, values in curves if values.size), default=0)
    calm = (
        np.abs(values).max(initial=0) for run, _, values in curves if run.status != Status.DIVERGED
    )
    limit = max([10 * start, 10 * abs(target or 0), *calm])
    lines = [(run, steps, values.clip(-limit, limit)) for run, steps, values in curves]
    if _draw_runs(ax, series, lines, against) and target is not None:
        ax.axhline(target, color=style.INK, ls="--", lw=1, label=f"target {target:g}")
    use_log(ax, x=10, y=10 if is_log else None)
    ax.set_title(literal(series.label), fontsize="medium")
    name = watched(options) if options else "logged value"
    if target is None and series.runs[0].stopping_rule != REPORTED:
        name = "mini-batch loss"
    return finish(ax, against, name, if_empty="No curve was recorded")


def plot_statistic(
    result: Result,
    name: str = "noise_scale",
    ax: Axes | None = None,
    *,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    against: str = "steps",
) -> Axes:
    """Draws a statistic over training, a line for each run.

    Args:
      result: A scan.
      name: A column of a run's `history` or `noise_history`.
      ax: Where to draw; by default a new pyplot figure.
      optimizer: An optimizer's name, or a run's whole `label`.
      learning_rate: One of its rates. Of all that match, the one with the least N is drawn.
      against: "steps" or "examples".

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_statistic(cbs.load("results"), "sigma2").get_ylabel()
      'gradient variance σ²'
    """
    check_choice("statistic", name, STATISTICS)
    check_choice("axis", against, ("steps", "examples"))
    return draw_statistic(choose(result, optimizer, learning_rate), name, against, axes_or_new(ax))


def draw_statistic(series: Sweep, name: str, against: str, ax: Axes) -> Axes:
    is_share = name == "breach_share"
    lines = [
        (run, history["steps"], history[name] if is_share else positive(history[name]))
        # A diverged run's last values dwarf all the others; its loss curve shows what happened.
        for run in series.runs
        if run.statistics and run.status != Status.DIVERGED
        for history in (run.statistics.history, run.statistics.noise_history)
        if name in history
    ]
    _draw_runs(ax, series, lines, against)
    use_log(ax, x=10, y=None if is_share else 10)
    ax.set_title(literal(series.label), fontsize="medium")
    return finish(ax, against, STATISTICS[name], if_empty="Not measured")


def series_of(result: Result) -> list[Sweep]:
    """For each optimizer, rate and budget: its runs and ramps as they were trained.

    Of tuned rates only the best are kept, and no run on a shortened budget is.
    """
    options = checked_result(result).evidence.options
    if not options:
        return [own for sweep in result.evidence.sweeps for own in sweep.by_rate()]
    found = []
    full = (run for run in result.runs if not run.shortened_by)
    for runs in grouped(full, lambda run: run.series).values():
        objective, is_tuned = objective_of(runs[0], options), runs[0].rate_rule == "tuned"
        series = Sweep(objective, runs, runs[0].label, rate_varies=is_tuned)
        cells = grouped(runs, lambda run: (bool(run.ramp), str(run.ramp or ""), run.batch_size))
        best = [run for key in sorted(cells) for run in series.at_best_rate(cells[key])]
        found.append(dataclasses.replace(series, runs=best))
    return found


def choose(result: Result, optimizer: str | None, learning_rate: float | None) -> Sweep:
    """The best of the optimizers and rates that match."""
    every = series_of(result)
    named = [x for x in every if optimizer in (None, x.runs[0].optimizer)]
    named = named or [x for x in every if optimizer == x.name]
    if not named:
        raise unknown_name(
            "optimizer", optimizer, {x.runs[0].optimizer or x.name: 0 for x in every}
        )
    if learning_rate is None:
        return best_of(named)

    def at_rate(series: Sweep) -> Sweep:
        runs = [x for x in series.runs if math.isclose(x.learning_rate or 0, learning_rate)]
        return dataclasses.replace(series, runs=runs)

    matching = [series for series in map(at_rate, named) if series.runs]
    if not matching:
        rates = {f"{run.learning_rate}": 0 for series in named for run in series.runs}
        raise unknown_name("learning rate", learning_rate, rates)
    return best_of(matching)


def best_of(candidates: Iterable[Sweep]) -> Sweep:
    """The one with the least N or final loss, or failing that, with the fewest diverged runs."""

    def cost(series: Sweep) -> tuple[float, int]:
        scores = [series.objective.score(run) for run in series.runs if not run.ramp]
        return min(scores, default=math.inf), sum(run.diverged for run in series.runs)

    return min(candidates, key=cost)


def _watched(run: Run) -> tuple[Floats, Floats]:
    """Smoothed as for the looser targets, since most evaluations see only a sample of the data."""
    if run.fixed_examples:
        return run.curve["steps"], run.curve["batch_loss"]
    steps, values = denoise({name: run.curve[name] for name in ("steps", "value")})
    if steps.size and not run.diverged:
        # Next to a spike, a local line can overshoot every value that was seen.
        values = np.clip(denoise(run.curve)[1], values.min(), values.max())
    return steps[steps > 0], values[steps > 0]


def _draw_runs(
    ax: Axes, series: Sweep, lines: Sequence[tuple[Run, Floats, Floats]], against: str
) -> bool:
    """Draws them, marks the ends of those that failed, and says whether there was any."""
    sizes = sorted({run.batch_size for run in series.runs})
    ramps = [run.ramp for run in series.runs if run.ramp]
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(sizes)))
    colours: dict[Any, Any] = dict(zip(sizes, map(tuple, shades), strict=True))
    colours |= zip(dict.fromkeys(ramps), itertools.cycle(_RAMP_COLOURS))
    unnamed = {*sizes[:: math.ceil(len(sizes) / _MOST_SIZES_NAMED)], sizes[-1], *ramps}
    failures = {}
    for run, steps, values in lines:
        if not (known := np.flatnonzero(np.isfinite(values))).size:
            continue
        size, x = (
            run.ramp or run.batch_size,
            examples_at(run, steps) if against == "examples" else steps,
        )
        colour, name = colours[size], name_of(run.ramp, ramps) if run.ramp else f"b = {size}"
        label = name if size in unnamed else None
        unnamed.discard(size)
        # A value between two gaps would not show without a marker.
        marker = "." if known.size == 1 or (np.diff(known) > 1).any() else ""
        ax.plot(x, values, color=colour, lw=0.9, marker=marker, ms=2, label=label, gid=run.run_id)
        if run.status not in (Status.REACHED, Status.COMPLETED):
            name = "diverged" if run.status == Status.DIVERGED else "fell short"
            failures[name] = style.DIVERGED if name == "diverged" else style.SHORT
            ax.plot(x[known[-1]], values[known[-1]], color=colour, zorder=3, **failures[name])
    for name, look in failures.items():
        explain(ax, name, **look)
    return any(np.isfinite(values).any() for *_, values in lines)
