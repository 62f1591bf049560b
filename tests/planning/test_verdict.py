import numpy as np
import pytest

import cbs_jax as cbs
from tests.laws.tables import SIZES, theorem_loss
from tests.planning.curves import runs, steps_at, timings


def test_a_better_optimizer_wins_by_its_true_margin():
    table = runs("adamw") + runs("muon", lambda size: 0.7 * steps_at(size))
    plan = cbs.plan(table, step_times=timings())
    (decision,) = plan.decisions
    assert plan.winner == decision.setup.label == plan.groups[1].label
    assert (len(decision.by_size), len(decision.by_devices)) == (10, 3)
    for compared in *decision.by_size, *decision.by_devices:
        low, high = compared.saving.interval
        assert 0 < low < 0.3 < high < 0.5
        assert compared.winner == plan.winner


def test_optimizers_that_cross_each_win_at_their_own_sizes_and_devices():
    table = runs("small") + runs("large", lambda size: 500 + 1.6e6 / size)
    small, large = (group.label for group in cbs.plan(table).groups)
    plan = cbs.plan(table, step_times=timings([1, 512], [2, 32, 256]))
    (decision,) = plan.decisions
    assert [x.winner for x in decision.by_devices] == [small, large]
    assert (decision.by_size[0].winner, decision.by_size[-1].winner) == (small, large)
    assert cbs.plan(table).winner is None
    assert "depends on the batch size" in str(cbs.plan(table))


@pytest.mark.parametrize(("noise", "seeds"), [(0.05, 1), (0.15, 2)])
def test_identical_optimizers_seldom_have_a_winner(noise, seeds):
    rng, winners = np.random.default_rng(1), []
    for _ in range(20):
        table = [row for name in "ab" for row in runs(name, noise=noise, seeds=seeds, rng=rng)]
        winners.append(cbs.plan(table).winner)
    assert winners.count(None) >= 18


def test_a_seed_that_is_lucky_at_every_size_is_no_win():
    def with_luck(name, factors):
        return [x | {"steps": x["steps"] * factors[x["seed"]]} for x in runs(name, seeds=3)]

    plan = cbs.plan(with_luck("a", [0.7, 1.0, 1.1]) + with_luck("b", [0.9, 1.0, 1.3]))
    assert plan.winner is None
    assert "cannot tell" in str(plan)


def test_a_lower_final_loss_is_worth_its_data():
    rng = np.random.default_rng(0)
    table = [
        {
            "optimizer": name,
            "examples": data,
            "batch_size": size,
            "final_loss": theorem_loss(1e6, worth * data, size) + 2e-4 * rng.normal(),
        }
        for name, worth in {"adamw": 1, "muon": 1.5}.items()
        for data in (8e5, 1.6e6)
        for size in SIZES
    ]
    plan = cbs.plan(table)
    assert plan.winner.startswith("muon")
    near_the_best = next(x for x in plan.decisions[-1].by_size if x.batch_size == 128)
    assert near_the_best.saving.value == pytest.approx(1 - 1 / 1.5, abs=0.07)


@pytest.mark.parametrize("column", ["model", "model_name", "datasetName", "max_steps_of"])
def test_different_models_are_no_rivals(column):
    table = [
        row | {column: model}
        for model, factor in {"tiny": 1, "large": 0.5}.items()
        for row in runs(steps=lambda size, factor=factor: factor * steps_at(size))
    ]
    plan = cbs.plan(table, step_times=timings(), by=column)
    assert (plan.winner, len(plan.decisions)) == (None, 2)
