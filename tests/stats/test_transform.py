import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs

SHAPES = {"b": (3,), "w": (4, 3)}


def tree(flat, dtype=jnp.float32):
    return {
        "b": jnp.asarray(flat[..., :3], dtype),
        "w": jnp.asarray(flat[..., 3:], dtype).reshape(*flat.shape[:-1], 4, 3),
    }


def flat(parts):
    return np.concatenate(
        [parts["b"], np.reshape(parts["w"], (*parts["w"].shape[:-2], -1))], -1
    ).astype(float)


def train(optimizer, grads, dtype=jnp.float32):
    """The final parameters and state, and all the updates, from weights of 1."""

    def step(carry, g):
        updates, state = optimizer.update(g, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), updates

    params = tree(np.ones(15), dtype)
    (params, state), updates = jax.lax.scan(
        step, (params, optimizer.init(params)), tree(grads, dtype)
    )
    return params, state, flat(updates)


def gradients(steps=40, seed=0):
    grads = np.random.default_rng(seed).normal(0.3, 1, size=(steps, 15))
    grads[:, 4] = 0
    return grads


@pytest.mark.parametrize("name", ["adam", "amsgrad"])
def test_every_step_statistic_matches_numpy(name):
    g, theta = gradients(), np.linspace(-1, 1, 15)
    optimizer = cbs.track_statistics(inner=getattr(cbs, name)(0.1, b1=0.8, b2=0.9))
    params, state, u = train(optimizer, g)
    found = cbs.get_statistics(state, params, reference=tree(theta))

    k = np.arange(1, 41)[:, None]
    m, v = ((1 - b) * np.tril(b ** (k - k.T)) @ x for b, x in ((0.8, g), (0.9, g**2)))
    falls = np.diff(v / (1 - 0.9**k), axis=0, prepend=0) < 0
    v = v if name == "adam" else np.maximum.accumulate(v)
    path, norm = 1 + np.cumsum([0 * u[0], *u], 0), lambda x: np.linalg.norm(x, axis=-1)
    expected = {
        "grad_norm": norm(g[-1]),
        "max_grad_norm": norm(g).max(),
        "M": (g**2).max(),
        "m_norm": norm(m[-1]),
        "max_m_norm": norm(m).max(),
        "max_update_norm": norm(u).max(),
        "v_star": 0,
        "v_star_positive": v[v > 0].min(),
        "v_max": v.max(),
        "breach_share": falls.mean() if name == "adam" else 0,
        "distance": norm(path[-1] - 1),
        "path_length": norm(u).sum(),
        "initial_distance": norm(1 - theta),
        "D": ((path - theta) ** 2).max(),
        "learning_rate": 0.1,
        "b1": 0.8,
        "b2": 0.9,
    }
    assert {key: getattr(found, key) for key in expected} == pytest.approx(expected, rel=1e-4)
    assert norm(path - theta).max() <= found.Dist * (1 + 1e-6) < 1.5 * norm(path - theta).max()
    assert found.layers["b"]["grad_norm"] == pytest.approx(norm(g[-1, :3]), rel=1e-5)
    np.testing.assert_allclose(found.history["grad_norm"][:10], norm(g[:10]), rtol=1e-5)
    assert (found.steps, found.d, found.rule, found.history["steps"][-1]) == (40, 15, name, 40)


@pytest.mark.parametrize("make", [cbs.sgd, cbs.momentum, cbs.adam, cbs.amsgrad])
def test_the_tight_estimate_is_the_sum_over_training_gradients(make):
    g, theta = gradients(), np.linspace(-1, 1, 15)
    params, state, u = train(cbs.track_statistics(inner=make(0.1)), g)
    found = cbs.theory.assess(cbs.get_statistics(state, params, reference=tree(theta)))
    expected = np.sum(g * (1 + np.cumsum(u, 0) - u - theta)) / len(g)
    assert found.tight_estimate == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "inner",
    [cbs.adam(0.1), optax.adamw(0.1), optax.adafactor(0.1), optax.MultiSteps(cbs.momentum(0.1), 4)],
)
def test_updates_are_the_same_bit_for_bit(inner, dtype):
    *_, expected = train(inner, gradients(), dtype)
    for tracked in cbs.track_statistics(inner=inner), optax.chain(cbs.track_statistics(), inner):
        np.testing.assert_array_equal(train(tracked, gradients(), dtype)[2], expected)


