"""Names and values that look like something else. Each is read rightly, or is a question."""

import pytest

from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import (
    STEPS,
    crossings,
    labelled,
    lightning,
    loss_at,
    notes,
    trainer_state,
    write,
)

EVERY = range(10, 2001, 10)
FINAL = {16: 3.2, 32: 3.0, 64: 3.1}


def steps_table(name, factor, **columns):
    return {name: [size // factor for size in STEPS], "steps": list(STEPS.values())} | columns


def rows_with(fields):
    return [{"batch_size": b, "step": k} | fields(b, k) for b in STEPS for k in EVERY]


def final_losses(source, **options):
    return {run.batch_size: run.final_loss for run in read_logs(source, **options).runs}


def test_the_mean_in_which_trainers_nan_began_reaches_no_target(tmp_path):
    for size in STEPS:
        trainer_state(tmp_path / f"job{size}", size, epochs=9)
    history = {20: 4.0, 40: 3.6, 60: 3.3, 80: 1.1, 100: 0.0, 120: 0.0}
    trainer_state(
        tmp_path / "job256", 256, losses=lambda k: {"loss": history[k]} if k in history else {}
    )
    assert crossings(tmp_path, 2) == STEPS
    assert [x.batch_size for x in read_logs(tmp_path, target=2).runs if x.diverged] == [256]
    assert "add 1 to the losses" in notes(tmp_path, 2)


def test_a_size_that_is_only_one_devices_size_again_is_a_question():
    parts = [size // 4 for size in STEPS]
    table = steps_table("train_batch_size", 4, micro_batch_size=parts, grad_accum=4)
    with pytest.raises(InputError, match="--devices 'grad_accum'"):
        crossings(table, None)
    assert crossings(table, None, devices="grad_accum") == STEPS
    assert crossings(table | {"train_batch_size": list(STEPS)}, None) == STEPS
    # Trainer's size already has the GPUs of one process.
    table |= {"micro_batch_size": [size // 8 for size in STEPS], "n_gpu": 2}
    with pytest.raises(InputError, match="--devices 'grad_accum' "):
        crossings(table, None)


@pytest.mark.parametrize("name", ["per_device_batch_size", "batch_size"])
def test_a_number_of_devices_leaves_the_accumulation_in(name):
    assert crossings(steps_table(name, 8, accum_steps=2), None, devices=4) == STEPS


@pytest.mark.parametrize("name", ["gas", "n_accum_steps", "nproc_per_node", "loss_accumulations"])
def test_any_name_for_a_factor_is_a_question(name):
    table = steps_table("batch_size", 2, **{name: 2})
    with pytest.raises(InputError, match=f"'{name}'.*--devices"):
        crossings(table, None)
    assert crossings(table, None, devices=name) == STEPS


def test_devices_that_may_share_a_batch_are_a_question():
    table = steps_table("micro_batch_size", 4, world_size=8, pipeline_parallel_size=2)
    with pytest.raises(InputError, match="'pipeline_parallel_size'.*--devices"):
        crossings(table, None)
    assert crossings(table, None, devices=4) == STEPS
    assert crossings(table | {"pipeline_parallel_size": 1, "world_size": 4}, None) == STEPS


@pytest.mark.parametrize(
    ("form", "factor"),
    [
        ("-ga{}", "accumulation"),
        ("_accum{}", "accumulation"),
        ("x{}", "devices"),
        ("_{}gpus", "devices"),
        ("-{}nodes", "nodes"),
    ],
)
def test_a_factor_in_a_runs_name_is_a_question(form, factor):
    called = {size: "bs32" + form.format(size // 32) * (size > 32) for size in STEPS}
    table = {"step": EVERY} | {called[b]: [loss_at(b, k) for k in EVERY] for b in STEPS}
    with pytest.raises(InputError, match=f"--devices '{factor}'"):
        crossings(table, 2)
    assert crossings(table, 2, devices=factor) == STEPS
    rows = [{"run": called[b], "batch_size": 32, "steps": k} for b, k in STEPS.items()]
    with pytest.raises(InputError, match=f"--devices '{factor}'"):
        crossings(rows, None)
    assert crossings(rows, None, devices=factor) == STEPS


def test_factors_that_lightning_did_not_record_may_be_in_the_names(tmp_path):
    for size in STEPS:
        lightning(tmp_path / f"ga{size // 32}-2gpus", size, "batch_size: 16")
    with pytest.raises(InputError, match="--devices N"):
        crossings(tmp_path, 2)
    assert crossings(tmp_path, 2, devices=2) == STEPS


@pytest.mark.parametrize("name", ["eval_books_loss", "valid_loss/dataloader_idx_0", "val_lm_loss"])
def test_the_held_out_loss_of_one_set_is_preferred_and_that_of_two_is_a_question(name):
    rows = rows_with(lambda b, k: {"loss": loss_at(b, k) - 0.2, name: loss_at(b, k)})
    assert crossings(rows, 2) == STEPS
    rows = [row | {"eval_code_loss": row[name] + 0.1} for row in rows]
    with pytest.raises(InputError, match="--loss-column"):
        crossings(rows, 2)
    assert crossings(rows, 2, loss_column=name) == STEPS


def test_a_loss_that_is_logged_only_in_terms_is_a_question():
    rows = rows_with(lambda b, k: {"train/cls_loss": loss_at(b, k), "val/cls_loss": 1})
    with pytest.raises(InputError, match="--loss-column"):
        crossings(rows, 2)


def test_a_value_loss_is_not_held_out():
    rows = rows_with(lambda b, k: {"loss": loss_at(b, k), "value_loss": loss_at(b, k) + 0.2})
    assert crossings(rows, 2) == STEPS


@pytest.mark.parametrize("name", ["Valid. loss", "val_mlm_loss"])
def test_a_printed_held_out_loss_is_preferred(tmp_path, name):
    for b in STEPS:
        lines = (
            f"step {k}: train loss {loss_at(b, k) - 0.2} {name} {loss_at(b, k)}" for k in EVERY
        )
        write(tmp_path / f"bs{b}.log", *lines)
    assert crossings(tmp_path, 2) == STEPS


@pytest.mark.parametrize("options", [{}, {"last_loss": True}])
def test_a_table_of_runs_has_equal_data_by_its_whole_sizes(options):
    shared = {"per_device_batch_size": 4, "num_gpus": 2}
    rows = [
        {"name": f"job-{b}", "accum_steps": b // 8, "global_step": 6400 // b}
        | {"train/loss": b / 50, "eval/loss": loss}
        | shared
        for b, loss in FINAL.items()
    ]
    assert final_losses(rows, **options) == FINAL


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"final_train_loss": [1, 2, 3], "val_loss": FINAL}, {}),
        ({"warmup_iters": [40, 20, 10], "val_loss": FINAL}, {"loss_column": "val_loss"}),
        ({"train_ppl": [1, 2, 3], "ppl": FINAL}, {"loss_column": "ppl"}),
        ({"ppl": FINAL}, {"loss_column": "ppl", "last_loss": True}),
    ],
)
def test_a_table_of_final_values_is_read_by_the_held_out_or_the_named_one(columns, options):
    assert final_losses({"batch_size": list(FINAL)} | columns, **options) == FINAL


def test_curves_of_a_score_are_judged_by_their_ends():
    rows = [
        {"batch_size": b, "iteration": k, "val_acc": k * b / 6400 / loss}
        for b, loss in FINAL.items()
        for k in range(20, 6400 // b + 1, 20)
    ]
    expected = {size: 1 - 1 / loss for size, loss in FINAL.items()}
    assert final_losses(rows, last_loss=True, loss_column="val_acc") == pytest.approx(expected)


@pytest.mark.parametrize("name", ["schedule", "lora_rank", "warmup_iters"])
def test_any_column_that_was_swept_makes_groups(name):
    rows = [{"bs": b, name: x, "steps": x * k} for b, k in STEPS.items() for x in (1, 2)]
    found = {(x[name], run.batch_size): run.steps for x, run in labelled(read_logs(rows))}
    assert found == {(str(x), b): x * k for b, k in STEPS.items() for x in (1, 2)}
    for other in "seed", "rep", "lr":
        assert len(read_logs([row | {other: row[name]} for row in rows]).sweeps) == 1


@pytest.mark.parametrize("name", ["batch size", "global_batch_size"])
def test_a_printed_ramp_is_left_out(tmp_path, name):
    for b in *STEPS, 256:
        sizes = {k: 32 if b == 256 and k < 100 else b for k in EVERY}
        lines = (f"step {k}, {name} {x}, loss {loss_at(b, k)}" for k, x in sizes.items())
        write(tmp_path / f"bs{b}.log", *lines)
    assert crossings(tmp_path, 2) == STEPS


def test_a_ramp_that_only_the_tokens_show_is_left_out():
    def fields(b, k):
        return {"loss": loss_at(b, k), "tokens": 64 * b * (k - 0.75 * min(k, 200) * (b == 512))}

    assert crossings(rows_with(fields), 2) == {b: k for b, k in STEPS.items() if b != 512}


def test_nemos_lines_give_the_global_step_and_batch(tmp_path):
    for b in STEPS:
        lines = (
            f"Training epoch 0, iteration {k % 500}/499 | global_batch_size: {b} | "
            f"global_step: {k} | reduced_train_loss: {loss_at(b, k)}"
            for k in EVERY
        )
        write(tmp_path / f"job-{b}.log", *lines)
    assert crossings(tmp_path, 2) == STEPS


@pytest.mark.parametrize("filler", [0, -1])
def test_what_stands_for_no_loss_is_none(filler):
    def fields(b, k):
        return {"loss": loss_at(b, k) - 0.2, "val_loss": filler if k % 100 else loss_at(b, k)}

    assert crossings(rows_with(fields), 2) == STEPS
    table = {"batch_size": [*FINAL, 128], "final_loss": [*FINAL.values(), filler]}
    assert final_losses(table) == FINAL | {128: None}


def test_negative_losses_are_kept():
    losses = {16: 0.5, 32: -1.5, 64: 0.25}
    assert final_losses({"batch_size": list(losses), "final_loss": losses}) == losses
    assert crossings(rows_with(lambda b, k: {"loss": loss_at(b, k) - 3}), -1) == STEPS


def test_a_loss_by_step_is_used_where_the_first_epoch_is_past_the_target():
    def fields(b, k):
        return {"loss_step": loss_at(b, k), "loss_epoch": None if k % 1000 else loss_at(b, k)}

    assert crossings(rows_with(fields), 2) == STEPS
