"""The whole batch of an update, where a log records only a part of it, or the wrong one."""

import json
import math
import re
import shlex

import pytest

import cbs_jax as cbs
from cbs_jax.errors import InputError
from tests.logs.runs import STEPS, crossings, lightning, loss_at, notes, trainer_state, write


def follow(cli, source, refusal, flag):
    """The steps at each size, once `flag` is given as the refusal spells it."""
    cure = re.search(rf"{flag} ('[^']+'|\S+)( --steps-unit updates)?", str(refusal.value))[0]
    code, out, err = cli("fit", source, "--target", 2, "--json", *shlex.split(cure))
    assert code == 0, err
    return {x["batch_size"]: x["steps"] for x in json.loads(out)["groups"][0]["points"]}


@pytest.mark.parametrize(
    "settings",
    [
        ["devices: 4", "strategy: ddp"],
        ["gpus: [0, 1, 2, 3]"],
        ["world_size: 4", "num_nodes: 2", "devices: 2"],
        ["trainer:", "  devices: 2", "  num_nodes: 2"],
        ["num_gpus: 2", "gradient_accumulation_steps: 2"],
    ],
)
def test_lightnings_batch_is_one_devices(tmp_path, settings):
    for size in STEPS:
        lightning(tmp_path / f"version_{size}", size, f"batch_size: {size // 4}", *settings)
    assert crossings(tmp_path, 2) == STEPS
    assert "sizes are per device" not in str(cbs.fit(tmp_path, target=2))


def test_devices_that_are_not_counted_are_asked_for_or_named_in_the_answer(tmp_path):
    for size in STEPS:
        lightning(tmp_path / f"spread/v{size}", size, f"batch_size: {size // 4}", "devices: -1")
        lightning(tmp_path / f"silent/v{size}", size, f"batch_size: {size // 4}")
    with pytest.raises(InputError, match="--devices"):
        crossings(tmp_path / "spread", 2)
    (answer,) = cbs.fit(tmp_path / "silent", target=2).groups
    assert "per device" in " ".join(answer.caveats)
    for name in "spread", "silent":
        assert crossings(tmp_path / name, 2, devices=4) == STEPS
    assert crossings(tmp_path / "silent", 2, examples_per_epoch=12800) == STEPS


