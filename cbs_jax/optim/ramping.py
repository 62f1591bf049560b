"""A ramp of batch sizes as an optax transformation, for anyone's training loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from cbs_jax.core.ramp import Ramp
from cbs_jax.errors import InputError, check_count
from cbs_jax.optim.eval_params import has_eval_params
from cbs_jax.optim.rules import PyTree, RuleTransformation, as_transformation
from cbs_jax.optim.schedules import StagePosition
from cbs_jax.optim.trees import find_nodes, with_schedules_moved

_LAST_STEP = 2**31 - 1


def follow_ramp(
    optimizer: optax.GradientTransformation, ramp: Ramp, *, microbatch_size: int
) -> optax.GradientTransformationExtraArgs:
    """Accumulates gradients of one size into the batches of a ramp, so that nothing recompiles.

    Call `update` with the mean gradient of each micro-batch. It returns zeros until a batch is
    whole, and then the update of `optimizer` times the stage's rate factor. A schedule in
    `optimizer` counts those updates; for one in examples, give it `ramp.examples_at(count)`.

    For a mean over masked tokens, also pass `weight=`, the micro-batch's count of them. The batch
    then has the gradient of the mean over all its tokens.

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
    rate = getattr(optimizer, "learning_rate", None)
    optimizer = as_transformation(optimizer)
    # A closure's names are part of the digest of a user's trainer that holds it, so this one stays.
    piece = check_count("microbatch_size", microbatch_size)
    if not (isinstance(optimizer, optax.GradientTransformation) and isinstance(ramp, Ramp)):
        raise InputError("give follow_ramp an optax transformation, and then a cbs_jax.Ramp")
    if odd := [stage.batch_size for stage in ramp.stages if stage.batch_size % piece]:
        raise InputError(
            f"microbatch_size must divide each size, but {odd[0]} is no multiple of {piece}"
        )
    if ramp.learning_rate and isinstance(rate, float) and not np.isclose(rate, ramp.learning_rate):
        raise InputError(
            f"this ramp goes with the learning rate {ramp.learning_rate:g}, not {rate:g}"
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
        # No micro-batch is ever skipped, so that field is free for the sum of a batch's weights.
        return state._replace(skip_state=jnp.zeros((), jnp.float32))

    def update(
        grads: PyTree,
        state: optax.MultiStepsState,
        params: PyTree = None,
        *,
        weight: ArrayLike | None = None,
        **extra_args: Any,
    ) -> tuple[PyTree, optax.MultiStepsState]:
        if weight is not None and jnp.ndim(weight):
            raise InputError("weight must be one number for a micro-batch, such as mask.sum()")
        own = jnp.asarray(1 if weight is None else weight, jnp.float32)
        total = jnp.where(state.mini_step == 0, 0, state.skip_state) + own
        share = weight_share(state._replace(skip_state=total), weight)
        if share is not None:
            grads = _weighted(grads, state, share)
        updates, new = accumulating.update(grads, state, params, **extra_args)
        updates = scale_updates(updates, at(state.gradient_step, factors))
        return updates, new._replace(skip_state=total)

    return optax.GradientTransformationExtraArgs(init, update)


def in_stage(
    optimizer: optax.GradientTransformation, stage: StagePosition, batch_size: Any
) -> optax.GradientTransformation:
    """The optimizer of a run at one size, with its schedules at the examples a ramp has seen."""
    batches_seen = stage.position * stage.first_size // batch_size
    ahead = jnp.asarray(batches_seen, jnp.int32) - stage.first_step
    if isinstance(optimizer, RuleTransformation):  # The statistics read its rate, so it stays one.
        rate = optimizer.learning_rate
        return optimizer.rule(lambda count: rate(count + ahead)) if callable(rate) else optimizer
    inner = optax.with_extra_args_support(optimizer)

    def update(grads: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any) -> Any:
        updates, state = inner.update(grads, with_schedules_moved(state, ahead), params, **extra)
        return updates, with_schedules_moved(state, -ahead)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def weight_share(state: optax.MultiStepsState, weight: ArrayLike | None) -> jax.Array | None:
    """The latest micro-batch's share of its batch so far, if `follow_ramp` was given its weight."""
    total = state.skip_state
    if weight is None or not isinstance(total, jax.Array):
        return None
    return jnp.asarray(weight, total.dtype) / jnp.where(total > 0, total, 1)


def _weighted(grads: PyTree, state: optax.MultiStepsState, share: jax.Array) -> PyTree:
    """What `MultiSteps` has to be given, for `grads` to get that `share` of its running mean."""
    stretch = (state.mini_step + 1) * share

    def stretched(grad: jax.Array, mean: jax.Array) -> jax.Array:
        # A mean over no tokens is NaN, and counts for nothing.
        return jnp.where(share > 0, mean + stretch * (grad - mean), mean).astype(grad.dtype)

    return jax.tree.map(stretched, grads, state.acc_grads)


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
