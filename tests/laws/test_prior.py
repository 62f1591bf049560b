"""Answers from the published laws, and from sweeps too few to do without them."""

import json
import shlex

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.analysis.laws.trend import UNKNOWN, Measured, Trend
from tests.laws.tables import best_rate, loss_table, theorem_loss, true_limit, with_rates
from tests.planning.curves import timings

RUN = {"parameters": 1.2e9, "tokens": 1e11, "tokens_per_example": 2048}


def width(estimate):
    return estimate.interval[1] / estimate.interval[0]


def test_from_nothing_the_answer_lies_between_the_published_laws():
    plan = cbs.plan(**RUN)
    (answer,) = plan.groups
    of_li, of_bergsma = 0.58 * 1e11**0.571 / 2048, 0.0306 * 1e11**0.383
    assert of_bergsma < answer.b_star.value < of_li
    assert answer.b_star.value < answer.use["batch_size"] < 0.7 * answer.recommended.value
    assert answer.use["learning_rate"] == pytest.approx(1.79 * 1.2e9**-0.713 * 1e11**0.307, rel=0.2)
    assert answer.b_star.interval[0] < of_li / 3
    assert all(name in answer.caveats[0] for name in ("Li et al.", "Bergsma et al.", "AdamW"))
    assert width(cbs.plan(**RUN | {"tokens": 3e13}).groups[0].b_star) > width(answer.b_star)


def test_from_nothing_there_are_setups_a_page_and_an_export(tmp_path):
    plan = cbs.plan(**RUN, step_times=timings([8, 64], [1, 4]), out=tmp_path)
    few, many = plan.groups[0].setups
    assert 1e11 <= few.examples * 2048 < many.examples * 2048 < 1.5e11
    assert f"--global-batch-size {many.batch_size} " in plan.export("megatron", devices=64)
    assert "cbs-jax ladder --command" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "has_answer"),
    [
        ("--parameters 1.2e9 --tokens 1e11 --tokens-per-example 2048", True),
        ("--parameters 1e5 --tokens 6e6 --tokens-per-example 32", False),
        ("--parameters 2.5e7 --examples 1e8", False),
        ("--examples 1e8", False),
    ],
)
def test_the_command_that_it_prints_is_one_that_runs(cli, flags, has_answer):
    code, out, _ = cli("plan", *flags.split())
    (group,) = json.loads(cli("plan", *flags.split(), "--json")[1])["groups"]
    assert (code, group["use"] is not None) == (0, has_answer)
    assert shlex.split(out.splitlines()[-1]) == group["next_command"]
    code, out, err = cli(*group["next_command"][1:], "--dry-run")
    assert (code, "That is 5.00% of the run" in out) == (0, True), err


def test_with_no_source_and_no_run_there_is_nothing_to_plan():
    with pytest.raises(cbs.InputError, match="or name a run"):
        cbs.plan(device_counts=8)


def test_one_sweep_predicts_the_size_and_the_rate():
    rows = with_rates(loss_table([1e6], [1e6]))
    short = {"batch_size": 128, "shortened_by": 2, "final_loss": theorem_loss(1e6, 5e5, 128)}
    best = min((x for x in rows if x["batch_size"] == 128), key=lambda x: x["final_loss"])
    rows = [x | {"shortened_by": None} for x in rows] + [best | short]
    (answer,) = cbs.extrapolate(rows, parameters=1e7, examples=6.4e7).groups
    low, high = answer.recommended.interval
    assert answer.use["batch_size"] < true_limit(6.4e7) / 1.2
    assert low < true_limit(6.4e7) < high < 10 * low
    low, high = answer.learning_rate.interval
    assert low < best_rate(1e7, 6.4e7, answer.use["batch_size"]) < high
    assert "exponents are the published ones" in " ".join(answer.caveats)


def test_each_further_sweep_narrows_the_interval_and_lets_use_lean_less():
    def answer(budgets):
        rows = [
            row | {"tokens": 2048 * row.pop("examples"), "tokens_per_example": 2048}
            for row in loss_table([1e8], budgets, noise=1e-4)
        ]
        return cbs.plan(rows, parameters=1e8, tokens=2048e8).groups[0]

    answers = [cbs.plan(**RUN | {"tokens": 2048e8}).groups[0]]
    answers += map(answer, ([1e7], [1e6, 3e6, 1e7]))
    widths = [width(x.b_star) for x in answers]
    assert widths[0] > widths[1] > widths[2]
    assert all(x.b_star.interval[0] < 1000 < x.b_star.interval[1] for x in answers)
    assert "taken from published" in " ".join(answers[1].caveats)


def test_a_noisy_exponent_gives_way_to_the_prior_and_a_clear_one_does_not():
    def exponent(error):
        measured = Measured(np.array([3, 0, 0.8]), np.diag([0.01, UNKNOWN, error**2]))
        return Trend(measured, steps=1e6).exponent(np.array([0, 1])).mean

    assert exponent(100) == pytest.approx(0.44, abs=0.001)
    # That is nearly the mean of the prior and the measure, weighted by their precisions.
    assert exponent(0.4) == pytest.approx((44 + 0.8 / 0.164) / (100 + 1 / 0.164), abs=0.002)
    assert exponent(0.01) == pytest.approx(0.8, abs=0.005)
