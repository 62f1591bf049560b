"""Finds the step at which a schedule inside an optimizer has decayed for good."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbs_jax.optim.rules import PyTree

# A schedule has ended where it stays level at no more than this share of its peak.
_FLOOR = 0.1001
# Below this share it need not be level.
_NOTHING = 1e-3
_SAMPLES = 256


def schedule_end(optimizer: optax.GradientTransformation, params: PyTree, steps: int) -> int | None:
    """In updates, if that is within so many `steps`. `params` may be shapes alone.

    Only the schedules' counters are moved on, so the update of a fresh state follows the rate.
    """
    counts = np.unique(np.geomspace(1, steps + 1, _SAMPLES).astype(np.int32)) - 1
    if not any(map(_is_counter, _nodes(jax.eval_shape(optimizer.init, params)))):
        return None

    def size_of_update(count: jax.Array) -> jax.Array:
        ones = optax.tree.ones_like(params)
        update = optax.with_extra_args_support(optimizer).update
        updates, _ = update(ones, _at(count, optimizer.init(ones)), ones, value=jnp.zeros(()))
        # One number of each array, so that the compiler drops the work on the rest.
        return jnp.array([jnp.abs(x.ravel()[:1]).sum() for x in jax.tree.leaves(updates)]).sum()

    sizes = np.asarray(jax.lax.map(size_of_update, counts), float)
    if not 0 <= sizes[-1] < _FLOOR * sizes.max():
        return None
    is_higher = sizes > max(sizes[-1] * (1 + 1e-5), _NOTHING * sizes.max())
    end = int(counts[np.flatnonzero(is_higher)[-1] + 1])
    return end if end < counts[-1] else None


def _is_counter(node: Any) -> bool:
    """Whether this is the state of a schedule, which has a count and no moments."""
    return getattr(node, "_fields", ()) == ("count",) or isinstance(
        node, optax.InjectHyperparamsState
    )


def _nodes(state: optax.OptState) -> list[Any]:
    return jax.tree.leaves(state, is_leaf=_is_counter)


def _at(count: jax.Array, state: optax.OptState) -> optax.OptState:
    def moved(node: Any) -> Any:
        return node._replace(count=count.astype(node.count.dtype)) if _is_counter(node) else node

    return jax.tree.map(moved, state, is_leaf=_is_counter)
