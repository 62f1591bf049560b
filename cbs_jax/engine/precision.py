"""The arithmetic of matrix products and convolutions. Weights and sums are never narrowed."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from cbs_jax.core.options import DEFAULT_PRECISION
from cbs_jax.engine.control import on_gpu
from cbs_jax.engine.rewrite import with_rules

T = TypeVar("T")


def default_precision() -> str:
    """Full precision if JAX has been told to use it."""
    exact = jax.default_matmul_precision.value in ("highest", "float32", "F32_F32_F32")
    return "float32" if exact else DEFAULT_PRECISION


def matmul_precision(precision: str | None) -> contextlib.AbstractContextManager[Any]:
    """For tracing under. With bfloat16 it is what checks use; None keeps JAX's own setting."""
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
