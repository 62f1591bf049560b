"""The answers, against published figures, closed forms and real runs."""

import json
import subprocess
import sys

import numpy as np
import pytest

from cbs_jax.errors import InputError
from tests.made_up import answer_of, fit_runs, took

SIZES = [2**power for power in range(2, 13)]
# A 784-64-10 network on 5,000 MNIST images at b = 1, 2, ... 2048. None ran out of its 200 epochs.
SGD = [None, 17557, 3974, 2580, 2001, 1783, 1713, 1616, 1616, 1616, None, None]
FAST_ADAM = [None, 119895, 22193, 4459, 1090, 539, 249, 149, 110, 79, 68, 56]
SLOW_ADAM = [15322, 8040, 4726, 3079, 1962, 1330, 956, 715, 547, 451, 380, 340]


def on_curve(steps, sizes=SIZES, **fields):
    return [took(b, steps(b), **fields) for b in sizes]


def mccandlish(b):
    return 1000 * (1 + 200 / b)


def real_scan(steps):
    return answer_of(
        took(2**i, k) if k else took(2**i, 1e6 / 2**i, "exhausted") for i, k in enumerate(steps)
    )


@pytest.mark.parametrize(
    ("steps", "published"),
    [
        ([46000, 23000, 13282, 7000, 3840, 2528, 1917, 1600, 1600], 745.32),
        ([196000, 90000, 46000, 23400, 13300, 7224, 4980, 3400, 2879], 1393.73),
    ],
)
def test_b_overhead_matches_zhang_et_al(steps, published):
    group = answer_of(took(64 * 2**i, k) for i, k in enumerate(steps))
    assert group.b_overhead.value == pytest.approx(published, abs=0.005)


@pytest.mark.parametrize(
    ("name", "steps", "parameters"),
    [
        ("paper", lambda b: 500 * b / (b - 3), {"K_inf": 500, "b0": 3}),
        ("mccandlish", mccandlish, {"S_min": 1000, "E_min": 200_000}),
        ("nested", lambda b: (50 * b + 9000) / (b - 3), {"A": 50, "E": 9000, "b0": 3}),
        ("power", lambda b: 80 + 1e5 / b**1.4, {"A": 80, "E": 1e5, "p": 1.4}),
    ],
)
def test_each_form_is_recovered(name, steps, parameters):
    group = answer_of(on_curve(steps))
    assert group.chosen.name == name
    assert group.chosen.parameters == pytest.approx(parameters, rel=1e-3)
    dense = np.geomspace(4, 4096, 100_001)
    examples = dense * steps(dense)
    assert group.chosen(dense[::1000]) == pytest.approx(steps(dense[::1000]), rel=1e-3)
    # One run at each size cannot show that it has no noise, so the priors still count.
    assert group.b_star.value == pytest.approx(dense[examples.argmin()], rel=0.25)
    limit = int(dense[examples <= 1.2 * examples.min()][-1])
    assert group.recommended.value == pytest.approx(limit, rel=0.1)
    agreeing = answer_of(run for seed in range(8) for run in on_curve(steps, seed=seed))
    assert agreeing.recommended.value == pytest.approx(limit, rel=0.03)


def test_overhead_and_reference_batch_enter_as_defined():
    group = answer_of(on_curve(mccandlish), overhead=0.52, reference_batch=32)
    assert group.recommended.value == pytest.approx(1.52 * 4 + 0.52 * 200, rel=0.1)
    assert group.b_overhead.value == pytest.approx(1.52 * 32 + 0.52 * 200, rel=1e-4)


def test_real_sgd_has_its_minimum_inside_the_grid():
    group = real_scan(SGD)
    assert (group.chosen.name, group.b_star_measured.value, group.b_star.edge) == (
        "nested",
        4,
        None,
    )
    assert 5 <= group.recommended.value < 8
    assert any("McCandlish's form, which fits these runs poorly" in c for c in group.caveats)


def test_real_adam_at_a_large_rate_fits_no_form_and_is_answered_from_its_points():
    group = real_scan(FAST_ADAM)
    assert group.chosen is None
    assert group.verdict.startswith("No form fits")
    # The measured N is least at 64, and lower at 32 than at 128.
    assert 64 / 2**0.5 < group.b_star.value <= 64
    assert group.use["batch_size"] == 128


def test_real_adam_at_a_small_rate_is_a_power_law_with_its_minimum_at_the_edge():
    group = real_scan(SLOW_ADAM)
    residuals = {form.name: form.residual for form in group.forms}
    expected = {"paper": 0.84, "mccandlish": 0.19, "nested": 0.13, "power": 0.05}
    assert residuals == pytest.approx(expected, abs=0.005)
    assert (group.chosen.name, group.b_star.edge, group.recommended.value) == ("power", "lower", 2)


def test_seeds_expose_a_sharp_knee_that_no_form_has():
    rng = np.random.default_rng(0)
    runs = [
        took(b, max(2**20 / b, 4096 * (b / 256) ** 0.3) * rng.lognormal(0, 0.02))
        for b in SIZES
        for _ in range(3)
    ]
    group = answer_of(runs)
    assert group.chosen is None
    assert 256 <= group.recommended.value < 330


