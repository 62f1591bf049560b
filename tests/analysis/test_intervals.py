"""The limit and its interval, on real runs with many seeds and on what makes runs real."""

from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs
from experiments.intervals import Case, measure
from experiments.suite import coverage
from experiments.suite.sweeps import Reference, Row
from tests.made_up import curve, fit_runs, took

SUITE = Path(__file__).parents[2] / "experiments/results/suite"
SIZES = [2**power for power in range(3, 11)]


def steps(size):
    """N is within 20% of its least up to b = 159."""
    return 40 * (size + 300) / (size - 6)


def limit(runs):
    return fit_runs(runs).groups[0].recommended


def width(estimate):
    return estimate.interval[1] / estimate.interval[0]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "widest"), [("default-sgd", 2.5), ("default-adam", 5)])
def test_one_seed_of_the_default_scan_covers_the_answer_of_24(name, widest):
    covers, _, widths = zip(
        *coverage.scores(Reference.read(SUITE / f"{name}.json"), 1), strict=True
    )
    assert np.mean(covers) >= 0.85
    assert 1.2 < np.median(widths) < widest


def test_the_suites_truth_is_the_closed_form():
    runs = [Row(size, 0, None, "reached", 100 + 20_000 / size) for size in range(4, 100)]
    cut_short = Row(2, 0, None, "exhausted", 50)
    assert Reference("", False, [2, 99], [cut_short, *runs]).truth() == int(1.2 * 4 + 0.2 * 200)


def test_a_seed_that_moves_the_whole_curve_moves_no_answer():
    def runs(factors):
        return [
            took(size, 100 * factor * steps(size), seed=seed)
            for seed, factor in enumerate(factors)
            for size in SIZES
        ]

    even, shifted = limit(runs([1, 1, 1])), limit(runs([0.5, 1, 2]))
    assert (shifted.value, *shifted.interval) == pytest.approx((even.value, *even.interval), abs=1)
    lucky_at_two_sizes = [run for run in runs([1, 1, 1, 0.5])[-8:] if run.batch_size in (128, 256)]
    assert limit(runs([1, 1, 1]) + lucky_at_two_sizes).value == pytest.approx(even.value, rel=0.03)


def test_seeds_that_agree_between_rare_checks_do_not_narrow_the_interval():
    def runs(ratio):
        checks = ratio ** np.arange(1.0, 14 / np.log(ratio))
        for size in SIZES:
            seen = checks[: np.searchsorted(checks, 100 * steps(size)) + 1]
            for seed in range(5):
                yield took(size, seen[-1], seed=seed, curve=curve(seen, 1 / seen))

    often, rarely = limit(runs(1.03)), limit(runs(1.6))
    assert width(rarely) > 1.3 * width(often)
    assert rarely.interval[0] <= 159 <= rarely.interval[1]


def test_four_points_on_a_curve_of_three_parameters_leave_room_for_doubt():
    assert width(limit(took(b, steps(b)) for b in (16, 64, 256, 1024))) > 1.4


def test_the_interval_is_open_below_if_n_rises_at_once_from_the_smallest_size():
    assert limit(took(size, 150) for size in (8, 32)).interval[0] == 1


@pytest.mark.slow
def test_the_limit_does_not_jump_where_another_form_wins():
    def fit(power):
        runs = [took(b, 300 + 1e5 / b**power) for b in SIZES]
        return fit_runs(runs).groups[0]

    groups = [fit(power) for power in np.linspace(0.9, 1.2, 16)]
    assert len({group.chosen.name for group in groups}) > 1
    assert np.abs(np.diff(np.log([group.recommended.value for group in groups]))).max() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_the_limit_stays_below_sizes_that_were_all_measured_as_plainly_too_dear(seed):
    rng = np.random.default_rng(seed)
    examples = np.array([b * steps(b) for b in SIZES]) * rng.lognormal(0, 0.25, len(SIZES))
    found = limit(took(b, n / b) for b, n in zip(SIZES, examples, strict=True))
    too_dear_from = np.flatnonzero(examples <= 1.26 * examples.min())[-1] + 1
    assert found.value < [*SIZES, np.inf][too_dear_from]


def test_hundreds_of_sizes_give_the_answer_of_a_few():
    runs = [took(size, 100 * steps(size)) for size in range(8, 1025, 2)]
    assert limit(runs).value == pytest.approx(159, rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case("scan", "target", "sharp", 0.25, 3),
        Case("scan", "target", "flat", 1, 1),
        Case("scan", "budget", "sharp", 0.25, 3),
        Case("search", "budget", "two-sided", 4, 3),
    ],
)
def test_intervals_hold_on_curves_that_no_form_fits(case):
    measured = measure(case, range(20))
    assert measured["held"] >= 16
    assert measured["width"] < (2 if case.level < 1 else 20)


def test_b_star_is_at_a_dip_that_many_seeds_show():
    rng = np.random.default_rng(0)
    runs = [
        took(b, 1e6 * (1 / b + 5e-4) * (0.7 if b == 512 else 1) * luck, seed=seed)
        for b in SIZES
        for seed, luck in enumerate(rng.lognormal(0, 0.02, 30))
    ]
    assert fit_runs(runs).groups[0].b_star.value == pytest.approx(512, rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_b_star_is_one_of_a_few_sizes_that_lie_far_apart(seed):
    sizes, luck = [8, 64, 256, 512], np.random.default_rng(seed).lognormal(0, 0.05, 4)
    runs = [took(b, x * (100 + 1e5 / b)) for b, x in zip(sizes, luck, strict=True)]
    assert fit_runs(runs).groups[0].b_star.value in sizes


def test_a_search_on_a_budget_gives_its_seeds_to_the_sizes_that_decide():
    def train(trial):
        size, steps = trial.batch_size, trial.max_steps
        luck = np.random.default_rng([trial.seed, size, steps]).normal(0, 0.05)
        yield steps, 2 + (1e5 * (1 + 4 / size + size / 400) / (size * steps)) ** 0.3 + luck

    (group,) = cbs.search(train, batch_sizes=SIZES, fixed_examples=200_000, seeds=5).groups
    assert {x.batch_size: x.runs for x in group.points}[group.b_star_measured.value] > 1
    assert max(point.runs for point in group.points) == 5


def test_one_lucky_run_does_not_overrule_many_seeds():
    sizes = np.array([4] + [8, 16, 32, 64] * 50)
    examples = 1700 * np.exp(np.random.default_rng(0).normal(0, 0.5, len(sizes)))
    examples[0] = 1050
    (group,) = cbs.fit({"batch_size": sizes, "steps": np.round(examples / sizes)}).groups
    assert group.use["batch_size"] == 64
