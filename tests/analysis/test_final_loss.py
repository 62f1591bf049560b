"""Final losses of fixed budgets, against a surface whose answers are known."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import brentq

import cbs_jax as cbs
from cbs_jax.analysis.landscape import RateGuess
from cbs_jax.core.objective import FixedData
from cbs_jax.core.scaling import RateGrid
from cbs_jax.study.budget_search import BudgetSearch
from cbs_jax.study.tuning import Guide, RateTuner, Series
from tests.made_up import answer_on_a_budget, ended_at

SIZES = [4, 8, 16, 32, 64, 128, 256]


def surface(size, data):
    """A size wastes a share of the data, and least at b = 20."""
    return 1.5 + 10 * (data / (1 + size / 200 + 2 / size)) ** -0.3


TRUTH = brentq(lambda b: surface(b, 1e4) - surface(20, 1e4 / 1.2), 20, 1000)


def noisy_runs(rng, seeds, noise):
    runs = []
    for seed in range(seeds):
        shift = rng.normal(0, 5 * noise)
        runs += [ended_at(b, surface(b, 1e4) + rng.normal(shift, noise), 1, seed) for b in SIZES]
    best = int(answer_on_a_budget(runs).b_star_measured.value)
    for run in [x for x in runs if x.batch_size == best]:
        shift = np.mean(
            [
                x.final_loss - surface(x.batch_size, 1e4)
                for x in runs[: 7 * seeds]
                if x.seed == run.seed
            ]
        )
        runs.append(
            replace(
                run,
                final_loss=surface(best, 1e4 / 1.2) + rng.normal(shift, noise),
                shortened_by=1.2,
            )
        )
    return runs


def test_without_noise_the_answers_are_the_surfaces():
    group = answer_on_a_budget(noisy_runs(np.random.default_rng(0), 1, 0))
    assert group.b_star.value == pytest.approx(20, rel=0.05)
    assert group.recommended.value == pytest.approx(TRUTH, rel=0.08)
    assert (group.b_star_measured.value, group.recommended_measured.value) == (16, 64)
    assert group.limit == pytest.approx(surface(16, 1e4 / 1.2))


@pytest.mark.parametrize("seeds", [1, 3])
def test_intervals_cover_the_truth(seeds):
    rng, covered, widths = np.random.default_rng(seeds), [], []
    for _ in range(100):
        group = answer_on_a_budget(noisy_runs(rng, seeds, 0.006))
        pairs = (group.recommended, TRUTH), (group.b_star, 20)
        widths.append((group.recommended.interval[1] or np.inf) / group.recommended.interval[0])
        covered.append([x.interval[0] <= true <= (x.interval[1] or np.inf) for x, true in pairs])
    assert (np.mean(covered, 0) >= 0.8).all()
    assert np.median(widths) < (6 if seeds == 1 else 2)


def test_the_size_to_use_is_practical_and_its_doublings_add_loss():
    runs = noisy_runs(np.random.default_rng(0), 1, 0)
    group = answer_on_a_budget(runs)
    assert (group.use["batch_size"], group.use["learning_rate"]) == (64, 1)
    added = {x.batch_size: x.loss_added for x in group.doublings}
    assert added == pytest.approx({b: surface(2 * b, 1e4) - surface(b, 1e4) for b in (32, 64, 128)})
    assert answer_on_a_budget(runs, multiple_of=20).use["batch_size"] == 80
    too_coarse = answer_on_a_budget(runs, multiple_of=128)
    assert (too_coarse.use, "No multiple of 128" in too_coarse.recommendation) == (None, True)


def test_the_interval_reaches_towards_a_size_that_diverged():
    runs = noisy_runs(np.random.default_rng(0), 3, 0.001)
    runs = [ended_at(x.batch_size, np.inf, 1, x.seed) if x.batch_size > 64 else x for x in runs]
    group = answer_on_a_budget(runs)
    assert group.recommended.interval[0] <= TRUTH <= group.recommended.interval[1] < 128
    assert (group.use["batch_size"], [x.batch_size for x in group.doublings]) == (64, [32])


def test_of_sizes_that_end_at_the_same_loss_the_largest_is_used():
    runs = [ended_at(b, loss, 1, 0) for b, loss in ((8, 2.1), (16, 2), (32, 2), (64, 2.1))]
    assert answer_on_a_budget(runs).use["batch_size"] == 32


def test_a_lucky_seed_at_one_size_does_not_move_the_answer():
    runs = noisy_runs(np.random.default_rng(0), 1, 0)
    lucky = [
        replace(x, seed=1, final_loss=x.final_loss - 0.3) for x in runs if x.batch_size in (64, 128)
    ]
    before, after = (answer_on_a_budget(x) for x in (runs, runs + lucky))
    assert after.recommended.value == before.recommended.value


def test_a_shorter_run_that_is_no_worse_gives_no_recommendation():
    runs = [ended_at(b, surface(b, 1e4)) for b in SIZES]
    group = answer_on_a_budget([*runs, replace(runs[2], shortened_by=1.2)])
    assert (group.recommended.value, "did no worse" in group.recommendation) == (None, True)


def sweep(budgets, **columns):
    return [
        {"tokens": 8 * data, "tokens_per_example": 8, "batch_size": b, "learning_rate": rate}
        | {"steps": data // b, "final_loss": surface(b, data) + waste, **columns}
        for data in budgets
        for b in SIZES
        for rate, waste in ((0.1, 0.05), (0.2, 0), (0.4, np.nan))
    ]


@pytest.mark.parametrize("budgets", [[10_000, 40_000], [2500, 10_000, 40_000]])
def test_several_budgets_of_a_table_stand_in_for_the_shorter_run(budgets):
    fit = cbs.fit(sweep(budgets, parameters=100) + sweep([10_000], parameters=200))
    *several, lone = json.loads(json.dumps(fit.to_dict(), allow_nan=False))["groups"]
    assert [x["fixed_tokens"] for x in several] == [8 * x for x in budgets]
    assert [x["recommended"] for x in several] == pytest.approx([TRUTH] * len(budgets), rel=0.1)
    assert {point["learning_rate"] for point in lone["points"]} == {0.2}
    assert (lone["recommended"], lone["b_star_measured"]) == (None, 16)
    assert "a second budget" in str(fit)


def test_logged_tokens_that_differ_by_part_of_a_batch_are_one_budget():
    rows = [x | {"tokens": 8 * x["steps"] * x["batch_size"]} for x in sweep([1000])]
    for table in rows, [{k: v for k, v in x.items() if k != "steps"} for x in rows]:
        (group,) = cbs.fit(table).groups
        assert (len(group.points), group.recommended.value) == (len(SIZES), None)
    with pytest.raises(cbs.InputError, match="--by"):
        cbs.fit(sweep([1000], decay=0) + sweep([1000], decay=1)[:1])
    groups = cbs.fit(sweep([1000], decay=0) + sweep([1000], decay=1)).groups
    assert [group.label.split()[0] for group in groups] == ["decay=0", "decay=1"]


def test_a_diverged_neighbour_leaves_b_star_at_the_best_size():
    runs = [ended_at(8, 1.9), ended_at(16, 1.8), ended_at(32, np.inf)]
    assert answer_on_a_budget(runs).b_star.value == 16


def test_curves_whose_sizes_are_in_a_second_table_are_still_curves():
    sizes = {"run": ["a", "b", "c"], "size": [8, 16, 32]}
    curves = [{"run": x, "step": n, "loss": 9 / n} for x in "abc" for n in range(5, 30, 5)]
    assert cbs.fit(curves, target=0.5, runs=sizes, batch_column="size").groups[0].points


def test_what_is_taken_for_a_table_of_final_losses():
    def is_fixed(**columns):
        return "limit" in cbs.fit({"batch_size": [8, 16, 32, 64]} | columns).to_dict()["groups"][0]

    losses, equal, unequal = [2.0, 1.9, 2.1, 2.2], [125, 62, 31, 15], [125, 70, 50, 40]
    assert is_fixed(loss=losses)
    assert is_fixed(final_loss=losses, steps=equal)
    assert not is_fixed(final_loss=losses, steps=unequal)
    assert not is_fixed(final_loss=losses, steps=unequal, examples=[5000] * 4)
    assert not is_fixed(final_loss=losses, steps=equal, status=["reached"] * 4)
    assert not is_fixed(final_loss=losses, steps_to_target=equal)
    assert not is_fixed(final_loss=losses, seed1=equal, seed2=unequal)
    curves = [
        {
            "batch_size": b,
            "step": n // b,
            "tokens": n,
            "loss": 1e3 * (1 + b / 64) / n,
            "final_loss": 1,
        }
        for b in (8, 16, 32)
        for n in range(320, 9600, 320)
    ]
    assert cbs.fit(curves, target=0.5).groups[0].points[0].reached
    with pytest.raises(cbs.InputError, match="no target"):
        cbs.fit(sweep([10_000]), target=2.5)


def follow(command, sizes):
    """The specs of a strategy on the surface, where the best rate is √b / 8."""

    def loss(spec):
        waste = 0.02 * np.log(spec.learning_rate * 8 / spec.batch_size**0.5) ** 2
        return surface(spec.batch_size, 1e4 / (spec.shortened_by or 1)) + waste / 10

    series = Series(FixedData(), rate_at=lambda size: 0.1, grid=RateGrid((0.1,)))
    strategy, runs = getattr(BudgetSearch(series, sizes, [0, 1], 0.2), command)(), {}
    asked = next(strategy)
    while True:
        assert not asked.keys() & runs.keys()
        for x in asked:
            runs[x] = ended_at(x.batch_size, loss(x), x.learning_rate, x.seed, x.shortened_by)
        try:
            asked = strategy.send({spec: runs[spec] for spec in asked})
        except StopIteration:
            return list(runs.values())


@pytest.mark.parametrize("first", [0, 2, 4])
def test_a_search_finds_what_a_tuned_scan_does_with_fewer_runs(first):
    sizes = [2**power for power in range(first, first + 9)]
    scanned, searched = follow("scan", sizes), follow("search", sizes)
    whole, part = answer_on_a_budget(scanned), answer_on_a_budget(searched)
    assert part.recommended.value == pytest.approx(whole.recommended.value, rel=0.1)
    assert len(searched) < 0.6 * len(scanned)
    assert all(0.7 <= x.learning_rate * 8 / x.batch_size**0.5 <= 1.42 for x in whole.points)


@pytest.mark.parametrize(("size", "rate", "loss"), [(4, 1e-3, 0.01), (64, 0.1, 2), (512, 3, 90)])
def test_a_search_starts_with_the_rate_that_it_would_have_tried_next(size, rate, loss):
    series = Series(FixedData(), rate_at=lambda size: rate, grid=RateGrid((rate,)))
    first, second = next(BudgetSearch(series, [size], [0], 0.2).search())

    guide = Guide(series, RateGuess(size, 3 * rate))
    guide.other_runs = [ended_at(size, loss, first.learning_rate)]
    tuner = RateTuner(series, first, positions=[0])
    assert series.grid[guide.next_position(tuner, tried=[0])] == second.learning_rate


def test_two_rates_are_compared_on_all_the_seeds_that_both_have():
    losses = {0.01: [2.5], 0.02: [2.29, 2.33], 0.03: [2.30, 2.30, 2.30]}
    runs = [ended_at(16, x, rate, seed) for rate in losses for seed, x in enumerate(losses[rate])]
    assert answer_on_a_budget(runs).points[0].learning_rate == 0.03
