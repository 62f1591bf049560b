import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import cbs_jax as cbs
from tests.problems import regression_data

X, Y = regression_data(32)
W = jnp.zeros(5)


def loss(w, x, y):
    return jnp.mean((x @ w - y) ** 2) / 2


def check(result, parts):
    """`parts` lists the examples in each part."""
    value, grads = result
    each = np.array([-(X[part].T @ Y[part]) / len(part) for part in parts])
    np.testing.assert_allclose(value, np.mean(Y**2) / 2, rtol=1e-5)
    np.testing.assert_allclose(grads, each.mean(0), rtol=1e-5)
    np.testing.assert_allclose(result.noise.variance[0], each.var(0, ddof=1), rtol=1e-4)
    assert (result.noise.parts, result.noise.examples) == np.shape(parts)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_splits_a_batch_under_a_sharded_jit(axis_type):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    x, y = jax.device_put((X, Y), NamedSharding(mesh, PartitionSpec("data")))
    with jax.set_mesh(mesh):
        result = jax.jit(cbs.value_and_grad(loss, splits=4))(np.zeros(5), x, y)
    check(result, np.arange(32).reshape(8, 4).T)


@pytest.mark.parametrize("check_vma", [True, False])
def test_across_the_devices_of_shard_map(check_vma):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    whole, split = PartitionSpec(), PartitionSpec("data")
    fun = cbs.value_and_grad(loss, axis_name="data")
    parallel = jax.shard_map(
        fun, mesh=mesh, in_specs=(whole, split, split), out_specs=whole, check_vma=check_vma
    )
    check(jax.jit(parallel)(W, X, Y), np.arange(32).reshape(mesh.size, -1))


def test_across_a_vmapped_axis():
    fun = jax.vmap(cbs.value_and_grad(loss, axis_name="data"), (None, 0, 0), None, axis_name="data")
    check(fun(W, X.reshape(4, 8, 5), Y.reshape(4, 8)), np.arange(32).reshape(4, 8))


def test_aux_and_other_arguments_come_through_as_in_jax():
    def with_aux(scale, w, x, *, y):
        return scale * jnp.mean((x @ w - y) ** 2), {"rows": x, "mean": x.mean(0)}

    arguments = 3.0, W, X[:10]
    found = cbs.value_and_grad(with_aux, 1, True, batch_argnums=2)(*arguments, y=1.0)
    expected = jax.value_and_grad(with_aux, 1, True)(*arguments, y=1.0)
    for a, b in zip(jax.tree.leaves(tuple(found)), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


@pytest.mark.parametrize(("y", "message"), [(Y, "does not divide"), (1.0, "by keyword")])
def test_a_batch_that_cannot_be_split_is_named(y, message):
    with pytest.raises(cbs.InputError, match=message):
        cbs.value_and_grad(loss, splits=3)(W, X, y)
