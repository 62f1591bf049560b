"""Ramps that are planned with no search, and how each trainer is told of them."""

import dataclasses
import json
import math
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import yaml

import cbs_jax as cbs
from cbs_jax.analysis.ramp_shape import ramp_for
from cbs_jax.core.hardware import Setup
from cbs_jax.core.objective import FixedData
from cbs_jax.core.sweep import Sweep
from cbs_jax.planning import exports
from cbs_jax.planning.ramps import PlannedRamp
from tests.planning.curves import runs

EXAMPLES, LENGTH = 10**6, 128


def sweep(**columns):
    """Its losses are those of data that is worth 1 / (1 + b / 1000), so its limit is near 200."""

    def row(size, shortened_by=None):
        loss = 2 + (EXAMPLES / (shortened_by or 1) / (1 + size / 1000 + 1 / size)) ** -0.1
        own = {"batch_size": size, "final_loss": loss, "shortened_by": shortened_by}
        return own | {"examples": EXAMPLES, "learning_rate": 1e-4 * size**0.5} | columns

    return [*(row(2**power) for power in range(2, 12)), row(32, 1.2)]


def planned(**options):
    return cbs.plan(sweep(tokens_per_example=LENGTH), ramp=True, **options)


@pytest.mark.parametrize("seed", range(10))
def test_the_shape_grows_as_a_root_and_takes_the_steps_of_its_typical_size(seed):
    rng, sizes = np.random.default_rng(seed), [3 * 2**power for power in range(12)]
    limit, examples = rng.uniform(20, 400), int(rng.integers(10**5, 10**7))
    ramp = ramp_for(limit, examples, sizes)
    starts, own, factors = np.transpose(ramp.stages)
    assert set(own) <= set(sizes)
    assert (own[1:] == 2 * own[:-1]).all()
    assert (np.diff(factors) > 0).all()
    assert starts[-1] / starts[-2] == pytest.approx(4, rel=0.1)
    assert ramp.steps_within(examples) == pytest.approx(examples / (1.2 * limit), rel=0.03)
    assert 0 <= examples - ramp.examples_at(ramp.steps_within(examples)) < own[0]


@pytest.mark.parametrize(("devices", "multiple"), [(1, None), (6, None), (8, 12)])
def test_every_stage_divides_over_the_devices(devices, multiple):
    (group,) = planned(device_counts=devices, multiple_of=multiple, microbatch_size=5).groups
    unit = math.lcm(devices * group.microbatch_size, multiple or 1)
    assert [stage.batch_size % unit for stage in group.ramp.stages] == [0] * len(group.ramp.stages)
    assert (group.examples, group.devices, group.microbatch_size <= 5) == (EXAMPLES, devices, True)
    assert group.learning_rate == pytest.approx(1e-4 * group.recommended.value**0.5, rel=0.01)


@pytest.mark.parametrize(("fixed", "each", "saved"), [(1, 1e-6, 0.3), (0, 0.01, 0)])
def test_it_saves_hours_only_on_devices_that_have_room(fixed, each, saved):
    sizes = np.array([1, 16, 256])
    times = {"devices": [8] * 3, "microbatch_size": sizes, "seconds_per_step": fixed + each * sizes}
    plan = planned(step_times=pd.DataFrame(times))
    (group,) = plan.groups
    assert group.hours == pytest.approx(
        (fixed * group.steps + each * EXAMPLES / 8) / 3600, rel=0.01
    )
    assert group.hours_saved == pytest.approx(saved, abs=0.01)
    assert "constant set-up is as quick" in plan.export("megatron")  # It keeps a small micro-batch.
    assert "the constant set-up is as quick" in " ".join(str(plan).split())


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (sweep(), {}, "only for language models"),
        (sweep(tokens_per_example=LENGTH, optimizer="SGD"), {}, "only with Adam"),
        (sweep(tokens_per_example=LENGTH, optimizer="lion"), {}, "only with Adam"),
        (sweep(tokens_per_example=LENGTH), {"device_counts": 256}, "a multiple of 256"),
        (runs(), {}, "only on a fixed budget"),
    ],
)
def test_where_none_is_known_to_pay_it_says_to_use_a_constant_size(table, options, words):
    plan = cbs.plan(table, ramp=True, **options)
    assert (plan.groups[0].ramp, plan.to_dict()["groups"][0]["ramp"]) == (None, None)
    assert words in " ".join(str(plan).split())
    with pytest.raises(cbs.InputError, match=f"Use a constant size.*{words}"):
        plan.export("megatron")


