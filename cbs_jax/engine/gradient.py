"""A batch's loss and gradient: padded to a width, in micro-batches, and at a chosen precision.

The precision is that of matrix products and convolutions. Weights and sums are never narrowed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cbs_jax.core.options import DEFAULT_PRECISION
from cbs_jax.engine.control import cast_like, on_gpu
from cbs_jax.engine.cpu import on_fast_path
from cbs_jax.engine.lane import Task
from cbs_jax.engine.rewrite import with_rules
from cbs_jax.engine.totals import batch_totals, for_microbatch, with_auxiliary_of, without_auxiliary
from cbs_jax.problem.model import LossTerms, Model, PyTree, main_term
from cbs_jax.problem.sources import take
from cbs_jax.stats.view import widen

ValueAndGrad = tuple[tuple[jax.Array, PyTree], PyTree]  # (loss, new state), gradient
# (first, length) -> the indices of so many of a batch's examples, from that place in it
Indices = Callable[[Any, int], jax.Array]
# Far from anything that a model would fold into its key.
_AUGMENTING = np.uint32(0xE0000003)
_MICROBATCHES = np.uint32(0xE0000004)

T = TypeVar("T")


class Width(NamedTuple):
    """The size of the arrays that hold a batch, and whether a batch may be smaller.

    The gradient is summed over `pieces` equal micro-batches, and then a shorter `rest`. These
    fields are keys of the plan in `settings.json`.
    """

    size: int
    padded: bool
    pieces: int = 1
    rest: int = 0

    @property
    def microbatch(self) -> int:
        """The most examples in one gradient."""
        return (self.size - self.rest) // self.pieces


def loss_and_gradient(
    model: Model,
    params: PyTree,
    state: PyTree,
    batch: PyTree,
    key: jax.Array,
    mask: jax.Array | None,
) -> ValueAndGrad:
    """Of the mean loss over the examples that `mask` keeps."""

    def mean_loss(params: PyTree) -> tuple[jax.Array, PyTree]:
        losses, new = model.train(params, state, batch, key, mask)
        mean = main_term(losses).astype(float).mean(where=mask)
        total = mean + losses.auxiliary.astype(float) if isinstance(losses, LossTerms) else mean
        return total, cast_like(new, state)

    result: ValueAndGrad = jax.value_and_grad(mean_loss, has_aux=True)(params)
    return result


def training_examples(
    model: Model, data: PyTree, indices: jax.Array, key: jax.Array, first: Any = 0
) -> PyTree:
    """The examples at `indices`, augmented. They stand in their batch from the place `first`."""
    batch = take(data, indices)
    if model.augment is None:
        return batch
    # A key by place, so that neither padding nor micro-batches change an example's.
    places = first + jnp.arange(len(indices))
    key = jax.random.fold_in(key, _AUGMENTING)
    return jax.vmap(model.augment)(jax.vmap(jax.random.fold_in, (None, 0))(key, places), batch)


def listed(indices: jax.Array) -> Indices:
    """The `Indices` of a batch that has them all in one array."""

    def part(first: Any, length: int) -> jax.Array:
        is_whole = length == len(indices)
        return indices if is_whole else lax.dynamic_slice_in_dim(indices, first, length)

    return part


def batch_gradient(
    task: Task,
    params: PyTree,
    state: PyTree,
    key: jax.Array,
    data: PyTree,
    indices: Indices,
    count: jax.Array,
    width: Width,
) -> ValueAndGrad:
    """For a batch of `count` examples."""

    def over(model: Model, first: Any, size: int, state: PyTree, own: jax.Array) -> ValueAndGrad:
        batch = training_examples(model, data, indices(first, size), key, first)
        if task.batch_sharding is not None:
            batch = lax.with_sharding_constraint(batch, task.batch_sharding)
        mask = jnp.arange(size) < count - first if width.padded else None
        gradient: Callable[..., ValueAndGrad] = functools.partial(loss_and_gradient, model)
        gradient = in_bfloat16(gradient) if task.precision == "bfloat16" else gradient
        return on_fast_path(gradient)(params, state, batch, own, mask)

    if width.microbatch == width.size:
        return over(task.model, 0, width.size, state, key)
    how = task.accumulation
    main = without_auxiliary(task.model) if how.has_auxiliary else task.model
    totals = []
    if not task.model.paddable:
        whole = training_examples(task.model, data, indices(0, width.size), key)
        totals = batch_totals(main, params, state, whole, key, None)

    def add(size: int, number: jax.Array, total: ValueAndGrad) -> ValueAndGrad:
        (loss, state), grads = total
        model = task.model
        if totals or how.is_sum:
            model = for_microbatch(main, totals, size / width.size if how.shares_divisors else None)
            if how.has_auxiliary:
                model = with_auxiliary_of(task.model, model, size / width.size if how.is_sum else 1)
        # A batch that fills only its first micro-batch gets the key that it would have had alone.
        own = lax.select(
            number == 0, key, jax.random.fold_in(jax.random.fold_in(key, _MICROBATCHES), number)
        )
        first = number * width.microbatch
        (part, state), more = over(model, first, size, state, own)
        share = jnp.ones(()) if how.is_sum else jnp.clip(count - first, 1, size) / count
        grads = jax.tree.map(lambda a, b: a + share.astype(a.dtype) * b, grads, more)
        return (loss + share.astype(loss.dtype) * part, state), grads

    total = (jnp.zeros((), float), state), jax.tree.map(lambda x: jnp.zeros_like(widen(x)), params)
    microbatches = -(-count // width.microbatch) if width.padded else jnp.int32(width.pieces)
    total = lax.fori_loop(
        jnp.int32(0), microbatches, functools.partial(add, width.microbatch), total
    )
    outputs, grads = add(width.rest, microbatches, total) if width.rest else total
    return outputs, cast_like(grads, params)


def default_precision() -> str:
    """Full precision if JAX has been told to use it."""
    exact = jax.default_matmul_precision.value in ("highest", "float32", "F32_F32_F32")
    return "float32" if exact else DEFAULT_PRECISION


def matmul_precision(precision: str | None) -> contextlib.AbstractContextManager[Any]:
    """For tracing under. With bfloat16 it is what evaluations use; None keeps JAX's own setting."""
    if precision is None:
        return contextlib.nullcontext()
    name = DEFAULT_PRECISION if precision == "bfloat16" else precision
    if name == "tensorfloat32" and on_gpu():
        # It is a GPU's default, and only under that name do XLA's own products use it.
        name = "default"
    context: contextlib.AbstractContextManager[Any] = jax.default_matmul_precision(name)
    return context


def in_bfloat16(fun: Callable[..., T]) -> Callable[..., T]:
    """`fun`, with the operands and results of its float32 products rounded to bfloat16."""
    return with_rules(fun, lambda eqn: _RULES.get(eqn.primitive.name))


def _narrowed(primitive: Any, lhs: jax.Array, rhs: jax.Array, **params: Any) -> Any:
    if not lhs.dtype == rhs.dtype == jnp.float32:
        return primitive.bind(lhs, rhs, **params)
    dtype = params["preferred_element_type"] or lhs.dtype
    params |= {"precision": (lax.Precision.DEFAULT,) * 2, "preferred_element_type": None}
    narrow = (operand.astype(jnp.bfloat16) for operand in (lhs, rhs))
    return primitive.bind(*narrow, **params).astype(dtype)


_RULES = {
    primitive.name: functools.partial(_narrowed, primitive)
    for primitive in (lax.dot_general_p, lax.conv_general_dilated_p)
}
