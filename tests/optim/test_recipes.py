"""Named schedules and clipping, and rules with a preconditioner of the user's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.optim import catalog
from cbs_jax.trainers.compiled.optimizers import make_specs
from tests.problems import regression

STEPS = 50


def updates_of(optimizer, gradients):
    def step(state, gradient):
        update, state = optimizer.update(gradient, state, jnp.zeros_like(gradient))
        return state, update

    return jax.lax.scan(step, optimizer.init(gradients[0]), gradients)[1]


def named(text):
    name, settings = catalog.parse(text)
    return catalog.named_factory(name, **settings)(1.0, 8, STEPS)


@pytest.mark.parametrize(
    ("settings", "steps", "rates"),
    [
        ("schedule=wsd,warmup=0.1,decay=0.4", [-1, 4, 30, 50], [0, 1, 1, 0]),
        ("schedule=wsd", [0, 40, 50], [1, 1, 0]),
        ("schedule=linear", [0, 50], [1, 0]),
        ("schedule=linear,warmup_examples=80", [-1, 9, 10, 50], [0, 1, 1, 0]),
        ("warmup=0.2", [-1, 9], [0, 1]),
    ],
)
def test_a_schedule_joins_its_corners_by_straight_lines(settings, steps, rates):
    found = -updates_of(named(f"optax:sgd({settings})"), jnp.ones(STEPS))
    np.testing.assert_allclose(found, np.interp(np.arange(STEPS), steps, rates), atol=1e-6)


def test_clipping_comes_before_the_optimizer():
    gradients = np.random.default_rng(0).lognormal(size=(STEPS, 3)).astype(np.float32)
    clipped = gradients / np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True) / 2, 1)
    expected = updates_of(optax.adam(1.0), clipped)
    np.testing.assert_allclose(updates_of(named("adam(clip=2)"), gradients), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("adam(warmup=2000)", "share of the run.*warmup_examples"),
        ("adam(schedule=wsd,decay=500)", "share of the run"),
        ("adam(schedule=wsd,warmup=0.5,decay=0.6)", "longer than the run"),
        ("adam(schedule=cosine,decay=0.2)", "belongs to the schedule wsd"),
        ("adam(warmup=0.1,warmup_examples=10,schedule=wsd)", "not both"),
        ("adam(clip=-1)", "largest norm"),
        ("adam(clip=yes)", "clip"),
        ("adam(warmup=0.1)", "to a target is not known"),
        ("optax:rmsprop(schedule=wsd,decay=0.2)", "decay of its own"),
    ],
)
def test_a_recipe_that_makes_no_sense_is_refused(text, words):
    with pytest.raises(cbs.InputError, match=words):
        make_specs(text, None, None)


def test_an_optimizers_own_decay_stays_its_own():
    specs = make_specs("adam,optax:rmsprop", None, {"decay": 0.5})
    assert [spec.hyperparameters for spec in specs] == [{}, {"decay": 0.5}]
    expected = updates_of(optax.rmsprop(1.0, decay=0.5), jnp.ones(5))
    np.testing.assert_allclose(updates_of(specs[1].build(1.0, 8, 5), jnp.ones(5)), expected)


def adagrad(**settings):
    return cbs.Rule("adagrad", preconditioner=lambda v, g, m, k: v + g**2, **settings)


def test_a_rule_with_a_preconditioner_is_optaxs_optimizer():
    gradients = np.random.default_rng(0).normal(size=(STEPS, 3)).astype(np.float32)
    expected = updates_of(optax.adagrad(0.1, initial_accumulator_value=0, eps=0), gradients)
    np.testing.assert_allclose(updates_of(adagrad(b1=0)(0.1), gradients), expected, rtol=1e-4)


def test_the_theorem_covers_it_in_a_scan():
    forgetful = cbs.Rule("rms", preconditioner=lambda v, g, m, k: 0.5 * v + 0.5 * g**2)
    study = {"batch_sizes": [8], "target": 0.02, "max_steps": 300, "timing": False}
    result = cbs.scan(regression(), [adagrad(), forgetful], learning_rates=0.5, **study)
    (run, other), (found, doubted) = result.runs, result.theory()
    own = run.statistics
    assert (run.optimizer, own.rule, own.breach_share) == ("adagrad", "own", 0)
    assert own.v_max > own.M  # So the paper's bound on H by the gradients would not hold.
    assert found.C1 == pytest.approx(own.d * own.D * own.v_max**0.5 / (2 * 0.5 * 0.9), rel=1e-4)
    assert found.C2 == pytest.approx(own.max_sigma2 * 0.5 / (2 * 0.9 * own.v_star**0.5), rel=1e-4)
    assert found.vi < found.bound
    assert 0.3 < other.statistics.breach_share < 0.9
    assert "Condition (2) fails" in " ".join(doubted.notes)


def test_a_tracker_counts_the_coordinates_whose_v_falls():
    rule = cbs.Rule("latest", preconditioner=lambda v, g, m, k: g**2)
    optimizer, weights = cbs.track_statistics(inner=rule(0.1)), jnp.zeros(2)
    state = optimizer.init(weights)
    for gradient in [1.0, 1.0], [0.5, 2.0]:
        _, state = optimizer.update(jnp.array(gradient), state, weights)
    found = cbs.get_statistics(state, weights)
    assert (found.breach_share, found.v_star, found.v_max) == (0.25, 0.25, 4)


def test_a_preconditioner_needs_a_name_of_its_own():
    with pytest.raises(cbs.InputError, match="name of its own"):
        cbs.Rule("adam", preconditioner=lambda v, g, m, k: v)
