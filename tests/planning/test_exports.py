import dataclasses
import shlex

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import yaml

import cbs_jax as cbs
from cbs_jax.core.hardware import Setup
from cbs_jax.core.objective import FixedData
from cbs_jax.core.sweep import Sweep
from cbs_jax.planning import exports
from tests.planning.curves import runs, timings
from tests.problems import squared_errors

SETTINGS = {"b2": 0.95, "weight_decay": 0.1, "schedule": "cosine", "warmup_examples": 6400}
SETUP = Setup(
    label="adamw\nimport os",
    devices=8,
    batch_size=64,
    microbatch_size=4,
    accumulation=2,
    learning_rate=3e-4,
    hyperparameters=SETTINGS,
    steps=1000,
    examples=64000,
)


def exported(trainer, length=512):
    sweep = Sweep(FixedData(), [], tokens_per_example=length, named_optimizer="optax:adamw")
    return exports.export(trainer, SETUP, sweep)


def test_megatron_takes_sequences_and_iterations():
    words = shlex.split(exported("megatron").replace("\\\n", " "), comments=True)
    assert dict(zip(words[::2], words[1::2], strict=True)) == {
        "--micro-batch-size": "4",
        "--global-batch-size": "64",
        "--seq-length": "512",
        "--train-iters": "1000",
        "--lr": "0.0003",
        "--lr-decay-style": "cosine",
        "--lr-warmup-iters": "100",
        "--adam-beta1": "0.9",
        "--adam-beta2": "0.95",
        "--adam-eps": "1e-08",
        "--weight-decay": "0.1",
        "--clip-grad": "0.0",
    }


def test_levanter_takes_the_whole_batch_and_a_devices_part():
    found = yaml.safe_load(exported("levanter"))
    batch = {"train_batch_size": 64, "per_device_parallelism": 4, "num_train_steps": 1000}
    assert found["trainer"] == batch
    optimizer = found["optimizer"]
    assert (optimizer["warmup"], optimizer["epsilon"], optimizer["min_lr_ratio"]) == (100, 1e-8, 0)


def test_maxtext_takes_a_devices_part_and_a_share_of_the_steps():
    found = yaml.safe_load(exported("maxtext"))
    assert 8 * found["per_device_batch_size"] * found["gradient_accumulation_steps"] == 64
    assert int(found["warmup_steps_fraction"] * found["steps"]) == 100


def test_olmo_core_takes_tokens():
    text = exported("olmo-core")
    compile(text, "export", "exec")
    assert f"global_batch_size={64 * 512}," in text
    assert f"rank_microbatch_size={4 * 512}," in text
    assert "max_grad_norm" not in text
    with pytest.raises(cbs.InputError, match="tokens.per.example"):
        exported("olmo-core", length=None)


@pytest.mark.parametrize("trainer", exports.TRAINERS)
def test_a_label_stays_in_its_comment(trainer):
    assert "\nimport os" not in exported(trainer)


def test_an_unknown_trainer_is_refused():
    with pytest.raises(cbs.InputError, match="megatron"):
        cbs.plan(runs(), step_times=timings()).export("megatorn")


@pytest.mark.parametrize(
    ("schedule", "warmup"), [("cosine", 64), ("constant", 64), ("constant", 0)]
)
def test_the_optax_export_trains_as_the_planned_batch_does(schedule, warmup):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(512, 4)))
    data = x, x.sum(1)
    problem = cbs.Problem(init=lambda _: jnp.zeros(4), example_loss=squared_errors, data=data)
    name = f"optax:adamw(lr=0.05,weight_decay=0.01,schedule={schedule},warmup_examples={warmup})"
    scan = cbs.scan(problem, name, batch_sizes=[4, 8, 16, 32, 64], fixed_examples=512, timing=False)
    plan = cbs.plan(scan, device_counts=1, microbatch_size=2)
    setup, namespace = plan.decisions[0].setup, {}
    exec(plan.export("optax"), namespace)
    assert setup.accumulation > 1

    def train(optimizer, size):
        weights = jnp.zeros(4)
        state = optimizer.init(weights)
        for rows in x[: 5 * setup.batch_size].reshape(-1, size, 4):
            gradient = rows.T @ (rows @ weights - rows.sum(1)) / size
            updates, state = optimizer.update(gradient, state, weights)
            weights = optax.apply_updates(weights, updates)
        return weights

    def rate(step):
        warm = min((step + 1) * setup.batch_size / warmup, 1) if warmup else 1
        decay = (1 + np.cos(np.pi * step / setup.steps)) / 2 if schedule == "cosine" else 1
        return 0.05 * warm * decay

    whole = train(optax.adamw(lambda step: rate(int(step)), weight_decay=0.01), setup.batch_size)
    found = train(namespace["optimizer"], namespace["microbatch_size"])
    np.testing.assert_allclose(found, whole, rtol=1e-4)


def test_a_rate_for_another_optimizer_is_not_handed_to_adamw():
    def text(trainer, optimizer):
        sweep = Sweep(FixedData(), [], named_optimizer=optimizer)
        return exports.export(trainer, dataclasses.replace(SETUP, hyperparameters={}), sweep)

    assert "optim='sgd'" in text("transformers", "sgd")
    assert "--optimizer sgd \\\n--sgd-momentum 0.0" in text("megatron", "sgd")
    assert "The rate is for optax:muon. Set that" in text("transformers", "optax:muon")
    assert "may not fit" in cbs.plan(runs()).export("lightning")
