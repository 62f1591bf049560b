"""A convolution as one matrix product.

Along each axis, a convolution ties three indices: an *output* reads an *input* through a *tap*.
Any two fix the third. Spreading one array over the other two indices removes its own, and what is
left is a matrix product. Spreading the input is known as im2col, the kernel as a Toeplitz matrix,
and the output as col2im. A *form* names the index that is removed on each axis.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbs_jax.engine.cpu.slices import as_range, cut, place

INPUT, TAP, OUTPUT = INDICES = ("input", "tap", "output")
BATCH, DEPTH, FEATURE = "batch", "depth", "feature"  # Depth is the channel that is summed over.
Label = str | tuple[str, int]  # One of the last three, or an index and its axis.
Form = tuple[str, ...]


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


def product_sizes(x: Labelled, w: Labelled, axes: Sequence[Axis], form: Form) -> list[int]:
    """The product's rows, the length of its sum, and its columns."""

    def size(label: Label) -> int:
        if isinstance(label, str):
            return (x if label in x.labels else w).size(label)
        return len(axes[label[1]].live[label[0]])

    return [math.prod(map(size, group)) for group in _groups(form)]


def as_product(
    x: Labelled, w: Labelled, y: Labelled, axes: Sequence[Axis], form: Form, precision: Any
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


def _groups(form: Form) -> tuple[set[Label], set[Label], set[Label]]:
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


def _spread(array: Labelled, index: str, axes: Sequence[Axis], form: Form) -> Labelled:
    """The live part of the array that `index` belongs to, spread where `form` removes it."""
    last = [label for label in array.labels if isinstance(label, str)][-1]
    labels = [*(label for label in array.labels if label != last), last]
    values = array.transposed(labels)
    (minor,) = (group for group in _groups(form) if last in group)
    for number, axis in enumerate(axes):
        at = labels.index((index, number))
        values = cut(values, at, axis.live[index])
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
    return place(cut(values, at, as_range(sources)), at, as_range(targets), size)


def _matrix(array: Labelled, rows: list[Label], columns: list[Label]) -> jax.Array:
    """Keeps the last axis last in memory: a product takes a transposed matrix at no cost."""
    if array.labels[-1] in rows:
        return _matrix(array, columns, rows).T
    return array.transposed(rows + columns).reshape(math.prod(map(array.size, rows)), -1)
