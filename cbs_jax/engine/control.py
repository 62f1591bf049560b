"""Control flow for code inside a compiled loop, and the JAX settings that it is traced under.

The caller's own settings, such as strict rank promotion, apply to the caller's code alone.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")

# The engine mixes ranks and dtypes, and keeps NaN for what it has not measured yet.
_UNCHECKED: dict[Any, Any] = {
    jax.numpy_rank_promotion: "allow",
    jax.numpy_dtype_promotion: "standard",
    jax.debug_nans: False,
    jax.debug_infs: False,
}


def when(condition: jax.Array, fun: Callable[[T], T], value: T) -> T:
    """`fun(value) if condition else value`.

    Under vmap `lax.cond` always runs both branches. A loop is skipped unless some lane needs it.
    """
    start = (condition, value)
    return lax.while_loop(lambda c: c[0], lambda c: (jnp.zeros_like(c[0]), fun(c[1])), start)[1]


def on_gpu() -> bool:
    """Whether the host must wait for the device to learn which way a branch or a loop goes."""
    return jax.default_backend() == "gpu"


def cast_like(tree: T, like: T) -> T:
    """`tree` in the dtypes of `like`, with no weak types. A loop's carry must keep its type."""

    def cast(x: jax.Array, model: jax.Array) -> jax.Array:
        if jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key):
            return x
        if jnp.issubdtype(jnp.result_type(x), jnp.floating) and not jnp.issubdtype(
            jnp.result_type(model), jnp.floating
        ):
            raise TypeError("a state that starts as an integer became a float; start it as a float")
        return lax.convert_element_type(x, jnp.result_type(model))

    result: T = jax.tree.map(cast, tree, like)
    return result


def unchecked() -> contextlib.AbstractContextManager[None]:
    """The settings under which the engine's own code is traced and run."""
    return _applied(_UNCHECKED)


def with_current_promotion(fun: Callable[..., T]) -> Callable[..., T]:
    """`fun`, bound to the rules of promotion that hold now, whatever holds when it is called."""
    rules = {x: x.value for x in (jax.numpy_rank_promotion, jax.numpy_dtype_promotion)}
    return _applied(rules)(fun)


@contextlib.contextmanager
def _applied(settings: dict[Any, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in settings.items():
            stack.enter_context(setting(value))
        yield