def test_of_several_optimizers_only_those_in_the_record_get_one():
    tables = (sweep(tokens_per_example=LENGTH, optimizer=x) for x in ("Muon", "adafactor"))
    groups = cbs.plan([row for table in tables for row in table], ramp=True).groups
    assert [x.label.split()[0] for x in groups if x.ramp] == ["Muon"]


def test_the_command_plans_one_from_nothing_and_shows_it_on_the_page(cli, tmp_path):
    run = "--parameters 1.2e9 --tokens 1e11 --tokens-per-example 2048 --device-counts 64"
    code, out, err = cli("plan", *run.split(), "--ramp", "--json", "--out", "page")
    assert code == 0, err
    (group,) = json.loads(out)["groups"]
    ramp = cbs.Ramp(group["ramp"])
    assert ramp.steps_within(10**11 // 2048) == group["steps"]
    assert f">{ramp.stages[-1].examples * 2048}<" in (tmp_path / "page/report.html").read_text()


RAMP = cbs.Ramp({0: (16, 0.4), 4800: (32, 0.7), 16000: (64, 1.2), 64000: (128, 1.7)})
TOTAL, RATE = 128_000, 0.01
SIZES = np.repeat([16, 32, 64, 128], [300, 350, 750, 500])
SEEN = np.cumsum(SIZES) - SIZES
RATES = RATE * np.repeat([0.4, 0.7, 1.2, 1.7], [300, 350, 750, 500])
RATES *= np.minimum((SEEN + 16) / (0.02 * TOTAL), 1) * np.minimum((1 - SEEN / TOTAL) / 0.2, 1)
SETTINGS = {"schedule": "wsd", "warmup": 0.02, "clip": 1.0}
SETUP = Setup(
    label="adamw",
    devices=2,
    batch_size=64,
    microbatch_size=32,
    accumulation=1,
    learning_rate=RATE,
    hyperparameters=SETTINGS,
    steps=2000,
    examples=TOTAL,
)
PLANNED = PlannedRamp(
    ramp=RAMP,
    learning_rate=RATE,
    hyperparameters=SETTINGS,
    limit=56,
    microbatch_size=8,
    steps=len(SIZES),
    examples=TOTAL,
)


def exported(trainer, optimizer="optax:adamw", ramp=PLANNED):
    own = Sweep(FixedData(), [], tokens_per_example=LENGTH, named_optimizer=optimizer)
    return exports.export(trainer, SETUP, own, ramp=ramp)


def flags_of(text):
    words = shlex.split(text.replace("\\\n", " "), comments=True)
    return dict(zip(words[::2], words[1::2], strict=True))


def test_megatron_has_sizes_by_tokens_and_factors_by_samples():
    flags = flags_of(exported("megatron"))
    assert flags["--step-batch-size-schedule"] == "0:16 614400:32 2048000:64 8192000:128"
    assert flags["--step-lr-rescale-schedule"] == "0:0.4,4800:0.7,16000:1.2,64000:1.7"
    counts = [flags[f"--{x}-samples"] for x in ("train", "lr-warmup", "lr-wsd-decay")]
    assert (counts, flags["--micro-batch-size"]) == (["128000", "2560", "25600"], "8")
    assert not [name for name in flags if "iters" in name or "global" in name]


def step_schedule(peak, warmup, decay, style, steps):
    left = np.minimum(np.arange(steps, 0, -1) / decay, 1)
    decayed = left if style == "linear" else np.sin(np.pi / 2 * left) ** 2
    return peak * np.minimum(np.arange(steps) / warmup, decayed)


def test_levanter_has_sizes_by_steps_and_a_schedule_near_the_planned_rates():
    found = yaml.safe_load(exported("levanter"))
    trainer, own = found["trainer"], found["optimizer"]
    stages = [(x["start"], x["value"]) for x in trainer["train_batch_size"]]
    assert stages == [(0, 16), (300, 32), (650, 64), (1400, 128)]
    assert (trainer["num_train_steps"], trainer["per_device_parallelism"]) == (1900, 8)
    names = "learning_rate", "warmup", "decay", "lr_schedule"
    rates = step_schedule(*(own[name] for name in names), 1900)
    assert np.abs(rates - RATES).mean() < 0.2 * RATES.mean()


def test_maxtext_counts_up_through_the_same_data_in_about_as_many_steps():
    found = yaml.safe_load(exported("maxtext"))
    size, more, last = (
        2 * found[f"per_device_batch_size{x}"] for x in ("_start", "_increment", "")
    )
    each, sizes, in_stage = found["global_rampup_samples"] / ((last - size) / more), [], 0
    for _ in range(found["steps"]):  # As its RampupBatchManager does.
        sizes.append(size)
        in_stage += size
        if in_stage >= each:
            size, in_stage = min(size + more, last), 0
    assert (sizes[-1], 0 <= TOTAL - sum(sizes) < last) == (last, True)
    assert len(sizes) == pytest.approx(len(SIZES), rel=0.15)
    assert found["warmup_steps_fraction"] + found["wsd_decay_steps_fraction"] <= 1
    with pytest.raises(cbs.InputError, match=f"cannot accumulate.*{last // 2} examples"):
        exported("maxtext", ramp=dataclasses.replace(PLANNED, memory=16))


def test_olmo_core_changes_size_where_it_can_and_starts_low_enough_for_its_root_rule():
    class Names:
        def __getattr__(self, name):
            return self if name[0].isupper() and name.endswith("Units") else self.call

        @staticmethod
        def call(*given, **named):
            return named or given[0]

    text = exported("olmo-core")
    found = dict.fromkeys(("optim", "callbacks", "Duration"), Names())
    exec("\n".join(x for x in text.splitlines() if not x.startswith("from")), found)
    sizes, starts = (np.array(found["ramp"][name]) for name in ("batch_sizes", "schedule"))
    assert (sizes.tolist(), (starts % sizes).any()) == ([2048, 4096, 8192, 16384], False)
    assert found["data_loader_settings"] == {"global_batch_size": 2048}
    assert found["trainer_settings"]["max_duration"] == TOTAL * LENGTH
    assert found["optim_settings"]["lr"] * 2 == pytest.approx(1.2 * RATE, rel=0.1)
    assert found["train_module_settings"]["scheduler"]["warmup"] == 2560 * LENGTH
    with pytest.raises(cbs.InputError, match="only with Adam"):
        exported("olmo-core", "optax:muon")


def test_the_optax_export_takes_the_planned_batches_at_the_planned_rates():
    found = {}
    exec(exported("optax", "optax:sgd"), found)

    def step(state, _):
        update, state = found["optimizer"].update(jnp.float32(2), state)  # It is clipped to 1.
        return state, -update

    _, updates = jax.lax.scan(step, found["optimizer"].init(jnp.zeros(())), length=TOTAL // 16)
    ends = np.flatnonzero(updates)
    np.testing.assert_array_equal(16 * np.diff(ends, prepend=-1), SIZES)
    np.testing.assert_allclose(updates[ends], RATES, rtol=1e-3)


def test_warm_up_stable_decay_is_written_for_a_constant_size_too():
    def constant(trainer):
        text = exported(trainer, ramp=None)
        assert "yourself" not in text
        return text

    flags = flags_of(constant("megatron"))
    names = "decay-style", "wsd-decay-style", "warmup-iters", "wsd-decay-iters"
    assert [flags[f"--lr-{name}"] for name in names] == ["WSD", "linear", "40", "400"]
    own = yaml.safe_load(constant("levanter"))["optimizer"]
    assert (own["lr_schedule"], own["warmup"], own["decay"]) == ("linear", 40, 400)
    own = yaml.safe_load(constant("maxtext"))
    assert (own["lr_schedule_type"], int(2000 * own["wsd_decay_steps_fraction"])) == ("wsd", 400)
    assert "optim.WSD(warmup=40, decay_fraction=0.2)" in constant("olmo-core")
    assert "'num_decay_steps': 400" in constant("transformers")


@pytest.mark.parametrize(("hyperparameters", "has_ramp"), [({}, True), ({"opt": "sgd"}, False)])
def test_a_trainers_own_name_is_not_taken_for_its_optimizers(hyperparameters, has_ramp):
    def train(trial):
        examples = trial.batch_size * trial.max_steps
        loss = 2 + (examples / (1 + trial.batch_size / 1000)) ** -0.1
        yield {"step": trial.max_steps, "loss": loss, "examples": examples, "tokens": 9 * examples}

    study = {"batch_sizes": [16, 64, 256, 1024], "hyperparameters": hyperparameters}
    scan = cbs.scan(train, fixed_examples=EXAMPLES, **study)
    assert bool(cbs.plan(scan, ramp=True).groups[0].ramp) == has_ramp
