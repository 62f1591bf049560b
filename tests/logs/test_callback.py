"""The files of our own callback, which give what a driven study found."""

import json
import math
import runpy
import sys
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import STEPS, crossings, loss_at, notes, trainer_state, write

TRAINER = """
import json, math, pathlib, random, sys, time

def train(size, rate, seed, last):
    noise = random.Random(f"{size} {rate} {seed}").gauss(1, 0.02)
    needed = noise * (20 + 640 / size) * (1 + math.log2(rate / (0.01 * size**0.5)) ** 2 / 4)
    file, step = pathlib.Path("outputs", f"cbs_jax-{time.time_ns()}.jsonl"), 0
    file.parent.mkdir(exist_ok=True)
    while step < last:
        step = min(step + max(2, step // 10), last)
        loss = 1 + (needed / step) ** 0.5 + 0.02 * (size**-0.5 - 0.2)
        report = dict(step=step, loss=loss, global_batch_size=size, learning_rate=rate)
        report |= dict(seed=seed, max_steps=last)
        with file.open("a") as stream:
            print(json.dumps(report), file=stream)
        yield report

if __name__ == "__main__":
    for report in train(*map(json.loads, sys.argv[1:])):
        print(json.dumps(report), flush=True)
"""
SIZES = [2**power for power in range(9)]


def reports(size, steps=range(10, 2001, 10), shift=0, **fields):
    settings = {"global_batch_size": size, "learning_rate": 0.1, "seed": 0, "max_steps": 2000}
    return [{"step": k, "loss": loss_at(size, k) + shift} | settings | fields for k in steps]


def on_budget(size, examples=64000, **fields):
    last = examples // size
    return reports(size, [*range(10, last, 10), last], max_steps=last, **fields)


def test_they_are_their_folders_runs_and_the_tools_own_files_are_not(tmp_path):
    for size in STEPS:
        timing = {"seconds_per_step": 0.5, "devices": 2, "microbatch_size": 8}
        counts = {"parameters": 99, "examples": 10, "tokens": 70}
        write(tmp_path / f"cbs_jax-{size}.jsonl", *reports(size, **timing, **counts))
    trainer_state(tmp_path / "checkpoint-2000", 32, recorded=8, summary=False)
    (tmp_path / "cbs_jax-empty.jsonl").touch()
    assert crossings(tmp_path, 2) == STEPS
    (sweep,) = read_logs(tmp_path, target=2).sweeps
    run = sweep.by_size[32][0]
    assert (run.seconds, run.devices, run.microbatch_size) == (850, 2, 8)
    assert (sweep.parameters, sweep.tokens_per_example) == (99, 7)
    assert crossings(tmp_path, 2, loss_column="loss") == {8: 1700}


def test_saved_output_is_the_same_format(tmp_path):
    for size in STEPS:
        lines = (f"[rank 0] {json.dumps(x)}\nsaving {x['step']}" for x in reports(size))
        write(tmp_path / f"slurm-{size}1.out", "Loading", *lines)
    assert crossings(tmp_path, 2) == STEPS


def test_a_run_counts_once_however_often_it_was_resumed_or_started_again(tmp_path):
    starts = range(10, 100, 10), range(10, 170, 10), range(150, 300, 10), range(300, 2001, 10)
    for size in STEPS:
        for number, steps in enumerate(starts):
            write(tmp_path / f"cbs_jax-{size}-{9 - number}.jsonl", *reports(size, steps))
    assert crossings(tmp_path, 2) == STEPS
    write(tmp_path / "cbs_jax-other.jsonl", *reports(32, shift=0.01))
    assert len(read_logs(tmp_path, target=2).runs) == 5
    assert "another run" in notes(tmp_path, 2)


def test_a_stopped_run_is_a_bound_a_nan_is_divergence_and_a_ramp_is_left_out(tmp_path):
    write(tmp_path / "cbs_jax-a.jsonl", *reports(32, range(10, 501, 10)))
    write(tmp_path / "cbs_jax-b.jsonl", *reports(64, [10, 20]), *reports(64, [30], math.nan))
    write(tmp_path / "cbs_jax-c.jsonl", *reports(8, [10, 20]), *reports(16, [30, 40]))
    runs = read_logs(tmp_path, target=2).runs
    assert {x.batch_size: (x.status, x.steps) for x in runs} == {
        32: ("stopped", 500),
        64: ("diverged", 30),
    }


