"""The theorem's bound: beside what was measured, and against Adam's hyperparameters."""

import dataclasses
import math
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from cbs_jax import theory
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError, check_choice
from cbs_jax.report import style
from cbs_jax.report.assessments import assess
from cbs_jax.report.labels import literal
from cbs_jax.report.result import Result
from cbs_jax.report.style import Pen, axes_or_new, finish, floats, positive, use_log
from cbs_jax.report.training import choose

HYPERPARAMETERS = {"learning_rate": "learning rate α", "b1": "β₁", "b2": "β₂"}
_MEASURES = {"bound": "Theorem 3.1's bound", "tight_estimate": "tight estimate", "vi": "measured"}
# Each term of equation (7) is the whole bound with the other two's factors set to 0.
_TERMS: dict[str, dict[str, Any]] = {
    "distance term, ∝ 1/(αK)": {"sigma2": 0.0, "G": 0.0},
    "noise term, ∝ α(σ²/b + G²)": {"D": 0.0, "Dist": 0.0},
}
_DASHES = "--", "-.", ":"
_POINTS = 61


def plot_theory(
    result: Result,
    ax: Axes | None = None,
    *,
    optimizer: str | None = None,
    learning_rate: float | None = None,
) -> Axes:
    """Draws each run's measured VI beside the theorem's bound and the tight estimate.

    Args:
      result: A scan.
      ax: Where to draw; by default a new pyplot figure.
      optimizer: An optimizer's name, or a run's whole `label`.
      learning_rate: One of its rates. Of all that match, the one with the least N is drawn.

    Returns:
      The axes.

    Examples:
      >>> cbs.report.plot_theory(cbs.load("results")).get_xlabel()
      'batch size b'
    """
    return draw_theory(choose(result, optimizer, learning_rate), axes_or_new(ax))


def draw_theory(series: Sweep, ax: Axes) -> Axes:
    assessments = list(map(assess, series.runs))
    sizes = floats(run.batch_size for run in series.runs)
    for index, (name, label) in enumerate(_MEASURES.items()):
        values = positive(floats(getattr(each, name) for each in assessments))
        if (known := np.isfinite(values)).any():
            pen, grid = Pen.number(index), np.unique(sizes[known])
            ax.plot(sizes, values, color=pen.color, marker=pen.marker, ms=4, ls="", label=label)
            medians = [np.median(values[known & (sizes == size)]) for size in grid]
            ax.plot(grid, medians, color=pen.color, lw=0.8)
    use_log(ax, x=2, y=10)
    ax.set_title(literal(series.label), fontsize="medium")
    return finish(ax, "batch size b", "VI(K, θ)", if_empty="Not measured")


def plot_bound(
    inputs: theory.Inputs,
    ax: Axes | None = None,
    *,
    learning_rate: float,
    steps: int,
    batch_size: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 0.0,
    against: str = "learning_rate",
) -> Axes:
    """Draws Adam's bound, equation (7), and its three terms, as one hyperparameter varies.

    Args:
      inputs: What is known of a run. It stays fixed, though a real run's would move.
      ax: Where to draw; by default a new pyplot figure.
      learning_rate, steps, batch_size, b1, b2, eps: As for `theory.adam_bound`.
      against: The one that varies: "learning_rate", "b1" or "b2".

    Returns:
      The axes.

    Examples:
      >>> at = dict(learning_rate=0.1, steps=100, batch_size=8)
      >>> cbs.report.plot_bound(inputs, **at).get_xscale()
      'log'
    """
    check_choice("hyperparameter", against, HYPERPARAMETERS)
    given: dict[str, Any] = {"learning_rate": learning_rate, "b1": b1, "b2": b2}
    given |= {"steps": steps, "batch_size": batch_size, "eps": eps}
    if not math.isfinite(bound := theory.adam_bound(inputs, **given)):
        raise InputError("the bound is infinite, as it is when v_star = 0; give a positive eps")
    grid = _around(against, given[against])
    settings: list[dict[str, Any]] = [given | {against: float(value)} for value in grid]
    terms = {
        name: floats(theory.adam_bound(dataclasses.replace(inputs, **zeros), **s) for s in settings)
        for name, zeros in _TERMS.items()
    }
    terms["h(β₁)"] = floats(theory.h(inputs, b1=s["b1"]) for s in settings)

    ax = axes_or_new(ax)
    ax.plot(grid, positive(np.sum([*terms.values()], 0)), color="#bbbbbb", lw=4, label="bound (7)")
    for index, (name, values) in enumerate(terms.items()):
        ax.plot(grid, positive(values), color=style.COLOURS[index], ls=_DASHES[index], label=name)
    if given[against] and bound:
        ax.plot(given[against], bound, "o", color="black", ms=5, label="the given setting")
    use_log(ax, x=10 if against == "learning_rate" else None, y=10)
    if against != "learning_rate":
        ax.set_xscale("logit")
        ticks = [0.1, 0.5, 0.9, 0.99, 0.999, 0.9999]
        ax.xaxis.set_major_locator(ticker.FixedLocator(ticks))
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_locator(ticker.NullLocator())
    return finish(ax, HYPERPARAMETERS[against], "bound on VI(K, θ)", if_empty="The bound is 0")


def _around(name: str, value: float) -> Floats:
    """Three decades either side of a rate; for a β, even steps in its log odds."""
    if name == "learning_rate":
        return value * np.logspace(-3, 3, _POINTS)
    low, high = min(0.1, value or 1), max(0.9999, value)
    odds = np.geomspace(low / (1 - low), high / (1 - high), _POINTS)
    return np.asarray(odds / (1 + odds))
