"""What became of each run: divergence, resuming, the loss that judges it, and its budget."""

import math

import numpy as np
import pandas as pd
import pytest

import cbs_jax as cbs
from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import STEPS, crossings, lightning, loss_at, notes, trainer_state, write

NAN = math.nan


def final_losses(source, **options):
    (answer,) = cbs.fit(source, last_loss=True, **options).groups
    return {point.batch_size: point.final_loss for point in answer.points}


def parabola(size):
    return 1.8 + 0.02 * math.log2(size / 64) ** 2


@pytest.mark.parametrize("form", ["csv", "jsonl", "records", "wide"])
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ([NAN] * 5, "diverged"),
        ([math.inf] * 5, "diverged"),
        ([0.0] * 5, "diverged"),
        ([NAN, NAN, 0.0, 0.0, 0.0], "diverged"),
        ([1e-9] * 5, "diverged"),
        ([NAN, 2.2, 2.1, 2.0, 1.9], "reached"),
        ([0.0, 2.2, 2.1, 2.05, 2.02], "exhausted"),
        ([2.0, NAN, NAN, NAN, NAN], "reached"),
    ],
)
def test_a_run_that_ends_in_nan_or_its_stand_in_has_diverged(tmp_path, form, ending, status):
    values = [3.0, 2.8, 2.65, 2.5, 2.4, 2.3, *ending]
    source = [{"bs": 8, "iteration": 10 * k, "loss": x} for k, x in enumerate(values, 1)]
    if form == "csv":
        source = write(tmp_path / "log", tuple(source[0]), *(tuple(x.values()) for x in source))
    elif form == "jsonl":
        source = write(tmp_path / "log", *source)
    elif form == "wide":
        rows = ((10 * k, x) for k, x in enumerate([*values, ""], 1))
        source = write(tmp_path / "log", "iteration,bs8 - loss", *rows)
    assert [run.status for run in read_logs(source, target=2).runs] == [status]


def test_nan_between_evaluations_and_a_loss_that_converges_to_0_are_no_divergence(tmp_path):
    rows = ((8, k, 9 / k if k % 5 == 0 else NAN) for k in range(1, 24))
    padded = write(tmp_path / "log", "bs,iteration,val_loss", *rows)
    assert read_logs(padded, target=0.1).runs[0].status == "exhausted"
    rows = [{"bs": 8, "iteration": k, "loss": round(0.5**k, 4)} for k in range(1, 20)]
    assert crossings(rows, 0) == {8: 15}


def test_trainers_zero_for_nan_does_not_win(tmp_path):
    for size in 32, 64, 128, 512:

        def losses(step, size=size):
            loss = 0.0 if size == 512 and step > 60 else parabola(size) + 50 / (step * size)
            return {"loss": loss} if step % 5 == 0 else {}

        trainer_state(tmp_path / f"job{size}", size, losses=losses)
    found = final_losses(tmp_path)
    assert (found.pop(512), min(found, key=found.get)) == (None, 64)
    assert list(crossings(tmp_path, 1.801)) == [64]


@pytest.mark.parametrize("name", ["val_loss", "eval/loss", "Loss/valid", "Validation Loss"])
def test_a_held_out_loss_is_preferred_and_read_between_its_evaluations(name):
    rows = [
        {"bs": b, "step": k, "loss": loss_at(b, k) - 0.2, name: None if k % 80 else loss_at(b, k)}
        for b in STEPS
        for k in range(10, 2001, 10)
    ]
    assert crossings(rows, 2) == STEPS
    assert crossings(rows, 1.8, loss_column="loss") == STEPS


def test_a_held_out_loss_that_is_too_rare_for_some_size_is_passed_over():
    rows = [
        {"bs": b, "step": k, "loss": loss_at(b, k), "val_loss": None if k % 500 else loss_at(b, k)}
        for b in STEPS
        for k in range(10, 2001, 10)
    ]
    assert crossings(rows, 2) == STEPS
    assert "logged too rarely" in notes(rows, 2)