def test_timm_multiplies_by_its_world_size(tmp_path):
    for size in STEPS:
        rows = ((epoch, loss_at(size, (epoch + 1) * 2560 // size)) for epoch in range(50))
        write(tmp_path / f"{size}-vit/summary.csv", "epoch,eval_loss", *rows)
        write(tmp_path / f"{size}-vit/args.yaml", f"batch_size: {size // 4}", "world_size: 4")
    assert crossings(tmp_path, 2, examples_per_epoch=2560) == STEPS | {32: 1760, 64: 920}


@pytest.mark.parametrize("name", ["n_gpus", "world_size", "grad_accum_steps"])
def test_a_plain_size_beside_a_count_of_devices_is_a_question(tmp_path, cli, name):
    rows = ((size // 4, 4, steps) for size, steps in STEPS.items())
    file = write(tmp_path / "runs.csv", f"batch_size,{name},steps", *rows)
    with pytest.raises(InputError, match="may be one device's") as refusal:
        crossings(file, 2)
    assert follow(cli, file, refusal, "--devices") == STEPS
    assert min(crossings(file, None, devices=1)) == 8


def test_a_size_that_is_named_per_device_is_multiplied_by_the_columns_beside_it():
    table = {"per_device_train_batch_size": 8, "world_size": 2, "steps": list(STEPS.values())}
    table["gradient_accumulation_steps"] = [size // 16 for size in STEPS]
    assert crossings(table, None) == crossings(table, None, devices=2) == STEPS
    assert crossings(table, None, devices="world_size,gradient_accumulation_steps") == STEPS


def test_one_size_timed_on_several_numbers_of_devices_is_no_seeds():
    rows = [
        {"global_batch_size": b, "num_devices": n, "steps": k, "seconds": k * (32 + b / n)}
        for b, k in STEPS.items()
        for n in (1, 8)
    ]
    found = {x.label: (x.points[0].runs, x.fastest.value) for x in cbs.fit(rows).groups}
    assert found == {"num_devices=1": (1, 128), "num_devices=8": (1, 512)}
    growing = [row | {"num_devices": row["global_batch_size"] // 32} for row in rows[::2]]
    assert len(cbs.fit(growing).groups) == 1


def test_accumulation_that_only_the_epochs_show_is_asked_about(tmp_path, cli):
    for size in STEPS:
        lightning(tmp_path / f"logs/v{size}", size, f"batch_size: {min(size, 64)}")
    for options in {}, {"devices": 1}:
        with pytest.raises(InputError, match="'v128' by 2, 'v512' by 8") as refusal:
            crossings(tmp_path / "logs", 2, **options)
    assert follow(cli, tmp_path / "logs", refusal, "--examples-per-epoch") == STEPS
    assert list(follow(cli, tmp_path / "logs", refusal, "--batch-column")) == [32, 64]


def test_any_tables_epochs_are_set_against_its_sizes(tmp_path, cli):
    rows = [
        (f"run{b}", min(b, 64), k, k * b / 12800, loss_at(b, k))
        for b in STEPS
        for k in range(10, 2000, 10)
    ]
    file = write(tmp_path / "curves.csv", "run,batch_size,step,epoch,loss", *rows)
    with pytest.raises(InputError, match="'run128' by 2") as refusal:
        crossings(file, 2)
    assert follow(cli, file, refusal, "--examples-per-epoch") == STEPS


def test_epochs_of_a_fixed_number_of_steps_contradict_no_size():
    rows = [
        {"bs": b, "step": k, "epoch": k // 100, "loss": loss_at(b, k)}
        for b in STEPS
        for k in range(10, 2000, 10)
    ]
    assert crossings(rows, 2) == STEPS


def test_samples_seen_are_set_against_the_size():
    rows = [
        {"run": f"r{b}", "bs": 32, "step": k, "samples_seen": k * b, "loss": loss_at(b, k)}
        for b in STEPS
        for k in range(10, 2000, 10)
    ]
    with pytest.raises(InputError, match="'r64' is recorded at b = 32.*--steps-unit updates"):
        crossings(rows, 2)
    assert crossings(rows, 2, steps_unit="updates") == STEPS
    micro = [
        row | {"bs": row["samples_seen"] // row["step"], "step": 4 * row["step"]} for row in rows
    ]
    with pytest.raises(InputError, match="with --steps-column$"):
        crossings(micro, 2)
    assert crossings(micro, 2, steps_column="samples_seen") == STEPS


@pytest.mark.parametrize("recorded", [lambda size: 8, lambda size: size if size != 186 else 256])
def test_trainers_summary_corrects_its_recorded_size(tmp_path, recorded):
    sizes = [32, 64, 128, 186 if recorded(186) > 8 else 512]
    for size in sizes:
        trainer_state(tmp_path / f"job{size}", size, recorded=recorded(size), epochs=9)
    assert sorted(crossings(tmp_path, 2)) == sizes
    assert "by its summary" in notes(tmp_path, 2)


def test_a_stale_size_without_a_summary_is_named(tmp_path, cli):
    for size, recorded in (32, 32), (64, 64), (186, 256):
        trainer_state(
            tmp_path / f"logs/job{size}", size, recorded=recorded, summary=False, epochs=9
        )
    with pytest.raises(InputError, match="contradict the epochs.*'job186' by 0.7") as refusal:
        crossings(tmp_path / "logs", 2)
    found = follow(cli, tmp_path / "logs", refusal, "--examples-per-epoch")
    assert list(found) == pytest.approx([32, 64, 186], rel=0.01)


def test_a_run_that_went_on_at_another_size_is_left_out(tmp_path):
    for size in STEPS:
        trainer_state(tmp_path / f"job{size}", size, epochs=9)
    epochs = {step: step / (400 if step <= 200 else 50) for step in range(20, 500, 20)}
    history = [{"step": k, "epoch": x, "loss": 600 / k} for k, x in epochs.items()]
    state = {"global_step": 480, "train_batch_size": 32, "log_history": history}
    write(tmp_path / "changed/trainer_state.json", state)
    assert crossings(tmp_path, 2) == STEPS
    assert "'changed' changes on the way" in notes(tmp_path, 2)


def test_a_loss_that_is_divided_by_the_accumulation_is_not_used(tmp_path):
    for size in STEPS:
        settings = "batch_size: 32", f"accumulate_grad_batches: {size // 32}"
        lightning(tmp_path / f"v{size}", size, *settings, divisor=size // 32, validates=True)
    assert crossings(tmp_path, 2) == pytest.approx(STEPS, rel=0.01)
    with pytest.raises(InputError, match="divided by each run's accumulation"):
        crossings(tmp_path, 2, loss_column="train_loss")
    for size in STEPS:
        write(tmp_path / f"v{size}/hparams.yaml", "batch_size: 32")
    with pytest.raises(InputError, match="divided by each run's accumulation"):
        crossings(tmp_path, 2, loss_column="train_loss", examples_per_epoch=12800)


def test_ultralytics_is_told_the_nbs_for_a_size_that_it_would_accumulate(tmp_path):
    for batch in 16, 64, 128, 512:
        size = max(batch, 64)
        rows = ((x, loss_at(size, x * math.ceil(2560 / size))) for x in range(1, 50))
        write(tmp_path / f"train{batch}/results.csv", "epoch,val/box_loss", *rows)
        write(tmp_path / f"train{batch}/args.yaml", f"batch: {batch}", "nbs: 64")
    found = cbs.fit(tmp_path, target=2, examples_per_epoch=2560)
    assert "Batch 16 was accumulated to 64, for nbs = 64." in found.notes
    assert 32 in found.groups[0].next_batch_sizes
    assert "batch=32 nbs=32" in " ".join(found.groups[0].caveats)
