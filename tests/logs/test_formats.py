"""Each tool's files, laid out as the tool writes them."""

import contextlib
import json
import pickle
import sqlite3
import zipfile

import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

import cbs_jax as cbs
from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import BY_EPOCH, CROSSINGS, EXAMPLES, crossings, curve, epochs, notes, write

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
RUNS = list(enumerate(CROSSINGS))


class Unloadable:
    def __reduce__(self):
        return pytest.fail, ("the pickle was loaded",)


def trainer_state(folder, size, recorded, last=1200):
    history = [{"epoch": k * size / EXAMPLES, "loss": x, "step": k} for k, x in curve(size)[:last]]
    history = [row | {"train_runtime": 1} for row in history]  # As when it counts tokens.
    history.append({"step": last, "train_loss": 0.1, "train_runtime": 9})
    state = {"epoch": last * size / EXAMPLES, "global_step": last, "log_history": history}
    write(folder / "trainer_state.json", state | {"train_batch_size": recorded})


def test_hugging_face_is_read_from_each_runs_latest_checkpoint(tmp_path):
    for index, size in RUNS:
        for last in 30, 1000, 90:
            trainer_state(tmp_path / f"run{index}/checkpoint-{last}", size, size, last)
    assert crossings(tmp_path) == CROSSINGS
    assert "per device" in str(cbs.fit(tmp_path, target=1))
    assert crossings(tmp_path / "run1/checkpoint-1000/trainer_state.json", devices=2) == {64: 120}


