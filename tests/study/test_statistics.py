"""A scan's statistics against closed forms, and the theorem against measurement."""

import collections
import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from tests.problems import chaotic

# f(θ) = mean ½‖θ − z‖² over centred z: ∇f = θ, the optimum is 0, and σ² is the variance of z.
Z = np.random.default_rng(0).normal(size=(500, 20)).astype(np.float32)
Z -= Z.mean(0)
SIGMA2, G = float(Z.var(0).sum()), 20**0.5
QUADRATIC = cbs.Problem(
    init=lambda key: jnp.ones(20), example_loss=lambda w, z: ((w - z) ** 2).sum(1) / 2, data=Z
)
RULES = "sgd", "momentum", "adam-monotone", "amsgrad"
OPTIONS = {"target": -1.0, "sampling": "independent", "timing": False}


@functools.cache
def quadratic(steps):
    return cbs.scan(
        QUADRATIC, RULES, learning_rates=0.02, batch_sizes=[2, 16], seeds=24, max_steps=steps,
        reference=np.zeros(20), **OPTIONS,
    )  # fmt: skip


def exact_vi(steps, batch_size, rate=0.02):
    """The mean of E‖θ_k‖² under SGD, which is also that of ‖∇f‖²."""
    decay = (1 - rate) ** (2 * np.arange(steps))
    return np.mean(decay * G**2 + (1 - decay) * rate * SIGMA2 / batch_size / (2 - rate))


@pytest.mark.slow
def test_estimates_agree_with_the_truth_within_their_errors():
    found = [run.statistics for run in quadratic(400).runs]
    scores = np.array([(s.sigma2 - SIGMA2) / s.sigma2_error for s in found])
    assert np.mean([s.sigma2 for s in found]) == pytest.approx(SIGMA2, rel=0.03)
    assert np.mean(np.abs(scores) < 2) > 0.85
    assert scores.std() > 0.6
    assert np.mean([abs(s.G - G) < 2 * s.G_error for s in found]) > 0.9
    assert np.median([s.G_error for s in found if s.batch_size == 16]) < 0.2 * G
    for size in 2, 16:
        sgd = [s for s in found if (s.rule, s.batch_size) == ("sgd", size)]
        for name in "vi", "full_grad_norm2":
            assert np.mean([getattr(s, name) for s in sgd]) == pytest.approx(
                exact_vi(400, size), rel=0.1
            )
        assert (
            np.mean(
                [
                    abs(s.full_grad_norm2 - exact_vi(400, size)) < 2 * s.full_grad_norm2_error
                    for s in sgd
                ]
            )
            > 0.85
        )


@pytest.mark.slow
@pytest.mark.parametrize("steps", [30, 400])
def test_the_bound_holds_at_a_fixed_point_on_average(steps):
    result, cells = quadratic(steps), collections.defaultdict(list)
    for run, found in zip(result.runs, result.theory(), strict=True):
        cells[run.optimizer, run.batch_size].append((found.vi, found.bound, found.tight_estimate))
        assert found.tight_estimate + sum(found.slack.values()) == pytest.approx(
            found.bound, rel=1e-4
        )
    assert len(cells) == 8
    for (rule, size), values in cells.items():
        vi, bound, tight = np.mean(values, 0)
        assert 0 < vi <= bound
        assert tight == pytest.approx(vi, rel=0.15)
        if rule == "sgd":
            progress = (
                G**2 - (steps + 1) * exact_vi(steps + 1, size) + steps * exact_vi(steps, size)
            )
            lower = cbs.theory.sgd_lower_bound(
                progress=progress, variance=SIGMA2, learning_rate=0.02
            )
            assert lower.bound(steps, size) <= exact_vi(steps, size) <= bound < 2.5 * vi


@pytest.mark.slow
def test_under_batch_norm_the_noise_is_that_of_whole_batches():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(2)(nn.BatchNorm(use_running_average=not train)(x))

    x, y = Z[:, :4], (Z[:, 0] > 0).astype(int)
    problem = cbs.Problem.from_flax(Model(), data=(x, y))
    (run,) = cbs.scan(problem, "sgd(lr=1e-12)", batch_sizes=[3], max_steps=30_000, **OPTIONS).runs
    variables = Model().init(jax.random.key(0), x, True)

    def gradient(batch):
        def loss(params):
            logits, _ = Model().apply(
                variables | {"params": params}, jnp.asarray(x)[batch], True, mutable=True
            )
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, jnp.asarray(y)[batch]
            ).mean()

        return jnp.concatenate(
            [g.ravel() for g in jax.tree.leaves(jax.grad(loss)(variables["params"]))]
        )

    grads = np.array(
        jax.jit(jax.vmap(gradient))(np.random.default_rng(1).integers(500, size=(50_000, 3)))
    )
    found = run.statistics
    assert abs(found.sigma2 - 3 * grads.var(0).sum()) < 3 * found.sigma2_error < 0.15 * found.sigma2
    assert abs(found.full_grad_norm2 - (grads.mean(0) ** 2).sum()) < 3 * found.full_grad_norm2_error


