"""A history of fixed size: means over stretches of steps that grow by a tenth."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np


def _first_steps() -> np.ndarray:
    steps = []
    step = 1
    while step < 2**31:
        steps.append(step)
        step += max(step // 10, 1)
    return np.array(steps, np.int32)


FIRST_STEPS = _first_steps()
_AFTER = FIRST_STEPS - 1
_LAST = np.append(FIRST_STEPS[1:] - 1, np.int32(2**31 - 1))


class History(NamedTuple):
    """Row i covers the steps from `FIRST_STEPS[i]` on. It holds no NaN, to spare `debug_nans`."""

    weights: jax.Array
    means: jax.Array

    @classmethod
    def empty(cls, columns: int) -> Self:
        rows = len(FIRST_STEPS)
        return cls(jnp.zeros(rows, float), jnp.zeros((rows, columns), float))

    def add(self, step: jax.Array, values: jax.Array, weight: jax.Array) -> "History":
        """Averages in the `values` of step number `step`. With a weight of 0 they may be NaN."""
        # A mask over all the rows takes fewer kernels than finding one and writing it back.
        weight = jnp.where((step > _AFTER) & (step <= _LAST), weight, 0).astype(self.weights.dtype)
        total = self.weights + weight
        share = (weight / jnp.where(total > 0, total, 1))[:, None]
        change = jnp.where(share > 0, values.astype(self.means.dtype)[None] - self.means, 0)
        return History(total, self.means + change * share)
