"""Learning-rate schedules. Like optax's they count steps from 0; their arguments may be traced.

`PositiveRate` lets optax's own schedules take a traced rate too.
"""

import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbs_jax.errors import InputError


class StagePosition(NamedTuple):
    """Where a stage of constant batch size lies in its run. All of these may be traced.

    A schedule that follows the examples counts in batches of the run's `first_size`. So many of
    those come before the stage, as `position`, and so many make up the budget, as `length`. A run
    that kept this stage's size throughout would take `total_steps`.
    """

    first_step: Any
    end_step: Any
    rate_factor: Any
    first_size: Any
    position: Any
    length: Any
    total_steps: Any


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


def linear_decay_schedule(
    learning_rate: ArrayLike, total_steps: ArrayLike, share: ArrayLike
) -> optax.Schedule:
    """α, and then a line down to 0 over this last `share` of the steps."""
    share = jnp.maximum(share, 1e-6)
    return lambda count: learning_rate * jnp.clip((1 - count / total_steps) / share, 0, 1)


def with_warmup(schedule: optax.Schedule, steps: ArrayLike) -> optax.Schedule:
    """`schedule` times a line that reaches 1 at step number `steps`, which may be fractional."""
    return lambda count: schedule(count) * jnp.minimum((count + 1.0) / steps, 1.0)


def _traced(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: "PositiveRate", other: Any) -> Any:
        operands = self.value, other.value if isinstance(other, PositiveRate) else other
        result = operation(*operands[:: -1 if reflected else 1])
        stays_positive = operation is not operator.sub and _is_positive(other)
        return PositiveRate(result) if stays_positive else result

    return method


def _compared(operation: Callable[[Any, Any], Any]) -> Any:
    def method(self: "PositiveRate", other: Any) -> Any:
        is_known = isinstance(other, numbers.Real) and float(other) <= 0
        return operation(1.0 if is_known else self.value, other)

    return method


def _is_positive(value: Any) -> bool:
    return isinstance(value, PositiveRate) or (isinstance(value, numbers.Real) and float(value) > 0)


class PositiveRate:
    """A traced number that is known to be above 0, so that `rate == 0` has a plain answer.

    `optax.warmup_cosine_decay_schedule` asks that of its peak. Arithmetic gives traced results.
    """

    # NumPy then leaves an operation with one of its own numbers to this class.
    __array_ufunc__ = None

    def __init__(self, value: jax.Array) -> None:
        self.value = value

    def __jax_array__(self) -> jax.Array:
        return self.value

    def __neg__(self) -> jax.Array:
        return -self.value

    __add__ = __radd__ = _traced(operator.add)
    __mul__ = __rmul__ = _traced(operator.mul)
    __sub__, __rsub__ = _traced(operator.sub), _traced(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _traced(operator.truediv), _traced(operator.truediv, reflected=True)
    __pow__ = _traced(operator.pow)
    __eq__, __ne__ = _compared(operator.eq), _compared(operator.ne)
    __lt__, __le__ = _compared(operator.lt), _compared(operator.le)
    __gt__, __ge__ = _compared(operator.gt), _compared(operator.ge)
