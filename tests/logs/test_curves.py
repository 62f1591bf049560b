"""Loss curves in each layout. The run at batch size b has loss CROSSINGS[b] / step."""

import json

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import labelled

CROSSINGS = {16: 180, 32: 100, 64: 60, 128: 40}
STEPS = range(10, 201, 10)
ROWS = [(size, step, k / step) for size, k in CROSSINGS.items() for step in STEPS]


def write(path, header, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows]))
    return path


def long(**columns):
    return [{"bs": b, "step": step, "loss": loss, **columns} for b, step, loss in ROWS]


def wide(name):
    return {"Step": STEPS} | {name(b): [k / step for step in STEPS] for b, k in CROSSINGS.items()}


def crossings(source, target=1, **options):
    runs = read_logs(source, target=target, **options).runs
    assert len(runs) == len(CROSSINGS)
    return {run.batch_size: run.steps for run in runs if run.reached}


def test_long_files(tmp_path):
    lines = tmp_path / "log.jsonl"
    lines.write_text("\n".join(map(json.dumps, long())))
    table = write(tmp_path / "log.csv", ["bs", "step", "train/loss"], ROWS[::-1])
    german = tmp_path / "german.csv"
    german.write_text(table.read_text().replace(",", ";").replace(".", ","))
    assert crossings(lines) == crossings(table) == crossings(german) == CROSSINGS
    assert cbs.fit(table, target=1).groups[0].b_crit.value == pytest.approx(128, rel=1e-3)


def test_a_run_that_falls_short_is_censored_at_its_last_value():
    run = read_logs(long(), target=0.6).runs[0]
    assert (run.steps, run.reached) == (200, False)


def test_a_wandb_export_ignores_the_twins_and_other_metrics():
    export = wide(lambda b: f"adam-bs{b} - loss")
    for b in CROSSINGS:
        for metric in ("loss__MIN", "loss__MAX", "_step", "grad_norm"):
            export[f"adam-bs{b} - {metric}"] = [0] * len(STEPS)
    assert crossings(export) == CROSSINGS


def test_batch_sizes_come_from_a_table_of_runs(tmp_path):
    export = wide(lambda b: f"brisk-sun-{b + 1} - loss")
    rows = [(f"brisk-sun-{b + 1}", "finished", b, "lion") for b in CROSSINGS]
    runs = write(tmp_path / "runs.csv", ["Name", "State", "batch_size", "optimizer"], rows)
    assert crossings(export, runs=runs) == CROSSINGS
    assert cbs.fit(export, target=1, runs=runs).groups[0].label == "lion"
    with pytest.raises(InputError, match="--runs"):
        crossings(export)
    with pytest.raises(InputError, match="no row for 'brisk-sun-129"):
        crossings(export, runs=write(runs, ["Name", "State", "bs", "optimizer"], rows[:-1]))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("{}", None),
        ("adam - bs{}", None),
        ("b1=0.9_bs={}", None),
        ("x3-n{}", r"n(\d+)"),
        ("7x{}", r"(7)x(?P<bs>\d+)"),
    ],
)
def test_batch_sizes_come_from_names(name, pattern):
    assert crossings(wide(name.format), pattern=pattern) == CROSSINGS


def test_names_also_give_groups_rates_and_seeds():
    export = wide("adam_lr1e-3_bs{}_seed1".format) | wide("sgd_lr0.1_bs{}_seed2".format)
    runs = labelled(read_logs(export, target=1))
    found = {(labels["name"], run.learning_rate, run.seed) for labels, run in runs}
    assert found == {("adam", 0.001, 1), ("sgd", 0.1, 2)}


@pytest.mark.parametrize("name", ["bs{}k", "bs{},024", "bs2^{}"])
def test_a_name_is_not_read_in_part(name):
    with pytest.raises(InputError, match="found no batch size"):
        crossings(wide(name.format))


def test_a_folder_of_tensorboard_downloads(tmp_path):
    for size in CROSSINGS:
        rows = [(1.7e9 + step / 2, step, loss) for b, step, loss in ROWS if b == size]
        write(tmp_path / f"run-bs{size}-tag-loss.csv", ["Wall time", "Step", "Value"], rows)
    assert crossings(tmp_path) == CROSSINGS
    assert all(r.seconds == r.steps / 2 for r in read_logs(tmp_path, target=1).runs)


