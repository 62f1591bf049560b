"""Scans on several devices against single runs on one."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from tests.problems import regression, regression_data, squared_errors


def assert_as_on_one_device(result, problem, optimizer, rel):
    def alone(run):
        options = {"target": result.settings["options"]["target"], "max_steps": run.max_steps}
        key = jax.random.key(run.seed)
        return cbs.steps_to_target(problem, optimizer, run.batch_size, key=key, **options)

    assert result.settings["plan"]["devices"] == jax.device_count() > 1
    for run in result.runs[0], result.runs[-1]:
        expected = alone(run)
        assert run.steps == expected.steps
        assert run.final_loss == pytest.approx(float(expected.final_loss), rel=rel)


def test_lanes_spread_over_the_devices_and_take_turns():
    problem = regression()
    # A mesh that the problem does not use costs it no lanes.
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("unused",))):
        result = cbs.scan(problem, cbs.adam(0.1), batch_sizes=[3, 10, 64], seeds=3, target=0.01)
    assert not any(group["split"] for group in result.settings["plan"]["groups"])
    assert {run.status for run in result.runs} == {"reached"}
    assert len({run.final_loss for run in result.runs}) == 9
    assert_as_on_one_device(result, problem, cbs.adam(0.1), 1e-4)


def test_a_search_pauses_its_runs_on_any_device():
    problem, options = regression(), {"batch_sizes": [2, 8], "target": 0.01, "timing": False}
    result = cbs.search(problem, "sgd(lr=0.02)", lr_scaling="tuned", statistics=False, **options)
    last = {run.status: run for run in result.runs}
    assert last.keys() == {"reached", "stopped"}
    for run in last.values():
        optimizer, key = cbs.sgd(run.learning_rate), jax.random.key(run.seed)
        alone = cbs.steps_to_target(
            problem, optimizer, run.batch_size, key=key, target=0.01, max_steps=run.steps
        )
        assert (alone.reached, alone.steps) == (run.status == "reached", run.steps)


class Wide(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(self.width, use_bias=False)(x))
        return nn.Dense(2)(nn.tanh(x))


@pytest.mark.parametrize(
    ("split", "features", "sizes", "memory"),
    [("batch", 4, [8, 4001], 9e6), ("model", 1024, [8], 6e6)],
)
def test_what_is_too_large_for_one_device_is_split(split, features, sizes, memory):
    x = np.random.default_rng(0).normal(size=(max(*sizes, 128), features)).astype(np.float32)
    problem = cbs.Problem.from_flax(Wide(256), data=(x, (x[:, 0] > 0).astype(int)))
    options = {"batch_sizes": sizes, "target": 0.0, "max_steps": 5, "timing": False}
    result = cbs.scan(problem, cbs.momentum(0.1), memory=memory, **options)
    plan = result.settings["plan"]
    assert [group["split"] for group in plan["groups"]] == ["", split][-len(sizes) :]
    assert plan["memory"] <= memory
    whole = cbs.scan(problem, cbs.momentum(0.1), **options)
    for a, b in zip(result.runs, whole.runs, strict=True):
        assert a.final_loss == pytest.approx(b.final_loss, rel=1e-4)
        for name in "sigma2", "max_grad_norm", "M", "D", "vi":
            assert getattr(a.statistics, name) == pytest.approx(
                getattr(b.statistics, name), rel=1e-3
            )


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_loss_finds_the_mesh_that_its_caller_set(axis_type):
    def placed(w, batch):
        place = jax.lax.with_sharding_constraint if axis_type.name == "Auto" else jax.reshard
        return squared_errors(w, place(batch, jax.P("data"))).mean()

    problem = cbs.Problem(
        init=lambda key: 0.1 * jax.random.normal(key, (5,)), loss=placed, data=regression_data()
    )
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",), (axis_type,))):
        result = cbs.scan(problem, cbs.adam(0.1), batch_sizes=[8], target=0.01)
    assert "your mesh" in result.settings["plan"]["summary"]
    assert_as_on_one_device(result, regression(opaque=True), cbs.adam(0.1), 1e-4)


@pytest.mark.parametrize(("memory", "split"), [(None, ""), (1.8e6, "model")])
def test_gpus_are_driven_each_by_a_thread_or_all_together(monkeypatch, memory, split):
    problem = cbs.Problem(
        init=lambda key: jax.random.normal(key, (5, 512)),
        loss=lambda w, batch: jnp.mean((jnp.tanh(batch[0] @ w).mean(1) - batch[1]) ** 2),
        data=regression_data(1000),
    )
    options = {"batch_sizes": [1000], "target": 0.0, "max_steps": 3, "seeds": 2}
    options |= {"timing": False, "statistics": False, "lanes": 1}
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        result = cbs.scan(problem, cbs.sgd(10.0), memory=memory, **options)
    assert {group["split"] for group in result.settings["plan"]["groups"]} == {split}
    assert_as_on_one_device(result, problem, cbs.sgd(10.0), 1e-4)
