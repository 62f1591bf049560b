import json

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.analysis.laws.regression import Priors, Values, regress
from cbs_jax.report.document import of_answer
from experiments.laws import simulation
from tests.laws.tables import (
    best_rate,
    loss_table,
    steps_table,
    theorem_loss,
    true_limit,
    with_rates,
)


def predict(rows, **wanted):
    result = cbs.extrapolate(rows, **wanted)
    json.dumps(result.to_dict(), allow_nan=False)
    (group,) = result.groups
    return group


def holds(estimate, truth):
    return estimate.interval[0] <= truth <= estimate.interval[1]


def width(estimate):
    return estimate.interval[1] / estimate.interval[0]


def test_the_regression_is_least_squares_on_clean_data_and_ignores_wild_values():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = 1 + 2 * x + rng.normal(0, 0.1, 200)
    (slope, _), covariance = np.polyfit(x, y, 1, cov=True)
    priors = Priors([(0, 100), (0, 100)], [0.01], noise=0.1, misfit=1e-4)
    for wild in 0, 50:
        sample = Values(y + wild * (x > 1.6), np.arange(200) % 4, np.ones(200), x > np.inf)
        fit = regress(lambda p, effects: p[0] + p[1] * x + effects[0], sample, priors)
        mean, variance = fit.linearised(lambda p: p[1])
        assert mean == pytest.approx(slope, abs=0.01)
        assert 0.8 < (variance / covariance[0, 0]) ** 0.5 < 1.5


def test_final_losses_of_the_theorems_shape_give_its_closed_forms():
    group = predict(loss_table(), parameters=4e7, examples=1e8)
    assert group.b_star.value == pytest.approx(1000, rel=0.03)
    assert group.recommended.value == pytest.approx(true_limit(1e8), rel=0.03)
    assert group.b_crit.value == pytest.approx(true_limit(1e8, 2), rel=0.03)
    assert group.use == {"batch_size": 1536, "learning_rate": None, "hyperparameters": {}}
    law = of_answer(group)["law"]
    assert (law["form"], "earns its place" in law["verdict"]) == ("theorem", True)
    own = law["b_star"]
    assert (own["parameters_exponent"], own["examples_exponent"]) == pytest.approx(
        (0, 0.5), abs=0.01
    )
    at = own["coefficient"] * 4e7 ** own["parameters_exponent"] * 1e8 ** own["examples_exponent"]
    assert at == pytest.approx(group.b_star.value)
    assert [x.scale.data for x in group.backtest.sweeps] == [1.6e6, 1.6e6]
    assert group.backtest.error("b_star") < 1.03
    assert group.backtest.regret < 1e-4


def test_steps_of_mccandlishs_form_give_its_closed_forms():
    group = predict(steps_table(), parameters=1.6e9)
    assert group.scale.data == pytest.approx(1.6e7, rel=0.03)
    assert group.b_crit.value == pytest.approx(4000, rel=0.03)
    assert group.recommended.value == pytest.approx(800, rel=0.05)
    assert group.b_overhead.value == pytest.approx(1.2 * 256 + 0.2 * group.b_crit.value)
    assert group.b_star.value is None
    assert "does not earn its place" in group.verdict
    (exponent,) = group.law.exponents["b_crit"].values()
    assert holds(exponent, 0.5)
    (doubling,) = (x for x in group.doublings if x.batch_size == 512)
    assert doubling.examples_added == pytest.approx((4000 + 1024) / (4000 + 512) - 1, abs=0.01)


def test_the_overhead_and_the_multiple_are_respected():
    group = predict(steps_table(), parameters=1.6e9, overhead=0.5, multiple_of=300)
    assert (group.recommended.value, group.use["batch_size"]) == (
        pytest.approx(2000, rel=0.05),
        1500,
    )
    group = predict(steps_table(), parameters=1.6e9, multiple_of=5000)
    assert (group.use, "No multiple of 5000" in group.recommendation) == (None, True)


def test_runs_that_were_stopped_short_count_as_bounds():
    rows = [
        row
        | (
            {"steps": row["steps"] / 3, "status": "stopped"}
            if row["batch_size"] > 600
            else {"status": "reached"}
        )
        for row in steps_table()
    ]
    assert predict(rows, parameters=1.6e9).b_crit.value == pytest.approx(4000, rel=0.03)


def test_the_rate_is_predicted_and_sizes_that_were_not_tuned_are_left_out():
    rows = with_rates(loss_table())
    ragged = [x for x in rows if x["batch_size"] != 128 or x["learning_rate"] < 1e-4]
    group = predict(ragged, parameters=4e7, examples=1e8)
    truth = best_rate(4e7, 1e8, group.use["batch_size"])
    assert group.learning_rate.value == pytest.approx(truth, rel=0.3)
    assert 0.8 < group.use["learning_rate"] / group.learning_rate.value < 0.95
    assert holds(group.learning_rate, truth)
    assert holds(group.law.exponents["learning_rate"]["parameters"], -0.5)
    assert group.b_star.value == pytest.approx(1000, rel=0.15)
    assert "6 results whose rates were all far from the best" in group.caveats[0]
    assert 128 not in {run.batch_size for sweep in group.sweeps for run in sweep.sweep.runs}


