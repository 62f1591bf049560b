"""A ramp as a run of a scan."""

import dataclasses
import itertools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import cbs_jax as cbs
from cbs_jax.analysis.ramps import compare
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.trainers.compiled.worker import Worker
from tests.made_up import ended_at, took, with_runs
from tests.problems import (
    assert_same,
    chaotic,
    fingerprint,
    regression,
    regression_data,
    squared_errors,
)

RAMP, BUDGET = cbs.Ramp({0: 4, 98: (8, 1.5), 300: (16, 0.7)}), 700
STEPS = [(4, 1)] * 25 + [(8, 1.5)] * 25 + [(16, 0.7)] * 25
X, Y = DATA = regression_data(1000)
QUICK = {"statistics": False, "timing": False}


def in_order():
    """A stream, so that the examples of each step are known."""
    return cbs.Problem(
        init=lambda key: jnp.zeros(5),
        example_loss=squared_errors,
        data=lambda seed: itertools.repeat(DATA),
        eval_data=DATA,
    )


def plain_adam(rate_at, b2_at=lambda size: 0.999):
    w, m, v, seen = np.zeros(5), 0, 0, 0
    for k, (size, factor) in enumerate(STEPS, 1):
        x, y, b2 = X[seen : seen + size], Y[seen : seen + size], b2_at(size)
        g = x.T @ (x @ w - y) / size
        m, v = 0.9 * m + 0.1 * g, b2 * v + (1 - b2) * g**2
        w -= factor * rate_at(seen, size) * m / (1 - 0.9**k) / (np.sqrt(v / (1 - b2**k)) + 1e-8)
        seen += size
    return float(squared_errors(w, DATA).mean())


def annealed(seen):
    return 0.05 * (1 + jnp.cos(jnp.pi * seen / BUDGET)) / 2 * jnp.minimum((seen + 4) / 150, 1)


@pytest.mark.slow
def test_it_equals_a_plain_loop_and_follow_ramp_on_the_same_examples():
    optimizer = "adam(lr=0.05, schedule=cosine, warmup_examples=150)"
    result = cbs.scan(in_order(), optimizer, batch_sizes=[RAMP], fixed_examples=BUDGET)
    (run,) = result.runs
    assert (run.steps, run.sfo, run.batch_size, run.ramp) == (75, BUDGET, 4, RAMP)
    assert run.final_loss == pytest.approx(plain_adam(lambda seen, _: annealed(seen)), rel=1e-4)
    assert "one compiled program" in result.settings["plan"]["summary"]

    inner = optax.adam(lambda count: annealed(RAMP.examples_at(count)))
    following = cbs.follow_ramp(inner, RAMP, microbatch_size=4)

    def step(carry, batch):
        grads = jax.grad(lambda w: squared_errors(w, batch).mean())(carry[0])
        updates, state = following.update(grads, carry[1])
        return (carry[0] + updates, state), None

    batches = X[:BUDGET].reshape(-1, 4, 5), Y[:BUDGET].reshape(-1, 4)
    (w, _), _ = jax.lax.scan(step, (jnp.zeros(5), following.init(jnp.zeros(5))), batches)
    assert run.final_loss == pytest.approx(float(squared_errors(w, DATA).mean()), rel=1e-4)

    measured = run.statistics
    assert (measured.steps, measured.batch_size, measured.learning_rate) == (75, None, None)
    assert measured.history["learning_rate"][-1] < 0.7 * annealed(600)
    assert measured.distance == pytest.approx(float(jnp.linalg.norm(w)), rel=1e-4)
    assert "one batch size" in result.theory()[0].notes[0]
    assert "no b⋆" not in str(result)
    assert result.to_dict()["groups"] == []


def test_the_rate_and_the_settings_follow_each_stages_size():
    rules = {"lr_scaling": "sqrt", "hyper_scaling": "half-life", "lr_batch": 8}
    optimizer = "adam(lr=0.02, b2=0.9, schedule=constant)"
    (run,) = cbs.scan(
        in_order(), optimizer, batch_sizes=[RAMP], fixed_examples=BUDGET, **rules, **QUICK
    ).runs
    expected = plain_adam(lambda _, b: 0.02 * (b / 8) ** 0.5, lambda b: 0.9 ** (b / 8))
    assert run.final_loss == pytest.approx(expected, rel=1e-4)


def on_optaxs_schedule(total_steps):
    assert isinstance(total_steps, int)
    return optax.adam(optax.cosine_decay_schedule(0.05, total_steps))


def of_ours(total_steps):
    return cbs.adam(lambda count: 0.05 * jnp.cos(jnp.pi / 2 * count / total_steps) ** 2)


def injected(total_steps):
    return optax.inject_hyperparams(optax.adam)(optax.cosine_decay_schedule(0.05, total_steps))


