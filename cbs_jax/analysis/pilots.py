"""Reads what a forecast needs from a run, or says why that run cannot support one."""

import math

import numpy as np

from cbs_jax.analysis.forecast import Pilot
from cbs_jax.core.run import Floats
from cbs_jax.core.statistics import Statistics

FEWEST_STEPS = 20
# The slope is fitted on the steps after this share of the run.
TAIL = 1 / 3
# Where no rate is known: the excess as a share of the slope, and how vague that leaves it.
_BLIND_EXCESS, _BLIND, _FOREIGN = 0.2, 1.3, 0.6


class Unsupported(Exception):
    """Its message is a sentence for the user."""


def slope_of(steps: Floats, losses: Floats, final: float | None = None) -> float:
    """The slope of c + slope·K/k, fitted to a run's tail, and through `final` if that is exact."""
    if not len(steps) or steps[-1] < FEWEST_STEPS:
        raise Unsupported(
            f"The pilot took fewer than {FEWEST_STEPS} steps, too few to show a trend; set a "
            "harder target, or a smaller pilot_batch."
        )
    tail = (steps >= TAIL * steps[-1]) & np.isfinite(losses)
    x, y = steps[-1] / steps[tail] - 1, losses[tail]
    if len(x) > 2:
        x, y = (x - x.mean(), y - y.mean()) if final is None else (x, y - final)
        slope = float(x @ y / (x @ x))
        if slope > 2 * math.sqrt(np.sum((y - slope * x) ** 2) / (len(x) - 2) / (x @ x)):
            return slope
    raise Unsupported(
        "The loss was not clearly falling at the end of the pilot, so noise or a plateau decided "
        "its length; try a larger pilot_batch, or use search."
    )


def noise_scale_of(statistics: Statistics) -> float | None:
    """σ²/‖∇f‖² under H⁻¹. Where ‖∇f‖² cannot be told from 0, the least that it could be."""
    if scale := statistics.preconditioned_noise_scale or statistics.noise_scale:
        return scale
    noise, error = statistics.sigma2, statistics.full_grad_norm2_error
    return noise / (2 * error) if noise and error else None


def pilot_of(statistics: Statistics, slope: float, rate: float | None = None) -> Pilot:
    """`rate` stands in where the statistics have none, as under an optimizer of optax's."""
    noise = statistics.noise_history.get("preconditioned_sigma2", np.empty(0))
    scale = noise_scale_of(statistics)
    if not (len(noise) and statistics.batch_size and scale and math.isfinite(noise[-1])):
        raise Unsupported(
            "The statistics hold no measure of the gradients' noise; in your own loop, take "
            "gradients with cbs_jax.value_and_grad and pass its noise to update."
        )
    if statistics.rule and statistics.learning_rate is None:
        raise Unsupported("The rate follows a schedule, which sets the steps itself; use search.")
    rate, size = statistics.learning_rate or rate, statistics.batch_size
    return Pilot(
        batch_size=size,
        steps=statistics.steps,
        slope=slope,
        excess=rate * float(noise[-1]) / (4 * size) if rate else _BLIND_EXCESS * slope,
        adaptive=statistics.v_max is not None,
        noise_scale=scale,
        vagueness=0 if statistics.rule else _FOREIGN if rate else _BLIND,
    )