def test_rates_tell_runs_apart_but_a_schedule_does_not():
    runs = read_logs(long(lr=0.1) + long(lr=0.2), target=1).runs
    assert sorted(run.learning_rate for run in runs) == [0.1] * 4 + [0.2] * 4
    assert crossings([row | {"lr": 0.1 ** (row["step"] // 80)} for row in long()]) == CROSSINGS


def test_runs_that_nothing_tells_apart_are_refused():
    twins = long() + [row | {"loss": row["loss"] + 0.1} for row in long()]
    with pytest.raises(InputError, match="several values at step 10"):
        crossings(twins)


def test_a_resumed_run_keeps_its_later_values():
    assert crossings([{"bs": 16, "step": 50, "loss": 0.1}, *long()]) == CROSSINGS


def test_a_batch_size_that_grows_during_a_run_is_refused():
    ramp = [{"run": "a", "bs": 8 if k < 99 else 16, "step": k, "loss": 50 / k} for k in STEPS]
    with pytest.raises(InputError, match="changes from 8 to 16"):
        read_logs(ramp, target=1)


def test_accuracy_rises_to_its_target():
    rows = [{"bs": b, "step": step, "val_acc": 2 - loss} for b, step, loss in ROWS]
    assert crossings(rows, loss_column="val_acc") == CROSSINGS
    with pytest.raises(InputError, match="--higher-is-better"):
        crossings(rows, loss_column="val_acc", higher_is_better=False)


def test_updates_per_step_and_devices_scale_the_curves():
    scaled = crossings(long(), updates_per_step=5, devices=2)
    assert scaled == {2 * b: 5 * k for b, k in CROSSINGS.items()}


@pytest.mark.parametrize("smooth", [0.6, 5])
def test_smoothing_agrees_with_pandas(smooth):
    loss = pytest.importorskip("pandas").Series([180 / step for step in STEPS])
    window = loss.ewm(alpha=1 - smooth) if smooth < 1 else loss.rolling(smooth, center=True)
    curve = read_logs(long(), target=1, smooth=smooth).runs[0].curve
    assert curve["value"][2:-2] == pytest.approx(window.mean().to_numpy()[2:-2])


def with_batch_noise(steps_of):
    """The true loss is the same at equal examples, and a mini-batch's varies as 1/√b around it."""
    rng = np.random.default_rng(0)
    return [
        {"bs": b, "step": step, "train_loss": true * rng.gamma(b / 2, 2 / b), "val_loss": true}
        for b in (4, 8, 16, 32)
        for step in range(1, steps_of(b) + 1)
        for true in [0.2 + 1000 / (b * step)]
    ]


def test_a_noisy_loss_reaches_the_target_when_its_trend_does():
    rows = with_batch_noise(lambda b: 2000)
    true = {b: 4000 / b for b in (4, 8, 16, 32)}
    assert crossings(rows, 0.45) == pytest.approx(true, abs=1)
    noisy = {"loss_column": "train_loss"}
    assert crossings(rows, 0.45, **noisy) == pytest.approx(true, rel=0.25)
    assert crossings(rows, 0.45, **noisy, smooth=201) == pytest.approx(true, rel=0.25)
    assert crossings(rows, 0.45, **noisy, smooth=1)[4] < true[4] / 3
    assert "noise still takes off" in str(cbs.fit(rows, target=0.45, **noisy, smooth=3))


def test_smoothing_that_delays_a_steady_loss_is_named():
    assert "b = 16, 32, 64, 128, smoothing adds" in str(cbs.fit(long(), target=1.5, smooth=0.7))
    assert "smoothing adds" not in str(cbs.fit(long(), target=1, smooth=3))


def test_curves_on_equal_data_are_judged_by_their_last_loss():
    ends = {16: 1.80, 32: 1.79, 64: 1.86, 128: 1.99}
    rows = [
        {"bs": b, "step": step, "loss": end + 1 / step - b / 1280, "lr": 1 - step * b / 1400}
        for b, end in ends.items()
        for step in range(1, 1280 // b + 1)
    ]
    table = {"batch_size": list(ends), "examples": [1280] * 4, "final_loss": list(ends.values())}
    (found,), (expected,) = cbs.fit(rows, last_loss=True).groups, cbs.fit(table).groups
    assert found.fixed_examples == 1280
    assert [x.final_loss for x in found.points] == pytest.approx(list(ends.values()))
    assert found.b_star.value == pytest.approx(expected.b_star.value)
    assert "The rate anneals" in str(cbs.fit(rows, target=2, steps_unit="updates"))


@pytest.mark.parametrize(
    ("steps_of", "options", "words"),
    [
        (lambda b: 100, {"loss_column": "val_loss"}, "none of another size"),
        (lambda b: 3200 // b, {"target": 1}, "not both"),
    ],
)
def test_last_losses_that_cannot_be_compared_are_refused(steps_of, options, words):
    with pytest.raises(InputError, match=words):
        cbs.fit(with_batch_noise(steps_of), last_loss=True, **options)


def test_epochs_that_come_to_equal_steps_are_not_steps_to_a_target():
    table = {"batch_size": [16, 32, 64, 128], "epochs": [5, 10, 20, 40]}
    with pytest.raises(InputError, match="fixed length"):
        cbs.fit(table | {"val_loss": [0.33, 0.31, 0.3, 0.29]}, examples_per_epoch=50_000)
