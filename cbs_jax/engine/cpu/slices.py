"""Strided slices and their inverse. Plain indexing could turn them into gathers and scatters."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax


def cut(x: jax.Array, axis: int, places: range) -> jax.Array:
    """`x` at `places` along `axis`."""
    if places.step < 0:
        return jnp.flip(cut(x, axis, places[::-1]), axis)
    return lax.slice_in_dim(x, places[0], places[-1] + 1, places.step, axis)


def place(x: jax.Array, axis: int, places: range, size: int) -> jax.Array:
    """An array of `size` along `axis`, with `x` at `places` and zeros elsewhere."""
    if len(places) == size:
        return x
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (places[0], size - 1 - places[-1], places.step - 1)
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def as_range(values: Sequence[int]) -> range:
    """Evenly spaced `values`."""
    step = values[1] - values[0] if len(values) > 1 else 1
    return range(values[0], values[-1] + step, step)
