"""Runs on the whole data set, so that a plain loop knows their batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import cbs_jax as cbs
from cbs_jax.optim.eval_params import get_eval_params
from tests.problems import regression_data

X, Y = regression_data(32)
START = {"w": jnp.zeros(5), "b": jnp.ones(())}
STEPS = 7


def loss(params, batch=(X, Y)):
    return jnp.mean((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2)


PROBLEM = cbs.Problem(init=lambda key: START, loss=loss, data=(X, Y))


def train(optimizer, steps=STEPS):
    def step(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    return jax.lax.scan(step, (START, optimizer.init(START)), length=steps)


def summing():
    def update(updates, total, params):
        return updates, optax.tree.add(total, optax.apply_updates(params, updates))

    return optax.GradientTransformation(optax.tree.zeros_like, update)


@pytest.mark.slow
def test_a_scan_checks_each_optimizer_at_the_weights_that_it_names():
    free = contrib.schedule_free_adamw(0.1)

    def averaged(total_steps):
        mean = cbs.with_eval_params(summing(), lambda x, _: optax.tree.scale(1 / total_steps, x))
        return optax.chain(optax.sgd(0.1), mean)

    optimizers = {
        "named": "optax:schedule_free_adamw(lr=0.1)",
        "chained": optax.chain(optax.identity(), free),
        "averaged": averaged,
        "plain": "sgd",
    }
    options = {"target": 0.0, "max_steps": STEPS, "timing": False, "statistics": False}
    runs = cbs.scan(PROBLEM, optimizers, batch_sizes=[32], **options).runs
    (params, state), _ = train(free)
    (last, _), path = train(optax.sgd(0.1))
    checked = contrib.schedule_free_eval_params(state, params)
    expected = checked, checked, jax.tree.map(lambda x: x.mean(0), path), last
    assert [run.final_loss for run in runs] == pytest.approx(
        [float(loss(x)) for x in expected], rel=1e-4
    )
    assert loss(checked) > 1.01 * loss(params)


@pytest.mark.slow
def test_a_single_run_returns_the_weights_that_it_checked():
    optimizer = optax.partition(
        {0: contrib.schedule_free_sgd(0.1), 1: optax.sgd(0.1)}, {"w": 0, "b": 1}
    )
    found = cbs.steps_to_target(
        PROBLEM, optimizer, 32, key=jax.random.key(0), target=0, max_steps=STEPS
    )
    (params, state), _ = train(optimizer)
    z = optax.tree.get(state, "z")["w"]
    expected = {"w": (params["w"] - 0.1 * z) / 0.9, "b": params["b"]}
    np.testing.assert_allclose(found.params["w"], expected["w"], rtol=1e-4)
    assert found.final_loss == pytest.approx(float(loss(expected)), rel=1e-4)


def test_sam_is_never_checked_uphill():
    optimizer = contrib.sam(optax.sgd(0.1), optax.sgd(0.05))
    (params, state), path = train(optimizer, 3)
    np.testing.assert_allclose(get_eval_params(state, params)["w"], path["w"][1])


@pytest.mark.parametrize(
    ("optimizer", "rule", "message"),
    [
        ("optax:schedule_free_sgd", "epoch-mean", "sees the loss at the training weights"),
        (cbs.with_eval_params(summing(), lambda x, _: x["w"]), "full", "with the shapes"),
        (
            optax.chain(
                contrib.schedule_free_sgd(), cbs.with_eval_params(summing(), lambda x, _: x)
            ),
            "full",
            "two parts of the optimizer",
        ),
    ],
)
def test_weights_that_cannot_be_checked_are_refused(optimizer, rule, message):
    with pytest.raises(cbs.InputError, match=message):
        cbs.scan(PROBLEM, optimizer, batch_sizes=[8], target=0.1, stopping_rule=rule)
