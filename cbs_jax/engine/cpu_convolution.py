"""Computes a convolution on a CPU in its cheapest form: XLA's kernel, or one matrix product.

Along each axis, a convolution ties three indices: an *output* reads an *input* through a *tap*.
Any two fix the third. Spreading one array over the other two indices removes its own, and what is
left is a matrix product. Spreading the input is known as im2col, the kernel as a Toeplitz matrix,
and the output as col2im. A *form* names the index that is removed on each axis.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from cbs_jax.stats.view import widen

# Spreading compiles a piece of code for each value of an index.
MAX_SLICES = 8
# What writing one value and reading it back costs, in multiply-adds.
COPY = 20
# XLA's kernel runs at a third of its speed on fewer input channels than this.
THIN = 8
# A weight gradient spreads this many values at a time, so that they stay in the cache.
CACHED = 2**19
# Even so, its sums are never shorter than this.
LEAST_SUM = 1024

INPUT, TAP, OUTPUT = INDICES = ("input", "tap", "output")
BATCH, DEPTH, FEATURE = "batch", "depth", "feature"  # Depth is the channel that is summed over.
Label = str | tuple[str, int]  # One of the last three, or an index and its axis.
Spreading = tuple[str, ...]


class Axis(NamedTuple):
    """A spatial axis. Inputs, taps and outputs that are not `live` only ever meet padding."""

    live: dict[str, range]
    meetings: list[dict[str, int]]  # Each index is a position in its `live` range.


class Labelled(NamedTuple):
    """An array, or its shape and dtype, with a name for each axis."""

    values: Any
    labels: list[Label]

    def size(self, label: Label) -> int:
        return int(self.values.shape[self.labels.index(label)])

    def transposed(self, labels: Sequence[Label]) -> jax.Array:
        return jnp.transpose(self.values, [self.labels.index(label) for label in labels])


def convolve(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """A rule for `conv_general_dilated`."""
    # Batched weights would make a grouped convolution, which is slower than a lane at a time.
    y: jax.Array = sequential_vmap(_Convolution(params).compute)(lhs, rhs)
    return y


class _Convolution:
    def __init__(self, params: dict[str, Any]) -> None:
        self.params = params
        self.specs = x, w, y = self.params["dimension_numbers"]
        self.x_labels = _labels(x, BATCH, DEPTH, INPUT)
        self.w_labels = _labels(w, FEATURE, DEPTH, TAP)
        self.y_labels = _labels(y, BATCH, FEATURE, OUTPUT)
        # A weight gradient sums over examples. An input gradient gets its kernel reversed and
        # transposed, and reversing it again lets the product read the weights where they lie.
        self.of_weights = x[1] == w[1] == 0
        self.of_inputs = w[1] == len(w) - 1

    def compute(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        like = jax.eval_shape(self.native, lhs, rhs)
        plain = self.params["feature_group_count"] == self.params["batch_group_count"] == 1
        if not (plain and lhs.dtype == rhs.dtype == like.dtype and lhs.ndim <= 5):
            return self.native(lhs, rhs)
        x, w = Labelled(lhs, self.x_labels), Labelled(rhs, self.w_labels)
        y = Labelled(like, self.y_labels)
        axes = [self._axis(number, x, w, y) for number in range(lhs.ndim - 2)]
        costs = {
            form: self._cost(form, *product_sizes(x, w, axes, form))
            for form in itertools.product(*map(_removable, axes))
        }
        if not costs or self._native_cost(x, w, y) < min(costs.values()):
            return self.native(lhs, rhs)
        form = min(costs, key=costs.__getitem__)

        def product(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
            operands = Labelled(lhs, x.labels), Labelled(rhs, w.labels)
            return as_product(*operands, y, axes, form, self.params["precision"])

        if not self.of_weights:
            return product(lhs, lax.rev(rhs, self.specs[1][2:]) if self.of_inputs else rhs)
        size = _chunk(len(lhs), *product_sizes(x, w, axes, form))
        if size == len(lhs):
            return product(lhs, rhs)
        chunks = [operand.reshape(-1, size, *operand.shape[1:]) for operand in (lhs, rhs)]
        zeros = widen(jnp.zeros_like(like))
        total, _ = lax.scan(lambda total, chunk: (total + product(*chunk), None), zeros, chunks)
        return jnp.asarray(total, like.dtype)

    def native(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """XLA's own kernel, in the one layout that it is fast for."""
        (n, c, *image), (o, i, *kernel), (out_n, out_c, *out) = self.specs
        axes = "".join(map(str, range(len(image))))
        options = dict(self.params)
        options["dimension_numbers"] = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        x = lhs.transpose(n, *image, c)
        w = rhs.transpose(*kernel, i, o)
        y = lax.conv_general_dilated(x, w, **options)
        return y.transpose(np.argsort([out_n, *out, out_c]))

    def _axis(self, number: int, x: Labelled, w: Labelled, y: Labelled) -> Axis:
        """That spatial axis, with no meetings if there are too many to unroll."""
        sizes = {i: array.size((i, number)) for i, array in zip(INDICES, (x, w, y), strict=True)}
        stride, (low, _), gap, reach = (
            self.params[name][number]
            for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
        )
        meetings = []
        outputs = sizes[OUTPUT] if min(sizes.values()) <= MAX_SLICES else 0
        for output, tap in itertools.product(range(outputs), range(sizes[TAP])):
            position, between = divmod(output * stride + tap * reach - low, gap)
            if not between and 0 <= position < sizes[INPUT]:
                tap = sizes[TAP] - 1 - tap if self.of_inputs else tap
                meetings.append({INPUT: position, TAP: tap, OUTPUT: output})
        live = {index: _live([m[index] for m in meetings], size) for index, size in sizes.items()}
        return Axis(live, [{i: live[i].index(m[i]) for i in INDICES} for m in meetings])

    def _cost(self, form: Spreading, rows: int, length: int, columns: int) -> float:
        sizes = {INPUT: rows * length, TAP: length * columns, OUTPUT: rows * columns}
        copied = sum(sizes[index] for index in set(form))
        # Only one form leaves the weights, or their gradient, in their own order.
        if self.of_weights:
            copied += sizes[OUTPUT] * (TAP in form)
        elif TAP not in form:
            copied += sizes[TAP] * (3 * (INPUT in form) if self.of_inputs else OUTPUT in form)
        return rows * length * columns + COPY * copied

    def _native_cost(self, x: Labelled, w: Labelled, y: Labelled) -> float:
        # With a long kernel, or one wider than its map, XLA is 3 to 100 times slower.
        axes = range(len(x.labels) - 2)
        if self.of_weights or any(w.size((TAP, a)) > x.size((INPUT, a)) for a in axes):
            return math.inf
        work = y.values.size * w.values.size / w.size(FEATURE)
        work *= 3 if x.size(DEPTH) < THIN else 1
        work *= 1.5 if max(self.params["lhs_dilation"]) > 1 else 1
        return float(work + COPY * (x.values.size + 3 * self.of_inputs * w.values.size))


