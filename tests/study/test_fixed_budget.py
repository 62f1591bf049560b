"""Scans and searches on a fixed budget, and settings that follow the batch size."""

import json

import jax
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from tests.problems import fingerprint, regression, regression_data, squared_errors

OPTIONS = {"batch_sizes": [4, 16, 64], "timing": False, "statistics": False}


def held_out(**options):
    return regression(eval_data=regression_data(50, seed=1), **options)


def on_one_example(**options):
    """Every batch is then the same, so a plain loop need not know the order of the examples."""
    x, y = (np.repeat(a[:1], 64, 0) for a in regression_data())
    return cbs.Problem(
        init=lambda key: np.ones(5, np.float32) / 2,
        example_loss=squared_errors,
        data=(x, y),
        eval_data=regression_data(50, seed=1),
        **options,
    )


def plain_loss(problem, optimizer, steps):
    @jax.jit
    def step(w, state):
        grads = jax.grad(lambda w: squared_errors(w, problem.data).mean())(w)
        updates, state = optimizer.update(grads, state, w)
        return w + updates, state

    w = np.ones(5, np.float32) / 2
    state = optimizer.init(w)
    for _ in range(steps):
        w, state = step(w, state)
    return float(squared_errors(w, problem.eval_data).mean())


@pytest.mark.slow
def test_each_run_anneals_over_its_own_budget_and_is_judged_on_held_out_data():
    def annealed(learning_rate, total_steps):
        return optax.sgd(optax.cosine_decay_schedule(learning_rate, total_steps))

    problem = on_one_example(tokens_per_example=10)
    options = OPTIONS | {"batch_sizes": [16, 64], "fixed_tokens": [2000, 4005]}
    result = cbs.scan(problem, ["sgd", annealed], learning_rates=0.05, **options)
    assert len(result.runs) == 2 * 2 * (2 + 1)
    for run in result.runs:
        steps = int(run.fixed_examples / (run.shortened_by or 1)) // run.batch_size
        assert (run.status, run.steps, run.examples_checked) == ("completed", steps, 50)
        assert run.final_loss == pytest.approx(
            plain_loss(problem, annealed(0.05, steps), steps), 1e-4
        )
    assert [x["fixed_tokens"] for x in result.to_dict()["groups"]] == [2000, 4000] * 2
    assert not result.fit().notes[1:]


@pytest.mark.slow
def test_a_tuned_study_resumes_grows_and_is_read_back(tmp_path, cli):
    options = (
        {"lr_scaling": "tuned", "fixed_examples": 192, "seeds": 2} | OPTIONS | {"statistics": True}
    )
    folder, problem = tmp_path / "out", held_out()
    found = cbs.search(problem, "adam(lr=0.2)", out=folder, budget=700, **options)
    assert found.out_of_budget
    assert "stopped short of the budget" in " ".join(found.fit().notes)
    result = cbs.scan(problem, "adam(lr=0.2)", out=folder, **options)
    assert sorted(fingerprint(result)) == sorted(fingerprint(cbs.load(folder)))
    assert result.finished
    # Only the search's last run may have a state left, if the scan had no use for its rate.
    paused = [run.run_id for run in result.runs if run.status == "stopped"]
    assert [state.name for state in folder.glob("checkpoints/*")] == paused
    (group,) = result.fit().groups
    for point in group.points:
        first = [
            x
            for x in result.runs
            if (x.batch_size, x.seed, x.shortened_by) == (point.batch_size, 0, None)
            and x.run_id not in paused
        ]
        best, rates = min(first, key=lambda x: x.final_loss), [x.learning_rate for x in first]
        assert min(rates) < best.learning_rate == point.learning_rate < max(rates)
        assert point.runs == 2
    shorter = {(x.batch_size, x.seed) for x in result.runs if x.shortened_by}
    assert shorter == {(group.b_star_measured.value, seed) for seed in (0, 1)}
    assert cbs.fit(folder / "runs.csv").groups[0].estimates == group.estimates
    assert cli("theory", folder)[0] == 0
    code, out, _ = cli("report", folder, "--json")
    assert (code, str(folder / "tables/losses.csv") in json.loads(out)["files"]) == (0, True)
    assert "final loss against batch size" in (folder / "report.html").read_text()
    with pytest.raises(cbs.InputError, match="plot_final_loss"):
        cbs.report.plot_steps(result)
    with pytest.raises(cbs.InputError, match="its target is None"):
        cbs.scan(problem, "adam(lr=0.2)", target=0.1, out=folder, **OPTIONS)


