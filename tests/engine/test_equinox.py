"""Equinox modules as problems."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import cbs_jax as cbs
from tests.problems import regression_data

X, Y = regression_data(32)
LABELS = (Y > 0).astype(int)


def network(key, dropout=0.0):
    layers = eqx.nn.MLP(5, 2, 8, 1, key=key), eqx.nn.Dropout(dropout)
    return eqx.nn.Sequential(layers)


@pytest.mark.slow
def test_full_batches_are_a_plain_equinox_loops():
    def loss(model):
        logits = jax.vmap(model)(X)
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()

    problem = cbs.Problem.from_equinox(network, data=(X, LABELS))
    options = {"batch_sizes": [32], "target": 0, "max_steps": 5, "timing": False}
    (run,) = cbs.scan(problem, optax.sgd(0.5), **options).runs
    model, gradient = network(jax.random.key(0)), eqx.filter_jit(eqx.filter_grad(loss))
    for _ in range(5):
        model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.5 * g, gradient(model)))
    assert run.final_loss == pytest.approx(float(loss(model)), rel=1e-5)


@pytest.mark.slow
def test_dropout_is_on_in_training_off_in_checks_and_unmoved_by_padding():
    def final(dropout, rate, width):
        problem = cbs.Problem.from_equinox(lambda key: network(key, dropout), data=(X, LABELS))
        options = {"key": jax.random.key(0), "target": 0, "max_steps": 3, "max_batch_size": width}
        return float(
            cbs.steps_to_target(problem, optax.sgd(rate), jnp.int32(8), **options).final_loss
        )

    assert final(0.5, 0.0, 8) == pytest.approx(final(0.0, 0.0, 8))
    assert final(0.5, 0.5, 8) == pytest.approx(final(0.5, 0.5, 16)) != final(0.0, 0.5, 8)


def test_a_finished_module_or_one_with_state_is_refused():
    with pytest.raises(cbs.InputError, match="function key"):
        cbs.Problem.from_equinox(network(jax.random.key(0)), data=(X, LABELS))
    with pytest.raises(cbs.InputError, match="with_state"):
        cbs.Problem.from_equinox(
            lambda key: eqx.nn.BatchNorm(5, "b", mode="batch"), data=(X, LABELS)
        )