def _labels(spec: Sequence[int], first: str, second: str, index: str) -> list[Label]:
    given: list[Label] = [first, second, *((index, axis) for axis in range(len(spec) - 2))]
    return [given[position] for position in np.argsort(spec)]


def _live(used: Sequence[int], size: int) -> range:
    """The tightest range around `used`, if it saves enough to pay for cutting it out."""
    first = min(used, default=0)
    last = max(used, default=0)
    tight = range(first, last + 1, math.gcd(*(value - first for value in used)) or 1)
    return tight if len(tight) <= 0.8 * size else range(size)


def _removable(axis: Axis) -> list[str]:
    def slices(removed: str) -> int:
        return min(len(live) for index, live in axis.live.items() if index != removed)

    return [index for index in INDICES if axis.meetings and slices(index) <= MAX_SLICES]


def _chunk(examples: int, rows: int, length: int, columns: int) -> int:
    """The examples to take at a time: a divisor near the ideal, or else all of them."""
    ideal = examples * max(CACHED / (length * (rows + columns)), LEAST_SUM / length)
    divisors = [size for size in range(1, examples + 1) if examples % size == 0]
    best = max(size for size in divisors if size <= math.ceil(ideal))
    return best if 4 * best >= ideal else examples


def product_sizes(x: Labelled, w: Labelled, axes: Sequence[Axis], form: Spreading) -> list[int]:
    """The product's rows, the length of its sum, and its columns."""

    def size(label: Label) -> int:
        if isinstance(label, str):
            return (x if label in x.labels else w).size(label)
        return len(axes[label[1]].live[label[0]])

    return [math.prod(map(size, group)) for group in _groups(form)]


