"""Finds the mesh that a model needs, and how the model splits its weights over it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from cbs_jax.errors import InputError, blaming
from cbs_jax.problem.model import Model, Partitioning, PyTree
from cbs_jax.problem.problem import Problem, model_of, with_model
from cbs_jax.problem.sources import batch_shapes
from cbs_jax.stats.jaxprs import equations

_PLACING = {"sharding_constraint", "reshard", "shard_map", "mesh_cast", "device_put"}


def on_mesh(problem: Problem, asked: Any, batch_size: int) -> Problem:
    """`problem` with the `partitioning` of its model, if it has a mesh. Trace it under that mesh.

    That is the one `asked` for, or else the current one if the model uses it, or else its own.
    """
    model = model_of(problem)
    batch = batch_shapes(problem.data, batch_size)
    if not isinstance(asked, Mesh | None):
        raise InputError(f"mesh must be a jax.sharding.Mesh, not a {type(asked).__name__}")
    current = jax.sharding.get_mesh()
    if asked is None and (model.name or (current.empty and jax.device_count() == 1)):
        return problem
    mesh = asked or (_own_mesh(model, batch) if current.empty else current)
    if mesh is None:
        return problem
    automatic = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    try:
        with jax.set_mesh(automatic):
            placings = _placings(model, batch)
            explicit = False
    except InputError:
        if not mesh.explicit_axes:
            raise
        explicit = True
        with jax.set_mesh(mesh):
            placings = _placings(model, batch)
    if asked is None and not placings:
        return problem
    if {x.process_index for x in mesh.devices.flat} != set(range(jax.process_count())):
        raise InputError("the mesh must have devices of every process")
    model = _with_explicit_axes(model, mesh) if explicit else model
    with jax.set_mesh(automatic):
        return with_model(problem, _partitioned(model, automatic))


def mesh_of(problem: Problem) -> Mesh | None:
    """The mesh that `on_mesh` has given a problem."""
    partitioning = model_of(problem).partitioning
    return partitioning.mesh if partitioning else None


def _placings(model: Model, batch: PyTree) -> list[Any]:
    """The equations of a training pass that place arrays on devices."""
    with blaming("init"):
        jax.eval_shape(lambda: model.init(jax.random.key(0)))

    def forward(batch: PyTree) -> Any:
        return model.train(*model.init(jax.random.key(0)), batch, jax.random.key(0), None)

    with blaming("the loss"):
        traced = jax.make_jaxpr(forward)(batch)
    return [
        eqn
        for eqn in equations(traced)
        if (eqn.primitive.name in _PLACING and list(_meshes(eqn))) or eqn.params.get("out_sharding")
    ]


def _meshes(eqn: Any) -> Iterator[Mesh | AbstractMesh]:
    for value in jax.tree.leaves(list(eqn.params.values())):
        mesh = value.mesh if isinstance(value, NamedSharding) else value
        if isinstance(mesh, Mesh | AbstractMesh):
            yield mesh


def _own_mesh(model: Model, batch: PyTree) -> Mesh | None:
    """The mesh of several devices that the model names itself, if it does."""
    named = {mesh for eqn in _placings(model, batch) for mesh in _meshes(eqn) if mesh.size > 1}
    concrete = [mesh for mesh in named if isinstance(mesh, Mesh)]
    if named and len(concrete) != 1:
        raise InputError("the model places arrays on a mesh, but it is not clear which; give mesh=")
    return concrete[0] if concrete else None


def _with_explicit_axes(model: Model, mesh: Mesh) -> Model:
    """A model that was written for the explicit axes of `mesh`, to be called on automatic ones."""
    with jax.set_mesh(mesh):
        variables = jax.eval_shape(lambda: model.init(jax.random.key(0)))
    params, state = jax.tree.map(lambda x: x.sharding.spec, variables)

    def wrap(fun: Callable[..., Any], *specs: PyTree) -> Any:
        return jax.sharding.explicit_axes(fun, axes=mesh.explicit_axes, in_sharding=specs)

    whole = PartitionSpec()
    return model._replace(
        init=wrap(model.init, whole),
        train=wrap(model.train, params, state, whole, whole, whole),
        evaluate=wrap(model.evaluate, params, state, whole),
    )


def _partitioned(model: Model, mesh: Mesh) -> Model:
    """The model, held to the layout that the compiler gives its initial weights and state."""
    compiled = jax.jit(lambda: model.init(jax.random.key(0))).lower().compile()
    specs = jax.tree.map(
        lambda x: PartitionSpec() if x.is_fully_replicated else x.spec, compiled.output_shardings
    )
    partitioning = Partitioning(mesh, *specs)

    def train(params: PyTree, *others: Any) -> Any:
        # The gradient gets this layout too.
        return model.train(jax.lax.with_sharding_constraint(params, partitioning.params), *others)

    return model._replace(
        train=train if partitioning.split_axes else model.train, partitioning=partitioning
    )


def within_mesh(problem: Problem) -> contextlib.AbstractContextManager[Any]:
    """Makes a problem's mesh JAX's current one, if it has any."""
    mesh = mesh_of(problem)
    return jax.set_mesh(mesh) if mesh else contextlib.nullcontext()
