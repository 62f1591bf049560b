import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs

RAMP = cbs.Ramp({0: 2, 6: (4, 0.5), 14: (8, 2.0)})


def test_each_update_is_the_optimizers_on_the_mean_of_a_batch():
    grads = np.random.default_rng(0).normal(size=(15, 3)).astype(np.float32)
    inner = optax.adam(optax.linear_schedule(0.1, 0.01, 7))
    optimizer, expected = cbs.follow_ramp(inner, RAMP, microbatch_size=2), np.zeros_like(grads)
    state, start = inner.init(grads[0]), 0
    for count, factor in [(1, 1)] * 3 + [(2, 0.5)] * 2 + [(4, 2)] * 2:
        updates, state = inner.update(grads[start : start + count].mean(0), state)
        expected[(start := start + count) - 1] = factor * updates
    step = lambda state, g: optimizer.update(g, state)[::-1]  # noqa: E731
    _, found = jax.lax.scan(step, optimizer.init(grads[0]), grads)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


WRAPPERS = {
    "plain": lambda make: make(0.1),
    "chain": lambda make: optax.chain(optax.clip(5.0), make(0.1)),
    "inject": lambda make: optax.inject_hyperparams(make)(0.1),
    "partition": lambda make: optax.partition({0: make(0.1), 1: make(0.05)}, {"a": 0, "b": 1}),
    "tracked": lambda make: cbs.track_statistics(inner=make(0.1), batch_size=2),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_converges_with_donated_buffers_and_one_trace(wrapper, dtype):
    def make(learning_rate):
        return cbs.follow_ramp(cbs.momentum(learning_rate, b1=0.5), RAMP, microbatch_size=2)

    optimizer, traces = WRAPPERS[wrapper](make), []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state):
        traces.append(None)
        updates, state = optimizer.update(params, state, params, value=1.0)
        assert updates["a"].dtype == dtype
        return optax.apply_updates(params, updates), state

    params = {"a": jnp.ones(3, dtype), "b": jnp.full((), -2.0, dtype)}
    state = optimizer.init(params)
    for _ in range(400):
        params, state = step(params, state)
    assert len(traces) == 1
    assert optax.tree.norm(params) < 0.01


def test_statistics_around_it_count_whole_batches_and_measure_the_noise():
    ramp = cbs.Ramp({0: 8, 4000: 32})
    inner = cbs.follow_ramp(optax.sgd(0.0), ramp, microbatch_size=4)
    optimizer = cbs.track_statistics(inner=inner, batch_size=4)
    grads = 1 + 3 * jax.random.normal(jax.random.key(0), (3000, 4, 5)).mean(1)
    step = lambda state, g: optimizer.update(g, state, jnp.ones(5))[::-1]  # noqa: E731
    found = cbs.get_statistics(jax.lax.scan(step, optimizer.init(jnp.ones(5)), grads)[0])
    assert (found.steps, found.batch_size) == (ramp.steps_within(12_000), None)
    assert (found.sigma2, found.full_grad_norm2) == pytest.approx((45, 5), rel=0.08)


@pytest.mark.parametrize(
    ("optimizer", "ramp", "size", "words"),
    [
        (optax.sgd(0.1), RAMP, 4, "2 is no multiple of 4"),
        (optax.sgd(0.1), RAMP, 0, "whole number"),
        (optax.sgd(0.1), {0: 2}, 2, "and then a cbs_jax.Ramp"),
        (optax.MultiSteps(optax.sgd(0.1), 2), RAMP, 2, "without accumulation"),
        (optax.contrib.schedule_free_sgd(0.1), RAMP, 2, "without factors"),
    ],
)
def test_what_would_not_follow_the_ramp_is_refused(optimizer, ramp, size, words):
    with pytest.raises(cbs.InputError, match=words):
        cbs.follow_ramp(optimizer, ramp, microbatch_size=size).init(jnp.ones(2))
