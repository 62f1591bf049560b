"""Searches and tuned scans against plain scans of the same runs."""

import json

import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.engine.timetable import gradients_within
from cbs_jax.trainers.compiled.worker import Worker
from tests.problems import fingerprint, regression

PROBLEM = regression(n=512, d=20, noise=0.5)
SIZES = [4, 8, 16, 32, 64, 128, 256, 512]
OPTIONS = {"batch_sizes": SIZES, "target": 0.13, "max_epochs": 40, "timing": False}
HELD = OPTIONS | {"lr_scaling": "none"}
OPTIMIZER = "sgd(lr=0.1)"


@pytest.fixture(scope="module")
def scanned():
    return cbs.scan(PROBLEM, OPTIMIZER, seeds=3, **OPTIONS)


@pytest.fixture(scope="module")
def searched():
    return cbs.search(PROBLEM, OPTIMIZER, **HELD)


@pytest.mark.slow
def test_a_search_takes_the_scans_own_runs_and_agrees_for_less(scanned, searched):
    whole = {run.run_id: run for run in scanned.runs}
    assert {run.status for run in searched.runs} == {"reached", "stopped"}
    for run in searched.runs:
        full = whole[run.run_id]
        assert run.steps == full.steps if run.status == "reached" else run.steps < full.steps
        assert list(run.curve["value"]) == list(full.curve["value"][: len(run.curve["value"])])
    ratio = searched.groups[0].recommended.value / scanned.fit().groups[0].recommended.value
    assert 0.5 <= ratio <= 2
    low, high = searched.groups[0].recommended.interval
    assert low < (high or np.inf)
    assert "too few" not in str(searched).lower()
    probed = sum(run.batch_size * gradients_within(run.steps) for run in searched.runs)
    assert searched.examples_used == probed + sum(run.sfo for run in searched.runs)
    assert searched.examples_used < sum(run.sfo for run in scanned.runs if run.seed == 0) / 2
    assert json.loads(json.dumps(searched.to_dict(), allow_nan=False))["groups"][0]["recommended"]


@pytest.mark.slow
def test_a_search_keeps_to_its_budget_and_goes_on_with_a_larger_one(searched, tmp_path, no_page):
    budget = searched.examples_used // 2
    short = cbs.search(PROBLEM, OPTIMIZER, budget=budget, out=tmp_path, **HELD)
    assert 0.8 * budget < short.examples_used <= budget
    assert "budget of examples ran out" in str(short)
    whole = cbs.search(PROBLEM, OPTIMIZER, out=tmp_path, **OPTIONS)
    assert fingerprint(whole) == fingerprint(searched) == fingerprint(cbs.load(tmp_path))
    assert cbs.search(PROBLEM, OPTIMIZER, budget=9, out=tmp_path, **OPTIONS).examples_used > budget


@pytest.mark.slow
def test_an_interrupted_search_resumes_and_a_scan_completes_it(
    scanned, searched, tmp_path, monkeypatch, no_page
):
    calls, advance = [], Worker._advance

    def interrupted(worker, seconds):
        calls.append(advance(worker, seconds))
        if len(calls) == 6:
            worker._stop.set()

    monkeypatch.setattr(Worker, "_advance", interrupted)
    assert not cbs.search(PROBLEM, OPTIMIZER, out=tmp_path, **HELD).finished
    assert not cbs.load(tmp_path).finished
    resumed = cbs.search(PROBLEM, OPTIMIZER, out=tmp_path, **OPTIONS)
    assert (resumed.finished, resumed.examples_used) == (True, searched.examples_used)
    assert fingerprint(resumed) == fingerprint(searched)
    calls.clear()
    cbs.search(PROBLEM, OPTIMIZER, out=tmp_path, **OPTIONS)
    assert not calls
    monkeypatch.undo()
    completed = cbs.scan(PROBLEM, OPTIMIZER, seeds=3, out=tmp_path, **OPTIONS)
    assert sorted(fingerprint(completed)) == sorted(fingerprint(scanned))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["auto", "fused"])
def test_tuning_finds_what_training_every_rate_to_the_end_would(layout, tmp_path, no_page):
    options = OPTIONS | {"batch_sizes": [8, 32], "statistics": False, "layout": layout}
    rates = [0.005 * 2**power for power in range(10)]
    every = cbs.scan(PROBLEM, "sgd", learning_rates=rates, **options)
    tuned = cbs.scan(
        PROBLEM, "sgd", learning_rates=0.01, lr_scaling="tuned", out=tmp_path, **options
    )
    (group,) = tuned.fit().groups
    assert [(x.steps, x.learning_rate) for x in group.points] == [
        (x.steps, x.learning_rate) for x in every.fit().groups[-1].points
    ]
    assert group.label == "sgd (lr=tuned)"
    assert "stopped" in {run.status for run in tuned.runs}
    assert not list(tmp_path.glob("checkpoints/*"))
    if layout == "auto":
        assert cbs.report.write_report(cbs.load(tmp_path), tmp_path).exists()


@pytest.mark.slow
def test_a_tuned_scan_finishes_after_its_budget_is_raised(tmp_path, no_page):
    def scan(epochs):
        options = OPTIONS | {"batch_sizes": [32, 128], "max_epochs": epochs, "statistics": False}
        return cbs.scan(PROBLEM, "sgd", lr_scaling="tuned", out=tmp_path, **options)

    assert "exhausted" in {run.status for run in scan(0.5).runs}
    longer = scan(40)
    assert longer.finished
    assert all(point.steps for point in longer.fit().groups[0].points)


def test_scaled_rates_make_one_curve_even_with_a_schedule_that_refuses_tracers():
    def cosine(learning_rate, total_steps):
        return optax.sgd(optax.cosine_decay_schedule(learning_rate, total_steps))

    options = OPTIONS | {"batch_sizes": [4, 16], "statistics": False}
    result = cbs.scan(
        PROBLEM, cosine, learning_rates=[0.02, 0.04], lr_scaling="sqrt", lr_batch=4, **options
    )
    assert [run.learning_rate for run in result.runs] == [0.02, 0.04, 0.04, 0.08]
    assert [group.label for group in result.fit().groups] == [
        f"cosine (lr={rate}*sqrt(b/4))" for rate in (0.02, 0.04)
    ]


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (optax.sgd(0.1), {"lr_scaling": "linear"}, "hides its rate"),
        ("sgd", {"lr_scaling": "cubic"}, "unknown lr_scaling"),
        ("sgd", {"lr_batch": 8}, "lr_batch belongs"),
        ("sgd", {"budget": 0}, "budget must be"),
        ("sgd", {"overhead": 20}, "give 0.2"),
        ("sgd", {"reference": "twin"}, "twin"),
        (
            lambda learning_rate: optax.sgd(float(learning_rate)),
            {"learning_rates": 0.1, "lr_scaling": "tuned"},
            "cannot be tuned",
        ),
    ],
)
def test_bad_options_are_named(optimizer, options, message):
    with pytest.raises(cbs.InputError, match=message):
        cbs.search(PROBLEM, optimizer, **OPTIONS, **options)
