"""Steps to other targets, from curves whose crossings are known exactly."""

import numpy as np
import pytest

from cbs_jax.analysis.crossings import at_target
from cbs_jax.core.objective import Target
from tests.made_up import answer_of, curve, took

GRID = np.geomspace(1, 1e6, 468)  # 3% apart, as a scan's.


def run_with(values, batch_size=8, status="exhausted", **fields):
    return took(batch_size, values["steps"][-1], status, curve=values, **fields)


def test_an_exact_curve_is_taken_as_it_stands():
    run = run_with(curve([10, 20, 30, 40], [3, 1, np.nan, 2]), seconds=8.0)
    (met,), (missed,) = at_target([run], Target(1)), at_target([run], Target(0.5))
    assert (met.steps, met.reached, met.seconds) == (20, True, 4)
    assert (missed.steps, missed.reached) == (40, False)


def test_a_run_that_diverged_later_still_met_a_loose_target():
    run = run_with(curve([1, 2, 3], [3, 1, np.inf]), status="diverged")
    assert [at_target([run], Target(level))[0].diverged for level in (2, 0.5)] == [False, True]


def test_smoothing_removes_most_of_the_early_crossing_of_a_noisy_curve():
    rng = np.random.default_rng(0)
    loss = GRID**-0.5
    draws = loss * (1 + 0.15 * rng.standard_normal((100, GRID.size)))

    def bias(error):
        runs = at_target([run_with(curve(GRID, draw, error)) for draw in draws], Target(0.01))
        return np.mean(np.log([run.steps / 1e4 for run in runs]))

    assert bias(None) < -0.15
    assert abs(bias(0.15 * loss)) < 0.04


@pytest.mark.parametrize("sign", [1, -1])
def test_b_star_follows_the_target(sign):
    # With loss = 100 / K + 4 / b, the paper's b_star is 8 / target.
    sizes = 2 ** np.arange(2, 12)
    runs = [run_with(curve(GRID, sign * (100 / GRID + 4 / b)), b) for b in sizes]
    target = Target(sign * 0.03, higher_is_better=sign < 0)
    ladder = answer_of(at_target(runs, target), target).looser_targets
    assert len(ladder) == 8
    for rung in ladder:
        assert rung.b_star.value == pytest.approx(max(8 / abs(rung.target), 4), rel=0.25)


def test_looser_targets_lie_among_the_losses_that_runs_reached():
    runs = [run_with(curve(GRID, 1 + 100 / GRID + 4 / b), b) for b in (4, 8, 16, 32, 64)]
    group = answer_of(at_target(runs, Target(1e-6)), Target(1e-6))
    asked, *looser = group.looser_targets
    assert asked.recommended.value is None
    assert all(rung.recommended.value for rung in looser)
    # Three sizes reached 1 + 4/16.
    assert 1 + 4 / 16 < looser[0].target < 2.5
    assert f"--target {looser[0].target:g}" in group.recommendation