def as_product(
    x: Labelled, w: Labelled, y: Labelled, axes: Sequence[Axis], form: Spreading, precision: Any
) -> jax.Array:
    """The convolution of `x` with `w`, laid out like `y`."""
    _, summed, _ = _groups(form)
    x, w = _spread(x, INPUT, axes, form), _spread(w, TAP, axes, form)
    larger = max(x, w, key=lambda array: array.values.size)
    inner = [label for label in larger.labels if label in summed]
    rows, columns = ([label for label in a.labels if label not in summed] for a in (x, w))
    product = jnp.dot(_matrix(x, rows, inner), _matrix(w, inner, columns), precision=precision)

    # Gathering the product into y is the transpose of spreading y.
    def spread(values: jax.Array) -> jax.Array:
        spread_out = _spread(Labelled(values, y.labels), OUTPUT, axes, form)
        return spread_out.transposed(rows + columns).reshape(product.shape)

    result: jax.Array = jax.linear_transpose(spread, y.values)(product)[0]
    return result


def _groups(form: Spreading) -> tuple[set[Label], set[Label], set[Label]]:
    """The labels of the product's rows, its sum and its columns."""
    rows, summed, columns = (set[Label]([name]) for name in (BATCH, DEPTH, FEATURE))
    homes = {
        INPUT: {OUTPUT: rows, TAP: summed},
        TAP: {INPUT: summed, OUTPUT: columns},
        OUTPUT: {INPUT: rows, TAP: columns},
    }
    for axis, removed in enumerate(form):
        for index, group in homes[removed].items():
            group.add((index, axis))
    return rows, summed, columns


def _spread(array: Labelled, index: str, axes: Sequence[Axis], form: Spreading) -> Labelled:
    """The live part of the array that `index` belongs to, spread where `form` removes it."""
    last = [label for label in array.labels if isinstance(label, str)][-1]
    labels = [*(label for label in array.labels if label != last), last]
    values = array.transposed(labels)
    (minor,) = (group for group in _groups(form) if last in group)
    for number, axis in enumerate(axes):
        at = labels.index((index, number))
        values = _cut(values, at, axis.live[index])
        if form[number] == index:
            # The index that joins the last axis in the matrix goes beside it, which spares a copy.
            stays, stacked = _by_membership(set(INDICES) - {index}, number, minor)
            parts = [
                _moved(
                    values, at, axis, index, stays, [m for m in axis.meetings if m[stacked] == k]
                )
                for k in range(len(axis.live[stacked]))
            ]
            values = jnp.stack(parts, -2)
            labels[at] = stays, number
            labels.insert(-1, (stacked, number))
    return Labelled(values, labels)


def _by_membership(indices: Collection[str], axis: int, group: set[Label]) -> list[str]:
    return sorted(indices, key=lambda index: (index, axis) in group)


def _moved(
    values: jax.Array, at: int, axis: Axis, old: str, new: str, meetings: list[dict[str, int]]
) -> jax.Array:
    """`values`, with its axis `at` renumbered from one index to another as `meetings` pair them."""
    size = len(axis.live[new])
    if not meetings:
        return jnp.zeros_like(values, shape=(*values.shape[:at], size, *values.shape[at + 1 :]))
    targets, sources = zip(*sorted((m[new], m[old]) for m in meetings), strict=True)
    return _place(_cut(values, at, _as_range(sources)), at, _as_range(targets), size)


def _matrix(array: Labelled, rows: list[Label], columns: list[Label]) -> jax.Array:
    """Keeps the last axis last in memory: a product takes a transposed matrix at no cost."""
    if array.labels[-1] in rows:
        return _matrix(array, columns, rows).T
    return array.transposed(rows + columns).reshape(math.prod(map(array.size, rows)), -1)


def _cut(x: jax.Array, axis: int, places: range) -> jax.Array:
    """`x` at `places` along `axis`. Plain indexing could turn into a gather."""
    if places.step < 0:
        return jnp.flip(_cut(x, axis, places[::-1]), axis)
    return lax.slice_in_dim(x, places[0], places[-1] + 1, places.step, axis)


def _place(x: jax.Array, axis: int, places: range, size: int) -> jax.Array:
    """An array of `size` along `axis`, with `x` at `places` and zeros elsewhere."""
    if len(places) == size:
        return x
    padding = [(0, 0, 0)] * x.ndim
    padding[axis] = (places[0], size - 1 - places[-1], places.step - 1)
    return lax.pad(x, jnp.zeros((), x.dtype), padding)


def _as_range(values: Sequence[int]) -> range:
    """Evenly spaced `values`."""
    step = values[1] - values[0] if len(values) > 1 else 1
    return range(values[0], values[-1] + step, step)
