"""A user's own function as the trainer."""

import functools
import itertools
import json
import math
import threading

import numpy as np
import pytest

import cbs_jax as cbs
from tests.external.trainer import needed

SIZES = [4 << doubling for doubling in range(9)]
CAPPED = {"batch_sizes": SIZES, "target": 1, "max_steps": 20_000}
pytestmark = pytest.mark.usefixtures("no_page")


class Trainer:
    """It notes each trial, the examples that it trains on, and how many runs are open."""

    def __init__(self, every=1, fails=()):
        self.every, self.fails = every, fails
        self.trials, self.examples, self.open, self.most_open = [], 0, set(), 0

    def __call__(self, trial):
        self.trials.append(trial)
        assert trial.job not in self.open
        self.open.add(trial.job)
        self.most_open = max(self.most_open, len(self.open))
        try:
            for step in range(self.every, trial.max_steps + 1, self.every):
                if trial.batch_size in self.fails and step > 5:
                    raise MemoryError("out of memory")
                self.examples += self.every * trial.batch_size
                yield step, needed(trial.batch_size, trial.learning_rate) / step
        finally:
            self.open.remove(trial.job)


def test_a_scan_ends_each_run_at_its_first_report_of_the_target():
    result = cbs.scan(train := Trainer(10), **CAPPED)
    assert [run.steps for run in result.runs] == [10 * math.ceil(needed(b) / 10) for b in SIZES]
    # An arrival among the first four reports takes one more to confirm.
    confirming = sum(10 * run.batch_size for run in result.runs if run.steps <= 40)
    assert train.examples == sum(run.sfo for run in result.runs) + confirming
    assert train.open == set()
    assert "To reach a reported loss of 1" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize("scaling", [{}, {"lr_scaling": "tuned", "learning_rates": 0.01}])
def test_a_search_finds_the_scans_answer_for_less_and_counts_all_that_it_trains(scaling, jobs):
    (whole,) = cbs.scan(scanned := Trainer(5), **CAPPED, **scaling).fit().groups
    found = cbs.search(searched := Trainer(5), **CAPPED, **scaling, jobs=jobs)
    for group in whole, *found.groups:
        assert 84 / 2 < group.recommended.value < 84 * 2
        assert not scaling or needed(100, group.use["learning_rate"]) < 2 * needed(100)
    assert found.examples_used == searched.examples < 0.7 * scanned.examples
    assert (searched.open, searched.most_open <= jobs) == (set(), True)


def test_rates_that_tie_do_not_widen_the_tuning():
    def train(trial):
        yield from ((step, 300 / step) for step in range(100, 1000, 100))

    for goal in {"target": 1, "max_steps": 900}, {"fixed_examples": 8 * 900, "overhead": 0.125}:
        call = cbs.scan if "target" in goal else cbs.search
        result = call(train, batch_sizes=[8], lr_scaling="tuned", **goal)
        assert len({run.learning_rate for run in result.runs}) <= 3


def test_jobs_run_at_once():
    together = threading.Barrier(3, timeout=20)

    def train(trial):
        together.wait()
        yield trial.job + 1, 0

    result = cbs.scan(train, batch_sizes=[1, 2, 4], target=1, max_steps=9, jobs=3)
    assert sorted(run.steps for run in result.runs) == [1, 2, 3]


def test_a_fixed_budget_is_judged_by_the_last_report():
    def train(trial):
        data = trial.max_steps * trial.batch_size
        yield trial.max_steps // 2, 0.1
        yield trial.max_steps, 9
        yield (
            trial.max_steps,
            1.5 + 10 * (data / (1 + trial.batch_size / 200 + 2 / trial.batch_size)) ** -0.3,
        )

    for call in cbs.scan, cbs.search:
        (group,) = call(train, batch_sizes=SIZES[:7], fixed_examples=10_240).fit().groups
        assert 64 <= group.recommended.value <= 100  # By the formula, it is 83.


