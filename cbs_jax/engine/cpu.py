"""Rewrites a gradient into forms that XLA runs fast inside a loop on a CPU.

- Convolutions. XLA moves them to the one layout that its CPU library supports only outside loops
  and conditionals, and runs any other through a naive kernel (jax issue 12868). Both gradients of a
  convolution are convolutions in other layouts, so one rule, applied after differentiation, mends
  all three in any model. That rule is in `cpu_convolution.py`.
- A dense layer's weight gradient over sequences. It sums over both examples and tokens. Given two
  such axes, XLA first transposes the operands in memory, which takes as long as the product.
- The gradient of max- or min-pooling, which XLA does not vectorise. Here it is shifted sums.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cbs_jax.engine.cpu_convolution import convolve
from cbs_jax.engine.rewrite import with_rules

T = TypeVar("T")
_COMPILER_OPTIONS: dict[str, str | bool] = {
    # This leaves convolutions to Eigen, which is as fast as YNNPACK on one core and can use more.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
    # Fewer live arrays mean fewer page faults and cache misses.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}

# A pooling gradient compiles code for each tap of its window, so larger windows are left to XLA.
MAX_TAPS = 25


def on_fast_path(fun: Callable[..., T]) -> Callable[..., T]:
    """`fun` with this package's kernels when the backend is a CPU, and unchanged otherwise."""
    return with_rules(fun, _rule_for) if jax.default_backend() == "cpu" else fun


def _rule_for(eqn: Any) -> Any:
    name = eqn.primitive.name
    if name == "conv_general_dilated":
        return convolve
    if name == "select_and_scatter_add":
        return pool_gradient
    if name == "dot_general" and sums_leading_axes(eqn):
        return over_one_axis
    return None


def compile_tuned(
    lowered: jax.stages.Lowered, *, serial: bool = False, runs_once: bool = False
) -> jax.stages.Compiled:
    """Compiles with the options that suit a CPU, unless this version of XLA has dropped them.

    `serial` keeps each elementwise operation on one thread. A program that `runs_once` a run is
    not worth LLVM's higher levels, which take three times as long on random initial weights.
    """
    options: dict[str, Any] = dict(_COMPILER_OPTIONS)
    if serial:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if runs_once and not jax.config.read("jax_disable_most_optimizations"):
        options["xla_backend_optimization_level"] = 1
    if jax.default_backend() == "cpu":
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return lowered.compile(options)
    return lowered.compile()


def sums_leading_axes(eqn: Any) -> bool:
    """Whether a `dot_general` of whole float32 arrays sums over the first several axes of both."""
    (left, right), (batch, _) = eqn.params["dimension_numbers"]
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars)]
    is_plain = all(x.dtype == np.float32 and not any(x.sharding.spec) for x in avals)
    leading = tuple(range(max(len(left), 2)))
    return is_plain and not batch and tuple(left) == tuple(right) == leading


def over_one_axis(
    lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: Any, precision: Any, **_: Any
) -> jax.Array:
    """Such a product, with those axes joined."""
    count = len(dimension_numbers[0][0])
    rows = math.prod(lhs.shape[:count])
    shapes = (lhs.shape[count:], rhs.shape[count:])
    a, b = (x.reshape(rows, math.prod(shape)) for x, shape in zip((lhs, rhs), shapes, strict=True))
    product = lax.dot_general(a, b, (((0,), (0,)), ((), ())), precision)
    return jnp.reshape(product, (*shapes[0], *shapes[1]))


def pool_gradient(source: jax.Array, operand: jax.Array, **params: Any) -> jax.Array:
    """A rule for `select_and_scatter_add`."""
    window, strides, padding = (
        params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    if math.prod(window) > MAX_TAPS:
        return lax.select_and_scatter_add_p.bind(source, operand, **params)  # type: ignore[no-any-return]
    keeps = params["select_prim"].bind
    worst = -np.inf if params["select_prim"] is lax.ge_p else np.inf
    taps = list(itertools.product(*map(range, window)))
    lows = [low for low, _ in padding]

    def seen_by(tap: Sequence[int]) -> jax.Array:
        """Cut first and padded after, which spares a padded copy of the whole operand."""
        first = np.subtract(tap, lows)
        before = np.maximum(-(first // strides), 0)
        count = np.minimum(-((first - operand.shape) // strides), source.shape) - before
        if (count <= 0).any():
            return jnp.full_like(source, worst)
        start = first + before * strides
        seen = lax.slice(operand, start, start + (count - 1) * strides + 1, strides)
        sides = np.stack([before, source.shape - before - count], 1)
        return jnp.pad(seen, sides, constant_values=worst)

    best = seen_by(taps[0])
    winner = jnp.zeros(source.shape, jnp.int32)
    for index, tap in enumerate(taps[1:], 1):
        seen = seen_by(tap)
        kept = keeps(best, seen)
        best, winner = jnp.where(kept, best, seen), jnp.where(kept, winner, index)

    # Cut into blocks one stride long, the result is a few shifted maps, each spread over a block.
    padded = np.add(operand.shape, np.sum(padding, 1))
    coarse = -(-padded // strides)
    reach = -(-np.array(window) // strides)
    numbers = np.full(reach * strides, -1)
    numbers[tuple(map(slice, window))] = np.arange(len(taps)).reshape(window)
    outer, inner = range(0, 2 * operand.ndim, 2), range(1, 2 * operand.ndim, 2)
    # One padded copy of the winners, or XLA would find them again for each shift.
    margins = np.stack([reach - 1, coarse - source.shape], 1)
    winner, share = jnp.pad(winner, margins), jnp.pad(source, margins)
    blocks = jnp.zeros((), source.dtype)
    for shift in itertools.product(*map(range, reach)):
        start = reach - 1 - shift
        won, part = (
            jnp.expand_dims(lax.slice(x, start, start + coarse), inner) for x in (winner, share)
        )
        block = numbers[
            tuple(slice(i * s, (i + 1) * s) for i, s in zip(shift, strides, strict=True))
        ]
        blocks += jnp.where(won == np.expand_dims(block, tuple(outer)), part, 0)
    ends = np.add(lows, operand.shape).tolist()
    return lax.slice(blocks.reshape(coarse * strides), lows, ends)
