"""Models that are split over a mesh, against the same models on no mesh."""

import functools

import jax
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.store.checkpoints import Checkpoints
from cbs_jax.store.states import StateStore
from tests import sharded
from tests.problems import assert_same, regression_data, squared_errors

OPTIONS = {"batch_sizes": [6], "target": 0.0, "max_steps": 12, "timing": False}
pytestmark = pytest.mark.usefixtures("no_page")


def scan(model, optimizer="optax:adamw(lr=0.01)", **options):
    problem = cbs.Problem.from_flax(model, data=sharded.DATA)
    return cbs.scan(problem, optimizer, **OPTIONS | options)


@pytest.fixture
def saved(monkeypatch):
    """The states that reach checkpoints. Any attempt to bring shards to the host fails."""
    states, save, array = [], Checkpoints.save, type(jax.numpy.zeros(()))
    value = array._value.fget

    def on_host(self):
        assert self.is_fully_replicated, "an array was gathered"
        return value(self)

    monkeypatch.setattr(array, "_value", property(on_host))
    monkeypatch.setattr(Checkpoints, "save", lambda *a, **k: states.append(a[2]) or save(*a, **k))
    return states


def test_the_state_is_made_trained_saved_and_resumed_in_shards(tmp_path, saved):
    model = sharded.Nnx
    on_mesh = functools.partial(scan, model, mesh=sharded.make_mesh("Explicit"), out=tmp_path)
    on_mesh(max_steps=5)
    for name in "params", "pool", "trajectory.start":
        arrays = [x for key, x in saved[0].items() if key.startswith(f"training.{name}")]
        shards = [x.addressable_shards[0].data.shape for x in arrays if x.shape == (32, 32)]
        assert shards == [(8, 32), (32, 8)] * (2 if name == "pool" else 1)
    with pytest.raises(AssertionError, match="gathered"):
        np.asarray(arrays[[x.shape for x in arrays].index((32, 32))])
    scan(model, max_steps=5, out=tmp_path / "whole")
    assert_same(on_mesh(), scan(model, out=tmp_path / "whole"))
    with pytest.raises(cbs.InputError, match="its model is split over the mesh {'data': 2"):
        scan(model, out=tmp_path)


def test_damage_to_a_shard_is_noticed(tmp_path):
    array = jax.device_put(
        np.arange(2.0**14), jax.NamedSharding(sharded.make_mesh(), jax.P("model"))
    )
    warnings, state = [], {"w": array}
    checkpoints = Checkpoints(tmp_path, warnings.append)
    checkpoints.save("run", state)
    assert checkpoints.load("run", state)["w"].sharding == array.sharding
    largest = max(tmp_path.rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[5000] ^= 1
    largest.write_bytes(content)
    assert checkpoints.load("run", state) is None
    assert "damaged" in warnings[0]


def test_a_model_for_explicit_axes_accumulates_under_the_current_mesh():
    options = {"optimizer": "adam(lr=0.01)", "batch_sizes": [8], "statistics": False}
    with jax.set_mesh(sharded.make_mesh("Explicit")):
        found = scan(sharded.ExplicitNnx, microbatch_size=4, **options)
    assert found.settings["problem"]["mesh"] == {"data": 2, "model": 4}
    assert_same(found, scan(sharded.Nnx, **options))


def test_a_gpus_program_keeps_the_mesh_that_a_model_brings(as_gpu, saved, tmp_path):
    options = {"optimizer": "sgd,optax:adamw", "max_steps": 4, "statistics": False}
    found = as_gpu(scan, sharded.Linen(sharded.make_mesh()), out=tmp_path, **options)
    assert any(isinstance(x, jax.Array) and not x.is_fully_replicated for x in saved[0].values())
    assert "your mesh" in found.settings["plan"]["summary"]
    assert_same(found, scan(sharded.Linen(), **options))


def test_a_pilot_branches_in_shards(saved):
    def init(key):
        return jax.lax.with_sharding_constraint(np.zeros(32, np.float32), jax.P("model"))

    x, y = regression_data(n=1024, d=32, noise=0.5)
    data = x / np.arange(1, 33, dtype=np.float32) ** 0.4, y
    problem = cbs.Problem(init=init, example_loss=squared_errors, data=data)
    options = {"batch_sizes": [4, 32, 128], "target": 0.15, "timing": False}
    prediction = cbs.estimate(problem, "optax:adam(lr=0.05)", mesh=sharded.make_mesh(), **options)
    assert prediction.groups[0].branches


def test_paused_shards_wait_in_the_hosts_memory(tmp_path):
    array = jax.device_put(np.arange(8.0), jax.NamedSharding(sharded.make_mesh(), jax.P("model")))
    states = StateStore(Checkpoints(tmp_path, pytest.fail), interval=1)
    states.pause("run", {"w": array})
    assert states._paused["run"]["w"].sharding.memory_kind == "pinned_host"
    states.save_paused()
    for _ in "from memory", "from the checkpoint":
        found = states.load("run", {"w": array})["w"]
        assert (found.sharding, found.tolist()) == (array.sharding, array.tolist())
