"""`jax.value_and_grad`, with the gradient's noise measured on the way.

The batch is cut into equal parts. Their spread gives the noise, and their mean the gradient.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from cbs_jax.errors import InputError, check_count
from cbs_jax.optim.rules import PyTree, squared_modulus
from cbs_jax.stats.averaging import Kind, LossTrace, batch_axes
from cbs_jax.stats.noise import GradientNoise
from cbs_jax.stats.view import widen

_GIVE_WEIGHT = (
    "For a mean over unmasked tokens, give cbs_jax.value_and_grad weight=, a function of the "
    "loss's arguments that returns their number. For a plain mean, let it return 1."
)
_ADVICE: dict[Kind | None, str] = {
    Kind.MIXED: "It adds means with different divisors, so no weight= fits; let them share one.",
    Kind.SUM: "It is a sum; divide it by the number of examples, or of tokens and give weight=.",
}
_NOT_A_MEAN = "The loss does not look like a plain mean over examples."
_COSTLY = "So each gradient now costs two, and its noise may go unmeasured."
_INEXACT = "the loss does not look like a plain mean, so its parts may not add up to the batch."

# params, batch -> (value, aux)
LossWithAux = Callable[[PyTree, PyTree], tuple[jax.Array, PyTree]]


@jax.tree_util.register_pytree_node_class
class ValueAndGrad(tuple[Any, Any]):
    """Unpacks as `(value, grads)`. Pass its `noise` on to the optimizer's `update`."""

    noise: GradientNoise

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        # The noise's mean is the gradient, which a compiled function should not return twice.
        noise = (
            self.noise._replace(mean=None) if isinstance(self.noise, GradientNoise) else self.noise
        )
        return (*self, noise), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Sequence[Any]) -> "ValueAndGrad":
        result = cls(children[:2])
        _, grads, noise = children
        result.noise = noise._replace(mean=grads) if isinstance(noise, GradientNoise) else noise
        return result


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int = 0,
    has_aux: bool = False,
    *,
    weight: Callable[..., ArrayLike] | None = None,
    splits: int | None = None,
    axis_name: Hashable | None = None,
    batch_argnums: int | Sequence[int] | None = None,
) -> Callable[..., ValueAndGrad]:
    """Like `jax.value_and_grad` of a mean over a batch, but computed in equal parts.

    **Without `weight`, the loss is taken to be a plain mean over examples.** If its trace shows
    anything else, such as a mean over unmasked tokens or a sum, there is a warning, and the value
    and gradient come from a second pass over the whole batch. Across an `axis_name` there can be
    no such pass, so it is refused.

    Args:
      fun: returns a mean, or `(mean, aux)` with `has_aux`.
      argnums: the position of the parameters. An NNX module has its other state updated.
      has_aux: as in JAX. A value that is neither a plain mean nor a row an example, such as a
        count, comes from a forward pass over the whole batch.
      weight: takes the arguments of `fun`, and returns what `fun` divides its sum by, such as the
        number of unmasked tokens. Each part counts in proportion to it, so all the terms of the
        loss that depend on the batch must share that divisor.
      splits: the number of parts on each device: 2 by default, or 1 with `axis_name`. BatchNorm
        normalises each part alone, and dropout draws anew for each.
      axis_name: a data-parallel axis of `shard_map`, `pmap` or `vmap`. Its members are parts too,
        and the value and gradient come back averaged over it. So does `aux`, but for its sums.
      batch_argnums: the positions of the arguments to split; by default, all but the parameters.
        Keyword arguments are never split.

    Returns:
      A function with the arguments of `fun`. Its result unpacks as JAX's does, and has a
      `noise` to pass to the `update` of `track_statistics`.

    Examples:
      >>> loss = lambda w, x, mask: jnp.sum(mask * (w - x) ** 2) / mask.sum()
      >>> fun = cbs.value_and_grad(loss, weight=lambda w, x, mask: mask.sum())
      >>> value, grad = fun(0.0, jnp.array([1.0, 2.0, 5.0, 9.0]), jnp.array([1, 1, 1, 0]))
      >>> print(round(float(value), 3))
      10.0
    """
    if not isinstance(argnums, int):
        raise InputError("argnums must be one position; put all the parameters in one pytree")
    if not (weight is None or callable(weight)):
        raise InputError("weight must be a function that takes the loss's own arguments")
    parts = check_count("splits", (2 if axis_name is None else 1) if splits is None else splits)
    positions = [batch_argnums] if isinstance(batch_argnums, int) else batch_argnums

    @functools.wraps(fun)
    def split_and_differentiate(*args: Any, **kwargs: Any) -> ValueAndGrad:
        batch = {i: args[i] for i in positions or range(len(args)) if i != argnums}
        split = _Split(args[argnums])

        def call(function: Callable[..., Any], params: PyTree, batch: dict[int, Any]) -> Any:
            given = batch | {argnums: params}
            return function(*(given.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        def loss(params: PyTree, batch: dict[int, Any]) -> tuple[jax.Array, PyTree]:
            module = split.merge(params)
            output = call(fun, module, batch)
            value, aux = output if has_aux else (output, None)
            return value, (aux, split.state_of(module))

        weigh = weight and functools.partial(call, weight, args[argnums])
        value, (aux, state), grads, noise = _in_parts(
            loss, weigh, split.params, batch, parts, axis_name
        )
        split.update(state)
        return ValueAndGrad.tree_unflatten(None, ((value, aux) if has_aux else value, grads, noise))

    return split_and_differentiate


def _in_parts(
    loss: LossWithAux,
    weigh: Callable[[PyTree], ArrayLike] | None,
    params: PyTree,
    batch: dict[int, Any],
    parts: int,
    axis_name: Hashable | None,
) -> tuple[jax.Array, PyTree, PyTree, GradientNoise]:
    """The value, aux, gradient and noise of `loss` on `batch`."""
    examples = _examples_in_a_part(batch, parts)
    if axis_name is not None:
        params = jax.tree.map(functools.partial(_per_device, axis_name), params)
    parted = PartedLoss(loss, params, batch, examples, axis_name)
    # Dealing the examples out in turn keeps a sharded batch where it is.
    dealt = jax.tree.map(lambda x: x.reshape(examples, parts, *x.shape[1:]), batch)
    numbers = jnp.arange(parts) + (0 if axis_name is None else parts * lax.axis_index(axis_name))
    of_part = jax.value_and_grad(parted.of_part, 1, has_aux=True)
    (values, each_aux), each = jax.vmap(of_part, (0, None, 1))(numbers, params, dealt)

    shares = None if weigh is None else _shares(jax.vmap(weigh, 1)(dealt), axis_name)
    mean = functools.partial(mean_of, axis_name=axis_name, shares=shares)
    value = mean(values)
    grads = jax.tree.map(mean, each)
    total = parts * (1 if axis_name is None else lax.axis_size(axis_name))
    counted = total if shares is None else total * mean_of(shares > 0, axis_name)
    # A part's gradient is taken to vary in inverse proportion to its weight.
    variance = jax.tree.map(
        lambda g, centre: (
            mean(squared_modulus(g - centre[None], centre.real.dtype))
            * jnp.asarray(total / jnp.maximum(counted - 1, 1), centre.real.dtype)
        ),
        each,
        grads,
    )
    is_measured = counted > 1.5
    fits = parted.kind not in (Kind.MIXED, Kind.SUM) if weigh else parted.kind is Kind.MEAN
    if not fits:
        has_second_pass = parts > 1
        advice = _ADVICE.get(parted.kind, _GIVE_WEIGHT)
        if axis_name is not None or (has_second_pass and parted.kind is None):
            raise InputError(f"{_INEXACT} {advice}")
        cost = f" {_COSTLY}" if has_second_pass else ""
        warnings.warn(f"{_NOT_A_MEAN}{cost} {advice}", stacklevel=3)
        if has_second_pass:
            (exact, _), grads = jax.value_and_grad(loss, has_aux=True)(params, batch)
            is_measured &= jnp.isclose(
                value, exact, rtol=1e-5 if values.dtype.itemsize > 2 else 1e-2
            )
            value = exact

    grads = jax.tree.map(lambda centre, g: centre.astype(g.dtype), grads, each)
    # One part, of all the examples, tells the tracker that the noise is unknown.
    sizes = jnp.where(is_measured, jnp.int32([total, examples]), jnp.int32([1, total * examples]))
    share = 1.0 if shares is None else shares.mean()
    aux = parted.join_aux(each_aux, lambda: loss(params, batch)[1], share)
    noise = GradientNoise(jax.tree.leaves(variance), sizes[0], sizes[1])
    return value.astype(values.dtype), aux, grads, noise


def _shares(weights: Any, axis_name: Hashable | None) -> jax.Array:
    """The parts' weights, scaled to a mean of 1."""
    if getattr(weights, "ndim", None) != 1:
        raise InputError("weight must return one number for a batch, such as mask.sum()")
    usual = mean_of(weights, axis_name)
    return jnp.where(usual > 0, widen(weights) / jnp.where(usual > 0, usual, 1), 1)


class _Split:
    """The argument to differentiate, as `params` and other state. Only an NNX module has any."""

    def __init__(self, argument: Any) -> None:
        self._argument = argument
        self.params = argument
        self._rest = None
        # If it is an NNX module, then NNX has been imported.
        self._nnx: Any = sys.modules.get("flax.nnx")
        if self._nnx and isinstance(argument, self._nnx.Module):
            self._graph, params, rest = self._nnx.split(argument, self._nnx.Param, ...)
            if jax.tree.leaves(rest):
                self.params = params
                self._rest = rest

    def merge(self, params: PyTree) -> Any:
        """The argument with other parameters."""
        return self._nnx.merge(self._graph, params, self._rest, copy=True) if self._rest else params

    def state_of(self, module: Any) -> PyTree:
        """What a call may have changed in a module from `merge`."""
        nnx = self._nnx
        return self._rest and nnx.state(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngKey)))

    def update(self, state: PyTree) -> None:
        if self._rest:
            self._nnx.update(self._argument, state)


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
    return x + jnp.zeros_like(lax.axis_index(axis_name), jnp.result_type(x))