def test_a_wild_run_on_less_data_is_left_out_alone():
    rows = [x | {"shortened_by": None, "learning_rate": 0.1} for x in loss_table([1e6], noise=2e-4)]
    for row, wrong in (rows[3], 0), (rows[14], 3), (rows[25], 0):
        loss = theorem_loss(1e6, row["examples"] / 1.2, row["batch_size"]) + wrong
        rows.append(row | {"shortened_by": 1.2, "final_loss": loss})
    assert [len(x.sweep.runs) for x in predict(rows, examples=1e8).sweeps] == [11, 10, 11]


def test_rates_that_are_neither_tuned_nor_a_power_law_give_no_rate():
    rows = [x | {"learning_rate": 1e-4 * min(x["batch_size"], 256)} for x in loss_table([1e6])]
    group = predict(rows, examples=1e8)
    assert group.use == {"batch_size": 1536, "learning_rate": None, "hyperparameters": {}}
    assert any("no rate to give" in caveat for caveat in group.caveats)


@pytest.mark.parametrize("power", [0, 0.5])
def test_a_rate_that_was_not_swept_follows_its_rule(power):
    rows = [x | {"learning_rate": 1e-4 * x["batch_size"] ** power} for x in loss_table()]
    group = predict(rows, parameters=4e6, examples=1e9)
    assert group.use["learning_rate"] == pytest.approx(
        1e-4 * group.use["batch_size"] ** power, rel=0.01
    )
    assert group.learning_rate.value is None
    assert any("no rate was tried on both sides" in caveat for caveat in group.caveats)


@pytest.mark.parametrize("wrong", [7.0, 1e30, 0.0, float("nan")])
def test_runs_that_went_wrong_do_not_move_the_answer(wrong):
    rows = loss_table(noise=2e-4)
    for index in 3, 17, 25, 44, 56:
        rows[index]["final_loss"] = wrong
    group = predict(rows, parameters=4e6, examples=1e8)
    assert group.b_star.value == pytest.approx(1000, rel=0.1)
    assert group.recommended.value == pytest.approx(true_limit(1e8), rel=0.1)
    assert group.backtest.regret < 1e-3
    has_diverged = np.isnan(wrong) or wrong == 0
    assert ("At 5 of" if has_diverged else "5 results") in " ".join(group.caveats)


@pytest.mark.slow
def test_intervals_widen_with_the_distance_and_with_the_backtests_error():
    rows = steps_table([(10**x, 10**x) for x in (4, 4.5, 5, 5.5)], noise=0.02)
    widths = [width(predict(rows, parameters=x).b_crit) for x in (1e5, 1e6, 1e7, 1e9)]
    assert widths == sorted(set(widths))
    tripled = [x | {"batch_size": 3 * x["batch_size"], "steps": x["steps"] / 3} for x in rows]
    bent = rows[:36] + tripled[36:]
    group = predict(bent, parameters=1e6)
    assert group.backtest.error("b_crit") == pytest.approx(3, rel=0.15)
    assert width(group.b_crit) > 3**2
    assert any("backtest missed" in caveat for caveat in group.caveats)


def test_a_point_beside_a_thin_cloud_of_scales_is_not_among_them():
    rows = steps_table([(1e6, 1e4), (1e7, 2e5), (1e8, 1e6)])
    assert "a factor of 7.1 from" in predict(rows, parameters=1e6, examples=1e6).recommendation


def test_a_sweep_that_starts_near_its_limit_does_not_judge_the_limit():
    rows = [x for x in steps_table() if x["parameters"] < 1e7 or x["batch_size"] >= 128]
    (held,) = predict(rows, parameters=1.6e9).backtest.sweeps
    assert list(held.answers) == ["b_crit"]


def test_the_backtest_is_what_the_smaller_sweeps_alone_predict():
    rows = loss_table(noise=1e-3)
    held, _ = predict(rows, parameters=4e6, examples=1e8).backtest.sweeps
    alone = predict([x for x in rows if x["examples"] < 1e6], parameters=1e6, examples=1.6e6)
    assert held.answers["b_star"].predicted == pytest.approx(alone.b_star.value, rel=1e-3)
    sizes, losses = np.transpose([(x["batch_size"], x["final_loss"]) for x in rows[20:30]])
    loss = np.interp(np.log(alone.b_star.value), np.log(sizes), losses)
    assert held.regret == pytest.approx(loss / losses.min() - 1, abs=1e-6)