def test_hugging_faces_accumulation_is_read_or_its_lack_is_noticed(tmp_path):
    for index, size in RUNS:
        trainer_state(tmp_path / f"run{index}", size, 4)
    with pytest.raises(InputError, match="differ in their devices or accumulation"):
        crossings(tmp_path)
    for index, size in RUNS:
        state = {"hook": Unloadable(), "num_processes": 2}
        arguments = {"gradient_accumulation_steps": size // 8, "distributed_state": state}
        with zipfile.ZipFile(tmp_path / f"run{index}/training_args.bin", "w") as archive:
            archive.writestr("training_args/data.pkl", pickle.dumps(arguments, 2))
    assert crossings(tmp_path) == CROSSINGS
    assert crossings(tmp_path, devices=4) == {2 * size: k for size, k in CROSSINGS.items()}


def test_a_models_name_is_no_batch_size(tmp_path):
    for index, size in RUNS:
        trainer_state(tmp_path / f"vit-b128-try{index}", size, size)
    assert crossings(tmp_path) == CROSSINGS


def lightning(folder, size, *settings):
    rows = [(k * size // EXAMPLES, k - 1, x, "") for k, x in curve(size)]
    write(
        folder / "metrics.csv", "epoch,step,train_loss_epoch,train_loss_step", *rows, (99, 9, "", 0)
    )
    write(folder / "hparams.yaml", "act: !!python/name:torch.nn.ReLU ''", *settings)


def test_lightning(tmp_path):
    for index, size in RUNS:
        settings = f"data:\n  batch_size: {size // 2}", "accumulate_grad_batches: 2", "lr: 1e-3"
        lightning(tmp_path / f"version_{index}", size, *settings)
    assert crossings(tmp_path) == CROSSINGS
    assert {run.learning_rate for run in read_logs(tmp_path, target=1).runs} == {0.001}
    assert max(crossings(tmp_path, devices=2)) == 256
    table = {"name": [f"version_{i}/metrics" for i, _ in RUNS], "bs": [1, 2, 3, 4]}
    assert crossings(tmp_path, runs=table)[2] == 120


def test_a_swept_setting_makes_groups_and_one_that_follows_the_size_does_not(tmp_path):
    for index, size in RUNS:
        for decay in 0, 1:
            settings = f"batch_size: {size}", f"decay: {decay}", f"warmup: {index}"
            lightning(
                tmp_path / f"version_{index}{decay}", size, *settings, f"out: x{index}{decay}"
            )
    logs = read_logs(tmp_path, target=1)
    assert {tuple(sweep.labels.items()) for sweep in logs.sweeps} == {(("decay", x),) for x in "01"}
    assert "also differ in 'config.warmup'" in " ".join(logs.notes)


def test_keras_csv(tmp_path):
    for size in CROSSINGS:
        rows = ((epoch, loss, "NA") for epoch, loss in enumerate(epochs(size)))
        write(tmp_path / f"bs{size}/training.log", "epoch,loss,val_loss", *rows)
    assert crossings(tmp_path, examples_per_epoch=EXAMPLES) == BY_EPOCH
    assert crossings(tmp_path / "bs32/training.log", examples_per_epoch=EXAMPLES) == {32: 130}


def test_ultralytics_accumulates_to_its_nominal_batch(tmp_path):
    for index, size in RUNS:
        rows = ((f"{epoch:>9}", 2, -loss) for epoch, loss in enumerate(epochs(size), 1))
        write(
            tmp_path / f"train{index}/results.csv", "    epoch, box_loss, metrics/mAP50(B)", *rows
        )
        settings = f"batch: {size if index else 4}", "nbs: 16", "optimizer: auto", "lr0: 0.01"
        write(tmp_path / f"train{index}/args.yaml", *settings)
    options = {"examples_per_epoch": EXAMPLES, "loss_column": "mAP50(B)"}
    assert crossings(tmp_path, -1, **options) == BY_EPOCH
    assert read_logs(tmp_path, target=-1, **options).runs[0].learning_rate is None


def test_timm_counts_epochs_from_0_and_drops_the_last_batch(tmp_path):
    for index, size in RUNS:
        rows = enumerate(loss for _, loss in curve(size, EXAMPLES // size)[:20])
        write(tmp_path / f"{index}-resnet/summary.csv", "epoch,train_loss", *rows)
        settings = f"batch_size: {size // 2}", "grad_accum_steps: 2", "lr: null"
        write(tmp_path / f"{index}-resnet/args.yaml", *settings)
    assert crossings(tmp_path, examples_per_epoch=EXAMPLES) == {16: 200, 32: 120, 64: 66, 128: 42}


def test_mlflows_folder_without_its_deleted_runs(tmp_path):
    for index, size in [*RUNS, (9, 16)]:
        run, stage = tmp_path / f"0/id{index}", "deleted" if index == 9 else "active"
        write(run / "meta.yaml", f"lifecycle_stage: {stage}", "run_name: same")
        write(run / "metrics/train/loss", *(f"{17 * 10**11 + k} {x} {k}" for k, x in curve(size)))
        write(run / "metrics/lr", "1700000000000 0.1 0 data 1f")
        write(run / "metrics/system/cpu", *(f"1700000000000 1 {k}" for k in range(9999)))
        write(run / "params/batch_size", size)
    assert crossings(tmp_path) == CROSSINGS
    assert read_logs(tmp_path, target=1).runs[0].seconds == pytest.approx(0.2, rel=0.01)


def test_mlflows_database_without_its_deleted_runs_and_with_its_nans(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "my #1.db")) as database, database:
        database.executescript(
            """
            CREATE TABLE experiments (experiment_id, lifecycle_stage);
            CREATE TABLE runs (run_uuid, name, experiment_id, lifecycle_stage, start_time);
            CREATE TABLE params (run_uuid, key, value);
            CREATE TABLE metrics (run_uuid, key, step, value, is_nan, timestamp);
            INSERT INTO experiments VALUES (1, 'active');
            """
        )
        for index, size in [*RUNS, (8, 256), (9, 16)]:
            run, stage = f"id{index}", "deleted" if index == 9 else "active"
            rows = [(k, x, 0) for k, x in curve(min(size, 128))]
            rows = [*rows[:5], (6, 0, 1)] if size == 256 else rows
            database.execute("INSERT INTO runs VALUES (?, 'same', 1, ?, 0)", (run, stage))
            database.execute("INSERT INTO params VALUES (?, 'batch_size', ?)", (run, str(size)))
            database.executemany(f"INSERT INTO metrics VALUES ('{run}', 'loss', ?, ?, ?, 0)", rows)
    before = sorted(tmp_path.iterdir())
    assert crossings(tmp_path) == crossings(tmp_path / "my #1.db") == CROSSINGS
    assert [x.batch_size for x in read_logs(tmp_path, target=1).runs if x.diverged] == [256]
    assert sorted(tmp_path.iterdir()) == before


def test_mlflows_csv_exports(tmp_path):
    rows = (("same", f"id{i}", "loss", k, x) for i, size in RUNS for k, x in curve(size))
    history = write(tmp_path / "loss.csv", "Run,Run ID,metric,step,value", *rows)
    rows = ((f"id{index}", "FINISHED", size, "same") for index, size in RUNS)
    runs = write(
        tmp_path / "runs.csv", "run_id,status,params.batch_size,tags.mlflow.runName", *rows
    )
    assert crossings(history, runs=runs) == CROSSINGS


def test_ray_tunes_iterations_are_asked_about(tmp_path):
    for index, size in RUNS:
        config = {"train_loop_config": {"batch_size": size}, "epochs": 99}
        results = enumerate(epochs(size), 1)
        rows = ({"loss": x, "training_iteration": i, "config": config} for i, x in results)
        write(tmp_path / f"trial_{index}/result.json", *rows)
        write(tmp_path / f"trial_{index}/params.json", config)
    assert crossings(tmp_path, examples_per_epoch=EXAMPLES) == BY_EPOCH
    with pytest.raises(InputError, match="count reports"):
        crossings(tmp_path)


def events(folder, *records, number=1):
    """A record is an event, or a tag, a step and a value."""
    folder.mkdir(parents=True, exist_ok=True)
    with (file := folder / f"events.out.tfevents.{number}").open("wb") as stream:
        for event in records:
            if isinstance(event, tuple):
                tag, step, value = event
                kind = {"simple_value": value} if step % 2 else {"tensor": make_tensor_proto(value)}
                event = Event(step=step, summary={"value": [{"tag": tag} | kind]})
            RecordWriter(stream).write(event.SerializeToString())
    return file


def losses(size, every=1):
    return [("Loss/train", step, loss) for step, loss in curve(size, every)[:250]]


@pytest.mark.parametrize("place", [".", "1700000000.5"])
def test_tensorboards_hparams_beside_the_scalars_or_below_them(tmp_path, place):
    for index, size in RUNS:
        events(tmp_path / f"exp{index}", *losses(size))
        settings = Event(summary=hparams_pb({"bsize": size}))
        events(tmp_path / f"exp{index}" / place, settings, ("hparam/loss", 0, 0.1), number=2)
    assert crossings(tmp_path) == CROSSINGS


def test_keras_events_are_by_epoch_and_its_iterations_tell_how_long_one_is(tmp_path):
    for size in CROSSINGS:
        events(tmp_path / f"bs{size}/train", *(("epoch_loss", *x) for x in enumerate(epochs(size))))
    assert crossings(tmp_path, examples_per_epoch=EXAMPLES) == BY_EPOCH
    with pytest.raises(InputError, match="counts epochs"):
        crossings(tmp_path)
    for size in CROSSINGS:
        last = "evaluation_loss_vs_iterations", 20 * -(-EXAMPLES // size), 1.0
        events(tmp_path / f"bs{size}/validation", ("epoch_loss", 19, 1.0), last)
    assert crossings(tmp_path) == BY_EPOCH


@pytest.mark.parametrize(
    ("restart", "found"),
    [
        ([Event(step=150, session_log={"status": SessionLog.START})], {}),
        (losses(16)[100:], {16: 200}),
    ],
)
def test_a_restart_discards_the_events_from_its_step_on(tmp_path, restart, found):
    events(tmp_path / "bs16", *losses(16, 10)[:15], ("Loss/train", 155, 0.1))
    events(tmp_path / "bs16", *restart, number=2)
    assert crossings(tmp_path) == found


def test_steps_that_start_again_in_each_epoch_are_no_restart(tmp_path):
    events(tmp_path / "bs16", *((tag, (step - 1) % 25, x) for tag, step, x in losses(16)))
    with pytest.raises(InputError, match="several values"):
        crossings(tmp_path)


def test_events_are_read_up_to_a_cut_and_refused_for_a_bad_checksum(tmp_path):
    file = events(tmp_path / "bs16", *losses(16))
    file.write_bytes(content := file.read_bytes()[:-7])
    assert (crossings(tmp_path), "cut short" in notes(tmp_path)) == ({16: 200}, True)
    file.write_bytes(content[:25] + b"?" + content[26:])
    with pytest.raises(InputError, match="damaged at byte 0"):
        crossings(tmp_path)


def test_mlperfs_logs_with_a_target_and_by_their_own(tmp_path):
    def line(key, value=None, **metadata):
        return "0: :::MLLOG " + json.dumps({"key": key, "value": value, "metadata": metadata})

    for index, size in RUNS:
        checks = curve(size)[: CROSSINGS[size]]
        checks = (line("eval_accuracy", x, samples_count=k * size) for k, x in checks)
        end = line("run_stop", status="success" if index else "aborted")
        write(
            tmp_path / f"result_{index}.txt", line("global_batch_size", size), "noise", *checks, end
        )
    assert crossings(tmp_path) == CROSSINGS
    assert crossings(tmp_path, None) == {32: 120, 64: 65, 128: 42}


@pytest.mark.parametrize(
    ("benchmark", "count", "options"),
    [("bert", 51200, {}), ("gpt3", 51200 * 2048, {}), ("resnet", 4, {"examples_per_epoch": 12800})],
)
def test_mlperfs_convergence_points_in_each_benchmarks_unit(tmp_path, benchmark, count, options):
    point = {"Benchmark": benchmark, "BS": 16, "Epochs to converge": [count, 2 * count]}
    runs = read_logs(write(tmp_path / "rcps.json", {"ref": point}), **options).runs
    assert [run.steps for run in runs] == [3200, 6400]


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("iter {}: loss {:.6f}, time 41.00ms", None),
        ("12:01:07 | Epoch [1/9] | Step {:,} | train_loss={:.4e} | val loss 9", None),
        ("{{'loss': {1}, 'step': {0}}}", None),
        ("\x1b[31msteps={} \x1b[32mloss={} | aux loss 0.1 | time per iter: 0.5", None),
        ("[train] step {0} loss {1}\n[eval] step {0} loss 0.1", None),
        ("{} -> ce {}", r"(?P<step>\d+) -> ce (?P<loss>\S+)"),
    ],
)
def test_text_logs(tmp_path, line, pattern):
    for size in CROSSINGS:
        lines = (line.format(*x) for x in curve(size))
        write(tmp_path / f"bs{size}.out", 'Loading, please "wait', *lines)
    write(tmp_path / "bs256.out", "Out of memory")
    assert crossings(tmp_path, line_pattern=pattern) == CROSSINGS


@pytest.mark.parametrize(
    ("start", "kind"),
    [(b"SQLite format 3\0", "database"), (b"\x80\x04\x95", "saved"), (b":W&B\xe1", "Weights")],
)
def test_what_cannot_be_read_is_named(tmp_path, start, kind):
    (tmp_path / "runs.db").write_bytes(start)
    with pytest.raises(InputError, match=f"seems to be .*{kind}"):
        crossings(tmp_path)