def test_one_gradient_a_step_leaves_the_noise_unknown_and_says_so():
    params, state, _ = train(optax.chain(cbs.track_statistics(), cbs.adam(0.1)), gradients())
    found = cbs.get_statistics(state, params)
    assert found.sigma2 is found.noise_scale is found.update_norm is found.v_star is None
    assert "one mean gradient" in found.notes[0]
    assert found.Dist > 0


def test_multi_steps_gives_the_noise_and_counts_whole_steps():
    # Micro-batches of 5 examples, each coordinate with mean 0.3 and variance 1; one is dead.
    g = gradients(steps=8000)
    optimizer = cbs.track_statistics(inner=optax.MultiSteps(cbs.adam(0.1), 4), batch_size=5)
    found = cbs.get_statistics(train(optimizer, g)[1])
    assert (found.steps, found.batch_size, found.rule) == (2000, 20, "adam")
    assert found.M == pytest.approx((g.reshape(-1, 4, 15).mean(1) ** 2).max(), rel=1e-5)
    assert abs(found.sigma2 - 5 * 14) < 3 * found.sigma2_error < 2
    assert abs(found.full_grad_norm2 - 14 * 0.09) < 3 * found.full_grad_norm2_error < 0.2
    assert found.noise_scale == pytest.approx(5 / 0.09, rel=0.1)
    assert found.preconditioned_noise_scale == pytest.approx(5 / 0.09, rel=0.1)
    assert found.layers["b"]["sigma2"] == pytest.approx(5 * 3, rel=0.05)


def test_steps_with_nan_or_inf_are_skipped_and_counted():
    g = gradients()
    spoilt = np.insert(g, [5, 20], [[np.nan] * 15, [np.inf] + [0] * 14], axis=0)
    optimizer = cbs.track_statistics(inner=optax.apply_if_finite(cbs.adam(0.1), 5))
    state = train(optimizer, spoilt)[1]
    found, clean = cbs.get_statistics(state), cbs.get_statistics(train(optimizer, g)[1])
    assert (found.steps, found.skipped) == (40, 2)
    assert (found.M, found.path_length, found.v_max) == (clean.M, clean.path_length, clean.v_max)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


def test_bfloat16_is_summed_in_float32_and_the_state_does_not_grow():
    optimizer = cbs.track_statistics(inner=optax.scale(2**-10))
    _, state, _ = train(optimizer, np.ones((3000, 15)), jnp.bfloat16)
    assert cbs.get_statistics(state).path_length == pytest.approx(3000 * 15**0.5 / 1024, rel=1e-5)
    fresh = optimizer.init(tree(np.ones(15), jnp.bfloat16))
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, fresh)


def test_works_under_vmap_donation_masks_and_serialisation():
    optimizer = cbs.track_statistics(inner=cbs.adam(0.1))
    step = jax.jit(jax.vmap(lambda p, s: optimizer.update(2 * p, s, p)[1]), donate_argnums=(1,))
    params = jnp.array([[3.0, 4.0], [0.0, 1.0]])
    states = step(params, jax.vmap(optimizer.init)(params))
    with pytest.raises(cbs.InputError, match="index one"):
        cbs.get_statistics(states)
    first = jax.tree.map(lambda x: x[0], states)
    restored = flax.serialization.from_bytes(first, flax.serialization.to_bytes(first))
    assert cbs.get_statistics(restored).grad_norm == 10
    masked = optax.masked(optimizer, {"b": False, "w": False})
    assert cbs.get_statistics(train(masked, gradients())[1]).steps == 0


def test_a_state_without_statistics_is_named():
    with pytest.raises(cbs.InputError, match="put track_statistics"):
        cbs.get_statistics(optax.adam(0.1).init(jnp.ones(2)))
