"""One optimizer's runs over the course of training, a colour for each batch size."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from cbs_jax.analysis.observations import Curve
from cbs_jax.analysis.targets import denoise
from cbs_jax.core.options import REPORTED
from cbs_jax.core.run import Floats, Run, Status, examples_at
from cbs_jax.errors import InputError, check_choice, unknown_name
from cbs_jax.report import style
from cbs_jax.report.labels import literal
from cbs_jax.report.ramps import name_of
from cbs_jax.report.style import axes_or_new, explain, finish, positive, use_log
from cbs_jax.results.readings import watched
from cbs_jax.results.scan import ScanResult
from cbs_jax.results.summary import Series, series_of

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
    result: ScanResult,
    ax: Axes | None = None,
    *,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    against: str = "steps",
) -> Axes:
    """The loss or accuracy that the stopping rule watched, smoothed, a line for each run.

    Under a fixed budget, which is scored only at its end, it is the mini-batch loss.

    Args:
      result: a scan.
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
    series, ax = choose(result, optimizer, learning_rate), axes_or_new(ax)
    options = result.settings["options"]
    target, is_loss = options["target"], options["metric"] == "loss"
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
    if _draw_runs(ax, result, lines, against) and target is not None:
        ax.axhline(target, color=style.INK, ls="--", lw=1, label=f"target {target:g}")
    use_log(ax, x=10, y=10 if is_log else None)
    ax.set_title(literal(series.label), fontsize="medium")
    is_batch = target is None and options["stopping_rule"] != REPORTED
    name = "mini-batch loss" if is_batch else watched(options)
    return finish(ax, against, name, if_empty="No curve was recorded")


def plot_statistic(
    result: ScanResult,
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
    series, ax = choose(result, optimizer, learning_rate), axes_or_new(ax)
    is_share = name == "breach_share"
    lines = [
        (run, history["steps"], history[name] if is_share else positive(history[name]))
        # A diverged run's last values dwarf all the others; its loss curve shows what happened.
        for run in series.runs
        if run.statistics and run.status != Status.DIVERGED
        for history in (run.statistics.history, run.statistics.noise_history)
        if name in history
    ]
    _draw_runs(ax, result, lines, against)
    use_log(ax, x=10, y=None if is_share else 10)
    ax.set_title(literal(series.label), fontsize="medium")
    return finish(ax, against, STATISTICS[name], if_empty="Not measured")


def choose(result: ScanResult, optimizer: str | None, learning_rate: float | None) -> Series:
    """The best of the optimizers and rates that match."""
    if not isinstance(result, ScanResult):
        raise InputError(
            f"cannot plot a {type(result).__name__}; give what cbs_jax.scan or load returns"
        )
    runs = [run for run in result.runs if optimizer in (None, run.optimizer)]
    if not (runs := runs or [run for run in result.runs if optimizer == run.label]):
        raise unknown_name("optimizer", optimizer, {run.optimizer: 0 for run in result.runs})
    if learning_rate is not None:
        rates = {f"{run.learning_rate}": 0 for run in runs}
        if not (runs := [r for r in runs if math.isclose(r.learning_rate or 0, learning_rate)]):
            raise unknown_name("learning rate", learning_rate, rates)
    return best_of(series_of(runs))


def best_of(candidates: Iterable[Series]) -> Series:
    """The one with the least N or final loss, or failing that, with the fewest diverged runs."""

    def cost(series: Series) -> tuple[float, int]:
        least = series.best and series.best.point.examples
        final = (x.final_loss or 0 for x in series.runs if x.status == Status.COMPLETED)
        return least or min(final, default=math.inf), sum(
            run.status == Status.DIVERGED for run in series.runs
        )

    return min(candidates, key=cost)


def _watched(run: Run) -> tuple[Floats, Floats]:
    """Smoothed as for the looser targets, since most checks see only a sample of the data."""
    if run.fixed_examples:
        return run.curve["steps"], run.curve["batch_loss"]
    curve = Curve(run.curve["steps"], run.curve["value"], run.curve["error"])
    steps, values = denoise(Curve(curve.steps, curve.loss))
    if steps.size and run.status != Status.DIVERGED:
        # Next to a spike, a local line can overshoot every value that was seen.
        values = np.clip(denoise(curve)[1], values.min(), values.max())
    return steps[steps > 0], values[steps > 0]


def _draw_runs(
    ax: Axes, result: ScanResult, lines: Sequence[tuple[Run, Floats, Floats]], against: str
) -> bool:
    """Draws them, marks the ends of those that failed, and says whether there was any."""
    sizes = sorted({run.batch_size for run in result.runs})
    ramps = [run.ramp for run in result.runs if run.ramp]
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
