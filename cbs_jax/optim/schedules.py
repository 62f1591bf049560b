"""Learning-rate schedules. Like optax's they count steps from 0; their arguments may be traced."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbs_jax.errors import InputError


class StagePosition(NamedTuple):
    """Where a stage of constant batch size lies in its run. All of these may be traced.

    A schedule that follows the examples counts in batches of the run's `first_size`. So many of
    those come before the stage, as `position`, and so many make up the budget, as `length`.
    """

    first_step: Any
    end_step: Any
    rate_factor: Any
    first_size: Any
    position: Any
    length: Any


def by_examples(schedule: optax.Schedule, stage: StagePosition, batch_size: Any) -> optax.Schedule:
    """`schedule`, which counts batches of the first size, for the steps of a stage of another."""
    stride = batch_size / stage.first_size
    return lambda count: schedule(stage.position + stride * (count - stage.first_step))


def inverse_sqrt_schedule(learning_rate: ArrayLike) -> optax.Schedule:
    """The rate α/√k at step k = 1, 2, …, from the paper's Appendix A.4.

    Args:
      learning_rate: α, the rate of the first step.

    Returns:
      An optax schedule, which counts steps from 0.

    Examples:
      >>> print(cbs.inverse_sqrt_schedule(1.0)(3))
      0.5
    """
    return lambda count: learning_rate / jnp.sqrt(count + 1.0)


def step_decay_schedule(
    learning_rate: ArrayLike, *, stage_steps: ArrayLike, gamma: ArrayLike, floor: ArrayLike = 0.0
) -> optax.Schedule:
    """The rates α, γα, γ²α, … in stages of equal length, from the paper's Appendix A.4.

    Args:
      learning_rate: α, the rate of the first stage.
      stage_steps: The length of a stage.
      gamma: γ, in (0, 1].
      floor: The least rate.

    Returns:
      An optax schedule, which counts steps from 0.

    Examples:
      >>> print(cbs.step_decay_schedule(1.0, stage_steps=2, gamma=0.5)(jnp.arange(4)))
      [1.  1.  0.5 0.5]
    """
    if isinstance(stage_steps, numbers.Real) and not float(stage_steps) >= 1:
        raise InputError(f"stage_steps must be at least 1, not {stage_steps!r}")
    if isinstance(gamma, numbers.Real) and not 0 < float(gamma) <= 1:
        raise InputError(f"gamma must be in (0, 1], not {gamma!r}")

    def schedule(count: jax.Array) -> jax.Array:
        stage = jnp.floor_divide(count, stage_steps).astype(float)
        return jnp.maximum(learning_rate * jnp.power(gamma, stage), floor)

    return schedule


def cosine_schedule(learning_rate: ArrayLike, total_steps: ArrayLike) -> optax.Schedule:
    """Half a cosine from α to 0. optax's own refuses a traced length."""
    return lambda count: learning_rate * (1 + jnp.cos(jnp.pi * count / total_steps)) / 2


def with_warmup(schedule: optax.Schedule, steps: ArrayLike) -> optax.Schedule:
    """`schedule` times a line that reaches 1 at step number `steps`, which may be fractional."""
    return lambda count: schedule(count) * jnp.minimum((count + 1.0) / steps, 1.0)
