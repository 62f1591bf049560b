"""The weights at which a run's loss is evaluated, where they are not those that it trains."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbs_jax.errors import InputError
from cbs_jax.optim.rules import PyTree, as_transformation
from cbs_jax.optim.trees import find_nodes, positions_in, restrict

EvalParams = Callable[[optax.OptState, PyTree], PyTree]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EvalParamsState:
    """The function travels in the state, so that it can be found inside a chain or a mask."""

    inner: optax.OptState
    fun: EvalParams = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})  # Of the parameters.


_STATES = EvalParamsState | optax.contrib.ScheduleFreeState | optax.contrib.SAMState


def with_eval_params(
    optimizer: optax.GradientTransformation, eval_params: EvalParams
) -> optax.GradientTransformationExtraArgs:
    """Names the weights at which a scan evaluates the loss, such as an average of past weights.

    The updates are unchanged. optax's schedule-free optimizers and SAM need no such wrapper.

    Args:
      optimizer: a whole optimizer, or one link of a chain.
      eval_params: `eval_params(state, params)` gives the weights to evaluate, from the state of
        `optimizer` and the weights that are being trained.

    Returns:
      A transformation that can stand wherever `optimizer` does.

    Examples:
      >>> def add_up(updates, total, params):
      ...     return updates, total + params + updates
      >>> adding = optax.GradientTransformation(jnp.zeros_like, add_up)
      >>> mean = cbs.with_eval_params(adding, lambda total, params: total / 100)
      >>> optimizer = optax.chain(optax.sgd(0.1), mean)  # For a run of 100 steps.
    """
    optimizer = as_transformation(optimizer)
    if not (isinstance(optimizer, optax.GradientTransformation) and callable(eval_params)):
        raise InputError("give an optax transformation and a function (state, params) -> params")
    inner = optax.with_extra_args_support(optimizer)

    def init(params: PyTree) -> EvalParamsState:
        return EvalParamsState(inner.init(params), eval_params, jax.tree.structure(params))

    def update(
        grads: PyTree, state: EvalParamsState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, EvalParamsState]:
        updates, new = inner.update(grads, state.inner, params, **extra_args)
        return updates, dataclasses.replace(state, inner=new)

    return optax.GradientTransformationExtraArgs(init, update)


def has_eval_params(state: optax.OptState) -> bool:
    """Whether the optimizer with this state is to be evaluated at weights of its own."""
    return bool(find_nodes(state, _STATES))


def get_eval_params(state: optax.OptState, params: PyTree) -> PyTree:
    """The weights to evaluate: `params`, but for those that a part of the optimizer replaces."""
    leaves, structure = jax.tree.flatten(params)
    replaced: dict[int, jax.Array] = {}
    for node in find_nodes(state, _STATES):
        trained, evaluated = _trained_and_evaluated(node, params)
        if jax.tree.map(jnp.shape, evaluated) != jax.tree.map(jnp.shape, trained):
            raise InputError("eval_params must return weights with the shapes of those it is given")
        positions = positions_in(params, trained)
        if replaced.keys() & positions:
            raise InputError(
                "two parts of the optimizer name the weights to evaluate; put one with_eval_params "
                "around both"
            )
        replaced |= dict(zip(positions, jax.tree.leaves(evaluated), strict=True))
    return jax.tree.unflatten(
        structure, [jnp.asarray(replaced.get(i, x), x.dtype) for i, x in enumerate(leaves)]
    )


def _trained_and_evaluated(node: Any, params: PyTree) -> tuple[PyTree, PyTree]:
    """The weights that one part of the optimizer trains, and those that it wants evaluated."""
    if isinstance(node, EvalParamsState):
        own = restrict(params, node.structure.unflatten([0] * node.structure.num_leaves))
        return own, node.fun(node.inner, own)
    if isinstance(node, optax.contrib.ScheduleFreeState):
        own = restrict(params, node.z)
        return own, optax.contrib.schedule_free_eval_params(node, own)
    # Between its real steps, SAM moves the weights uphill.
    own = restrict(params, node.cache)
    real = optax.tree.where(node.steps_since_sync == 0, own, node.cache)
    return own, get_eval_params(node.opt_state, real)