def test_perfect_scaling_asks_for_larger_sizes():
    group = answer_of(on_curve(lambda b: 2**20 / b))
    assert (group.recommended.value, group.recommended.edge) == (4096, "upper")
    assert group.b_crit.value is None
    assert group.b_crit.interval[1] is None
    assert group.next_batch_sizes == (8192, 16384)
    assert any("N is flat" in caveat for caveat in group.caveats)


def test_a_minimum_at_the_edge_asks_for_smaller_sizes():
    group = answer_of(on_curve(mccandlish))
    assert (group.b_star.value, group.b_star.edge) == (4, "lower")
    assert group.next_batch_sizes == (1, 2)


@pytest.mark.parametrize("sizes", [[64], [64, 128]])
def test_too_few_sizes_are_named(sizes):
    group = answer_of(on_curve(mccandlish, sizes))
    assert not group.forms
    assert group.caveats[0].startswith("Too few")
    assert {16, 32, 256} <= set(group.next_batch_sizes)


def test_no_run_reaching_the_target_gives_no_number():
    group = answer_of([took(8, 100, "exhausted"), took(16, None, "exhausted")])
    assert all(answer.value is None for answer in group.estimates.values())
    assert group.recommendation.startswith("No recommendation")


def test_a_run_stopped_at_a_high_cost_brackets_the_answer():
    runs = on_curve(mccandlish, [4, 8, 16, 32])
    assert answer_of([*runs, took(64, 10, "exhausted")]).recommended.edge == "upper"
    limit = answer_of([*runs, took(64, 4000, "exhausted")]).recommended
    assert limit.edge is None
    assert 32 < limit.value <= 48
    # That bound is only just too dear, so it leaves the interval open. A higher one closes it.
    assert limit.interval[1] is None
    assert 44 <= answer_of([*runs, took(64, 9000, "exhausted")]).recommended.interval[1] < 64


def test_a_size_where_most_runs_diverge_is_not_recommended():
    lucky = took(64, 100)
    unlucky = [took(64, 5, "diverged")] * 2
    group = answer_of([*on_curve(lambda b: 6400 / b, [4, 8, 16, 32]), lucky, *unlucky])
    assert group.recommended.value == 32
    assert any("diverged at b = 64" in caveat for caveat in group.caveats)


def test_the_fastest_size_has_the_least_time():
    runs = [took(b, mccandlish(b), seconds=mccandlish(b) * (80 + b)) for b in SIZES]
    assert answer_of(runs).fastest.value == min(runs, key=lambda run: run.seconds).batch_size


def test_the_envelope_takes_each_size_at_its_best_rate():
    slow = on_curve(lambda b: 4000 * (1 + 20 / b), learning_rate=0.01)
    fast = on_curve(mccandlish, learning_rate=0.1)
    *rates, envelope = fit_runs(fast + slow).groups
    assert [(g.label, g.is_headline) for g in rates] == [("lr=0.01", False), ("lr=0.1", False)]
    best = [min(pair, key=lambda run: run.steps) for pair in zip(slow, fast, strict=True)]
    assert [point.steps for point in envelope.points] == pytest.approx([r.steps for r in best])
    assert [point.learning_rate for point in envelope.points] == [r.learning_rate for r in best]


def test_a_rate_that_scales_with_the_size_gives_one_curve():
    group = answer_of(took(b, mccandlish(b), learning_rate=b / 1e4) for b in SIZES)
    assert group.b_crit.value == pytest.approx(200, rel=1e-3)


@pytest.mark.parametrize("seed", range(15))
def test_any_runs_give_strict_json_and_ordered_intervals_whatever_their_order(seed):
    rng = np.random.default_rng(seed)
    runs = []
    for _ in range(rng.integers(1, 30)):
        size = 2 ** int(rng.integers(0, 14))
        steps = int(mccandlish(size) * rng.lognormal(0, [0, 0.1, 3][seed % 3]))
        fate = rng.choice(["reached", "exhausted", "failed", "diverged"], p=[0.6, 0.2, 0.1, 0.1])
        runs.append(took(size, None if fate == "failed" else steps, str(fate)))
    fit = fit_runs(runs)
    assert json.loads(json.dumps(fit.to_dict(), allow_nan=False)) == fit.to_dict()
    assert str(fit) == str(fit_runs(runs[::-1]))
    for answer in fit.groups[0].estimates.values():
        if answer.value is not None and answer.interval:
            assert answer.interval[0] <= answer.value <= (answer.interval[1] or np.inf)


def test_labels_cannot_steer_the_terminal():
    text = str(fit_runs(on_curve(mccandlish), name="[red]\x1b[2J\n"))
    assert text.startswith("[red]\\x1b[2J\\n\n")


@pytest.mark.parametrize(
    "options", [{"overhead": 0}, {"overhead": 20}, {"reference_batch": 0}, {"target": np.nan}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(InputError, match="must be"):
        answer_of(on_curve(mccandlish), **options)


@pytest.mark.slow
def test_the_analysis_imports_no_heavy_library():
    code = "import sys, cbs_jax.api; print({'jax', 'matplotlib', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
