"""The strategies against made-up runs, whose every K is known."""

import functools
import math

import numpy as np
import pytest

from cbs_jax.analysis.fitting import fit_observations
from cbs_jax.analysis.observations import Observation
from cbs_jax.core.scaling import RateGrid, scaled_rate
from cbs_jax.strategy.rates import IN_STEP, RateCandidates, every_size
from cbs_jax.strategy.searching import Search
from cbs_jax.strategy.trials import RELEASE, Outcome, Trial

SIZES = [2**power for power in range(13)]


def play(strategy, needs, budget=10**7, late=None):
    """Each trial's last outcome. `needs(trial)` is its K: infinite if never, NaN if it diverges.

    With a generator as `late`, outcomes come in one at a time, and in its order.
    """
    known, waiting, outcomes = {}, {}, None
    while True:
        try:
            limits = strategy.send(outcomes)
        except StopIteration:
            assert not waiting
            return known
        assert not limits.keys() & waiting.keys()
        for trial, limit in limits.items():
            if limit != RELEASE:
                waiting[trial] = outcome(trial, needs(trial), limit, budget // trial.batch_size)
        arriving = [list(waiting)[late.integers(len(waiting))]] if late and waiting else [*waiting]
        outcomes = {trial: waiting.pop(trial) for trial in arriving}
        known |= outcomes


def outcome(trial, steps, limit, most):
    if math.isnan(steps):
        return Outcome("diverged", 1)
    end = min(np.ceil(steps), limit, most)
    status = "reached" if end >= steps else "exhausted" if end == most else "stopped"
    checked = np.geomspace(1, end, 200)
    floor = 1 + 100 / trial.batch_size
    gaps = np.log(steps / checked if steps < math.inf else floor + 300 / checked)
    return Outcome(status, int(end), checked, gaps)


def entrant(grid=None):
    return lambda size, seed, near: RateCandidates(Trial(0, 0.1, size, seed), grid, near)


def nested(pole, knee, trial):
    size = trial.batch_size
    return 300 * (size + knee) / (size - pole) if size > pole else math.inf


@pytest.mark.parametrize("seed", range(16))
def test_search_finds_the_limit_for_less_than_a_scan(seed):
    rng = np.random.default_rng(seed)
    needs = functools.partial(nested, 10 ** rng.uniform(-1, 2.5), 10 ** rng.uniform(0, 3))
    costs = {size: size * needs(Trial(0, 0.1, size, 0)) for size in range(1, SIZES[-1])}
    allowed = 1.2 * min(costs.values())
    truth = max(size for size, cost in costs.items() if cost <= allowed)

    known = play(Search(entrant(), SIZES, [0], 0.2).run(), needs)
    runs = [Observation(t.batch_size, x.steps, x.status == "reached") for t, x in known.items()]
    assert truth / 2 <= fit_observations(runs).groups[0].recommended.value <= 2 * truth
    used = sum(run.batch_size * run.steps for run in runs)
    assert used < 0.5 * sum(min(costs[size], 10**7) for size in SIZES[:-1])


@pytest.mark.parametrize("works", [lambda size: size >= 2048, lambda size: size <= 2])
def test_search_leaves_sizes_that_diverge(works):
    search = Search(entrant(), SIZES, [0], 0.2).run()
    known = play(search, lambda trial: 50 if works(trial.batch_size) else math.nan)
    assert any(outcome.status == "reached" for outcome in known.values())


@pytest.mark.parametrize("steps", [math.inf, math.nan])
def test_search_ends_when_nothing_reaches_the_target(steps):
    known = play(Search(entrant(), SIZES, [0, 1], 0.2).run(), lambda trial: steps)
    assert {trial.seed for trial in known} == {0}


def test_more_runs_are_spent_on_a_vague_answer_than_on_a_sharp_one():
    def runs(examples):
        search = Search(entrant(), SIZES, [0, 1, 2], 0.2).run()
        return len(play(search, lambda t: examples(t.batch_size) / t.batch_size))

    sharp = runs(lambda size: 1e5 * max(size / 64, 64 / size))
    assert sharp < runs(lambda size: 1e5 * (1 + 0.035 * abs(math.log2(size / 64))))


@pytest.mark.parametrize("best", [0.1 / 2**6, 0.1, 0.1 * 2**7])
def test_tuning_extends_its_grid_to_the_best_rate_and_ends_the_losers(best):
    def needs(trial):
        off = trial.learning_rate / (best * trial.batch_size / 8)
        return math.nan if off > 3 else 1000 * max(off, 1 / off)

    known = play(every_size(entrant(RateGrid((0.1,))), [4, 8, 16], [0]), needs)
    for size in 4, 8, 16:
        own = {t.learning_rate: x for t, x in known.items() if t.batch_size == size}
        (winner,) = (rate for rate, x in own.items() if x.status == "reached")
        assert (winner, own[winner].steps) == (pytest.approx(best * size / 8), 1000)
        assert min(own) < winner < max(own)
        assert all(1000 <= x.steps <= IN_STEP * 1000 for x in own.values() if x.status == "stopped")


def test_rates_follow_their_rules():
    assert scaled_rate(0.1, "linear", 64, 256) == 0.025
    assert scaled_rate(0.1, "sqrt", 64, 256) == 0.05
    grid = RateGrid((0.01, 0.1, 0.3))
    assert [grid[position] for position in range(-1, 5)] == [0.001, 0.01, 0.1, 0.3, 0.9, 2.7]


@pytest.mark.parametrize("seed", range(5))
def test_outcomes_that_come_late_and_out_of_order_change_no_choice(seed):
    def needs(trial):
        off = trial.learning_rate / (0.01 * trial.batch_size**0.5)
        return nested(3, 50, trial) * max(off, 1 / off)

    def steps(late):
        tuned = entrant(RateGrid((0.1,)))
        strategies = (
            Search(tuned, SIZES[2:8], [0, 1], 0.2).run(),
            every_size(tuned, SIZES[2:6], [0, 1]),
        )
        return [{t: x.steps for t, x in play(s, needs, late=late).items()} for s in strategies]

    assert steps(np.random.default_rng(seed)) == steps(None)
