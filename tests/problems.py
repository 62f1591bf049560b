"""Small problems that the tests share."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.core.run import plain


def regression_data(n=200, d=5, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d)).astype(np.float32)
    y = x @ np.linspace(1, 2, d) + noise * rng.normal(size=n)
    return x, y.astype(np.float32)


def squared_errors(params, batch):
    return (batch[0] @ params - batch[1]) ** 2 / 2


def regression(n=200, d=5, noise=0.1, opaque=False, **options):
    """Least squares: calm enough that rounding never changes a step count."""
    loss = {"example_loss": squared_errors}
    if opaque:
        loss = {"loss": lambda params, batch: jnp.mean(squared_errors(params, batch))}
    return cbs.Problem(
        init=lambda key: 0.1 * jax.random.normal(key, (d,)),
        data=regression_data(n, d, noise),
        **loss,
        **options,
    )


def images(n=48, size=8, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(classes, size=n)
    pixels = rng.integers(128, size=(n, size, size, 1)) + 40 * labels[:, None, None, None]
    return pixels.astype(np.uint8), labels


def run_record(batch_size, steps, status="reached", seed=0, optimizer="sgd", **columns):
    return cbs.Run(
        run_id=f"run-{batch_size}-{seed}",
        optimizer=optimizer,
        learning_rate=0.1,
        hyperparameters={},
        batch_size=batch_size,
        seed=seed,
        stopping_rule="full",
        status=status,
        steps=steps,
        sfo=steps * batch_size,
        max_steps=1000,
        **columns,
    )


def chaotic():
    """A run in which any change of rounding grows, with state, random keys and no end."""

    def loss(w, state, batch, key, train):
        jitter = 0.1 * jax.random.normal(key) * train
        value = jnp.mean(2 + jnp.sin(3 * batch[0] @ w + state + jitter)) + 0.01 * w @ w
        return value, 0.9 * state + 0.1 * value

    return cbs.Problem.with_state(
        init=lambda key: (jax.random.normal(key, (5,)), 0.0), loss=loss, data=regression_data()
    )


def fingerprint(result):
    """Everything about a scan's runs but their timings."""
    return [json.dumps(plain(vars(run) | {"seconds": None})) for run in result.runs]


def assert_same(found, expected):
    def numbers(result):
        runs = [vars(x) | {"statistics": x.statistics and vars(x.statistics)} for x in result.runs]
        leaves = jax.tree.leaves_with_path(plain(runs))
        return {jax.tree_util.keystr(path): x for path, x in leaves if not isinstance(x, str)}

    assert [run.status for run in found.runs] == [run.status for run in expected.runs]
    assert numbers(found) == pytest.approx(numbers(expected), rel=2e-3, abs=2e-5)