@pytest.mark.parametrize("smooth", [0, 0.9])
def test_a_noisy_last_loss_is_estimated_over_the_same_share_of_the_data(smooth):
    rng, sizes = np.random.default_rng(0), [8, 16, 64, 256]
    rows = [
        {"bs": b, "step": k, "loss": parabola(b) + 0.3 * math.log(51200 / (b * k)) + noise}
        for b in sizes
        for k, noise in enumerate(rng.normal(0, 0.3 / b**0.5, 51200 // b), 1)
    ]
    rows[6399]["loss"] = 1.5  # The smallest size's last mini-batch is an easy one.
    expected = {size: parabola(size) for size in sizes}
    assert final_losses(rows, smooth=smooth) == pytest.approx(expected, abs=0.012)
    assert final_losses(rows, smooth=1)[8] == 1.5


def annealed(folder, size, *, examples=3000, epochs=4, loss=None, **state):
    """A run whose rate falls to 0, and which is evaluated after each epoch."""
    each = math.ceil(examples / size)
    last = math.ceil(epochs * each)

    def losses(step):
        logged = {"loss": 1 + size / 100 + 1 / step, "learning_rate": 1 - (step - 1) / last}
        evaluated = {"eval_loss": (loss or parabola(size)) + 1 - step / last}
        is_due = step % each == 0 or step == last
        return (logged if step % 7 == 0 else {}) | (evaluated if is_due else {})

    trainer_state(folder, size, examples=examples, epochs=epochs, losses=losses, **state)


def test_equal_epochs_are_one_budget_whatever_their_partial_batches_add(tmp_path):
    sizes = [8, 32, 64, 128, 512]
    for size in sizes:
        annealed(tmp_path / f"job{size}", size)
    assert final_losses(tmp_path) == pytest.approx({size: parabola(size) for size in sizes})
    assert cbs.fit(tmp_path, last_loss=True).groups[0].fixed_examples == 12000


def test_the_shorter_run_that_the_answer_asks_for_gives_the_limit(tmp_path):
    sizes = [16, 32, 64, 128, 256]
    for size in sizes:
        annealed(tmp_path / f"job{size}", size, examples=7680)
    assert "on 1/1.2 of this one" in cbs.fit(tmp_path, last_loss=True).groups[0].recommendation
    annealed(tmp_path / "shorter", 64, examples=7680, epochs=4 / 1.2, loss=1.85)
    table = {"bs": [*sizes, 64], "examples": 30720, "shortened_by": [None] * 5 + [1.2]}
    (expected,) = cbs.fit(table | {"final_loss": [*map(parabola, sizes), 1.85]}).groups
    (found,) = cbs.fit(tmp_path, last_loss=True).groups
    assert 128 < found.recommended.value == expected.recommended.value


def test_without_a_planned_end_only_the_run_that_was_asked_for_is_a_shorter_one(tmp_path):
    for size in STEPS:
        lightning(tmp_path / f"v{size}", size, f"batch_size: {size}", epochs=range(6))
    lightning(tmp_path / "short", 32, "batch_size: 32", epochs=range(4))
    assert "Left out: 'short'" in notes(tmp_path, None, last_loss=True)
    (answer,) = cbs.fit(tmp_path, last_loss=True, overhead=0.5).groups
    assert answer.limit == pytest.approx(loss_at(32, 1600))


def test_training_losses_that_are_from_different_points_of_the_runs_are_refused(tmp_path):
    for size in 8, 64, 512:
        annealed(tmp_path / f"job{size}", size)
    with pytest.raises(InputError, match="'job512' stands for 73% of the way"):
        final_losses(tmp_path, loss_column="loss")


def test_a_run_that_did_not_get_to_its_end_is_left_out(tmp_path):
    for size in 32, 64, 128:
        annealed(tmp_path / f"job{size}", size)
    annealed(tmp_path / "killed", 64, epochs=3.4, loss=1, max_steps=188, summary=False)
    assert final_losses(tmp_path) == pytest.approx({b: parabola(b) for b in (32, 64, 128)})
    assert "'killed' stops at step 160 of 188" in notes(tmp_path, None, last_loss=True)


def test_a_resumed_run_is_one_run(tmp_path):
    for size in STEPS:
        # The first part went on a little after its checkpoint, and the second was resumed too.
        for part, epochs in enumerate([range(3), range(2, 4), range(4, 10)]):
            settings = f"batch_size: {size}", f"ckpt_path: {'last.ckpt' if part else 'null'}"
            lightning(tmp_path / f"version_{size}{part}", size, *settings, epochs=epochs)
    assert crossings(tmp_path, 2) == STEPS
    assert final_losses(tmp_path) == {size: loss_at(size, 128000 / size) for size in STEPS}
    lightning(tmp_path / "version_1", 32, "batch_size: 32", "ckpt_path: a", epochs=range(2))
    with pytest.raises(InputError, match="could be any of 'version_1', 'version_320'"):
        crossings(tmp_path, 2)
    runs = [
        {"name": x.name, "bs": int(x.name[8:-1] or 32), "seed": int(x.name == "version_1")}
        for x in tmp_path.iterdir()
    ]
    assert len(read_logs(tmp_path, target=2, runs=runs).runs) == 5


def test_trainer_resumed_in_another_folder_is_one_run(tmp_path):
    trainer_state(tmp_path / "first", 32, epochs=2)
    trainer_state(tmp_path / "second", 32)
    assert crossings(tmp_path, 2) == {32: 1700}


def test_a_run_that_diverged_before_its_first_evaluation_has_diverged(tmp_path):
    for size in STEPS:
        lightning(tmp_path / f"v{size}", size, f"batch_size: {size}", validates=True)
    for size in 1024, 2048:
        lines = "epoch,step,train_loss", "0,0,3", "0,1,nan"
        write(tmp_path / f"v{size}/metrics.csv", *lines)
        write(tmp_path / f"v{size}/hparams.yaml", f"batch_size: {size}")
    for options in {"target": 2}, {"last_loss": True}:
        (sweep,) = read_logs(tmp_path, **options).sweeps
        assert [run.batch_size for run in sweep.runs if run.diverged] == [1024, 2048]


def test_a_final_loss_of_0_in_a_table_stands_for_nan():
    table = {"bs": [16, 64, 256, 1024], "examples": 10**6, "final_loss": [1.9, 1.8, 1.9, 0]}
    (answer,) = cbs.fit(table).groups
    assert (answer.b_star_measured.value, answer.points[-1].diverged) == (64, 1)


def test_a_run_whose_settings_are_lost_does_not_block_the_others(tmp_path):
    for size in STEPS:
        lightning(tmp_path / f"v{size}", size, f"batch_size: {size}")
    lightning(tmp_path / "lost", 256)
    assert crossings(tmp_path, 2) == STEPS
    assert "lost records no batch size" in notes(tmp_path, 2)


def test_a_resumed_part_keeps_the_peak_rate_of_its_first_and_seeds_stay_apart():
    rows = [
        {"run": f"{b}{k > 100}", "bs": b, "step": k, "loss": loss_at(b, k), "lr": 1 / k}
        for b in STEPS
        for k in range(10, 2000, 10)
    ]
    assert crossings(rows, 2) == STEPS
    assert {run.learning_rate for run in read_logs(rows, target=2).runs} == {0.1}
    seeded = [row | {"seed": row["step"] > 100} for row in rows]
    assert len(read_logs(seeded, target=2).runs) == 8


@pytest.mark.parametrize(
    "content", ["", "\n\n", "step,loss\n", "CUDA out of memory\n", "step,loss\n10,Killed\n", "\0\0"]
)
@pytest.mark.parametrize("options", [{"target": 2}, {"last_loss": True}])
def test_one_empty_or_broken_log_does_not_block_the_others(tmp_path, content, options):
    for size in STEPS:
        rows = ((k, loss_at(size, k)) for k in range(10, 128000 // size + 1, 10))
        write(tmp_path / f"plain/bs{size}.csv", "step,loss", *rows)
        lightning(tmp_path / f"lightning/v{size}", size, f"batch_size: {size}")
        trainer_state(tmp_path / f"trainer/job{size}", size, epochs=20)
    write(tmp_path / "lightning/v1/hparams.yaml", "batch_size: 1024")
    (tmp_path / "trainer/job1").mkdir()
    for file in "plain/bs1024.csv", "lightning/v1/metrics.csv", "trainer/job1/trainer_state.json":
        (tmp_path / file).write_text(content)
        logs = read_logs(tmp_path / file.split("/")[0], **options)
        assert sorted(run.batch_size for run in logs.runs) == list(STEPS)
        assert any("Left out" in x and file.split("/")[1] in x for x in logs.notes)


def test_a_damaged_checkpoint_leaves_the_one_before_it(tmp_path):
    trainer_state(tmp_path / "checkpoint-2000", 32)
    write(tmp_path / "checkpoint-2500/trainer_state.json", '{"log_history": [{"lo')
    assert crossings(tmp_path, 2) == {32: 1700}


@pytest.mark.parametrize("name", ["Momentum", "adam_beta1", "sgd_momentum", "lambda"])
def test_a_setting_that_is_named_like_an_optimizer_is_no_column_of_steps(name):
    table = {"Batch Size": [32, 128, 512], name: 0.9, "Epochs": [21, 25, 40]}
    assert crossings(table, None, examples_per_epoch=2560) == {32: 1680, 128: 500, 512: 200}
    runs = read_logs({"bs": [8], "SGD": [90], "Momentum": [70]}).runs
    assert [run.steps for run in runs] == [90, 70]


def test_accuracies_on_equal_epochs_are_a_budget_for_each_value_of_a_setting():
    rows = [
        {"bs": b, "momentum": m, "epochs": 10, "Val Accuracy": 100 - 5 * parabola(b / best)}
        for b in (16, 32, 64, 128, 256)
        for m, best in ((0.5, 0.5), (0.9, 2))
    ]
    found = {x.label: x.b_star_measured.value for x in cbs.fit(pd.DataFrame(rows)).groups}
    assert found == {"momentum=0.5 on one budget": 32, "momentum=0.9 on one budget": 128}


def test_extrapolate_reads_the_scale_from_each_runs_settings(tmp_path):
    table = []
    for scale in 1, 4, 16:
        for size in 4, 8, 16, 32, 64, 128:
            last, loss = 4096 * scale // size, parabola(size * 8 / scale**0.5) + 1 / scale
            rows = ((0, k * last // 4 - 1, loss + 4 - k) for k in range(1, 5))
            write(tmp_path / f"{scale}/{size}/metrics.csv", "epoch,step,val_loss", *rows)
            settings = {"batch_size": size, "n_params": 1000 * scale, "seq_len": 8}
            write(tmp_path / f"{scale}/{size}/hparams.yaml", settings)
            table.append(settings | {"tokens": 32768 * scale, "final_loss": loss})
    wanted = {"parameters": 64000, "tokens": 32768 * 64}
    found, expected = (
        cbs.extrapolate(x, **wanted).groups[0].b_star.value for x in (tmp_path, table)
    )
    assert found == pytest.approx(expected)
    assert found == pytest.approx(64, rel=0.05)
    budgets = [x.objective.amount for x in read_logs(tmp_path, last_loss=True).sweeps]
    assert sorted(budgets) == [32768 * scale for scale in (1, 4, 16)]


@pytest.mark.parametrize(("length", "read"), [(8, 8), ("auto", None), (-1, None), ("null", None)])
def test_a_recorded_length_is_used_if_every_run_has_one(tmp_path, length, read):
    for size in STEPS:
        settings = f"batch_size: {size}", f"seq_len: {length if size == 32 else 8}"
        lightning(tmp_path / f"v{size}", size, *settings)
    (sweep,) = read_logs(tmp_path, last_loss=True).sweeps
    assert (len(sweep.runs), sweep.tokens_per_example) == (4, read)


@pytest.mark.parametrize("target", [1.95, 2.2])
def test_another_target_gives_what_reading_the_logs_for_it_gives(tmp_path, monkeypatch, target):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        for size in STEPS:
            lightning(tmp_path / f"{name}/v{size}", size, f"batch_size: {size}")
    for source in ["a", "b"], "a":
        first, expected = cbs.fit(source, target=2), cbs.fit(source, target=target).to_dict()
        assert first.fit(target=target).to_dict() == expected
        assert cbs.fit(first, target=target).to_dict() == expected
    monkeypatch.chdir("b")
    assert first.fit(target=target).to_dict()["groups"] == expected["groups"]
