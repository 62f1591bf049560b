"""The noise in a user's own loop, against a quadratic whose σ² and ‖∇f‖² are known."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs

# Each weight adds 1 to σ², and its square to ‖∇f‖².
PARAMS = {"head": jnp.ones(4), "body": jnp.ones(40)}
BODY = {"head": False, "body": True}
TINY = 1e-6


def loss(params, x):
    return jnp.mean(jnp.sum((jnp.concatenate([params["head"], params["body"]]) - x) ** 2, 1)) / 2


def tracked(inner=None, **options):
    return cbs.track_statistics(inner=inner or cbs.adam(TINY), **options)


def run(optimizer, scale=1.0, steps=300, log=lambda state: None):
    def step(carry, x):
        params, state = carry
        result = cbs.value_and_grad(lambda *args: scale * loss(*args), splits=4)(params, x)
        grads = optax.tree.scale(1 / scale, result[1])
        updates, state = optimizer.update(grads, state, params, noise=result.noise)
        return (optax.apply_updates(params, updates), state), log(state)

    batches = np.random.default_rng(0).normal(size=(steps, 16, 44))
    (params, state), logged = jax.lax.scan(step, (PARAMS, optimizer.init(PARAMS)), batches)
    return cbs.get_statistics(state, params), logged


def frozen(optimizer):
    return optax.selective_transform(optimizer, freeze_mask=BODY)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "scale", "sigma2", "noted"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), tracked()), 1, 44, True),
        (tracked(), 1024, 44, False),
        (tracked(), 3, 9 * 44, True),
        (optax.apply_if_finite(tracked(), 3), 1, 44, False),
    ],
    ids=["clipped", "loss scale", "odd scale", "apply_if_finite"],
)
def test_a_change_to_the_gradients_leaves_the_noise_scale_right(optimizer, scale, sigma2, noted):
    found, _ = run(optimizer, scale)
    assert (found.sigma2, found.full_grad_norm2) == pytest.approx((sigma2, sigma2), rel=0.05)
    assert found.noise_scale == pytest.approx(1, rel=0.05)
    assert ["were changed" in note for note in found.notes] == [True] * noted


@pytest.mark.parametrize(
    "optimizer",
    [
        tracked(frozen(optax.adam(optax.linear_schedule(0, TINY, 10, transition_begin=20)))),
        frozen(tracked()),
        optax.chain(optax.freeze(BODY), tracked()),
    ],
    ids=["around, after a warm-up", "inside", "after"],
)
def test_frozen_parameters_are_left_out_and_v_is_found(optimizer):
    found, _ = run(optimizer)
    assert (found.sigma2, found.full_grad_norm2) == pytest.approx((4, 4), rel=0.05)
    assert found.max_sigma2 < 6
    assert found.preconditioned_noise_scale == pytest.approx(1, rel=0.15)
    # The batch's gradient has a mean square of 1 + 1/16.
    assert found.v_max == pytest.approx((1 - 0.999**300) * 17 / 16, rel=0.1)


@pytest.mark.slow
def test_v_is_gathered_from_the_parts_of_a_partition():
    def split(body):
        return tracked(optax.partition({False: optax.adam(TINY), True: body}, BODY))

    (whole, _), (both, _), (one, _) = (
        run(x, steps=30) for x in (tracked(), split(cbs.adam(TINY)), split(optax.sgd(TINY)))
    )
    assert (both.v_star, both.v_max) == pytest.approx((whole.v_star, whole.v_max), rel=1e-4)
    assert one.v_max == pytest.approx(whole.layers["head"]["v_max"], rel=1e-4)
    assert one.v_star > 0
    assert one.layers["body"]["v_max"] is one.preconditioned_noise_scale is None


def test_multi_steps_is_followed_inside_a_wrapper_and_named_if_outside():
    inner = optax.apply_if_finite(optax.MultiSteps(optax.adam(TINY), 2), 3)
    found, _ = run(tracked(inner, batch_size=16), steps=40)
    assert (found.steps, found.batch_size, found.v_max > 0) == (20, 32, True)
    found, _ = run(optax.MultiSteps(tracked(), 2), steps=40)
    assert found.batch_size is None
    assert "micro-batch" in found.notes[-1]


def test_the_running_noise_scale_follows_the_truth_and_then_bounds_it():
    # Whatever the gradients, the weights shrink by 1% a step, and so the scale is 0.99^(-2k).
    shrink = optax.stateless(lambda _, params: optax.tree.scale(-0.01, params))
    found, now = run(tracked(shrink, noise_window=20), steps=600, log=cbs.get_noise_scale)
    truth = 1 / np.convolve(0.99 ** (2 * np.arange(600)), np.ones(20) / 20)[:600]
    value, error, bound, truth = (np.asarray(x)[20:] for x in (*now, truth))
    assert 0.85 < np.mean(np.abs(value - truth)[:150] < 2 * error[:150])
    assert np.median(error[:150] / truth[:150]) < 0.1
    assert np.isnan(value[-200:]).mean() > 0.8
    assert np.mean(bound < truth) > 0.9
    assert np.median(bound[-200:]) > 50
    assert any("only noise_scale_lower_bound" in note for note in found.notes)
    assert np.isfinite(found.noise_history["noise_scale_lower_bound"]).all()
    with pytest.raises(cbs.InputError, match="noise_window"):
        cbs.get_noise_scale(tracked().init(PARAMS))


@pytest.mark.slow
def test_an_equinox_model_can_stand_as_params():
    model = eqx.nn.MLP(3, 1, 4, 1, key=jax.random.key(0))
    grads = eqx.filter_grad(lambda model: model(jnp.ones(3)).sum())(model)
    optimizer = tracked(cbs.sgd(0.1))
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    updates, state = eqx.filter_jit(optimizer.update)(grads, state, model)
    found = cbs.get_statistics(state, eqx.apply_updates(model, updates))
    assert found.initial_distance == pytest.approx(0.1 * float(optax.tree.norm(grads)), rel=1e-4)


def test_complex_parameters_are_tracked_as_pairs_or_refused():
    z = jnp.array([3 + 4j])
    with pytest.raises(cbs.InputError, match="split_real_and_imaginary"):
        tracked().init(z)
    optimizer = optax.contrib.split_real_and_imaginary(tracked())
    assert cbs.get_statistics(jax.jit(optimizer.update)(z, optimizer.init(z), z)[1]).grad_norm == 5