@pytest.mark.slow
def test_statistics_change_no_run():
    options = {"batch_sizes": [4], "target": 0.0, "max_steps": 300, "timing": False}
    optimizers = "sgd(lr=0.5),momentum(lr=0.5),adam(lr=0.5),optax:yogi(lr=0.5)"
    on, off = (cbs.scan(chaotic(), optimizers, statistics=x, **options) for x in (True, False))
    for a, b in zip(on.runs, off.runs, strict=True):
        np.testing.assert_array_equal(a.curve["batch_loss"], b.curve["batch_loss"])
        assert (a.steps, a.final_loss, b.statistics) == (b.steps, b.final_loss, None)
    assert "switched off" in off.theory()[0].notes[0]


@pytest.mark.slow
def test_on_mnist_the_tight_estimate_is_near_the_vi(tmp_path, cli, optimised):
    problem = cbs.Problem.from_flax(cbs.make_model("mlp"), data=cbs.load_data().train)
    optimizers = {
        "sgd": "sgd",
        "momentum": "momentum",
        "adam": "adam",
        "other": "optax:yogi(lr=0.01)",
    }
    cbs.scan(problem, optimizers, batch_sizes=[32], target=0.1, timing=False, out=tmp_path / "on")
    code, out, _ = cli("theory", tmp_path / "on", "--json")
    *covered, other = json.loads(out, parse_constant=pytest.fail)["runs"]
    for row in covered:
        assert 1 / 1.5 < row["tight_estimate"] / row["vi"] < 1.5
        assert row["vi"] == row["epsilon"] < row["bound"]
    assert covered[2]["inputs"]["v_star"] == 0
    assert (code, other["C1"], other["bound"], other["b_star_measured"]) == (0, None, None, 32)
    assert other["inputs"]["sigma2"] > 0
    _, text, _ = cli("theory", tmp_path / "on", "--epsilon", "0.5")
    for words in (
        "v* = 0",
        "Condition (2) fails",
        "its term h",
        "does not cover",
        "estimates, not bounds",
    ):
        assert words in text
    assert "nan" not in text


@pytest.mark.slow
def test_a_twin_has_the_same_start_and_other_batches():
    options = OPTIONS | {"batch_sizes": [2], "seeds": 40, "max_steps": 40}
    last, twin = (
        cbs.scan(QUADRATIC, "sgd(lr=0.5)", reference=point, **options).runs
        for point in ("last", "twin")
    )
    assert [run.final_loss for run in last] == [run.final_loss for run in twin]
    # With an independent θ near the optimum, the sum over training gradients loses its bias.
    biased, clean = (
        np.mean([cbs.theory.assess(r.statistics).tight_estimate for r in runs])
        for runs in (last, twin)
    )
    assert clean == pytest.approx(exact_vi(40, 2, 0.5), rel=0.05)
    assert biased > clean + 0.03


def test_frozen_parameters_add_nothing_to_a_scans_noise():
    x = np.random.default_rng(0).normal(size=(4000, 44)).astype(np.float32)
    problem = cbs.Problem(
        init=lambda key: [jnp.ones(4), jnp.ones(40)],
        example_loss=lambda w, x: jnp.sum((jnp.concatenate(w) - x) ** 2, 1) / 2,
        data=x,
    )
    warming = optax.sgd(optax.linear_schedule(0, 1e-5, 10))
    optimizer = optax.selective_transform(warming, freeze_mask=[False, True])
    options = {"batch_sizes": [16], "target": 0, "max_steps": 2000, "timing": False}
    found = cbs.scan(problem, optimizer, **options).runs[0].statistics
    assert (found.sigma2, found.full_grad_norm2) == pytest.approx((4, 4), rel=0.2)
    assert found.max_sigma2 < 8
