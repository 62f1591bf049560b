import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.trainers.compiled.worker import Worker
from tests.problems import regression, regression_data, squared_errors

x, y = regression_data(n=1024, d=30, noise=0.5)
PROBLEM = cbs.Problem(
    init=lambda key: jnp.zeros(30),
    example_loss=squared_errors,
    data=(x / np.arange(1, 31, dtype=np.float32) ** 0.4, y),
)
OPTIONS = {"batch_sizes": [4, 8, 16, 32, 64, 128, 256], "target": 0.15, "timing": False}


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sgd(lr=0.3)", "optax:adam(lr=0.05)"])
def test_a_prediction_agrees_with_a_scan_and_is_kept(optimizer, tmp_path, monkeypatch, no_page):
    truth = cbs.scan(PROBLEM, optimizer, seeds=3, statistics=False, **OPTIONS).fit().groups[0]
    prediction = cbs.estimate(PROBLEM, optimizer, out=tmp_path, **OPTIONS)
    (group,) = prediction.groups
    assert 0.5 <= group.recommended.value / truth.recommended.value <= 2
    (pilot,) = cbs.load(tmp_path).runs
    branched = sum(branch.batch_size * branch.steps for branch in group.branches)
    assert pilot.sfo < pilot.sfo + branched < prediction.examples_used
    document = json.loads(json.dumps(prediction.to_dict(), allow_nan=False))
    assert {"b_crit_interval", "b_overhead", "paper_floor", "noise_scale"} <= document["groups"][
        0
    ].keys()

    # Without their saved outcomes, branches are trained again from a replay of the pilot.
    settings = json.loads((tmp_path / "settings.json").read_text())
    (tmp_path / "settings.json").write_text(json.dumps(settings | {"branches": {}}))
    assert cbs.estimate(PROBLEM, optimizer, out=tmp_path, **OPTIONS).to_dict() == document
    monkeypatch.delattr(Worker, "run")
    assert cbs.estimate(PROBLEM, optimizer, out=tmp_path, **OPTIONS).to_dict() == document


@pytest.mark.slow
def test_a_branch_that_is_cut_short_gives_no_answer_and_goes_on_from_there(tmp_path, monkeypatch):
    def estimate(out, slices=math.inf):
        """Returns the steps that it trained too. It is stopped after so many slices of a branch."""

        def counting(worker, seconds):
            (slot,) = worker._slots
            before = int(worker._rows[0].training.step[0])
            advance(worker, min(seconds, 1e-3) if slot.running[0].fork else seconds)
            steps.append(int(worker._rows[0].training.step[0]) - before)
            if slot.running[0].fork and next(branch_slices) >= slices:
                worker._stop.set()

        steps, branch_slices = [], itertools.count(1)
        monkeypatch.setattr(Worker, "_advance", counting)
        options = OPTIONS | {"batch_sizes": [4, 32, 128]}
        return cbs.estimate(PROBLEM, "sgd(lr=0.3)", out=out, **options), sum(steps)

    advance = Worker._advance
    (unbroken, steps), (cut, first) = estimate(None), estimate(tmp_path, slices=2)
    assert (cut.finished, cut.groups[0].recommended.value) == (False, None)
    assert "No recommendation: the pilot's other runs have not ended" in str(cut)
    resumed, rest = estimate(tmp_path)
    assert (resumed.finished, resumed.groups, first + rest) == (True, unbroken.groups, steps)
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.slow
def test_tuned_rates_are_compared_at_a_few_sizes():
    options = OPTIONS | {"batch_sizes": [2, 8, 32, 128], "lr_scaling": "tuned", "pilot_batch": 8}
    truth = {k: v for k, v in options.items() if k != "pilot_batch"} | {"statistics": False}
    (scanned,) = cbs.scan(PROBLEM, "sgd", **truth).fit().groups
    (group,) = cbs.estimate(PROBLEM, "sgd", **options).groups
    assert 0.5 <= group.recommended.value / scanned.recommended.value <= 2
    assert 0.5 <= group.use["learning_rate"] / scanned.use["learning_rate"] <= 2
    assert not group.branches


@pytest.mark.slow
def test_an_annealed_pilot_is_all_that_is_paid_for():
    def annealed(learning_rate, total_steps):
        return optax.sgd(optax.cosine_decay_schedule(learning_rate, total_steps))

    (group,) = cbs.estimate(PROBLEM, annealed, learning_rates=0.3, max_epochs=20, **OPTIONS).groups
    assert (group.branches, group.recommended.value is None) == ((), False)
    assert group.examples_used < 1.5 * group.pilot_batch * group.pilot_steps


def test_a_pilot_that_cannot_support_a_prediction_says_why():
    reasons = {
        "sgd(lr=100)": "diverged",
        "sgd(lr=1e-5)": "ran out of epochs",
        "sgd(lr=0.9)": "fewer than 20 steps",
        "sgd(lr=0.1,schedule=inverse-sqrt)": "schedule",
    }
    options = {"batch_sizes": [32], "target": 0.3, "max_steps": 400, "timing": False}
    prediction = cbs.estimate(regression(), ",".join(reasons), **options)
    for group, reason in zip(prediction.groups, reasons.values(), strict=True):
        assert group.recommended.value is None
        assert reason in group.recommendation
    assert "No recommendation" in str(prediction)


def test_a_loop_without_enough_statistics_is_told_what_to_add():
    optimizer, w = cbs.track_statistics(inner=cbs.sgd(0.1)), jnp.ones(3)
    state, losses = optimizer.init(w), []
    for _ in range(25):
        losses.append(float(w @ w / 2))
        updates, state = jax.jit(optimizer.update)(w, state, w)
        w = optax.apply_updates(w, updates)
    statistics = cbs.get_statistics(state)
    assert "losses=" in str(cbs.estimate(statistics, batch_sizes=[8]))
    assert "value_and_grad" in str(cbs.estimate(statistics, losses=losses, batch_sizes=[8]))
    with pytest.raises(cbs.InputError, match="each of 25 steps"):
        cbs.estimate(statistics, losses=losses[1:], batch_sizes=[8])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scaling": "linear"}, "use search"),
        ({"statistics": False}, "statistics"),
        ({"seeds": 2}, "one seed"),
        ({"pilot_batch": 5000}, "pilot_batch"),
        ({"dry_run": True}, "not known beforehand"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(cbs.InputError, match=message):
        cbs.estimate(PROBLEM, "sgd", **OPTIONS, **options)
