"""The compiled lane against plain Python loops."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.engine.lane import TRAINING, draws_of
from cbs_jax.engine.sampling import Cursor, Sampler
from cbs_jax.engine.timetable import GRID
from cbs_jax.models.resnet import ResNet
from tests.problems import images, regression, regression_data

KEY = jax.random.key(3)


def example_stream(n, epochs):
    salt = draws_of(KEY, TRAINING, 1).salt

    def epoch(number):
        return Sampler(n, "shuffle").indices(salt, Cursor(number, jnp.int32(0)), jnp.int32(n), n)

    return np.ravel(jax.vmap(epoch)(jnp.arange(epochs)))


def numpy_sgd(batch_size, rate, n=600, epochs=60):
    """Yields each step's number, mini-batch loss and new weights."""
    (x, y), stream = regression_data(n), example_stream(n, epochs)
    w = 0.1 * np.array(jax.random.normal(KEY, (5,)), float)
    for step in range(1, len(stream) // batch_size):
        batch = stream[(step - 1) * batch_size : step * batch_size]
        residual = x[batch] @ w - y[batch]
        w = w - rate * x[batch].T @ residual / batch_size
        yield step, np.mean(residual**2) / 2, w


def loss_on(data, w):
    return np.mean((data[0] @ w - data[1]) ** 2) / 2


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["full", "validation"])
def test_steps_are_the_first_passing_grid_point_under_jit_and_vmap(rule):
    held_out = regression_data(301, seed=1)
    problem, sizes = regression(600, eval_data=held_out), [1, 7, 32, 100]

    def run(b):
        return cbs.steps_to_target(
            problem, cbs.sgd(0.02), b, key=KEY, target=0.008, max_steps=900,
            max_batch_size=100, stopping_rule=rule,
        )  # fmt: skip

    found = jax.jit(jax.vmap(run))(jnp.array(sizes))
    data = problem.data if rule == "full" else held_out
    for lane, size in enumerate(sizes):
        passing = ((k, w) for k, _, w in numpy_sgd(size, 0.02) if loss_on(data, w) <= 0.008)
        steps, w = next((k, w) for k, w in passing if k in GRID)
        assert (found.steps[lane], found.sfo[lane]) == (steps, steps * size)
        assert found.final_loss[lane] == pytest.approx(loss_on(data, w), rel=1e-3)
        np.testing.assert_allclose(found.params[lane], w, rtol=1e-4)
    assert found.reached.all()


