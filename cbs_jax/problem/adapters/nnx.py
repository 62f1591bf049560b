"""Initialises and calls an NNX module. Only this file imports NNX, and only when it is needed."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from cbs_jax.errors import InputError
from cbs_jax.problem.model import Apply, Init, Mode, PyTree, mode_flags


def adapt_nnx(make: Callable[..., nnx.Module]) -> tuple[Init, Apply]:
    if isinstance(make, nnx.Module):
        raise InputError(
            "each seed needs its own weights, so pass a function that makes the NNX module: "
            f"from_flax(lambda rngs: {type(make).__name__}(..., rngs=rngs), ...)"
        )

    def build(key: jax.Array) -> nnx.Module:
        rngs = nnx.Rngs(key)
        by_name = isinstance(make, type) or "rngs" in inspect.signature(make).parameters
        module = make(rngs=rngs) if by_name else make(rngs)
        if not isinstance(module, nnx.Module):
            raise InputError(f"the function must return an NNX module, not {type(module).__name__}")
        return module

    def split(module: nnx.Module) -> Any:
        return nnx.split(module, nnx.Param, nnx.RngKey, nnx.RngCount, nnx.Intermediate, ...)

    # The mesh that a partitioned variable needs may not be known until the scan.
    with nnx.use_eager_sharding(False):
        abstract = nnx.eval_shape(lambda: build(jax.random.key(0)))
    graph, variables, keys, counts, _, _ = split(abstract)
    metadata = [x for _, own in nnx.to_flat_state(variables) for x in own.get_metadata().values()]
    names_mesh = any(isinstance(x, jax.sharding.Mesh | jax.NamedSharding) for x in metadata)
    arguments = inspect.signature(type(abstract).__call__).parameters

    def init(key: jax.Array) -> tuple[PyTree, PyTree]:
        # With no mesh at all, a partitioned variable is made whole, as it is in Linen.
        has_mesh = names_mesh or not jax.sharding.get_abstract_mesh().empty
        with contextlib.nullcontext() if has_mesh else nnx.use_eager_sharding(False):
            _, params, *_, state = split(build(key))
        return params, state

    def apply(
        params: PyTree, state: PyTree, inputs: PyTree, key: jax.Array, mask: Any, mode: Mode
    ) -> tuple[Any, PyTree]:
        # The streams restart from the step's key, so a run's keys depend on nothing else.
        streams, structure = jax.tree.flatten(keys)
        fresh = [
            jax.random.split(jax.random.fold_in(key, i), s.shape) for i, s in enumerate(streams)
        ]
        zeros = jax.tree.map(lambda count: jnp.zeros(count.shape, count.dtype), counts)
        module = nnx.merge(
            graph, params, jax.tree.unflatten(structure, fresh), zeros, state, copy=True
        )
        if mode is Mode.TRAIN:
            module.train()
        else:
            module.eval()
        if mode is Mode.FRESH:
            for _, layer in nnx.iter_modules(module):
                if type(layer) is nnx.BatchNorm:
                    object.__setattr__(layer, "__class__", _FreshBatchNorm)
        options: dict[str, Any] = mode_flags(arguments, mode)
        if "rngs" in arguments:
            options["rngs"] = nnx.Rngs(jax.random.fold_in(key, len(streams)))
        outputs = module(inputs, **options)
        return outputs, split(module)[-1] if mode is Mode.TRAIN else state

    return init, apply


class _FreshBatchNorm(nnx.BatchNorm):
    """Uses the batch's statistics, whatever the model's call asks for."""

    def __call__(self, x: Any, use_running_average: bool | None = None, **options: Any) -> Any:
        return super().__call__(x, False, **options)
