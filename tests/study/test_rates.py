"""Which studies tune the rate, and what one that holds it says."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.trainers.compiled.optimizers import make_specs
from tests.problems import regression

pytestmark = pytest.mark.usefixtures("no_page")
OWN = {"batch_sizes": [4 << x for x in range(9)], "target": 1, "max_steps": 10**6}
QUICK = {"batch_sizes": [4, 16], "target": 0.05, "statistics": False, "timing": False}


def train(trial):
    """With the best rate at each size, the limit is 124. At a rate of 0.0013 it is about 8."""
    best = 0.1 / (1 + 600 / trial.batch_size)
    mistuned = (best / trial.learning_rate + trial.learning_rate / best) / 2
    for step in np.unique(np.geomspace(1, trial.max_steps, 600).astype(int)):
        yield step, (1 / best * mistuned / step) ** 0.5


def recipe(learning_rate, total_steps):
    schedule = optax.warmup_cosine_decay_schedule(0.0, learning_rate, 5, total_steps, 1e-4)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))


def first_sentence(result):
    return result.fit().groups[0].recommendation.partition(". To ")[0]


def test_a_search_tunes_the_rate_from_the_one_that_it_is_given():
    found = cbs.search(train, learning_rates=0.0013, **OWN)
    assert 124 / 2 < found.groups[0].recommended.value < 124 * 2
    assert (found.runs[0].learning_rate, "held" in first_sentence(found)) == (0.0013, False)


def test_a_scan_holds_the_rate_and_says_so():
    result = cbs.scan(train, learning_rates=0.0013, **OWN)
    assert [run.learning_rate for run in result.runs] == [0.0013] * 9
    assert "held at every size" in first_sentence(result)


@pytest.mark.slow
def test_a_folder_keeps_the_rule_that_it_began_with(tmp_path):
    options = OWN | {"learning_rates": 0.0013}
    cbs.search(train, lr_scaling="none", out=tmp_path / "held", **options)
    again = cbs.search(train, out=tmp_path / "held", **options)
    assert {run.learning_rate for run in again.runs} == {0.0013}
    cbs.search(train, out=tmp_path / "tuned", **options)
    assert "held" not in first_sentence(cbs.scan(train, out=tmp_path / "tuned", **options))


def test_a_search_tunes_the_optimizers_that_it_can_and_holds_the_others():
    optimizers = {"named": "sgd(lr=0.1)", "finished": optax.sgd(0.1)}
    tuned, held = cbs.search(regression(), optimizers, seeds=1, **QUICK).groups
    assert (tuned.label, "held" in tuned.recommendation) == ("named (lr=tuned)", False)
    assert "was held as you set it" in held.recommendation.partition(". ")[0]


@pytest.mark.slow
def test_the_usual_optax_recipe_is_tuned():
    options = QUICK | {"target": None, "fixed_examples": 400, "learning_rates": 0.05}
    found = cbs.search(regression(), recipe, seeds=1, **options)
    run = next(x for x in found.runs if x.learning_rate != 0.05 and not x.shortened_by)
    options |= {"batch_sizes": [run.batch_size], "learning_rates": None}
    plain = cbs.scan(regression(), recipe(run.learning_rate, run.max_steps), **options)
    assert run.final_loss == pytest.approx(plain.runs[0].final_loss, rel=1e-4)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda rate: optax.warmup_cosine_decay_schedule(rate / 100, 2 * rate, 3, 9, 0.1 * rate),
        lambda rate: optax.warmup_cosine_decay_schedule(0, rate * np.sqrt(2), 3, 9),
        lambda rate: optax.warmup_exponential_decay_schedule(0, rate, 3, 4, 0.5),
        lambda rate: optax.sgdr_schedule(
            [{"init_value": 0, "peak_value": rate, "warmup_steps": 2, "decay_steps": 5}] * 2
        ),
    ],
)
def test_a_traced_rate_gives_optaxs_own_schedule(schedule):
    (spec,) = make_specs(lambda rate: optax.sgd(schedule(rate)), 0.3, None)

    def rates(rate):
        optimizer = spec.build(rate, 4, 10)
        step = lambda state, _: optimizer.update(-jnp.ones(()), state)[::-1]  # noqa: E731
        return jax.lax.scan(step, optimizer.init(0.0), length=10)[1]

    np.testing.assert_allclose(jax.jit(rates)(0.3), schedule(0.3)(np.arange(10)), 1e-5, 1e-7)


def test_a_ramp_brings_its_rate(tmp_path):
    cbs.Ramp({0: 4, 40: (8, 2)}, learning_rate=0.02).save(tmp_path / "ramp.json")
    ramp = cbs.Ramp.load(tmp_path / "ramp.json")
    options = QUICK | {"batch_sizes": [ramp], "max_steps": 12}
    runs = cbs.scan(regression(), ["adam", optax.sgd], **options).runs
    assert [run.learning_rate for run in runs] == [0.02, 0.02]
    with pytest.raises(cbs.InputError, match="goes with the learning rate 0.02"):
        cbs.scan(regression(), "adam(lr=0.1)", **options)
    with pytest.raises(cbs.InputError, match="goes with the learning rate 0.02"):
        cbs.follow_ramp(cbs.adam(0.1), ramp, microbatch_size=4)


@pytest.mark.slow
@pytest.mark.parametrize("goal", [{"max_steps": 900}, {"target": None, "fixed_examples": 2000}])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(optax.cosine_decay_schedule(0.1, 60)),
        optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0.001, 60)),
    ],
)
def test_a_schedule_that_ends_before_its_runs_gets_a_question(optimizer, goal):
    options = QUICK | {"batch_sizes": [2, 64], "target": 0.03} | goal
    result = cbs.scan(regression(noise=0.2), optimizer, **options)
    assert result.runs[0].schedule_end == pytest.approx(60, abs=2)
    (group,) = result.fit().groups
    assert (group.use, "Is the schedule too short" in group.recommendation) == (None, True)


def test_a_study_that_was_stopped_before_it_saw_a_schedule_end_still_asks(no_page, tmp_path):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 60))
    options = QUICK | {"batch_sizes": [2, 64], "target": None, "fixed_examples": 2000}
    options["out"] = tmp_path
    cbs.scan(regression(noise=0.2), optimizer, **options)
    for file in tmp_path.glob("runs/*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"schedule_end": None}))
    resumed = cbs.scan(regression(noise=0.2), optimizer, **options)
    assert resumed.runs[0].schedule_end == pytest.approx(60, abs=2)