def test_sweeps_on_a_line_say_so_and_leave_a_point_off_it_to_the_prior():
    rows = loss_table(scales=[(1e6, 1e5), (4e6, 4e5), (1.6e7, 1.6e6)])
    group = predict(rows, parameters=1e9, examples=1e8)
    assert group.b_star.value == pytest.approx(1000, rel=0.1)
    assert (group.recommended.value, group.law.is_confounded) == (None, True)
    assert group.use["batch_size"] <= group.b_star.value
    assert list(group.law.exponents["b_star"]) == ["examples"]
    assert sum("cannot be told apart" in x or "second budget" in x for x in group.caveats) == 2
    off = predict(rows, parameters=1e9, examples=1e9)
    assert holds(off.b_star, 1e9**0.5 / 10)
    assert width(off.b_star) > width(group.b_star)


@pytest.mark.parametrize(
    ("rows", "wanted", "words"),
    [
        (loss_table([1e6], [1e6]), {"parameters": 1e8}, "give --examples"),
        (loss_table(), {"examples": 1e8}, "give --parameters"),
        (loss_table(), {"parameters": 1e8}, "give --examples"),
        (loss_table(), {"parameters": 1e8, "tokens": 1e8}, "count examples"),
        (loss_table(), {}, "name the run"),
        (loss_table(), {"tokens": 1, "examples": 1}, "name the run"),
        (loss_table(), {"examples": float("nan")}, "examples must be"),
        (loss_table(), {"parameters": -1}, "parameters must be"),
        (loss_table([1e6]), {"examples": 2}, "under 5 steps"),
        ([x for x in steps_table() if x["batch_size"] < 16], {"parameters": 1e9}, "add larger"),
        ([x for x in steps_table() if x["batch_size"] < 4], {"parameters": 1e9}, "3 batch sizes"),
        (loss_table([20, 80]), {"parameters": 1e9, "examples": 1e8}, "check the units"),
        (
            [
                x | ({"status": "stopped", "steps": 1} if x["batch_size"] > 8 else {"status": "ok"})
                for x in steps_table()
            ],
            {"parameters": 1e9},
            "add larger",
        ),
        (
            [
                x | {"final_loss": None} if x["batch_size"] > 64 else x
                for x in loss_table([1e6], [1e4, 4e4, 1.6e6])
            ],
            {"examples": 1e8},
            "every size from 128 on diverged",
        ),
        ([], {"examples": 1e8}, "give scans"),
    ],
)
def test_what_the_sweeps_cannot_tell_is_refused(rows, wanted, words):
    with pytest.raises(cbs.InputError, match=words):
        cbs.extrapolate(rows, **wanted)


def test_two_scales_predict_and_ask_for_a_third():
    group = predict(loss_table([1e6], [1e5, 1e6]), examples=1e8)
    assert holds(group.b_star, 1000)
    assert not group.backtest.has_trend
    assert any("add a third" in caveat for caveat in group.caveats)
    rows = [x | {"batch_size": 8 * x["batch_size"]} for x in loss_table([1e6], [1e6])]
    group = predict(loss_table([1e6], [1e5]) + rows, examples=4e6)
    assert any("backtest missed" in caveat for caveat in group.caveats)


def test_a_size_beyond_those_that_were_stable_is_flagged():
    rows = [x | {"final_loss": None} if x["batch_size"] > 512 else x for x in loss_table([1e6])]
    assert any("from 1024 on diverged" in x for x in predict(rows, examples=1e8).caveats)


def test_a_loss_that_more_data_does_not_lower_has_no_limit():
    rows = [
        x | {"final_loss": x["final_loss"] + 0.1 * np.log(x["examples"])} for x in loss_table([1e6])
    ]
    group = predict(rows, examples=1e7)
    assert (group.recommended.value, group.b_crit.value) == (None, None)
    assert group.b_star.value == pytest.approx(316, rel=0.2)


@pytest.mark.parametrize("design", simulation.DESIGNS)
def test_a_law_of_another_form_is_predicted_closely(design):
    ratios = [simulation.trial(design, seed)["recommended"][0] for seed in range(2)]
    assert np.abs(np.log(ratios)).max() < np.log(1.7)


def test_no_size_is_drawn_from_an_interval_that_allows_nearly_any():
    rows = steps_table([(10**x, 10**x) for x in (4, 4.5, 5, 5.5)], noise=0.02)
    rows[36:] = [
        x | {"batch_size": 16 * x["batch_size"], "steps": x["steps"] / 16} for x in rows[36:]
    ]
    near, far = (predict(rows, parameters=x) for x in (4e5, 1e9))
    assert (width(near.recommended) < 1000 < width(far.recommended), far.use) == (True, None)
    assert near.use
    assert far.recommendation.startswith("These sweeps cannot tell")
