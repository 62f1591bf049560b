"""Finds out what a user's optimizer does, by trying its update on made-up gradients.

Neither how many gradients it accumulates nor when its schedule ends can be read from its state.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbs_jax.errors import InputError
from cbs_jax.optim.rules import PyTree
from cbs_jax.optim.trees import find_nodes, has_schedule, with_schedules_moved

_ACCUMULATING_STATES = optax.MultiStepsState | optax.ApplyEvery

# A schedule has ended where it stays level at no more than this share of its peak.
_FLOOR = 0.1001
# Below this share it need not be level.
_NOTHING = 1e-3
# A schedule is tried at this many steps.
_SAMPLES = 256


def gradients_per_update(
    optimizer: optax.GradientTransformation, params: PyTree, total_steps: int
) -> int:
    """1 unless `optimizer` accumulates, as `optax.MultiSteps` does. `params` may be shapes."""
    if not find_nodes(jax.eval_shape(optimizer.init, params), _ACCUMULATING_STATES):
        return 1

    @jax.jit
    def periods_after(updates_made: int) -> tuple[list[jax.Array], jax.Array]:
        # The period k is hidden in a closure, but a counter at -2 moves on to (-1) % k = k - 1.
        ones = optax.tree.ones_like(params)
        state = _wound_back(optimizer.init(ones), updates_made)
        update = optax.with_extra_args_support(optimizer).update
        updates, _ = update(ones, state, ones, value=jnp.zeros(()))
        # No rule for skipping large gradients can refuse zeros.
        idle, state = update(optax.tree.zeros_like(ones), state, ones, value=jnp.zeros(()))
        periods = [node[0] + 1 for node in _accumulators(state)]
        return periods, optax.tree.norm(optax.tree.sub(updates, idle)) > 0

    first, moves_anyway = periods_after(0)
    if moves_anyway:  # Some weights are updated by every gradient.
        return 1
    last, _ = periods_after((total_steps - 1) // max(int(first[0]), 1))
    periods = {int(period) for period in (*first, *last)}
    if len(periods) > 1 or min(periods) < 1:
        raise InputError(
            "the optimizer does not accumulate one fixed number of gradients, so a run has no "
            "one batch size; scan it without accumulation"
        )
    return periods.pop()


def _accumulators(state: optax.OptState) -> list[Any]:
    """Every accumulating state, nested ones too. The first field of each is its counter."""
    outer = find_nodes(state, _ACCUMULATING_STATES)
    return outer + [inner for node in outer for inner in _accumulators(tuple(node))]


def _wound_back(state: optax.OptState, updates_made: int) -> optax.OptState:
    def wind_back(node: Any) -> Any:
        if isinstance(node, optax.MultiStepsState):
            done = node.gradient_step + updates_made
            return node._replace(mini_step=node.mini_step - 2, gradient_step=done)
        return (
            node._replace(count=node.count - 2) if isinstance(node, _ACCUMULATING_STATES) else node
        )

    return jax.tree.map(
        wind_back, state, is_leaf=lambda node: isinstance(node, _ACCUMULATING_STATES)
    )


def schedule_end(optimizer: optax.GradientTransformation, params: PyTree, steps: int) -> int | None:
    """The update at which the optimizer's schedule has decayed for good, if within `steps`.

    Only the schedules' counters are moved on, so the update of a fresh state follows the rate.
    `params` may be shapes alone.
    """
    counts = np.unique(np.geomspace(1, steps + 1, _SAMPLES).astype(np.int32)) - 1
    if not has_schedule(jax.eval_shape(optimizer.init, params)):
        return None

    def size_of_update(count: jax.Array) -> jax.Array:
        ones = optax.tree.ones_like(params)
        update = optax.with_extra_args_support(optimizer).update
        state = with_schedules_moved(optimizer.init(ones), count)
        updates, _ = update(ones, state, ones, value=jnp.zeros(()))
        # One number of each array, so that the compiler drops the work on the rest.
        return jnp.array([jnp.abs(x.ravel()[:1]).sum() for x in jax.tree.leaves(updates)]).sum()

    sizes = np.asarray(jax.lax.map(size_of_update, counts), float)
    if not 0 <= sizes[-1] < _FLOOR * sizes.max():
        return None
    is_higher = sizes > max(sizes[-1] * (1 + 1e-5), _NOTHING * sizes.max())
    end = int(counts[np.flatnonzero(is_higher)[-1] + 1])
    return end if end < counts[-1] else None
