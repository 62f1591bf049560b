"""A study that prints the runs which it wants, and reads their logs when it is repeated."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.trainers.external.queue import ATTEMPTS
from tests.external import queued_trainer

PLACEHOLDERS = "{batch_size}", "{learning_rate}", "{seed}", "{max_steps}"
COMMAND = [sys.executable, "-S", "train.py", *PLACEHOLDERS]
SIZES = [2**power for power in range(3, 11)]
TARGET, BUDGET = {"target": 1, "max_steps": 20_000}, {"fixed_examples": 2**16}
ONE_RUN = {"batch_sizes": [64], "learning_rates": 0.08, "lr_scaling": "none"}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch, no_page):
    monkeypatch.chdir(tmp_path)
    shutil.copy(queued_trainer.__file__, "train.py")


def queued(study=cbs.scan, command=COMMAND, **options):
    return study(command=command, queue=True, out="out", **options)


def output_of(run):
    return queued_trainer.output(*run["command"][3:])


def write(run, text):
    Path(run["log"]).write_text(text)


def to_the_end(study, **options):
    """The finished result, and the runs of each round."""
    rounds = []
    while (result := queued(study, **options)).next:
        assert not result.finished
        rounds.append(result.next)
        for run in result.next:
            write(run, output_of(run))
    assert result.finished
    return result, rounds


@pytest.mark.parametrize("goal", [TARGET, BUDGET], ids=["target", "budget"])
@pytest.mark.parametrize("first_rate", [0.001, 0.1, 3])
def test_a_tuned_search_finds_the_size_and_its_rate_in_five_rounds(goal, first_rate):
    result, rounds = to_the_end(cbs.search, batch_sizes=SIZES, learning_rates=first_rate, **goal)
    (answer,) = result.groups
    assert len(rounds) <= 5
    assert sum(map(len, rounds)) == len(result.runs) < 60
    assert answer.recommended.interval[0] <= 159 <= answer.recommended.interval[1]
    size, rate = answer.use["batch_size"], answer.use["learning_rate"]
    assert 96 <= size <= 192
    assert 0.5 < 100 * rate / size**0.5 < 2
    assert cbs.load("out").to_dict() == result.to_dict()


def test_a_scan_takes_one_round_and_measures_what_a_driven_one_does():
    options = ONE_RUN | TARGET | {"batch_sizes": [16, 64, 256], "seeds": 2}
    result, (wanted,) = to_the_end(cbs.scan, **options)
    driven = cbs.scan(command=COMMAND, **options)
    assert [(x.run_id, x.steps) for x in result.runs] == [(x.run_id, x.steps) for x in driven.runs]
    assert result.groups[0].recommended == driven.groups[0].recommended
    # Nobody stopped the runs at the target, and their cost says so.
    assert result.examples_used == 20_000 * 2 * (16 + 64 + 256)
    assert len(wanted) == 6


def test_a_tuned_scan_has_every_size_and_seed_at_the_best_rate():
    result, rounds = to_the_end(cbs.scan, batch_sizes=SIZES[1:6], seeds=2, **BUDGET)
    points = result.groups[0].points
    assert (len(rounds) <= 5, [point.runs for point in points]) == (True, [2] * 5)
    assert all(0.7 < 100 * x.learning_rate / x.batch_size**0.5 < 1.42 for x in points)


def test_runs_that_have_not_started_are_asked_for_as_they_were():
    options = ONE_RUN | BUDGET | {"batch_sizes": [16, 64]}
    first, second = queued(**options).next
    write(first, output_of(first))
    for _ in range(ATTEMPTS + 1):
        assert queued(**options).next == [second] == cbs.load("out").next


def test_a_command_may_take_one_devices_share_of_the_batch():
    command = [*COMMAND[:3], "--per-device={batch_size/8}", "{learning_rate}"]
    result = queued(command=command, **ONE_RUN, **TARGET)
    assert (result.next[0]["command"][3], result.question.multiple_of) == ("--per-device=8", 8)
    with pytest.raises(cbs.InputError, match="by 8, so 12 cannot be run"):
        queued(command=command, **ONE_RUN | {"batch_sizes": [12]}, **TARGET)


def cut(text, lines=150):
    return "".join(text.splitlines(keepends=True)[:lines])


SPOILT = {
    "empty": lambda text: "",
    "pre-empted": lambda text: cut(text, 60),
    "cut in a line": lambda text: cut(text, 60) + '{"step": 90, "loss": 0.',
    "crashed": lambda text: cut(text, 60) + "torch.OutOfMemoryError: CUDA out of memory\n",
    "another size": lambda text: text.replace('"loss"', '"global_batch_size": 7, "loss"'),
}


@pytest.mark.filterwarnings("ignore:asking again")
@pytest.mark.parametrize("goal", [TARGET, BUDGET], ids=["target", "budget"])
@pytest.mark.parametrize("how", SPOILT)
def test_a_run_that_did_not_finish_is_asked_for_again_up_to_a_limit_and_never_measured(goal, how):
    options = ONE_RUN | goal | {"batch_sizes": [16, 64, 256]}
    logs = []
    while wanted := queued(**options).next:
        for run in wanted:
            is_spoilt = "16" in run["command"]
            write(run, SPOILT[how](output_of(run)) if is_spoilt else output_of(run))
            logs += [run["log"]] * is_spoilt
    assert len(set(logs)) == len(logs) == ATTEMPTS
    result = queued(**options)
    assert (result.finished, result.runs[0].status, result.runs[0].steps) == (True, "failed", 0)
    assert all(not (x.batch_size == 16 and x.examples_at_least) for x in result.groups[0].points)
    assert "1 run failed, at b = 16" in str(result)

    Path(logs[0]).unlink()
    assert [run["log"] for run in queued(**options).next] == logs[:1]


def test_a_run_that_was_only_slow_counts_once_it_ends():
    (run,) = queued(**ONE_RUN, **TARGET).next
    write(run, cut(output_of(run), 60))
    with pytest.warns(RuntimeWarning, match="asking again.*pre-empted or still running"):
        (again,) = queued(**ONE_RUN, **TARGET).next
    assert (again["command"], again["log"] != run["log"]) == (run["command"], True)
    write(run, output_of(run))
    (measured,) = queued(**ONE_RUN, **TARGET).runs
    assert measured.steps == pytest.approx(queued_trainer.needed(64, 0.08), rel=0.08)


@pytest.mark.parametrize("resumes_from", [0, 40])
def test_a_requeued_job_may_go_on_in_the_same_log(resumes_from):
    (run,) = queued(**ONE_RUN, **TARGET).next
    lines = output_of(run).splitlines(keepends=True)
    write(run, "".join([*lines[:60], "slurmstepd: error: CANCELLED\n", *lines[resumes_from:]]))
    (measured,) = queued(**ONE_RUN, **TARGET).runs
    assert measured.steps == pytest.approx(queued_trainer.needed(64, 0.08), rel=0.08)


def test_a_trainer_may_stop_by_itself_at_the_target():
    (run,) = queued(**ONE_RUN, **TARGET).next
    write(run, '{"step": 10, "loss": 3}\n{"step": 20, "loss": 0.9}\n')
    assert [(x.status, x.steps) for x in queued(**ONE_RUN, **TARGET).runs] == [("reached", 20)]


@pytest.mark.filterwarnings("ignore:asking again")
def test_a_trainers_own_cap_is_believed_once_a_run_has_ended_there_twice():
    def answer(runs):
        for run in runs:
            steps = range(10, 6400 // int(run["command"][3]) + 1, 10)
            write(run, "".join(f'{{"step": {k}, "loss": {2 + 1 / k}}}\n' for k in steps))
        return queued(command=[*COMMAND[:4]], batch_sizes=[16, 64], target=1)

    first, second = answer(answer([]).next).next
    assert [(x.status, x.steps) for x in answer([first]).runs] == [
        ("exhausted", 400),
        ("exhausted", 100),
    ]
    assert not Path(second["log"]).exists()


@pytest.mark.filterwarnings("ignore:asking again")
def test_an_edit_between_rounds_is_noticed_once_a_run_has_reported():
    Path("model.py").write_text("WIDTH = 1")
    Path("train.py").write_text("import model\nsave('checkpoint.pt', 'best.pt')")
    Path("checkpoint.pt").write_bytes(b"\xff earlier work")
    (run,) = queued(**ONE_RUN, **BUDGET).next
    write(run, "SyntaxError")
    Path("model.py").write_text("WIDTH = 2")
    (run,) = queued(**ONE_RUN, **BUDGET).next
    Path("checkpoint.pt").write_bytes(b"\xff what the run saved")
    Path("best.pt").write_bytes(b"\xff a new output")
    Path("slurm-1_1.out").write_text("")
    write(run, output_of(run))
    assert queued(**ONE_RUN, **BUDGET).next
    Path("model.py").write_text("WIDTH = 3")
    with pytest.raises(cbs.InputError, match=r"has changed since, in model\.py"):
        queued(**ONE_RUN, **BUDGET)


def test_the_printed_lines_and_the_script_start_the_runs(cli):
    out = "it's a $folder; here"
    flags = "--lr", 0.08, "--lr-scaling", "none", "--batch-sizes", "16,64", "--out", out
    study = "scan", "--command", " ".join(COMMAND), "--target", 1, "--max-steps", 9999, *flags
    code, text, err = cli(*study, "--queue")
    first, second = (line for line in text.splitlines() if "train.py" in line)
    assert (code, err) == (0, "")
    subprocess.run(first, shell=True, check=True)
    assert [x for x in cli(*study, "--queue")[1].splitlines() if "train.py" in x] == [second]
    subprocess.run(["sh", Path(out, "next.sh").absolute(), "1"], cwd="/", check=True)
    document = json.loads(cli(*study, "--queue", "--json")[1])
    assert (document["finished"], document["next"]) == (True, [])
    assert not Path(out, "next.sh").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"out": None}, "needs out"),
        ({"command": None, "problem": lambda trial: []}, "needs command"),
        ({"jobs": 2}, "drop jobs"),
        ({"budget": 1000}, "drop budget"),
        ({"command": [*COMMAND, "--api-key", "hunter2hunter2"]}, "seems to hold a secret"),
    ],
)
def test_what_a_queue_cannot_do_is_refused(changes, words):
    study = {"command": COMMAND, "queue": True, "out": "out", "batch_sizes": SIZES} | TARGET
    with pytest.raises(cbs.InputError, match=words) as error:
        cbs.search(**study | changes)
    assert ("hunter2" in str(error.value), Path("out").exists()) == (False, False)


LADDER = {
    "command": [*COMMAND, "{model_size}"],
    "model_sizes": [8, 16],
    "fixed_examples": [2**12, 2**14, 2**16],
    "batch_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 256],
    "learning_rates": 0.1,
    "lr_scaling": "none",
    "parameters": 1e5,
    "tokens": 8 * 2**20,
}


@pytest.mark.slow
def test_a_queued_ladder_asks_for_all_its_rungs_at_once(cli):
    result, rounds = to_the_end(cbs.ladder, **LADDER)
    assert len({Path(run["log"]).parent for run in rounds[0]}) == 6
    assert len(rounds) <= 5
    (answer,) = result.groups
    assert answer.b_star.value == pytest.approx(2**10 / 10, rel=0.15)
    assert {sweep.scale.parameters for sweep in answer.sweeps} == {6400, 25_600}
    again = cbs.extrapolate("out", parameters=1e5, tokens=8 * 2**20)
    assert again.groups[0].use == cbs.load("out").groups[0].use == answer.use
    assert not list(Path("out").rglob("next.sh"))


@pytest.mark.slow
def test_a_ladder_drives_a_command_and_resumes(cli):
    flags = "--model-sizes 8,16 --fixed-examples 4096,16384,65536 --batch-sizes 1..256 --lr 0.1"
    flags += " --lr-scaling none --parameters 1e5 --examples 1048576 --out out --json"
    study = "ladder", "--command", " ".join(LADDER["command"]), *flags.split()
    code, out, err = cli(*study)
    assert code == 0, err
    assert json.loads(out)["groups"][0]["b_star"] == pytest.approx(2**10 / 10, rel=0.15)
    logs = {log: log.read_text() for log in Path("out").rglob("*.log")}
    assert cli(*study)[1] == out
    assert logs == {log: log.read_text() for log in Path("out").rglob("*.log")}


def test_a_ladder_takes_a_function_for_each_size():
    def family(width):
        return lambda trial: queued_trainer.reports(trial.batch_size, 1, 0, trial.max_steps, width)

    options = LADDER | {"command": None, "model_sizes": 8, "parameters": None}
    assert cbs.ladder(family, **options).groups[0].b_star.value == pytest.approx(102, rel=0.15)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"command": COMMAND}, "no {model_size}"),
        ({"parameters": None}, "give parameters"),
        ({"command": [*COMMAND, "{model_size}"], "family": print}, "either a function"),
    ],
)
def test_a_ladder_of_a_command_that_cannot_answer_is_refused_before_it_trains(changes, words):
    with pytest.raises(cbs.InputError, match=words):
        queued(cbs.ladder, **LADDER | changes)
    assert not Path("out").exists()


def test_a_ladder_stops_at_the_first_sign_that_its_models_sizes_are_unknown():
    for run in queued(cbs.ladder, **LADDER).next:
        write(run, output_of(run).replace("parameters", "other"))
    with pytest.raises(cbs.InputError, match='add "parameters" to its reports'):
        queued(cbs.ladder, **LADDER)