def test_diverged_runs_and_a_rate_that_does_not_anneal_are_named():
    result = cbs.scan(regression(), "sgd(lr=1e9,schedule=constant)", fixed_examples=640, **OPTIONS)
    assert [run.status for run in result.runs] == ["diverged"] * 3
    for words in "no size has a final loss", "does not anneal", "training data", "3.2 passes":
        assert words in " ".join(str(result).split())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "exactly one of"),
        ({"fixed_examples": 100, "target": 0.1}, "exactly one of"),
        ({"fixed_tokens": 100}, "tokens_per_example"),
        ({"fixed_examples": []}, "whole number"),
        ({"fixed_examples": 63}, "less than one batch"),
        ({"fixed_examples": 1e12}, "the steps of a run"),
        ({"fixed_examples": 100, "max_steps": 5}, "drop max_steps"),
        ({"fixed_examples": 100, "stopping_rule": "both"}, "final loss"),
        ({"fixed_examples": 100, "sampling": "epochs"}, "unequal data"),
        ({"target": 0.1, "hyper_scaling": "timescale"}, "weight_decay"),
        ({"target": 0.1, "hyper_scaling": "sde", "lr_batch": 4}, "b1 falls to 0 at b = 40"),
    ],
)
def test_options_that_cannot_go_together_are_refused(options, words):
    with pytest.raises(cbs.InputError, match=words):
        cbs.scan(regression(), "adam", **OPTIONS | options)


@pytest.mark.slow
def test_an_answer_for_a_target_says_when_it_depends_on_the_budget():
    def factory(learning_rate, total_steps):
        return optax.sgd(learning_rate * (total_steps > 0))

    options = {"batch_sizes": [4, 16], "timing": False, "learning_rates": 0.02}
    result = cbs.scan(
        regression(), ["sgd", "sgd(schedule=cosine)"], target=0.5, **options | OPTIONS
    )
    (note,) = result.fit().notes
    assert "sgd (schedule=cosine) anneals" in note
    assert "depends on that budget" in str(
        cbs.estimate(regression(), factory, target=0.5, **options)
    )
    with pytest.raises(cbs.InputError, match="use search"):
        cbs.estimate(regression(), "sgd", fixed_examples=100, **options)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("half-life", {"b2": 0.9**4}),
        ("sde", {"b1": 0.6, "b2": 0.6, "eps": 0.05}),
        ("timescale", {"weight_decay": 0.8}),
    ],
)
def test_a_run_uses_and_records_the_settings_of_its_size(rule, expected):
    problem, given = on_one_example(), {"b2": 0.9, "eps": 0.1, "weight_decay": 0.2}
    options = OPTIONS | {"batch_sizes": [32], "fixed_examples": 640, "lr_batch": 8}
    options |= {"learning_rates": 0.05, "hyperparameters": given, "hyper_scaling": rule}
    run, _ = cbs.scan(problem, "optax:adamw", **options).runs
    assert run.scaled_hyperparameters == pytest.approx(expected)
    assert run.learning_rate == (0.1 if rule == "sde" else 0.05)
    plain = optax.adamw(optax.cosine_decay_schedule(run.learning_rate, 20), **given | expected)
    assert run.final_loss == pytest.approx(plain_loss(problem, plain, 20), 1e-4)
