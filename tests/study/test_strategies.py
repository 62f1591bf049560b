"""The strategies against made-up runs, whose every K is known."""

import functools
import math

import numpy as np
import pytest

from cbs_jax.analysis.fit import fit_sweep
from cbs_jax.core.answer import Question
from cbs_jax.core.objective import Target
from cbs_jax.core.run import RunSpec
from cbs_jax.core.scaling import RateGrid, scaled_rate
from cbs_jax.core.sweep import Sweep
from cbs_jax.study.requests import RELEASE, at_most, to_the_end, together
from cbs_jax.study.scan import every_size
from cbs_jax.study.target_search import TargetSearch
from cbs_jax.study.tuning import IN_STEP, Series
from tests.made_up import answer_of, curve, took

SIZES = [2**power for power in range(13)]


def play(strategy, needs, budget=10**7, late=None):
    """Each spec's last outcome. `needs(spec)` is its K: infinite if never, NaN if it diverges.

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
        for spec, limit in limits.items():
            if limit != RELEASE:
                waiting[spec] = outcome(spec, needs(spec), limit, budget // spec.batch_size)
        arriving = [list(waiting)[late.integers(len(waiting))]] if late and waiting else [*waiting]
        outcomes = {spec: waiting.pop(spec) for spec in arriving}
        known |= outcomes


def outcome(spec, steps, limit, most):
    fields = {"learning_rate": spec.learning_rate, "seed": spec.seed}
    if math.isnan(steps):
        return took(spec.batch_size, 1, "diverged", **fields)
    end = min(np.ceil(steps), limit, most)
    status = "reached" if end >= steps else "exhausted" if end == most else "stopped"
    checked = np.geomspace(1, end, 200)
    floor = 1 + 100 / spec.batch_size
    losses = steps / checked if steps < math.inf else floor + 300 / checked
    return took(spec.batch_size, int(end), status, curve=curve(checked, losses), **fields)


def series(grid=None):
    return Series(Target(1), rate_at=lambda size: 0.1, grid=grid)


def nested(pole, knee, spec):
    size = spec.batch_size
    return 300 * (size + knee) / (size - pole) if size > pole else math.inf


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_search_finds_the_limit_for_less_than_a_scan(seed):
    rng = np.random.default_rng(seed)
    needs = functools.partial(nested, 10 ** rng.uniform(-1, 2.5), 10 ** rng.uniform(0, 3))
    costs = {size: size * needs(RunSpec(0, 0.1, size, 0)) for size in range(1, SIZES[-1])}
    allowed = 1.2 * min(costs.values())
    truth = max(size for size, cost in costs.items() if cost <= allowed)

    known = play(TargetSearch(series(), SIZES, [0], 0.2).search(), needs)
    runs = known.values()
    assert truth / 2 <= answer_of(runs).recommended.value <= 2 * truth
    used = sum(run.batch_size * run.steps for run in runs)
    assert used < 0.5 * sum(min(costs[size], 10**7) for size in SIZES[:-1])


@pytest.mark.parametrize("works", [lambda size: size >= 2048, lambda size: size <= 2])
def test_search_leaves_sizes_that_diverge(works):
    search = TargetSearch(series(), SIZES, [0], 0.2).search()
    known = play(search, lambda spec: 50 if works(spec.batch_size) else math.nan)
    assert any(outcome.status == "reached" for outcome in known.values())


@pytest.mark.parametrize("steps", [math.inf, math.nan])
def test_search_ends_when_nothing_reaches_the_target(steps):
    known = play(TargetSearch(series(), SIZES, [0, 1], 0.2).search(), lambda spec: steps)
    assert {spec.seed for spec in known} == {0}


@pytest.mark.slow
def test_more_runs_are_spent_on_a_vague_answer_than_on_a_sharp_one():
    def runs(examples):
        search = TargetSearch(series(), SIZES, [0, 1, 2], 0.2).search()
        return len(play(search, lambda t: examples(t.batch_size) / t.batch_size))

    sharp = runs(lambda size: 1e5 * max(size / 64, 64 / size))
    assert sharp < runs(lambda size: 1e5 * (1 + 0.035 * abs(math.log2(size / 64))))


@pytest.mark.parametrize("best", [0.1 / 2**6, 0.1, 0.1 * 2**7])
def test_tuning_extends_its_grid_to_the_best_rate_and_ends_the_losers(best):
    def needs(spec):
        off = spec.learning_rate / (best * spec.batch_size / 8)
        return math.nan if off > 3 else 1000 * max(off, 1 / off)

    known = play(every_size(series(RateGrid((0.1,))), [4, 8, 16], 0), needs)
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


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_outcomes_that_come_late_and_out_of_order_change_no_choice(seed):
    def needs(spec):
        off = spec.learning_rate / (0.01 * spec.batch_size**0.5)
        return nested(3, 50, spec) * max(off, 1 / off)

    def steps(late):
        tuned = series(RateGrid((0.1,)))
        strategies = (
            TargetSearch(tuned, SIZES[2:8], [0, 1], 0.2).search(),
            together([every_size(tuned, SIZES[2:6], seed) for seed in (0, 1)]),
        )
        return [{t: x.steps for t, x in play(s, needs, late=late).items()} for s in strategies]

    assert steps(np.random.default_rng(seed)) == steps(None)


@pytest.mark.slow
def test_a_tuned_search_finds_the_limit_and_its_rate_in_a_dozen_runs():
    counts, misses = [], []
    for seed in range(9):
        rng = np.random.default_rng(seed)
        knee, top, power = (
            10 ** rng.uniform(1.5, 3.3),
            10 ** rng.uniform(-3, -0.5),
            1 / (1 + seed % 2),
        )

        def needs(spec, knee=knee, top=top, power=power):
            off = math.log(spec.learning_rate / top * (1 + knee / spec.batch_size) ** power)
            return math.nan if off > 1.6 else 200 * (1 + knee / spec.batch_size) * math.cosh(off)

        search = TargetSearch(series(RateGrid((1e-3,))), SIZES[1:12], [0, 1, 2], 0.2).search()
        known = play(search, needs, budget=10**8)
        sweep = Sweep(Target(1), list(known.values()), rate_varies=True)
        answer = fit_sweep(sweep, Question())
        use = RunSpec(0, answer.use["learning_rate"], answer.use["batch_size"], 0)
        assert needs(use) * use.batch_size < 1.5 * 200 * (2 + knee)
        counts.append(len(known))
        misses.append(abs(math.log2(answer.recommended.value / (2.4 + 0.2 * knee))))
    assert np.median(counts) <= 12
    assert np.median(misses) < 0.5
    assert max(misses) < 1.3


def test_a_strategy_is_cut_off_at_its_most_runs():
    def two_rounds():
        for sizes in (1, 2, 4), (8, 16, 32):
            yield from to_the_end(RunSpec(0, 0.1, size, 0) for size in sizes)

    for most, sizes in {2: [1, 2], 4: [1, 2, 4, 8], 9: [1, 2, 4, 8, 16, 32]}.items():
        assert [x.batch_size for x in play(at_most(most, two_rounds()), lambda _: 9)] == sizes
