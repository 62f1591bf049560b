"""The one form, `Model`, to which every kind of problem is reduced.

A library's module gets there by way of two functions, an `Init` and an `Apply`.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh, PartitionSpec

PyTree = Any
# A batch is split over axes with these names even if weights are too.
_DATA_AXES = {"data", "batch", "fsdp", "dp"}


class Partitioning(NamedTuple):
    """A mesh whose axes are all automatic, and a spec for each array of the weights and state."""

    mesh: Mesh
    params: PyTree
    state: PyTree

    @property
    def split_axes(self) -> set[str]:
        """The axes over which some array of the model is split."""
        specs = jax.tree.leaves((self.params, self.state))
        return {axis for spec in specs for axis in jax.tree.leaves(tuple(spec))}

    @property
    def batch_spec(self) -> PartitionSpec:
        taken = self.split_axes - _DATA_AXES
        return PartitionSpec(tuple(x for x in self.mesh.axis_names if x not in taken) or None)


class LossTerms(NamedTuple):
    """What a loss returns if it has an auxiliary term, such as a mixture of experts' balancing.

    Training lowers their sum, and evaluations score `main` alone. Under accumulation, `auxiliary`
    is that of each micro-batch by itself, averaged.

    Examples:
      >>> def loss(w, x):
      ...     return cbs.LossTerms(jnp.mean((x @ w - 1) ** 2), 0.01 * jnp.var(x @ w))
    """

    main: jax.Array
    auxiliary: jax.Array


def main_term(loss: jax.Array | LossTerms) -> jax.Array:
    return loss.main if isinstance(loss, LossTerms) else loss


class Model(NamedTuple):
    """A loss, or an accuracy, is a value an example or a single mean. A loss may be `LossTerms`."""

    # key -> params, state
    init: Callable[[jax.Array], tuple[PyTree, PyTree]]
    # params, state, batch, key, mask -> loss, state
    train: Callable[[PyTree, PyTree, PyTree, jax.Array, jax.Array | None], tuple[Any, PyTree]]
    # params, state, batch -> loss, accuracy
    evaluate: Callable[[PyTree, PyTree, PyTree], tuple[Any, jax.Array | None]]
    # Whether `train` gives a value an example that ignores the examples outside `mask`.
    paddable: bool
    # A batch can be cut at multiples of this without changing its gradient; 0 if nowhere.
    microbatch_multiple: int = 0
    # A built-in model's full description.
    name: str | None = None
    # key, example -> example
    augment: Callable[[jax.Array, PyTree], PyTree] | None = None
    partitioning: Partitioning | None = None


def same_structure(a: PyTree, b: PyTree) -> bool:
    return len({jax.tree.structure(a), jax.tree.structure(b)}) == 1


class Mode(enum.Enum):
    TRAIN = enum.auto()
    FRESH = enum.auto()  # No dropout; BatchNorm uses the batch's own statistics.
    RUNNING = enum.auto()  # No dropout; BatchNorm uses its running averages.


# key -> params, state
Init = Callable[[jax.Array], tuple[PyTree, PyTree]]


# params, state, inputs, key, mask, mode -> outputs, state
Apply = Callable[[PyTree, PyTree, PyTree, jax.Array, jax.Array | None, Mode], tuple[Any, PyTree]]


def mode_flags(names: Any, mode: Mode) -> dict[str, Any]:
    """The values, in `mode`, of those of `names` that commonly switch training on or off."""
    train = mode is Mode.TRAIN
    flags = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    return {name: value for name, value in flags.items() if name in names}
