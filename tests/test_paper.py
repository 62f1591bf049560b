"""The reproduction of the paper: its studies, how they are read, and what is published."""

import csv
import dataclasses
import shutil
import tomllib

import numpy as np
import pytest
from PIL import Image

import cbs_jax as cbs
from cbs_jax.cli.flags import resolve
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import Run
from cbs_jax.store.resuming import FIXED_OPTIONS
from cbs_jax.study.kind import result_of
from experiments.paper import evidence
from experiments.paper.__main__ import main
from experiments.paper.evidence import FAILS, HOLDS, NOT_RUN, TIES, UNDECIDED
from experiments.paper.keeping import keep
from experiments.paper.rules import under
from experiments.paper.studies import BORROWED, EXPERIMENTS, MAIN, RESULTS, STUDIES, equation_11
from experiments.paper.tables import long_tables
from tests.problems import regression


def study_of(runs, settings):
    return result_of(Evidence(runs, settings))


def options_of(study):
    file = EXPERIMENTS / f"{study}.toml"
    keys = (key.replace("-", "_") for key in tomllib.loads(file.read_text()))
    return resolve(file, dict.fromkeys(keys))


@pytest.mark.parametrize("workload", MAIN, ids=lambda workload: workload.study)
def test_a_main_study_is_the_papers_whole_grid(workload):
    options = options_of(workload.study)
    assert options["batch_sizes"] == [2**power for power in range(2, 15)]
    assert options["optimizer"] == "sgd,momentum,heavy-ball,adam"
    assert (options["lr"], options["target"], options["max_epochs"]) == ([1e-3], 0.1, 200)


@pytest.mark.parametrize("study", STUDIES)
def test_kept_results_are_of_their_study_file(study):
    options, result = options_of(study), cbs.load(RESULTS / study)
    for name in options.keys() & {*FIXED_OPTIONS, "max_epochs", "max_steps"} - {"stopping_rule"}:
        assert result.settings["options"][name] == options[name]
    assert result.finished
    assert {run.batch_size for run in result.runs} <= set(options["batch_sizes"])
    with (RESULTS / study / "runs.csv").open() as file:
        rows = [(row["run_id"], int(row["steps"])) for row in csv.DictReader(file)]
    assert rows == [(run.run_id, run.steps) for run in result.runs]


@pytest.mark.parametrize("workload", MAIN, ids=lambda workload: workload.study)
def test_kept_main_runs_end_on_an_epoch_whose_mean_passed(workload):
    result = cbs.load(RESULTS / workload.study)
    assert result.settings["problem"]["examples"] == workload.n
    assert {run.stopping_rule for run in result.runs} == {"epoch-mean"}
    reached = [run for run in result.runs if run.status == "reached"]
    assert reached
    for run in reached:
        assert run.sfo % workload.n == 0
        assert not (run.curve["value"][run.curve["steps"] < run.steps] <= 0.1).any()


def test_equation_11_on_the_papers_workloads():
    found = [equation_11(workload.n, workload.d) for workload in (*MAIN, *BORROWED)]
    assert found == pytest.approx([1675.06, 2108.19, 2402.50, 1242.26], abs=0.01)


def test_the_page_and_figures_rebuild_without_training(tmp_path, capsys, compilations):
    assert main(["--figures", str(tmp_path)]) == 0
    rows = {line for line in capsys.readouterr().out.splitlines() if line.startswith("|")}
    page = (EXPERIMENTS / "paper/README.md").read_text()
    findings = page.partition("## How the paper is read")[0]
    assert rows == {line for line in findings.splitlines() if line.startswith("|")} != set()
    assert not compilations
    assert (tmp_path / "paper.md").read_text() == (RESULTS / "paper.md").read_text()
    names = {file.name for file in tmp_path.glob("*.png")}
    assert names == {"paper.png", "cifar10_resnet20.png", "mnist_resnet18.png"}
    for name in names:
        with Image.open(tmp_path / name) as new, Image.open(RESULTS / "figures" / name) as old:
            assert new.width == old.width


@pytest.mark.slow
def test_one_scan_under_both_rules_equals_a_scan_under_each():
    options = {"batch_sizes": [7, 50], "target": 0.008, "sampling": "epochs", "timing": False}

    def scan(rule):
        return cbs.scan(
            regression(), "sgd(lr=0.02)", stopping_rule=rule, statistics=False, **options
        )

    def outcome(result):
        return [(x.stopping_rule, x.status, x.steps, x.sfo, x.max_steps) for x in result.runs]

    both = scan("both")
    for rule in "full", "epoch-mean":
        alone = scan(rule)
        for read in under(both, rule), under(under(both, "epoch-mean"), rule):
            assert outcome(read) == outcome(alone)
            losses = [[run.final_loss for run in x.runs] for x in (read, alone)]
            np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.slow
