"""`jax.value_and_grad`, with the gradient's noise measured on the way."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cbs_jax.errors import InputError, check_count
from cbs_jax.stats.noise import Noise
from cbs_jax.stats.view import widen


@jax.tree_util.register_pytree_node_class
class ValueAndGrad(tuple[Any, Any]):
    """Unpacks as `(value, grads)`. Pass its `noise` on to the optimizer's `update`."""

    noise: Noise

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (*self, self.noise), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> "ValueAndGrad":
        result = cls(children[:2])
        result.noise = children[2]
        return result


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int = 0,
    has_aux: bool = False,
    *,
    splits: int | None = None,
    axis_name: Hashable | None = None,
    batch_argnums: int | Sequence[int] | None = None,
) -> Callable[..., ValueAndGrad]:
    """Like `jax.value_and_grad` of a mean over a batch, but computed in equal parts.

    Args:
      fun: returns a mean over examples, or `(mean, aux)` with `has_aux`. Arrays in `aux` with a row
        for each example are put back together; the rest are averaged over the parts.
      argnums: the position of the parameters.
      has_aux: as in JAX.
      splits: the number of parts on each device: 2 by default, or 1 with `axis_name`. BatchNorm
        normalises each part alone.
      axis_name: a data-parallel axis of `shard_map`, `pmap` or `vmap`. Its members are parts too,
        and the value and gradient come back averaged over it.
      batch_argnums: the positions of the arguments to split; by default, all but the parameters.
        Keyword arguments are never split.
    """
    if not isinstance(argnums, int):
        raise InputError("argnums must be one position; put all the parameters in one pytree")
    parts = check_count("splits", (2 if axis_name is None else 1) if splits is None else splits)

    def mean(x: jax.Array) -> jax.Array:
        local = widen(x).mean(0)
        return local if axis_name is None else lax.pmean(local, axis_name)

    def rejoin(x: jax.Array, whole: jax.ShapeDtypeStruct) -> jax.Array:
        if x.shape[1:] != whole.shape:
            return x.swapaxes(0, 1).reshape(whole.shape)
        return mean(x).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.number) else x[0]

    @functools.wraps(fun)
    def split_and_differentiate(*args: Any, **kwargs: Any) -> ValueAndGrad:
        positions = [batch_argnums] if isinstance(batch_argnums, int) else batch_argnums
        batch = {i: args[i] for i in positions or range(len(args)) if i != argnums}
        examples = _examples_in_a_part(batch, parts)

        def loss(params: Any, batch: dict[int, Any]) -> Any:
            given = batch | {argnums: params}
            return fun(*(given.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        params = args[argnums]
        if axis_name is not None:
            params = jax.tree.map(functools.partial(_per_device, axis_name), params)
        # Dealing the examples out in turn keeps a sharded batch where it is.
        dealt = jax.tree.map(lambda x: x.reshape(examples, parts, *x.shape[1:]), batch)
        values, each = jax.vmap(jax.value_and_grad(loss, has_aux=has_aux), (None, 1))(params, dealt)
        total = parts * (1 if axis_name is None else lax.axis_size(axis_name))
        grads = jax.tree.map(mean, each)
        variance = jax.tree.map(
            lambda g, centre: mean(jnp.square(g - centre)) * (total / max(total - 1, 1)),
            each,
            grads,
        )
        whole = jax.eval_shape(loss, params, batch) if has_aux else jnp.zeros(())
        children = (
            jax.tree.map(rejoin, values, whole),
            jax.tree.map(lambda centre, g: centre.astype(g.dtype), grads, each),
            Noise(jax.tree.leaves(variance), jnp.int32(total), jnp.int32(examples)),
        )
        return ValueAndGrad.tree_unflatten(None, children)

    return split_and_differentiate


def _examples_in_a_part(batch: dict[int, Any], parts: int) -> int:
    lengths: set[tuple[int, ...]] = {
        getattr(leaf, "shape", ())[:1] for leaf in jax.tree.leaves(batch)
    }
    if len(lengths) != 1 or () in lengths:
        raise InputError(
            "the arguments to split must be arrays of one length; pass the others by keyword, "
            "or name the batch's positions in batch_argnums="
        )
    ((length,),) = lengths
    if length % parts:
        raise InputError(f"a batch of {length} does not divide into {parts} parts; change splits=")
    return int(length) // parts


def _per_device(axis_name: Hashable, x: jax.Array) -> jax.Array:
    """Under `shard_map`, the gradient of a replicated array would arrive already summed."""
    return x + jnp.zeros_like(lax.axis_index(axis_name), x.dtype)
