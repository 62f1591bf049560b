"""Reports that are not measurements get the right answer, or a question."""

import itertools
import math

import numpy as np
import pytest

import cbs_jax as cbs

pytestmark = [
    pytest.mark.usefixtures("no_page"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
SIZES = [8, 32, 128, 512]


def needed(size):
    return 20 * (1 + 1000 / size)


def only_run(reports, **goal):
    goal = goal or {"target": 1, "max_steps": 1000}
    return cbs.scan(lambda trial: reports, batch_sizes=[1], **goal).runs[0]


@pytest.mark.parametrize("losses", [[0], [9, 0], [9, 4, 0], [9, 4, 40, 0], [45, 2.2, 2.1, 2, 0]])
def test_a_loss_that_collapses_to_0_has_diverged(losses):
    reports = list(enumerate(losses, 1))
    assert only_run(reports).status == "diverged"
    assert only_run(reports, fixed_examples=len(losses)).status == "diverged"


@pytest.mark.parametrize("floor", [1e-9, -1])
def test_a_loss_that_collapses_to_almost_0_has_diverged(floor):
    reports = [(step, 200 / step if step < 30 else floor) for step in range(1, 300)]
    assert only_run(reports).status == "diverged"
    assert only_run(reports, fixed_examples=299).status == "diverged"


def test_a_loss_may_converge_fast_or_pass_below_0():
    assert only_run([(k, 1e4**-k) for k in range(9)], target=1e-23, max_steps=9).steps == 6
    assert only_run([(k, 9.5 - k) for k in range(1, 30)], target=-3, max_steps=99).steps == 13


def test_a_meter_that_starts_from_0_has_not_arrived():
    losses = [(step, 200 / step) for step in range(1, 300)]
    assert only_run([(0, 0.0), *losses]).steps == 200
    rising = [(step, min(loss, 0.3 * step)) for step, loss in losses]
    assert only_run(rising).steps == 200


@pytest.mark.parametrize("goal", [{"target": 2, "max_steps": 9000}, {"fixed_examples": 20_480}])
def test_accumulation_that_begins_among_the_sizes_gets_a_question(goal):
    def train(trial):
        pieces = max(1, trial.batch_size // 32)
        for count in itertools.count(1):
            yield count, 1 + (needed(trial.batch_size) * pieces / count) ** 0.5

    (group,) = cbs.scan(train, batch_sizes=[2**x for x in range(3, 11)], **goal).fit().groups
    assert (group.use, "up to b = 32, and rise" in group.recommendation) == (None, True)


def test_a_loss_divided_for_accumulation_gets_a_question():
    def train(trial):
        pieces = max(1, trial.batch_size // 128)
        for step in itertools.count(1):
            yield step, (needed(trial.batch_size) / step) ** 0.5 / pieces

    (group,) = cbs.scan(train, batch_sizes=SIZES, target=1, max_steps=9000).fit().groups
    assert (group.use, "Is its loss divided" in group.recommendation) == (None, True)


def test_an_error_rate_may_come_down_to_0():
    reports = list(enumerate([0.9, 0.3, 0.04, 0.02, 0.0], 1))
    assert only_run(reports, target=0.01, max_steps=9).status == "reached"


def test_a_single_dip_is_no_arrival_but_a_lasting_drop_is():
    smooth = [(step, 200 / step) for step in range(1, 300)]
    assert only_run([(k, 0.1 if k == 50 else x) for k, x in smooth]).steps == 200
    assert only_run([(k, 0.1 if k >= 50 else x) for k, x in smooth]).steps == 50


@pytest.mark.parametrize("every", [1, 10])
def test_noise_brings_no_size_to_the_target_early(every):
    def train(trial):
        rng = np.random.default_rng([trial.seed, trial.batch_size])
        for step in itertools.count(every, every):
            noise = 0.35 * rng.normal() / trial.batch_size**0.5
            yield step, (needed(trial.batch_size) / step) ** 0.1 + noise

    result = cbs.scan(train, batch_sizes=SIZES[:2], target=1, max_steps=20_000, seeds=12)
    for point in result.fit().groups[0].points:
        assert point.steps == pytest.approx(needed(point.batch_size), rel=0.12)


def test_a_noisy_final_loss_is_read_from_its_trend():
    losses = 2 + np.random.default_rng(0).normal(0, 0.3, 4000)
    losses[-1] = 1
    assert only_run(list(enumerate(losses, 1)), fixed_examples=4000).final_loss == pytest.approx(
        2, abs=0.07
    )


def test_ranks_may_all_print_one_loss_but_not_their_own():
    def from_ranks(offsets):
        return [(step, 200 / step + x) for step in range(1, 300) for x in offsets]

    assert only_run(from_ranks([0, 0, 0])).steps == 200
    for goal in {}, {"fixed_examples": 299}:
        with pytest.raises(cbs.InputError, match="several losses for step 1.*rank 0"):
            only_run(from_ranks([0.1, -0.1]), **goal)


@pytest.mark.parametrize("call", [cbs.scan, cbs.search])
@pytest.mark.parametrize("each_is_reported", [True, False])
def test_micro_batches_that_are_counted_as_steps_get_a_question(call, each_is_reported):
    def train(trial):
        parts = trial.batch_size // 8
        for step in range(parts, 20_000, 1 if each_is_reported else parts):
            yield step, (needed(trial.batch_size) * parts / step) ** 0.5

    (group,) = call(train, batch_sizes=SIZES, target=1, max_steps=20_000).fit().groups
    assert (group.use, group.recommended.value, group.b_star.value) == (None, None, None)
    assert "Does a step count optimizer updates?" in group.recommendation


@pytest.mark.parametrize("call", [cbs.scan, cbs.search])
def test_a_run_that_is_pre_empted_bounds_nothing_and_is_tried_again(call, tmp_path):
    pre_empted = []

    def train(trial):
        for step in range(1, trial.max_steps + 1):
            yield step, needed(trial.batch_size) / step
            if (trial.batch_size, step, pre_empted) == (128, 40, []):
                return pre_empted.append(trial)
        return None

    def at_128():
        result = call(train, batch_sizes=SIZES, target=1, max_steps=9000, out=tmp_path)
        return next(x for x in result.fit().groups[0].points if x.batch_size == 128)

    assert (at_128().at_least, at_128().steps) == (None, math.ceil(needed(128)))


def test_a_trainers_own_number_of_epochs_is_a_budget_and_a_pre_emption_is_not():
    def train(trial):
        last = 20 if trial.batch_size == 128 else 10_000 // trial.batch_size
        return ((step, 1 + 1 / step) for step in range(1, last + 1))

    runs = cbs.scan(train, batch_sizes=SIZES, target=1, max_steps=9000).runs
    assert [run.status for run in runs] == ["exhausted", "exhausted", "failed", "exhausted"]


def test_a_trainer_that_stops_at_the_same_step_again_has_reached_its_own_limit(tmp_path):
    def train(trial):
        return ((step, 1 + 1 / step) for step in range(1, min(trial.max_steps, 50)))

    options = {"batch_sizes": [8], "target": 1, "max_steps": 9000, "out": tmp_path}
    with pytest.raises(cbs.InputError, match="pre-empted"):
        cbs.scan(train, **options)
    assert [cbs.scan(train, **options).runs[0].status for _ in range(2)] == ["exhausted"] * 2


def test_a_loss_that_stops_moving_gets_a_question():
    def train(trial):
        return ((step, needed(trial.batch_size) / min(step, 300)) for step in range(1, 3001))

    (group,) = cbs.scan(train, batch_sizes=SIZES, target=1, max_steps=3000).fit().groups
    assert group.use is None
    assert "at b = 8, 32 the loss stopped moving by step 300" in group.recommendation


@pytest.mark.parametrize(("held_out", "expected"), [(True, 1.1), (False, 1)])
def test_a_wavering_loss_ends_at_its_trend_unless_it_is_of_a_fixed_set(held_out, expected):
    def train(trial):
        for step in range(1, trial.max_steps + 1):
            setup = {"held_out": held_out, "devices": 4, "seconds_per_step": 0.5}
            yield {"step": step, "loss": 1 + 0.1 * (-1) ** step, **setup}

    run = cbs.scan(train, batch_sizes=[4], fixed_examples=4000).runs[0]
    assert run.final_loss == pytest.approx(expected, abs=0.01)
    assert (run.devices, run.seconds) == (4, 500)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_crash_while_shutting_down_spoils_only_a_run_that_has_not_evaluated_its_end():
    def train(trial):
        yield {"step": trial.max_steps, "loss": 2, "held_out": trial.batch_size == 4}
        raise RuntimeError("the process group was not destroyed")

    four, eight, *_ = cbs.scan(train, batch_sizes=[4, 8], fixed_examples=400).runs
    assert [(x.status, x.final_loss) for x in (four, eight)] == [("completed", 2), ("failed", None)]