def test_one_command_runs_a_study_and_keeps_a_short_run_as_a_lower_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("cbs_jax.report.write_report", lambda result, folder: folder)
    monkeypatch.setattr("cbs_jax.study.running.write_page", lambda result: None)
    results = tmp_path / "results"
    flags = "--data mnist5k --model mlp --optimizer adam(lr=0.01),sgd --batch-sizes 256 -q"
    places = ["--out", str(tmp_path / "scan"), "--results", str(results)]
    assert main(["mnist_resnet18", *flags.split(), "--max-epochs", "12", *places]) == 0

    adam, sgd = cbs.load(results / "mnist_resnet18").runs
    whole = cbs.load(tmp_path / "scan").runs[0]
    assert (adam.status, adam.steps) == ("reached", whole.epoch_mean_steps)
    assert (sgd.status, sgd.steps, sgd.max_steps) == ("stopped", 12 * 20, 200 * 20)
    assert len(adam.curve["steps"]) < len(whole.curve["steps"])
    assert adam.statistics.sigma2 == whole.statistics.sigma2
    assert (results / "figures/paper.png").exists()


@pytest.mark.slow
def test_the_full_loss_is_kept_apart_and_evaluated_in_large_batches(tmp_path, no_page, monkeypatch):
    monkeypatch.setattr("experiments.paper.__main__._rebuild", lambda options: None)
    flags = "--full-loss --data mnist5k --model mlp --lr 0.01 --batch-sizes 256 -q"
    places = ["--out", str(tmp_path / "scan"), "--results", str(tmp_path)]
    assert main(["mnist_resnet18", *flags.split(), *places]) == 0
    kept = cbs.load(tmp_path / "mnist_resnet18_full_loss")
    assert kept.settings["options"]["eval_chunk"] == 2500
    assert [(x.optimizer, x.stopping_rule, x.status) for x in kept.runs] == [
        ("adam", "full", "reached")
    ]


