"""A GPU's program, run on the CPU, against the CPU's own."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.engine.optimizer_set import OptimizerSet
from tests.problems import assert_same, regression, regression_data


def noisy():
    """Least squares with a state, random keys, and held-out data of several chunks and a rest."""

    def loss(w, state, batch, key, train):
        errors = batch[0] @ w["w"] + w["b"] - batch[1] + 0.05 * train * jax.random.normal(key)
        return jnp.mean(errors**2) / 2 + 0.01 * state, 0.9 * state

    return cbs.Problem.with_state(
        init=lambda key: ({"w": 0.1 * jax.random.normal(key, (20,)), "b": jnp.zeros(())}, 1.0),
        loss=loss,
        data=regression_data(200, 20),
        eval_data=regression_data(107, 20, seed=1),
    )


@pytest.mark.slow
def test_vmapped_runs_of_several_optimizers_are_the_cpus(as_gpu):
    optimizers = "sgd(lr=0.004),sgd(lr=30),amsgrad(lr=0.002),optax:adamw(lr=0.02)"
    options = {"batch_sizes": [7, 16], "target": 0.02, "max_steps": 420, "timing": False}
    options |= {"sampling": "epochs", "stopping_rule": "both", "eval_chunk": 16}
    expected = cbs.scan(regression(), optimizers, **options)
    assert {run.status for run in expected.runs} == {"reached", "diverged", "exhausted"}
    assert_same(as_gpu(cbs.scan, regression(), optimizers, lanes=4, **options), expected)


@pytest.mark.slow
def test_a_lone_run_with_state_and_keys_resumes_to_the_cpus_result(as_gpu, tmp_path, no_page):
    options = {"batch_sizes": [6], "target": 0.03, "stopping_rule": "validation", "lanes": 1}
    options |= {"eval_chunk": 10, "timing": False}
    scan = functools.partial(cbs.scan, noisy(), "momentum(lr=0.007)", **options)
    scan(max_steps=33, out=tmp_path / "cpu")
    found = as_gpu(scan, max_steps=2000, out=shutil.copytree(tmp_path / "cpu", tmp_path / "gpu"))
    assert found.runs[0].steps > 400
    assert_same(found, scan(max_steps=2000, out=tmp_path / "cpu"))


@pytest.mark.slow
def test_a_search_pauses_and_times_its_runs(as_gpu):
    options = {"batch_sizes": [2, 32], "target": 0.01, "statistics": False, "seeds": 1}
    found = as_gpu(cbs.search, regression(), "sgd(lr=0.02)", **options)
    expected = cbs.search(regression(), "sgd(lr=0.02)", **options)
    assert [(x.status, x.steps) for x in found.runs] == [(x.status, x.steps) for x in expected.runs]
    assert all(run.seconds > 0 for run in found.runs)


def test_only_cheap_optimizers_all_take_their_step():
    def among(*optimizers):
        factories = [lambda *_, x=x: x for x in optimizers]
        return OptimizerSet(factories, {"w": np.zeros((4, 4), np.float32)}).without_branches()

    clipped = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1))
    assert among(cbs.sgd(0.1), clipped) == range(2)
    assert among(optax.contrib.muon(0.1)) == range(1)
    assert among(optax.contrib.muon(0.1), clipped) is None
    looping = optax.stateless(
        lambda g, _: jax.lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, x[1]), (0, g))[1]
    )
    assert among(looping, clipped) is None


@pytest.mark.slow
def test_checks_that_cannot_be_vmapped_run_under_a_global_search_for_nans(as_gpu):
    def loss(w, state, batch, key, train):
        errors = batch[0] @ w - batch[1]
        if not train:
            errors = jax.pure_callback(np.asarray, errors, errors)
        return jnp.mean(errors**2), state

    problem = cbs.Problem.with_state(
        init=lambda key: (jnp.zeros(5), ()), loss=loss, data=regression_data(40)
    )
    options = {"batch_sizes": [4], "target": 0.1, "eval_chunk": 10, "lanes": 1, "timing": False}
    options |= {"statistics": False}
    jax.config.update("jax_debug_nans", True)
    try:
        found = as_gpu(cbs.scan, problem, cbs.sgd(0.05), **options)
    finally:
        jax.config.update("jax_debug_nans", False)
    assert_same(found, cbs.scan(problem, cbs.sgd(0.05), **options))
