"""A history of fixed size: means over stretches of steps that grow by a tenth."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np


def _first_steps() -> np.ndarray:
    steps = [1]
    while (following := steps[-1] + max(steps[-1] // 10, 1)) < 2**31:
        steps.append(following)
    return np.array(steps, np.int32)


FIRST_STEPS = _first_steps()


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
        row = jnp.maximum((step >= FIRST_STEPS).sum() - 1, 0)
        weight = jnp.asarray(weight, self.weights.dtype)
        total, mean = self.weights[row] + weight, self.means[row]
        change = jnp.where(weight > 0, values.astype(mean.dtype) - mean, 0)
        mean += change * (weight / jnp.where(total > 0, total, 1))
        return History(self.weights.at[row].set(total), self.means.at[row].set(mean))
