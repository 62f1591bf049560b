import jax
import jax.numpy as jnp
import numpy as np
import pytest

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
