"""Initialises and calls an Equinox module, which takes one example at a time."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from cbs_jax.errors import InputError, blaming
from cbs_jax.problem.model import Apply, Init, Mode, PyTree
from cbs_jax.problem.sources import count_examples


def adapt_equinox(make: Callable[[jax.Array], Any]) -> tuple[Init, Apply]:
    """`make` builds the module from a key. Its float arrays are trained, and others are state."""
    import equinox as eqx  # It is not a dependency.

    if isinstance(make, eqx.Module) or not callable(make):
        raise InputError("from_equinox needs a function key -> module, so that seeds can differ")
    with blaming("building the model"):
        shapes = eqx.filter_eval_shape(make, jax.eval_shape(jax.random.key, 0))

    def is_index(node: Any) -> bool:
        return isinstance(node, eqx.nn.StateIndex)

    if any(map(is_index, jax.tree.leaves(shapes, is_leaf=is_index))):
        raise InputError("a layer with eqx.nn.State, such as BatchNorm, needs Problem.with_state")
    static = eqx.filter(shapes, lambda x: not isinstance(x, jax.ShapeDtypeStruct))
    takes_key = "key" in inspect.signature(type(shapes).__call__).parameters

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        params, state = eqx.partition(eqx.filter(make(key), eqx.is_array), eqx.is_inexact_array)
        return params, state

    def apply(
        params: PyTree, state: PyTree, inputs: PyTree, key: jax.Array, mask: Any, mode: Mode
    ) -> tuple[Any, PyTree]:
        module = eqx.combine(params, state, static)
        module = module if mode is Mode.TRAIN else eqx.nn.inference_mode(module)

        def one(example: PyTree, place: jax.Array) -> Any:
            # A key by place, so that padding changes no example's.
            return module(example, **({"key": jax.random.fold_in(key, place)} if takes_key else {}))

        return jax.vmap(one)(inputs, jnp.arange(count_examples(inputs))), state

    return init, apply