def test_epoch_mean_ends_on_the_first_epoch_whose_losses_average_below_the_target():
    found = cbs.steps_to_target(
        regression(600, opaque=True), cbs.sgd(0.02), 50, key=KEY, target=0.008, max_steps=900,
        stopping_rule="epoch-mean",
    )  # fmt: skip
    means = np.reshape([loss for _, loss, _ in numpy_sgd(50, 0.02)][:600], (-1, 12)).mean(1)
    epochs = np.argmax(means <= 0.008) + 1
    assert found.steps == 12 * epochs
    assert found.final_loss == pytest.approx(means[epochs - 1], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("norm", ["batch", "ghost", "group"])
def test_a_padded_vmapped_resnet_matches_a_python_loop(norm):
    model = ResNet(3, widths=(4, 8) if norm == "batch" else (8,), blocks=1, norm=norm, ghost_size=4)
    (x, y), sizes, optimizer = images(), [6, 11], optax.sgd(0.05, momentum=0.9)
    problem = cbs.Problem.from_flax(model, data=(x, y))
    found = jax.jit(
        jax.vmap(
            lambda b: cbs.steps_to_target(
                problem, optimizer, b, key=KEY, target=0.0, max_steps=5, max_batch_size=14
            )
        )
    )(jnp.array(sizes))

    variables, stream = jax.jit(model.init)(KEY, x[:1]), example_stream(len(y), 2)

    @jax.jit
    @jax.value_and_grad
    def loss(params, x, y):
        logits, _ = model.apply(variables | {"params": params}, x, True, mutable=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    for lane, size in enumerate(sizes):
        params = variables["params"]
        state = optimizer.init(params)
        for batch in stream[: 5 * size].reshape(5, size):
            updates, state = optimizer.update(loss(params, x[batch], y[batch])[1], state)
            params = optax.apply_updates(params, updates)
        for a, b in zip(jax.tree.leaves(found.params), jax.tree.leaves(params), strict=True):
            np.testing.assert_allclose(np.asarray(a)[lane], b, atol=1e-4)


def test_each_lane_ends_in_its_own_way():
    def run(rate, b, max_steps):
        return cbs.steps_to_target(
            regression(), cbs.sgd(rate), b, key=KEY, target=0.01, max_steps=max_steps,
            max_batch_size=8,
        )  # fmt: skip

    rates, sizes = jnp.array([0.1, 1e3, 0.1, 0.1]), jnp.array([8, 8, 8, 9])
    found = jax.jit(jax.vmap(run))(rates, sizes, jnp.array([500, 500, 3, 500]))
    assert found.reached.tolist() == [True, False, False, False]
    assert found.diverged.tolist() == [False, True, False, False]
    assert found.steps[2:].tolist() == [3, 0]
    assert found.steps[0] == run(0.1, 8, 500).steps


def test_works_in_double_precision_and_bfloat16():
    def run(dtype):
        x, y = (a.astype(dtype) for a in regression_data())
        problem = cbs.Problem(
            init=lambda key: jnp.zeros(5, dtype),
            loss=lambda w, batch: jnp.mean((batch[0] @ w - batch[1]) ** 2),
            data=(x, y),
        )
        return cbs.steps_to_target(problem, cbs.adam(0.1), 16, key=KEY, target=0.1, max_steps=500)

    with jax.enable_x64():
        double = run(np.float64)
    half = run(jnp.bfloat16)
    assert (double.reached, double.params.dtype) == (True, np.float64)
    assert (half.reached, half.params.dtype) == (True, jnp.bfloat16)


def test_a_traced_batch_size_needs_a_loss_that_can_be_padded():
    problem = cbs.Problem.from_flax(nn.Dense(3), data=(np.ones((9, 2)), np.zeros(9, int)))
    options = {"key": KEY, "target": 0.1, "max_steps": 5, "max_batch_size": 4}
    with pytest.raises(cbs.InputError, match="padded.*example_loss"):
        jax.jit(lambda b: cbs.steps_to_target(problem, cbs.sgd(0.1), b, **options))(2)


# An epoch's mean lags behind the full loss, but an epoch of one step can end between two checks.
@pytest.mark.parametrize(("size", "first"), [(10, "full"), (600, "epoch-mean")])
def test_both_records_each_rules_steps_and_ends_on_the_later(size, first):
    data, epoch, target = regression_data(600), 600 // size, 0.008
    path = [(loss, loss_on(data, w)) for _, loss, w in numpy_sgd(size, 0.01, epochs=600 // epoch)]
    batch_losses, full_losses = np.array(path[:540]).T
    means = batch_losses.reshape(-1, epoch).mean(1)
    expected = {
        "full": next(k for k in GRID if full_losses[k - 1] <= target),
        "epoch-mean": epoch * (np.argmax(means <= target) + 1),
    }
    assert expected[first] < max(expected.values())
    (run,) = cbs.scan(
        regression(600), cbs.sgd(0.01), batch_sizes=[size], seeds=[3], target=target,
        stopping_rule="both", max_steps=900, statistics=False, timing=False,
    ).runs  # fmt: skip
    assert (run.full_loss_steps, run.epoch_mean_steps) == tuple(expected.values())
    assert (run.status, run.steps) == ("reached", max(expected.values()))
    assert run.train_loss == pytest.approx(full_losses[run.steps - 1], rel=1e-3)
    assert run.curve["epoch_mean"][-1] == pytest.approx(means[run.steps // epoch - 1], rel=1e-3)
    waiting = (run.curve["steps"] > expected["full"]) & (run.curve["steps"] < run.steps)
    assert (np.isnan(run.curve["value"]) == waiting).all()
    assert waiting.any() == (first == "full")
