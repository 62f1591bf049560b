"""Forms of convolution and pooling that XLA runs fast inside a loop on a CPU.

XLA moves convolutions to the one layout that its CPU library supports only outside loops and
conditionals, and runs any other through a naive kernel (jax issue 12868). Both gradients of a
convolution are convolutions in other layouts, so one rule, applied after differentiation, mends
all three in any model.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from cbs_jax.engine.rewrite import with_rules

T = TypeVar("T")

# On a map this small, a third or more of a 3×3 convolution multiplies padding. Worse, a kernel
# that is wider than its map sends XLA to the naive code, which is 30 to 100 times slower.
SMALL_MAP = 16
# Unrolled forms compile one piece of code for each tap.
MAX_TAPS = 25


def on_fast_path(fun: Callable[..., T]) -> Callable[..., T]:
    """`fun` with this module's kernels when the backend is a CPU, and unchanged otherwise."""
    if jax.default_backend() != "cpu":
        return fun
    rules = {"conv_general_dilated": convolve, "select_and_scatter_add": pool_gradient}
    return with_rules(fun, rules)  # type: ignore[arg-type]


def convolve(lhs: jax.Array, rhs: jax.Array, *, dimension_numbers: Any, **params: Any) -> jax.Array:
    """`lax.conv_general_dilated`, moved to channels-last and given the best form for its shape."""
    (n, c, *image), (o, i, *kernel), (out_n, out_c, *out) = dimension_numbers
    axes = "DHW"[-len(image) :] if len(image) <= 3 else "".join(map(str, range(len(image))))
    native: Callable[..., jax.Array] = functools.partial(
        lax.conv_general_dilated,
        dimension_numbers=(f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        **params,
    )

    def compute(x: jax.Array, w: jax.Array) -> jax.Array:
        y = jax.eval_shape(native, x, w)
        plain = params["feature_group_count"] == params["batch_group_count"] == 1
        plain &= x.ndim == 4 and x.dtype == w.dtype == y.dtype
        # A weight gradient swaps batch and channels. Its few outputs are the layer's taps.
        is_weight_gradient = n > c
        taps = math.prod(y.shape[1:3] if is_weight_gradient else w.shape[:2])
        if not plain or taps > MAX_TAPS or math.prod(x.shape[1:3]) > SMALL_MAP:
            return native(x, w)
        meetings = [_meetings(axis, x.shape, w.shape, y.shape, params) for axis in (0, 1)]
        form = _product_per_output if is_weight_gradient else _product_per_tap
        return form(x, w, y.shape, meetings, params["precision"])

    # Batched weights would make a grouped convolution, which is slower than a lane at a time.
    y: jax.Array = sequential_vmap(compute)(
        lhs.transpose(n, *image, c), rhs.transpose(*kernel, i, o)
    )
    return y.transpose(np.argsort([out_n, *out, out_c]))


class Meeting(NamedTuple):
    """Along one axis: an output reads this input, not padding, through this tap."""

    output: int
    tap: int
    input: int


def _meetings(
    axis: int, x: Sequence[int], w: Sequence[int], y: Sequence[int], params: dict[str, Any]
) -> list[Meeting]:
    meetings = []
    for output, tap in itertools.product(range(y[1 + axis]), range(w[axis])):
        reach = output * params["window_strides"][axis] + tap * params["rhs_dilation"][axis]
        position, between = divmod(reach - params["padding"][axis][0], params["lhs_dilation"][axis])
        if not between and 0 <= position < x[1 + axis]:
            meetings.append(Meeting(output, tap, position))
    return meetings


def _slices(meetings: Sequence[Meeting], by: str) -> dict[int, tuple[slice, ...]]:
    """For each value of the field `by`: its outputs, taps and inputs, which are evenly spaced."""
    slices = {}
    for key in sorted({getattr(meeting, by) for meeting in meetings}):
        fields = zip(*(m for m in meetings if getattr(m, by) == key), strict=True)
        slices[key] = tuple(slice(f[0], f[-1] + 1, max(f[:2][-1] - f[0], 1)) for f in fields)
    return slices


def _cut(x: jax.Array, axis: int, *slices: slice) -> jax.Array:
    """Strided slices of the axes from `axis` on. Indexing could turn them into a gather."""
    for offset, part in enumerate(slices):
        x = lax.slice_in_dim(x, part.start, part.stop, part.step, axis + offset)
    return x


def _place(x: jax.Array, shape: Sequence[int], axis: int, *slices: slice) -> jax.Array:
    """Zeros of `shape`, with `x` where `_cut` would take it from."""
    padding = [(0, 0, 0)] * x.ndim
    for at, part in enumerate(slices, axis):
        padding[at] = (part.start, shape[at] - part.stop, part.step - 1)
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def _product_per_tap(
    x: jax.Array, w: jax.Array, shape: Sequence[int], meetings: list[list[Meeting]], precision: Any
) -> jax.Array:
    y = jnp.zeros(shape, x.dtype)
    rows, columns = (_slices(axis, by="tap") for axis in meetings)
    for i, j in itertools.product(rows, columns):
        outputs, _, inputs = zip(rows[i], columns[j], strict=True)
        seen = _cut(x, 1, *inputs)
        product = jnp.dot(seen.reshape(-1, x.shape[3]), w[i, j], precision=precision)
        y += _place(product.reshape(*seen.shape[:3], -1), shape, 1, *outputs)
    return y


def _product_per_output(
    x: jax.Array, w: jax.Array, shape: Sequence[int], meetings: list[list[Meeting]], precision: Any
) -> jax.Array:
    x = x.transpose(1, 2, 3, 0)
    rows, columns = (_slices(axis, by="output") for axis in meetings)

    def output(i: int, j: int) -> jax.Array:
        if i not in rows or j not in columns:
            return jnp.zeros((shape[0], shape[3]), x.dtype)
        _, taps, inputs = zip(rows[i], columns[j], strict=True)
        seen = _cut(x, 0, *inputs).reshape(-1, shape[0])
        return jnp.dot(seen.T, _cut(w, 0, *taps).reshape(-1, shape[3]), precision=precision)

    outputs = [output(i, j) for i, j in itertools.product(range(shape[1]), range(shape[2]))]
    return jnp.stack(outputs).reshape(*shape[1:3], shape[0], shape[3]).transpose(2, 0, 1, 3)


def pool_gradient(source: jax.Array, operand: jax.Array, **params: Any) -> jax.Array:
    """The gradient of max- or min-pooling, as shifted sums. XLA's own is not vectorised."""
    window, strides, padding = (
        params[name] for name in ("window_dimensions", "window_strides", "padding")
    )
    if math.prod(window) > MAX_TAPS:
        return lax.select_and_scatter_add_p.bind(source, operand, **params)  # type: ignore[no-any-return]
    keeps = params["select_prim"].bind
    worst = -jnp.inf if params["select_prim"] is lax.ge_p else jnp.inf
    padded = jnp.pad(operand, padding, constant_values=worst)
    taps = list(itertools.product(*map(range, window)))

    def seen_by(tap: Sequence[int]) -> jax.Array:
        limits = [t + (n - 1) * s + 1 for t, n, s in zip(tap, source.shape, strides, strict=True)]
        return lax.slice(padded, tap, limits, strides)

    best, winner = seen_by(taps[0]), jnp.zeros(source.shape, jnp.int32)
    for index, tap in enumerate(taps[1:], 1):
        kept = keeps(best, seen_by(tap))
        best, winner = jnp.where(kept, best, seen_by(tap)), jnp.where(kept, winner, index)

    # Cut into blocks one stride long, the result is a few shifted maps, each spread over a block.
    coarse = [-(-n // s) for n, s in zip(padded.shape, strides, strict=True)]
    reach = [-(-n // s) for n, s in zip(window, strides, strict=True)]
    numbers = np.full(np.multiply(reach, strides), -1)
    numbers[tuple(map(slice, window))] = np.arange(len(taps)).reshape(window)
    outer, inner = range(0, 2 * operand.ndim, 2), range(1, 2 * operand.ndim, 2)
    blocks = jnp.zeros((), source.dtype)
    for shift in itertools.product(*map(range, reach)):
        where = [slice(s, s + n, 1) for s, n in zip(shift, source.shape, strict=True)]
        won, share = (
            jnp.expand_dims(_place(x, coarse, 0, *where), inner) for x in (winner, source)
        )
        block = numbers[
            tuple(slice(i * s, (i + 1) * s) for i, s in zip(shift, strides, strict=True))
        ]
        blocks += jnp.where(won == np.expand_dims(block, tuple(outer)), share, 0)
    inside = [slice(low, low + n, 1) for (low, _), n in zip(padding, operand.shape, strict=True)]
    return _cut(blocks.reshape(np.multiply(coarse, strides)), 0, *inside)