def runs(optimizer="adam", **epochs):
    """From `b8=3` for a run that took 3 epochs, `-3` if cut short, 0 if it misses the target."""
    made = {}
    for name, count in epochs.items():
        size, examples = int(name[1:]), 4096 * (abs(count) or 200)
        run = Run(
            run_id=name, optimizer=optimizer, learning_rate=1e-3, hyperparameters={},
            batch_size=size, seed=0, stopping_rule="epoch-mean", max_steps=0,
        )  # fmt: skip
        status = "reached" if count > 0 else "stopped" if count else "exhausted"
        made[size] = dataclasses.replace(run, status=status, sfo=examples, steps=examples // size)
    return made


@pytest.mark.parametrize(
    ("measured", "verdict"),
    [
        ({"b4": 5, "b8": 4, "b16": 4}, TIES),
        ({"b4": -5, "b8": 4, "b16": 0}, HOLDS),
        ({"b4": -64, "b8": 66, "b16": 64}, TIES),
        ({"b8": 66, "b16": 64}, UNDECIDED),
        ({"b8": -66, "b16": 64}, UNDECIDED),
        ({"b8": 4, "b16": 5}, UNDECIDED),
        ({"b4": -3, "b8": 4, "b16": 5}, UNDECIDED),
        ({"b4": 5, "b8": 4, "b16": 5, "b64": -1}, UNDECIDED),
        ({"b8": -3, "b64": 4}, UNDECIDED),
        ({"b64": 4}, NOT_RUN),
        ({"b8": -3}, UNDECIDED),
        ({"b8": 5, "b64": 4}, FAILS),
        ({"b8": -5, "b64": 4}, FAILS),
        ({"b8": 0, "b64": 4}, FAILS),
        ({"b8": 0}, FAILS),
    ],
)
def test_where_n_is_least(measured, verdict):
    assert evidence.least_at(runs(**measured), 8).verdict == verdict


@pytest.mark.parametrize(
    ("test", "measured", "verdict"),
    [
        (evidence.misses_from, {"b4": 9, "b8": 0}, HOLDS),
        (evidence.misses_from, {"b8": -199, "b16": 0}, UNDECIDED),
        (evidence.misses_from, {"b8": 0, "b16": 150}, FAILS),
        (evidence.scales_perfectly, {"b4": 3, "b8": 4, "b16": 90}, HOLDS),
        (evidence.scales_perfectly, {"b4": 3, "b8": -4}, UNDECIDED),
        (evidence.scales_perfectly, {"b4": 3, "b8": 7}, FAILS),
        (evidence.scales_perfectly, {"b4": 0, "b8": 4}, FAILS),
        (evidence.scales_perfectly, {"b4": -90, "b8": 4}, FAILS),
    ],
)
def test_claims_about_a_range_of_sizes(test, measured, verdict):
    assert test(runs(**measured), 8).verdict == verdict


@pytest.mark.parametrize(
    ("adam", "others", "verdict"),
    [
        (4, (5, -6, 0), HOLDS),
        (4, (0, 0, 0), HOLDS),
        (40, (38, 50, 0), TIES),
        (4, (5, -3, 0), UNDECIDED),
        (4, (5, 6), UNDECIDED),
        (-4, (5, 6, 7), UNDECIDED),
        (4, (-1, 3), FAILS),
        (0, (190,), FAILS),
    ],
)
def test_adam_must_beat_a_run_of_every_other_optimizer(adam, others, verdict):
    names = "sgd", "momentum", "heavy-ball"
    rivals = (runs(name, b8=x)[8] for name, x in zip(names, others, strict=False))
    assert evidence.adam_wins([runs(b8=adam)[8], *rivals], 8, "sfo").verdict == verdict


def test_a_scan_without_times_leaves_the_claim_about_them_open():
    assert evidence.least_at(runs(b4=5, b8=4, b16=5), 8, "seconds").verdict == UNDECIDED


def test_keeping_adds_runs_and_loses_none(tmp_path):
    folder = shutil.copytree(RESULTS / "cifar10_resnet20", tmp_path / "kept")
    before = cbs.load(folder)
    first = before.runs[0]
    shorter = dataclasses.replace(first, status="stopped", steps=5)
    another = dataclasses.replace(first, run_id="another", seed=1)
    keep(study_of([shorter, another], before.settings), folder)
    after = cbs.load(folder).runs
    assert {run.run_id: run for run in after} == {x.run_id: x for x in [*before.runs, another]}

    with pytest.raises(cbs.InputError, match="its model differs"):
        keep(cbs.load(RESULTS / "mnist_resnet18"), folder)
    assert cbs.load(folder).runs == after


def test_a_short_trial_leaves_the_kept_results_as_they_are(tmp_path):
    def contents(folder):
        return {file: file.read_bytes() for file in folder.rglob("*.*")}

    folder = shutil.copytree(RESULTS / "betas", tmp_path / "kept")
    before, kept = contents(folder), cbs.load(folder)
    short = [dataclasses.replace(kept.runs[0], status="exhausted", steps=5)]
    assert keep(study_of(short, kept.settings), folder) == []
    options = kept.settings["options"] | {"max_epochs": 1}
    with pytest.raises(cbs.InputError, match="its max_epochs differs"):
        keep(study_of(short, kept.settings | {"options": options}), folder)
    assert contents(folder) == before


def test_published_runs_do_not_pass_for_a_users_own(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--results", str(tmp_path / "mistyped")])
    assert "there is no folder" in capsys.readouterr().err
    shutil.copytree(RESULTS / "betas", tmp_path / "betas")
    (said,) = (line for line in long_tables(tmp_path).splitlines() if "not yours" in line)
    assert "cifar10_resnet20" in said
    assert "betas" not in said


def test_a_fit_says_where_whole_epochs_cannot_tell_sizes_apart():
    mnist, cifar = (str(cbs.load(RESULTS / x.study).fit()) for x in reversed(MAIN))
    assert "too coarse" in " ".join(mnist.split())
    assert "too coarse" not in " ".join(cifar.split())


def test_a_run_that_needs_over_200_epochs_has_missed_the_target():
    result = cbs.load(RESULTS / "cifar10_resnet20")
    run = evidence.sweep(result.runs, "adam")[2048]
    curve = run.curve | {"steps": run.curve["steps"] * 8}
    late = dataclasses.replace(run, epoch_mean_steps=25 * 201, curve=curve)
    (read,) = under(study_of([late], result.settings), "epoch-mean").runs
    assert (read.status, read.sfo) == ("exhausted", 200 * 50_000)
