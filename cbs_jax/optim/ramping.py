"""A ramp of batch sizes as an optax transformation, for anyone's training loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbs_jax.errors import InputError, check_count
from cbs_jax.optim.alias import as_transformation
from cbs_jax.optim.eval_params import has_eval_params
from cbs_jax.optim.rules import PyTree
from cbs_jax.optim.trees import find_nodes
from cbs_jax.ramp import Ramp

_LAST_STEP = 2**31 - 1


def follow_ramp(
    optimizer: optax.GradientTransformation, ramp: Ramp, *, microbatch_size: int
) -> optax.GradientTransformationExtraArgs:
    """Accumulates gradients of one size into the batches of a ramp, so that nothing recompiles.

    Call `update` with the mean gradient of each micro-batch. It returns zeros until a batch is
    whole, and then the update of `optimizer` times the stage's rate factor. A schedule in
    `optimizer` counts those updates; for one in examples, give it `ramp.examples_at(count)`.

    Micro-batches count equally. So divide a loss over masked tokens by a constant, such as their
    usual number, and not by each micro-batch's own count.

    Args:
      optimizer: Any transformation.
      ramp: The batch sizes, each a multiple of `microbatch_size`.
      microbatch_size: The examples behind each gradient, over all devices.

    Returns:
      A transformation whose state is that of `optax.MultiSteps`.

    Examples:
      >>> optimizer = cbs.follow_ramp(optax.sgd(1.0), cbs.Ramp({0: 8, 8: 16}), microbatch_size=8)
      >>> state = optimizer.init(jnp.zeros(()))
      >>> for gradient in 1.0, 2.0, 4.0:
      ...     update, state = optimizer.update(jnp.array(gradient), state)
      ...     print(abs(update))
      1.0
      0.0
      3.0
    """
    optimizer, piece = as_transformation(optimizer), check_count("microbatch_size", microbatch_size)
    if not (isinstance(optimizer, optax.GradientTransformation) and isinstance(ramp, Ramp)):
        raise InputError("give follow_ramp an optax transformation, and then a cbs_jax.Ramp")
    if odd := [stage.batch_size for stage in ramp.stages if stage.batch_size % piece]:
        raise InputError(
            f"microbatch_size must divide each size, but {odd[0]} is no multiple of {piece}"
        )
    starts = np.minimum(list(ramp.by_step), _LAST_STEP)
    _, sizes, factors = zip(*ramp.by_step.values(), strict=True)

    def at(step: jax.Array, values: tuple[Any, ...]) -> jax.Array:
        return jnp.asarray(values)[(step >= starts).sum() - 1]

    accumulating = optax.MultiSteps(
        optimizer, lambda step: at(step, sizes).astype(step.dtype) // piece
    )

    def init(params: PyTree) -> optax.MultiStepsState:
        state = accumulating.init(params)
        check_can_ramp(state.inner_opt_state, ramp)
        return state

    def update(
        grads: PyTree, state: optax.MultiStepsState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, optax.MultiStepsState]:
        updates, new = accumulating.update(grads, state, params, **extra_args)
        return scale_updates(updates, at(state.gradient_step, factors)), new

    return optax.GradientTransformationExtraArgs(init, update)


def scale_updates(updates: PyTree, factor: jax.Array) -> PyTree:
    """`updates` times a factor, in their own dtypes."""
    return optax.tree.cast_like(optax.tree.scale(factor, updates), updates)


def check_can_ramp(state: optax.OptState, ramp: Ramp) -> None:
    """Raises if the optimizer that has this state would not do what the ramp says."""
    if find_nodes(state, optax.MultiStepsState | optax.ApplyEvery):
        raise InputError("a ramp sets the whole batch; give it the optimizer without accumulation")
    if has_eval_params(state) and any(stage.rate_factor != 1 for stage in ramp.stages):
        raise InputError(
            "a rate factor would not reach the weights that this optimizer keeps for evaluation; "
            "give a ramp without factors"
        )
