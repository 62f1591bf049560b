"""A user's own command as the trainer."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import cbs_jax as cbs

SCRIPT = Path(__file__).with_name("trainer.py")
GRID = "--batch-sizes", "4,16,64", "--target", 1
STEPS = {4: 2020, 16: 520, 64: 150}


@pytest.fixture
def command(tmp_path):
    script = shutil.copy(SCRIPT, tmp_path)
    words = sys.executable, "-S", script, "{batch_size}", str(tmp_path / "notes")
    return lambda *more: shlex.join([*words, *more])


@pytest.fixture
def started(tmp_path):
    (notes := tmp_path / "notes").touch()
    return lambda: list(map(json.loads, notes.read_text().splitlines()))


def alive(notes):
    pids = {pid for note in notes for pid in note["pids"]}
    processes = psutil.process_iter(["status"])
    return [x for x in processes if x.pid in pids and x.info["status"] != psutil.STATUS_ZOMBIE]


def test_a_scan_leaves_the_usual_folder_and_no_process(cli, command, started, tmp_path):
    flags = "scan", "--command", command("children"), *GRID, "--jobs", 2, "--out", "out"
    code, out, _ = cli(*flags, "--json")
    assert {run["batch_size"]: run["steps"] for run in json.loads(out)["runs"]} == STEPS
    assert (code, alive(started())) == (0, [])
    assert "reported loss" in (tmp_path / "out/report.html").read_text()
    assert ["starting {up}" in x.read_text() for x in tmp_path.glob("out/logs/*")] == [True] * 3
    assert [cli(*x)[0] for x in (flags, ("fit", "out"), ("report", "out"))] == [0] * 3
    assert len(started()) == 3
    assert cbs.fit("out/runs.csv").groups[0].points[0].steps == pytest.approx(STEPS[4])
    (tmp_path / "trainer.py").write_text("")
    assert "trainer has changed" in cli(*flags)[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("behaviour", "cause", "line"),
    [
        ("crash children", "exited with code 1", "CUDA out of memory"),
        ("killed", "as when memory runs out", "starting {up}"),
        ("hang children stubborn", "for 1.5 seconds", "starting {up}"),
        ("mute", "reported nothing", "loss 0.3"),
        ("epochs", "step 0 after 30", "starting {up}"),
    ],
)
def test_a_failure_is_shown_and_the_others_go_on(
    cli, command, started, no_page, monkeypatch, behaviour, cause, line
):
    monkeypatch.setattr("cbs_jax.trainers.external.command.GRACE_SECONDS", 0.2)
    limit = 1.5 if "hang" in behaviour else 60
    code, out, err = cli(
        "scan", "--command", command(behaviour), *GRID, "--silence-limit", limit, "--json"
    )
    statuses = [run["status"] for run in json.loads(out)["runs"]]
    assert (code, statuses, alive(started())) == (0, ["reached", "failed", "reached"], [])
    assert (cause in err, f"| {line}" in err) == (True, True)


def test_values_stay_text(command, started, tmp_path):
    text = f"a b; touch {tmp_path}/made $HOME `id` {{seed}}"
    words = command(
        "", "--name={name}", "{learning_rate}", "{seed}", "{max_steps}", "{job}", '{"a": 1}'
    )
    options = {"hyperparameters": {"name": text}, "learning_rates": 1e-5, "seeds": [7]}
    cbs.scan(command=words, batch_sizes=[64], target=1, max_steps=500, **options)
    assert started()[0]["argv"] == ["", f"--name={text}", "1e-05", "7", "500", "0", '{"a": 1}']
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("true", (), "no {batch_size}"),
        ("true {batch_size} {lr}", (), "write {learning_rate}"),
        ("true {batch_size}", ("--lr", 0.1), "no {learning_rate}"),
        ("true {batch_size}", ("--seeds", 2), "no {seed}"),
        ("true {batch_size} {max_steps}", (), "give --max-steps"),
        ("true {batch_size} > log", (), "not run by a shell"),
        ("A=1 true {batch_size}", (), "no program 'A=1'"),
        ("true '{batch_size}", (), "cannot split"),
        ("true {batch_size}", ("--model", "cnn"), "drop --model"),
    ],
)
def test_a_command_that_cannot_work_is_refused_at_once(cli, text, flags, message, tmp_path):
    code, _, err = cli("scan", "--command", text, "--target", 1, *flags)
    assert (code, message in err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_command_needs_a_goal_that_it_can_be_held_to(cli):
    flags = "scan", "--command", "true {batch_size}"
    assert "give a command a --target" in cli(*flags)[2]
    assert "give --fixed-examples" in cli(*flags, "--fixed-tokens", 100)[2]


def test_the_answer_says_whether_a_command_could_anneal(command):
    fixed = cbs.scan(command=command(), batch_sizes=[16, 64], fixed_examples=6400)
    assert "cannot anneal" in str(fixed.fit())
    told = cbs.scan(command=command("", "{max_steps}"), batch_sizes=[64], target=1, max_steps=500)
    assert "If the command anneals" in str(told.fit())


@pytest.mark.slow
def test_ctrl_c_leaves_no_process_and_no_finished_run_is_repeated(command, started, tmp_path):
    flags = (
        "scan",
        "--command",
        command("hang children"),
        *map(str, GRID),
        "--out",
        tmp_path / "out",
    )
    program = [sys.executable, "-X", "importtime", "-m", "cbs_jax", *flags]
    with (tmp_path / "err").open("w") as err, subprocess.Popen(program, stderr=err) as scan:
        while len(started()) < 2 and scan.poll() is None:
            time.sleep(0.05)
        scan.send_signal(signal.SIGINT)
    assert (scan.returncode, alive(started())) == (130, [])
    assert "jax" not in {
        x.split("|")[-1].strip() for x in (tmp_path / "err").read_text().split("\n")
    }
    subprocess.run([*program, "--silence-limit", "1.5"], capture_output=True, check=True)
    assert [note["size"] for note in started()] == [4, 16, 16, 64]