def test_without_flags_final_losses_are_judged_on_equal_data(tmp_path):
    for size in 24, 48, 96, 192:
        write(tmp_path / f"cbs_jax-{size}.jsonl", *on_budget(size))
    write(tmp_path / "cbs_jax-shorter.jsonl", *on_budget(24, 53333))
    write(tmp_path / "cbs_jax-killed.jsonl", *on_budget(384)[:9])
    found = cbs.fit(tmp_path)
    (answer,) = found.groups
    assert [x.final_loss for x in answer.points] == [
        loss_at(size, 64000 // size) for size in (24, 48, 96, 192)
    ]
    assert (answer.priced_by, answer.limit) == ("run", pytest.approx(loss_at(24, 2222)))
    assert any("cbs_jax-killed.jsonl" in note for note in found.notes)


@pytest.mark.parametrize("target", [None, 2])
def test_each_optimizer_has_its_own_answer(tmp_path, target):
    for name in "AdamW", "SGD":
        for size in STEPS:
            write(tmp_path / f"cbs_jax-{name}{size}.jsonl", *on_budget(size, optimizer=name))
    sweeps = read_logs(tmp_path, target=target).sweeps
    assert {x.name: len(x.runs) for x in sweeps} == {"AdamW": 4, "SGD": 4}


def test_runs_on_unequal_data_need_a_target(tmp_path):
    for size in STEPS:
        write(tmp_path / f"cbs_jax-{size}.jsonl", *reports(size))
    with pytest.raises(InputError, match="--target"):
        cbs.fit(tmp_path)


def test_extrapolate_and_report_need_no_flags_either(tmp_path, cli):
    for scale in 1, 4, 16:
        for size in 4, 8, 16, 32, 64, 128:
            last = 4096 * scale // size
            loss = 2 + 1 / scale + 0.02 * math.log2(size / 8 / scale**0.5) ** 2
            report = {"step": last, "loss": loss, "global_batch_size": size, "max_steps": last}
            counts = {"parameters": 1000 * scale, "examples": last * size}
            counts["tokens"] = 8 * last * size + size  # Examples differ in length.
            write(tmp_path / f"runs/{scale}/cbs_jax-{size}.jsonl", report | counts)
    (answer,) = cbs.extrapolate(tmp_path / "runs", parameters=64000, tokens=32768 * 64).groups
    assert answer.b_star.value == pytest.approx(64, rel=0.05)
    code, out, err = cli("report", tmp_path / "runs", "--out", "page", "--json")
    assert (code, len(json.loads(out)["groups"])) == (0, 3), err
    assert "16000 parameters on 524,288 tokens" in Path("page/report.html").read_text()


@pytest.mark.parametrize("goal", [{"fixed_examples": 5000}, {"target": 2, "max_steps": 2000}])
def test_fit_on_a_searchs_own_files_repeats_its_answer(tmp_path, monkeypatch, goal):
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(write(Path("train.py"), TRAINER)))

    def train(trial):
        yield from script["train"](
            trial.batch_size, trial.learning_rate, trial.seed, trial.max_steps
        )

    search = cbs.search(train, batch_sizes=SIZES, learning_rates=0.02, **goal)
    assert any(run.shortened_by or run.status == "stopped" for run in search.runs)
    (searched,), (fitted,) = search.groups, cbs.fit("outputs", target=goal.get("target")).groups
    assert searched.recommended.value
    assert (fitted.use, fitted.recommended) == (searched.use, searched.recommended)


@pytest.mark.slow
def test_so_does_fit_on_the_files_of_a_command(cli, no_page):
    write(Path("train.py"), TRAINER)
    command = sys.executable + " -S train.py {batch_size} {learning_rate} {seed} {max_steps}"
    flags = f"--batch-sizes {','.join(map(str, SIZES))} --lr 0.02 --fixed-examples 5000 --out study"
    answers = []
    for arguments in ("search", "--command", command, *flags.split()), ("fit", "outputs"):
        code, out, err = cli(*arguments, "--json")
        assert code == 0, err
        answers += [(x["use"], x["recommended"]) for x in json.loads(out)["groups"]]
    assert answers[0] == answers[1]


def test_a_run_that_is_resumed_for_longer_is_one_run(tmp_path):
    for size in STEPS:
        write(
            tmp_path / f"cbs_jax-{size}a.jsonl", *reports(size, range(10, 301, 10), max_steps=300)
        )
        write(tmp_path / f"cbs_jax-{size}b.jsonl", *reports(size, range(310, 2001, 10)))
    assert crossings(tmp_path, 2) == pytest.approx(STEPS, rel=0.01)


def test_runs_that_differ_in_what_is_not_reported_are_no_seeds(tmp_path):
    for size in STEPS:
        for kind, shift in ("plain", 0), ("decayed", 0.1):
            write(tmp_path / f"{kind}/cbs_jax-{size}.jsonl", *reports(size, shift=shift))
    with pytest.raises(InputError, match="a folder of its own"):
        crossings(tmp_path, 2)
    assert crossings(tmp_path / "plain", 2) == pytest.approx(STEPS, rel=0.01)


@pytest.mark.parametrize(("steps", "factor"), [(16, 1.2), (17, 1.18)])
def test_a_shorter_run_has_the_factor_that_was_rounded_down_to_its_steps(tmp_path, steps, factor):
    for size in 32, 64, 128:
        write(tmp_path / f"cbs_jax-{size}.jsonl", *on_budget(size, 1280))
    write(tmp_path / "cbs_jax-shorter.jsonl", *on_budget(64, 64 * steps))
    assert {run.shortened_by for run in read_logs(tmp_path).runs} == {None, factor}
