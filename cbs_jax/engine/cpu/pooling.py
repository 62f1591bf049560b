"""The gradient of max- or min-pooling, as shifted sums. XLA's own is not vectorised."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The result holds a piece of code for each tap.
MAX_TAPS = 25


def pool_gradient(source: jax.Array, operand: jax.Array, **params: Any) -> jax.Array:
    """A rule for `select_and_scatter_add`."""
    window, strides, padding = (
        params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    if math.prod(window) > MAX_TAPS:
        return lax.select_and_scatter_add_p.bind(source, operand, **params)  # type: ignore[no-any-return]
    keeps = params["select_prim"].bind
    worst = -np.inf if params["select_prim"] is lax.ge_p else np.inf
    taps, lows = list(itertools.product(*map(range, window))), [low for low, _ in padding]

    def seen_by(tap: Sequence[int]) -> jax.Array:
        """Cut first and padded after, which spares a padded copy of the whole operand."""
        first = np.subtract(tap, lows)
        before = np.maximum(-(first // strides), 0)
        count = np.minimum(-((first - operand.shape) // strides), source.shape) - before
        if (count <= 0).any():
            return jnp.full_like(source, worst)
        start = first + before * strides
        seen = lax.slice(operand, start, start + (count - 1) * strides + 1, strides)
        sides = np.stack([before, source.shape - before - count], 1)
        return jnp.pad(seen, sides, constant_values=worst)

    best, winner = seen_by(taps[0]), jnp.zeros(source.shape, jnp.int32)
    for index, tap in enumerate(taps[1:], 1):
        kept = keeps(best, seen := seen_by(tap))
        best, winner = jnp.where(kept, best, seen), jnp.where(kept, winner, index)

    # Cut into blocks one stride long, the result is a few shifted maps, each spread over a block.
    padded = np.add(operand.shape, np.sum(padding, 1))
    coarse, reach = -(-padded // strides), -(-np.array(window) // strides)
    numbers = np.full(reach * strides, -1)
    numbers[tuple(map(slice, window))] = np.arange(len(taps)).reshape(window)
    outer, inner = range(0, 2 * operand.ndim, 2), range(1, 2 * operand.ndim, 2)
    # One padded copy of the winners, or XLA would find them again for each shift.
    margins = np.stack([reach - 1, coarse - source.shape], 1)
    winner, share = jnp.pad(winner, margins), jnp.pad(source, margins)
    blocks = jnp.zeros((), source.dtype)
    for shift in itertools.product(*map(range, reach)):
        start = reach - 1 - shift
        won, part = (
            jnp.expand_dims(lax.slice(x, start, start + coarse), inner) for x in (winner, share)
        )
        block = numbers[
            tuple(slice(i * s, (i + 1) * s) for i, s in zip(shift, strides, strict=True))
        ]
        blocks += jnp.where(won == np.expand_dims(block, tuple(outer)), part, 0)
    ends = np.add(lows, operand.shape).tolist()
    return lax.slice(blocks.reshape(coarse * strides), lows, ends)