@pytest.mark.parametrize("factory", [on_optaxs_schedule, of_ours, injected])
def test_a_factorys_schedule_follows_the_examples(factory):
    def rate(seen, size):
        return 0.05 * np.cos(np.pi / 2 * (seen // size) / (BUDGET // size)) ** 2

    result = cbs.scan(in_order(), factory, batch_sizes=[RAMP], fixed_examples=BUDGET, **QUICK)
    assert result.runs[0].final_loss == pytest.approx(plain_adam(rate), rel=1e-4)


def test_a_schedule_that_cannot_be_moved_is_refused():
    def factory(total_steps):
        return optax.contrib.prodigy(optax.cosine_decay_schedule(1, total_steps))

    with pytest.raises(cbs.InputError, match="hides its schedule"):
        cbs.scan(in_order(), factory, batch_sizes=[RAMP], fixed_examples=BUDGET, **QUICK)


@pytest.fixture(scope="module")
def to_a_target(tmp_path_factory):
    study = {"batch_sizes": [4, 8, 16, 32, RAMP, cbs.Ramp({0: 8})], "target": 0.01, "seeds": 2}
    out = tmp_path_factory.mktemp("ramps")
    return cbs.scan(regression(), "sgd(lr=0.04)", **study, out=out)


@pytest.mark.slow
def test_a_ramp_of_one_stage_is_that_size_and_fits_leave_ramps_out(to_a_target):
    *constants, ramp, flat = to_a_target.runs[:6]
    assert (flat.steps, flat.final_loss) == (constants[1].steps, constants[1].final_loss)
    assert flat.statistics.sigma2 == constants[1].statistics.sigma2
    assert ramp.sfo == RAMP.examples_at(ramp.steps) > 300
    assert RAMP.examples_at(ramp.max_steps - 1) < 200 * 200 <= RAMP.examples_at(ramp.max_steps)
    assert 0 < ramp.seconds < 1
    without = with_runs(to_a_target, [x for x in to_a_target.runs if not x.ramp])
    for source in to_a_target, to_a_target.folder, to_a_target.folder / "runs.csv":
        assert cbs.fit(source).groups[0].points == without.fit().groups[0].points
    assert fingerprint(cbs.load(to_a_target.folder)) == fingerprint(to_a_target)


@pytest.mark.slow
def test_the_report_draws_it_by_its_own_examples(to_a_target, cli):
    found, _ = to_a_target.fit().ramps
    ax = cbs.report.plot_tradeoff(to_a_target, Figure().add_subplot())
    marks = [line.get_xydata()[0].tolist() for line in ax.lines if line.get_gid() == "ramp"]
    assert marks[0] == [found.examples, found.steps]
    run = to_a_target.runs[4]
    ax = cbs.report.plot_loss(to_a_target, Figure().add_subplot(), against="examples")
    assert [x.get_xdata()[-1] for x in ax.lines if x.get_gid() == run.run_id] == [run.sfo]
    assert "with a ramp" in (to_a_target.folder / "report.html").read_text()
    assert "Ramps are left out" in cli("theory", to_a_target.folder)[1]
    listed = json.loads(cli("fit", to_a_target.folder, "--json")[1])["ramps"]
    assert cbs.Ramp(listed[0]["ramp"]) == RAMP


@pytest.mark.slow
def test_a_gpus_program_gives_the_same_runs(as_gpu):
    study = {"batch_sizes": [8, RAMP], "target": 0.01, "lanes": 2, **QUICK}
    found = as_gpu(cbs.scan, regression(), "sgd(lr=0.04)", **study)
    assert_same(found, cbs.scan(regression(), "sgd(lr=0.04)", **study))


@pytest.mark.slow
def test_a_killed_ramp_resumes_exactly_across_a_change_of_size(tmp_path, monkeypatch, no_page):
    """A copy of the folder between two slices is what a kill would leave."""
    ramp = cbs.Ramp({0: 4, 8: (8, 1.5), 24: 16})
    study = {"batch_sizes": [ramp], "fixed_examples": 56, "checkpoint_seconds": 1e-9}
    report, copies = Worker._report, {}

    def copying(worker, save):
        report(worker, save)
        (run,) = worker._store.runs.values()
        if run.steps in (1, 2, 4):
            copies[run.steps] = shutil.copytree(
                tmp_path / "whole", tmp_path / str(run.steps), dirs_exist_ok=True
            )

    def scan(out):
        return fingerprint(cbs.scan(chaotic(), "adam(lr=0.1)", **study, timing=False, out=out))

    with monkeypatch.context() as patch:
        patch.setattr(Worker, "_report", copying)
        whole = scan(tmp_path / "whole")
    assert sorted(copies) == [1, 2, 4]
    shutil.rmtree(copies[4] / "checkpoints")  # Its record is now two stages ahead of its state.
    assert [scan(copy) == whole for copy in copies.values()] == [True] * 3


@pytest.mark.slow
def test_a_tuned_ramp_has_its_own_best_rate():
    study = {"batch_sizes": [RAMP], "lr_scaling": "tuned", "seeds": 2, **QUICK}
    runs = cbs.scan(regression(), "sgd(lr=0.01)", **study, fixed_examples=BUDGET).runs
    *tried, second = runs
    best = min(tried, key=lambda run: run.final_loss or np.inf)
    assert min(x.learning_rate for x in tried) < best.learning_rate == second.learning_rate
    runs = cbs.scan(regression(), "sgd(lr=0.004)", **study, target=0.01).runs
    assert all(run.ramp == RAMP and run.sfo == RAMP.examples_at(run.steps) for run in runs)
    assert {run.seed for run in runs if run.status == "reached"} == {0, 1}


@pytest.mark.parametrize(
    ("call", "changes", "words"),
    [
        (cbs.search, {}, "give ramps to scan"),
        (cbs.estimate, {}, "give ramps to scan"),
        (cbs.scan, {"sampling": "epochs"}, "another sampling"),
        (cbs.scan, {"reference": "twin"}, "of constant sizes"),
        (cbs.scan, {"batch_sizes": [cbs.Ramp({0: 4, 9: 201})]}, "from 1 to 200"),
        (cbs.scan, {"optimizers": optax.MultiSteps(optax.sgd(0.1), 2)}, "without accumulation"),
        (cbs.scan, {"optimizers": "optax:schedule_free_sgd"}, "without factors"),
        (
            cbs.scan,
            {"problem": lambda trial: [], "optimizers": None, "max_steps": 9},
            "drop the ramp",
        ),
    ],
)
def test_what_cannot_follow_a_ramp_says_so(call, changes, words):
    study = {"problem": regression(), "optimizers": "sgd", "batch_sizes": [RAMP], "target": 0.1}
    with pytest.raises(cbs.InputError, match=words):
        call(**study | changes)


def cell(size, losses):
    return [ended_at(size, loss, seed=seed) for seed, loss in enumerate(losses)]


def compared(ramp, losses, by_size, examples=BUDGET):
    """The ramp with these final losses, beside the final losses of some constant sizes."""
    runs = [dataclasses.replace(run, ramp=ramp) for run in cell(1, losses)]
    return compare(runs, {b: cell(b, own) for b, own in by_size.items()}, FixedData(examples))


def test_the_saving_is_against_the_size_with_the_same_loss():
    def loss(size):
        return 2 + 0.01 * np.log2(size / 4) ** 2

    def against(cost, noise=0.0, seed=0):
        rng = np.random.default_rng(seed)
        by_size = {size: rng.normal(loss(size), noise, 3) for size in (2, 4, 8, 16, 32, 64)}
        return compared(RAMP, cost + rng.normal(0, noise, 3), by_size)

    assert against(loss(12)).constant.batch_size == pytest.approx(12, rel=0.02)
    assert against(loss(6)).steps_saved.value == pytest.approx(1 - 75 / (700 / 6), abs=0.02)
    assert (against(1.9).constant.batch_size, against(1.9).steps_saved.edge) == (4, "lower")
    assert against(3).steps_saved.edge == "upper"
    assert against(np.inf).steps is None
    ends = np.array([against(loss(12), 0.003, seed).steps_saved.interval for seed in range(50)])
    truth = 1 - 75 / (700 / 12)
    assert 0.83 <= np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) <= 0.97


def test_a_ramp_that_is_a_constant_size_above_those_run_seldom_seems_to_win():
    def seems_to_win(rng):
        def losses(size):
            return rng.normal(np.log2(size / 4) ** 2, 2, 3)

        by_size = {size: losses(size) for size in (4, 8, 16)}
        return compared(cbs.Ramp({0: 17}), losses(17), by_size, 10**5).wins

    assert np.mean([seems_to_win(np.random.default_rng(seed)) for seed in range(40)]) <= 0.1


def test_a_ramp_that_is_noisier_than_the_constant_sizes_gets_its_own_noise():
    costs = np.array([11, 13, 12, 10, 14])
    found = compared(RAMP, costs, {b: [b] * 5 for b in (4, 8, 16, 32)})
    sizes = (1 - np.array(found.steps_saved.interval)) * BUDGET / 75
    assert np.ptp(sizes) == pytest.approx(2 * 2.132 * costs.std(ddof=1) / 5**0.5, rel=0.15)


def test_to_a_target_the_saving_is_against_the_size_that_takes_the_same_examples():
    by_size = {b: [took(b, 500 * (1 / b + 1 / 20), seed=0)] for b in (1, 2, 4, 8, 16, 32)}
    found = compare([took(1, 75, seed=0, ramp=RAMP)], by_size, Target(0.1))
    assert (found.steps, found.loss, found.steps_saved.interval) == (pytest.approx(75), 0.1, None)
    assert found.constant == pytest.approx((8, 87.5, 0.1, BUDGET), rel=0.01)
