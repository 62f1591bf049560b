"""Lets a traced learning rate pass the tests for 0 that some of optax's schedules make."""

import numbers
import operator
from collections.abc import Callable
from typing import Any

import jax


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