@pytest.mark.parametrize("call", [cbs.scan, cbs.search])
def test_a_failed_run_measures_nothing_and_is_tried_again(call, tmp_path):
    with pytest.warns(RuntimeWarning, match="(?s)raised MemoryError.*out of memory"):
        result = call(Trainer(fails=SIZES[4:]), **CAPPED, out=tmp_path)
    (group,) = json.loads(json.dumps(result.to_dict(), allow_nan=False))["groups"]
    assert all(x["steps"] is x["at_least"] is None for x in group["points"] if x["batch_size"] > 32)
    assert (group["use"]["batch_size"], "failed, at b = 64" in str(result)) == (32, True)
    assert cbs.load(tmp_path).runs == result.runs
    again = call(train := Trainer(), **CAPPED, out=tmp_path, assume_unchanged=True)
    reached = {(x.batch_size, x.seed) for x in result.runs if x.status == "reached"}
    assert reached.isdisjoint((x.batch_size, x.seed) for x in train.trials)
    assert again.fit().groups[0].recommended.value > 50


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("reports", "goal", "cause"),
    [
        ([], {"target": 1, "max_steps": 9}, "reported nothing"),
        ([0.5], {"target": 1, "max_steps": 9}, "not a step and a loss"),
        ([(0.5, 2)], {"target": 1, "max_steps": 9}, "step 0.5"),
        ([(50, 2)], {"fixed_examples": 100}, "no loss at the end of its budget"),
        ([(60, 2), (120, 1)], {"fixed_examples": 100}, "no loss at the end of its budget"),
    ],
)
def test_a_study_whose_runs_all_fail_is_an_error_and_its_folder_is_free(
    reports, goal, cause, tmp_path
):
    with pytest.raises(cbs.InputError, match=f"every run failed.*{cause}"):
        cbs.scan(lambda trial: reports, batch_sizes=[1], out=tmp_path, **goal)
    assert cbs.scan(Trainer(), **CAPPED, out=tmp_path).finished


def test_divergence_and_a_trainer_that_ends_by_itself(tmp_path):
    calls = []

    def train(trial):
        calls.append(trial)
        yield 5, 3
        yield 7, math.nan if trial.hyperparameters["kind"] == "wild" else 2

    for _ in range(2):
        options = {"hyperparameters": {"kind": ["wild", "tame"]}, "out": tmp_path}
        result = cbs.scan(train, batch_sizes=[8], target=1, max_steps=99, **options)
        assert [(x.status, x.steps) for x in result.runs] == [("diverged", 7), ("exhausted", 7)]
    assert len(calls) == 2
    with pytest.raises(cbs.InputError, match="it was trained by train"):
        cbs.scan(Trainer(), batch_sizes=[8], target=1, max_steps=99, **options)


def test_a_mini_batchs_noise_does_not_make_small_batches_arrive_early():
    def train(trial):
        rng, size = np.random.default_rng(trial.seed), trial.batch_size
        for step in itertools.count(1):
            yield step, (needed(size) / step) ** 0.5 + rng.normal(0, size**-0.5)

    result = cbs.scan(train, batch_sizes=[4, 16, 64], target=1, max_steps=9999, seeds=3)
    for point in result.fit().groups[0].points:
        assert point.steps == pytest.approx(needed(point.batch_size), rel=0.25)


@pytest.mark.parametrize("call", [cbs.scan, cbs.search])
def test_rare_reports_do_not_pass_for_steps_that_stop_falling(call):
    result = call(Trainer(100), **CAPPED)
    (group,) = result.fit().groups
    timed = {x.batch_size: x.steps for x in group.points if x.steps}
    assert timed == pytest.approx({size: needed(size) for size in timed}, rel=0.2)
    assert group.use["batch_size"] == 64
    assert call is cbs.search or "first report already" in str(result)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_failed_rate_does_not_end_the_tuning():
    def train(trial):
        assert trial.learning_rate != 0.002
        yield from Trainer(5)(trial)

    result = cbs.scan(train, **CAPPED | {"batch_sizes": [128]}, lr_scaling="tuned")
    assert result.fit().groups[0].points[0].learning_rate == 0.128


def test_a_folder_knows_what_was_bound_to_a_function(tmp_path):
    def train(trial, **settings):
        yield 1, 0

    options = {"batch_sizes": [1], "target": 1, "max_steps": 9, "out": tmp_path}
    cbs.scan(functools.partial(train, norm=True), **options)
    with pytest.raises(cbs.InputError, match="trainer has changed"):
        cbs.scan(functools.partial(train, norm=False), **options)


def test_a_searchs_budget_holds():
    found = cbs.search(train := Trainer(), **CAPPED, lr_scaling="tuned", budget=100_000)
    assert (found.out_of_budget, train.examples <= 100_000) == (True, True)
    cbs.search(train := Trainer(), **CAPPED | {"target": 0.01}, budget=60_000)
    assert 55_000 < train.examples <= 60_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": "adam"}, "its own optimizer"),
        ({"microbatch_size": 4}, "microbatch_size is for a Problem"),
        ({"max_steps": None}, "give max_steps"),
        ({"lr_scaling": "sqrt"}, "needs a learning rate"),
        ({"learning_rates": -1}, "above 0"),
        ({"hyperparameters": {"seed": 1}}, "other than"),
        ({"command": "true {batch_size}"}, "only one"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(cbs.InputError, match=message):
        cbs.scan(Trainer(), **CAPPED | options)
