"""Where a program's lanes live.

Lanes come in rows. Normally each local device holds one row and never talks to the others. For a
run too large for a device there is a single row, which all devices share.
"""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cbs_jax.engine.lane import TrainState
from cbs_jax.hosts import is_sharded
from cbs_jax.problem.model import Partitioning, PyTree

AXIS = "devices"
# Smaller arrays are not worth splitting.
_LEAST_SPLIT = 4096
# Within a slice, a GPU joins a state's arrays up to this size, since each would take a kernel.
JOINED_SIZE = 16


class Rows:
    """A row of lanes on each of this process's `devices`."""

    batch_sharding: NamedSharding | None = None

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = list(devices)
        self.count = len(devices)
        self.mesh = Mesh(np.array(devices), AXIS)
        self.everywhere = NamedSharding(self.mesh, PartitionSpec())

    def each(self) -> list["Rows"]:
        """Each row as a place of its own."""
        return [self] if self.count == 1 else [Rows([device]) for device in self.devices]

    def sharding(self, row: jax.ShapeDtypeStruct) -> NamedSharding:
        """Of the array that joins such rows."""
        return NamedSharding(self.mesh, PartitionSpec(AXIS))

    def shardings(self, rows: PyTree) -> PyTree:
        """Of each array in a tree of such rows."""
        return jax.tree.map(self.sharding, rows)

    def spread(self, fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
        """`fun(data, lanes, how)`, run by each device on its own row."""
        if self.count == 1:
            return fun
        each = PartitionSpec(AXIS)
        specs = PartitionSpec(), each, each
        return jax.shard_map(fun, mesh=self.mesh, in_specs=specs, out_specs=each, check_vma=False)

    def put(self, host: PyTree, row: int) -> PyTree:
        """Takes over the arrays of `host`, which the program may overwrite."""
        return jax.device_put(host, self.devices[row])

    def get(self, array: jax.Array) -> np.ndarray:
        return np.array(array)

    def join(self, *rows: jax.Array) -> jax.Array:
        if self.count == 1:
            return rows[0]
        shape = (len(rows) * len(rows[0]), *rows[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self.sharding(rows[0]), list(rows))  # type: ignore[arg-type]

    def part(self, array: jax.Array, row: int) -> jax.Array:
        if self.count == 1:
            return array
        (shard,) = (s for s in array.addressable_shards if s.device == self.devices[row])
        data: jax.Array = shard.data
        return data


class SharedRow(Rows):
    """One row on all `devices`, of every host. They split each batch, and with `model` the state.

    XLA partitions the program, so BatchNorm and the statistics still see the whole batch.
    """

    def __init__(self, devices: Sequence[Any], *, model: bool) -> None:
        super().__init__(devices)
        self.count = 1
        self._model = model
        self.batch_sharding: NamedSharding | None = NamedSharding(self.mesh, PartitionSpec(AXIS))

    def sharding(self, row: jax.ShapeDtypeStruct) -> NamedSharding:
        axes = [axis for axis, size in enumerate(row.shape) if size % self.mesh.size == 0]
        if not (self._model and axes and row.size >= _LEAST_SPLIT):
            return self.everywhere
        longest = max(axes, key=lambda axis: row.shape[axis])
        return NamedSharding(self.mesh, PartitionSpec(*[None] * longest, AXIS))

    def put(self, host: PyTree, row: int) -> PyTree:
        def one(array: Any, sharding: NamedSharding) -> Any:
            if isinstance(array, jax.Array):
                return jax.device_put(array, sharding)
            return jax.make_array_from_callback(
                array.shape, sharding, lambda at: np.array(array[at])
            )

        return jax.tree.map(one, host, self.shardings(host))

    def get(self, array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable or array.is_fully_replicated:
            return np.array(array)
        return np.array(multihost_utils.process_allgather(array, tiled=True))


class MeshRow(SharedRow):
    """One row on a user's mesh, laid out as the model's weights are. No shard leaves its device."""

    def __init__(self, partitioning: Partitioning, params: PyTree, state: PyTree) -> None:
        """`params` and `state` are the model's shapes."""
        super().__init__(list(partitioning.mesh.devices.flat), model=False)
        self.mesh = partitioning.mesh
        self.everywhere = NamedSharding(partitioning.mesh, PartitionSpec())
        self.batch_sharding = NamedSharding(self.mesh, partitioning.batch_spec)
        self._state = jax.tree.map(self._of_lane, state, partitioning.state)
        self._by_shape = collections.defaultdict(list)
        for leaf, spec in zip(*map(jax.tree.leaves, (params, partitioning.params)), strict=True):
            self._by_shape[leaf.shape].append(self._of_lane(leaf, spec))

    def shardings(self, rows: PyTree) -> PyTree:
        def of(node: Any) -> Any:
            if isinstance(node, TrainState):
                others = self.shardings(tuple(node._replace(model_state=None)))
                return TrainState(*others)._replace(model_state=self._state)
            if not isinstance(node, list):
                return self.everywhere
            # A list holds one or more copies of the weights, each in their order.
            turns = {shape: itertools.cycle(x) for shape, x in self._by_shape.items()}
            return jax.tree.map(
                lambda x: next(turns[x.shape[1:]]) if x.shape[1:] in turns else self.everywhere,
                node,
            )

        return jax.tree.map(of, rows, is_leaf=lambda node: isinstance(node, TrainState | list))

    def get(self, array: jax.Array) -> Any:
        return array if is_sharded(array) else super().get(array)

    def _of_lane(self, leaf: Any, spec: PartitionSpec) -> NamedSharding:
        is_split = leaf.size > JOINED_SIZE and any(spec)
        return NamedSharding(self.mesh, PartitionSpec(None, *spec)) if is_split else self.everywhere


def put_everywhere(sharding: jax.NamedSharding, array: Any) -> jax.Array:
    """An array that every process has, on the devices of `sharding`."""
    host = np.asarray(array, jnp.result_type(array))
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