class PartedLoss:
    """A loss, and what its traces show of how it treats a batch that is cut into equal parts."""

    def __init__(
        self,
        loss: LossWithAux,
        params: PyTree,
        batch: PyTree,
        examples: int,
        axis_name: Hashable | None,
    ) -> None:
        """`examples` is the size of a part."""

        def trace(size: int) -> Any:
            def rows(x: jax.Array) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct((size, *x.shape[1:]), jnp.result_type(x))

            return jax.make_jaxpr(loss)(params, jax.tree.map(rows, batch))

        self._loss = loss
        self._axis_name = axis_name
        # The kind of the loss, if it could be traced; and of each leaf of aux, with its batch axes.
        self.kind: Kind | None = None
        self._aux: dict[int, tuple[Kind, list[int]]] = {}
        self._varied_keys: list[bool] = []
        size = max(examples, 2)  # An axis of length 1 traces differently from any other.
        try:
            small, large = trace(size), trace(2 * size)
        except Exception:  # It may need one size of batch, or real values. Its call will tell.
            return
        analysis = LossTrace(small, large, len(jax.tree.leaves(params)), axis_name)
        if analysis.is_invariant:
            raise InputError(
                f"the loss is averaged over {axis_name!r} here, so drop its pmean or psum; for a "
                "mean over tokens, give weight="
            )
        self.kind = analysis.kinds[0]
        outputs = list(zip(analysis.kinds, small.out_avals, large.out_avals, strict=True))
        for i, (kind, a, b) in enumerate(outputs[1:]):
            axes = batch_axes(a, b)
            # Flattened rows cannot be put back in order.
            self._aux[i] = Kind.OTHER if axes and a.shape[axes[0]] != size else kind, axes
        # Whatever the loss does not get as an argument here is among the constants of its trace.
        keys = [i for i, constant in enumerate(small.consts) if _is_key(constant)]
        drawn_from = frozenset().union(*analysis.draw_sources)
        self._varied_keys = [index in drawn_from for index in keys]
        if any(x.isdisjoint([*keys, "examples"]) for x in analysis.draw_sources):
            warnings.warn(
                "the loss makes its own key, so every part of the batch gets the same random "
                "numbers; make the key outside, and pass it by keyword",
                stacklevel=4,
            )

    def of_part(self, number: jax.Array, params: PyTree, part: PyTree) -> Any:
        """The loss of one part, with keys of its own wherever each example gets random numbers."""
        if not any(self._varied_keys):
            return self._loss(params, part)
        traced, shape = jax.make_jaxpr(self._loss, return_shape=True)(params, part)
        varied = iter(self._varied_keys)
        consts = [_fold_in(x, number) if _is_key(x) and next(varied) else x for x in traced.consts]
        outputs = jax.core.eval_jaxpr(traced.jaxpr, consts, *jax.tree.leaves((params, part)))
        return jax.tree.unflatten(jax.tree.structure(shape), outputs)

    def join_aux(self, each: PyTree, whole: Callable[[], PyTree], share: Any) -> PyTree:
        """The batch's aux from that of `each` part, or else from a pass over the `whole` batch.

        `share` is this device's weight, over the mean of all those along the data-parallel axis.
        """
        axis_name = self._axis_name
        exact = functools.cache(lambda: jax.tree.leaves(whole()))

        def join(i: int, parts: jax.Array) -> jax.Array:
            kind, axes = self._aux.get(i, (Kind.OTHER, []))
            if kind is Kind.ROWS:
                shape = parts.shape[1:]
                axis = axes[0]
                return jnp.moveaxis(parts, 0, axis + 1).reshape(
                    *shape[:axis], -1, *shape[axis + 1 :]
                )
            if kind is Kind.MEAN:
                is_float = jnp.issubdtype(parts.dtype, jnp.inexact)
                return mean_of(parts, axis_name).astype(parts.dtype) if is_float else parts[0]
            value = parts[0] if len(parts) == 1 else jnp.asarray(exact()[i])
            if axis_name is None or axes or not jnp.issubdtype(value.dtype, jnp.number):
                return value
            if kind is Kind.SUM:
                return jnp.asarray(lax.psum(value, axis_name))
            mean = mean_of(value[None], axis_name, jnp.reshape(share, 1))
            is_float = jnp.issubdtype(value.dtype, jnp.inexact)
            return (mean if is_float else mean.round()).astype(value.dtype)

        leaves, structure = jax.tree.flatten(each)
        return jax.tree.unflatten(structure, [join(*leaf) for leaf in enumerate(leaves)])


def mean_of(parts: jax.Array, axis_name: Hashable | None, shares: Any = None) -> jax.Array:
    """The mean over the first axis and over `axis_name`, weighted by `shares`, which average 1."""
    parts = widen(parts)
    if shares is not None:
        shares = shares.reshape(-1, *[1] * (parts.ndim - 1))
        # A part with no weight is likely to be 0/0.
        parts = jnp.where(shares > 0, parts, 0) * shares.astype(parts.dtype)
    return parts.mean(0) if axis_name is None else lax.pmean(parts.mean(0), axis_name)


def _is_key(x: Any) -> bool:
    """Whether `x` holds keys of `jax.random.key`, or could hold those of the older `PRNGKey`."""
    return bool(
        jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        or (x.dtype == jnp.uint32 and x.shape[-1:] == (2,))
    )


def _fold_in(keys: Any, number: jax.Array) -> jax.Array:
    flat = jnp.reshape(keys, (-1, 2) if keys.dtype == jnp.uint32 else -1)
    return jax.vmap(jax.random.fold_in, (0, None))(flat, number).reshape(keys.shape)
