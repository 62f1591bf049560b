import functools

import jax.numpy as jnp
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.optim.inspection import gradients_per_update

PARAMS = {"a": jnp.ones(2), "b": jnp.ones(3)}
SGD = optax.sgd(0.1)
SKIP_LARGE = functools.partial(optax.skip_large_updates, max_squared_norm=1)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (SGD, 1),
        (optax.MultiSteps(SGD, 1), 1),
        (optax.MultiSteps(SGD, 8), 8),
        (optax.MultiSteps(SGD, 8, should_skip_update_fn=SKIP_LARGE), 8),
        (optax.chain(optax.clip(1), optax.apply_if_finite(optax.MultiSteps(SGD, 3), 1)), 3),
        (optax.chain(optax.MultiSteps(SGD, 4), optax.add_decayed_weights(0.1)), 4),
        (optax.chain(SGD, optax.apply_every(5)), 5),
        (optax.partition({"a": optax.MultiSteps(SGD, 4), "b": SGD}, {"a": "a", "b": "b"}), 1),
    ],
)
def test_the_gradients_behind_an_update_are_counted(optimizer, expected):
    assert gradients_per_update(optimizer, PARAMS, 100) == expected


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(SGD, lambda step: 1 + step // 10),
        optax.MultiSteps(optax.MultiSteps(SGD, 2), 2),
    ],
)
def test_a_number_that_is_not_fixed_is_refused(optimizer):
    with pytest.raises(cbs.InputError, match="no one batch size"):
        gradients_per_update(optimizer, PARAMS, 100)
