"""Finds the parts of an optimizer's state, and the parameters that each part is about."""

from collections.abc import Sequence
from typing import Any

import jax
import optax

from cbs_jax.optim.rules import PyTree


def find_nodes(state: optax.OptState, kind: Any) -> list[Any]:
    """The outermost nodes of `state` that are instances of `kind`."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def has_schedule(state: optax.OptState) -> bool:
    """Whether `state` has the count of a schedule, as optax keeps it."""
    return any(map(_is_counter, jax.tree.leaves(state, is_leaf=_is_counter)))


def with_schedules_moved(state: optax.OptState, steps: Any) -> optax.OptState:
    """`state`, with its schedules so many steps further on. Other counts stay, such as Adam's."""

    def moved(node: Any) -> Any:
        if not _is_counter(node):
            return node
        return node._replace(count=(node.count + steps).astype(node.count.dtype))

    return jax.tree.map(moved, state, is_leaf=_is_counter)


def _is_counter(node: Any) -> bool:
    has_only_a_count = getattr(node, "_fields", ()) == ("count",)
    return has_only_a_count or isinstance(node, optax.InjectHyperparamsState)


def restrict(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` without the parts that `like` leaves out, by an optax mask or an Equinox filter."""

    def is_left_out(node: Any) -> bool:
        return node is None or isinstance(node, optax.MaskedNode)

    return jax.tree.map(lambda a, b: a if is_left_out(a) else b, like, tree, is_leaf=is_left_out)


def positions_in(tree: PyTree, part: PyTree) -> list[int]:
    """For each leaf of `part`, which is `tree` with some leaves left out, its index in `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    indices = list(range(len(leaves)))
    # NNX wraps the arrays of some trees and not of others, so a whole tree is matched by count.
    if len(jax.tree.leaves(part)) == len(indices):
        return indices
    return jax.tree.leaves(restrict(jax.tree.unflatten(structure, indices), part))


def select(chosen: Sequence[jax.Array], trees: Sequence[Any]) -> Any:
    """The one of `trees` whose flag is set, without a branch."""
    result = trees[0]
    for flag, tree in zip(chosen[1:], trees[1:], strict=True):
        result = optax.tree.where(flag, tree, result)
    return result
