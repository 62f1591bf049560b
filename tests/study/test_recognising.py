"""Which changes make another study. These compare descriptions, and train nothing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.ad_checkpoint import checkpoint_name

import cbs_jax as cbs
from cbs_jax.core.run import listing
from cbs_jax.store.resuming import FIXED_OPTIONS, merge
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled.trainer import CompiledTrainer
from tests.problems import images, regression, regression_data, squared_errors


def described(problem=None, **options):
    problem = problem or regression(eval_data=regression_data(), accuracy=squared_errors)
    options = {"optimizers": "sgd", "batch_sizes": [4], "target": 0.5, "max_epochs": 2} | options
    trainer = CompiledTrainer(problem, make_options(problem.num_examples, **options), is_grid=True)
    settings = trainer.describe(with_digests=True) | {"runs": list(map(listing, trainer.runs))}
    return json.loads(json.dumps(settings)), trainer


def resume(old, new):
    return merge(described(**old)[0], *described(**new), "here")


def with_loss(loss):
    return {
        "problem": cbs.Problem(
            init=lambda key: jnp.zeros(5), example_loss=loss, data=regression_data()
        )
    }


CHANGES = {
    "target": 0.4,
    "stopping_rule": "full",
    "metric": "accuracy",
    "eval_examples": 50,
    "eval_chunk": 20,
    "sampling": "independent",
    "statistics": False,
    "reference": "twin",
    "precision": "bfloat16",
    "lr_scaling": "sqrt",
    "lr_batch": 8,
    "microbatch_size": 2,
    "hyper_scaling": "half-life",
}
FREE = {"batch_sizes", "seeds", "max_epochs", "max_steps", "max_examples", "layout", "lanes"}
FREE |= {"timing", "memory", "time_limit", "checkpoint_seconds", "fixed_examples", "multiple_of"}
FREE |= {"overhead"}


def test_every_option_is_either_fixed_or_known_to_be_free():
    assert described()[0]["options"].keys() - FREE == set(FIXED_OPTIONS) == CHANGES.keys()


@pytest.mark.parametrize("option", CHANGES)
def test_a_fixed_option_cannot_change(option):
    old = {"stopping_rule": "validation", "lr_scaling": "linear", "optimizers": "adam"}
    with pytest.raises(cbs.InputError, match=f"its {option} is .*, not {CHANGES[option]}"):
        resume(old, old | {option: CHANGES[option]})


def test_a_changed_backward_pass_is_refused():
    def scaled(factor):
        @jax.custom_vjp
        def identity(w):
            return w

        identity.defvjp(lambda w: (w, None), lambda _, g: (factor * g,))
        return with_loss(lambda w, batch: squared_errors(identity(w), batch))

    assert not resume(scaled(1.0), scaled(1.0)).warnings
    with pytest.raises(cbs.InputError, match="another gradient"):
        resume(scaled(1.0), scaled(2.0))


@pytest.mark.parametrize("more", [{"batch_sizes": [8]}, {"seeds": [1]}])
def test_added_runs_share_the_budget_of_a_schedule(more):
    cosine = {"optimizers": "sgd(schedule=cosine)"}
    with pytest.raises(cbs.InputError, match="b = 4 is 100 steps, not 50, and the schedule"):
        resume(cosine, cosine | more | {"max_epochs": 1})
    for old, new in (
        (cosine, {}),
        ({}, {"max_epochs": 1}),
        (cosine, {"max_epochs": None, "max_examples": 400}),
    ):
        assert not resume(old, old | more | new).warnings


@pytest.mark.parametrize(
    "make",
    [
        lambda x: {"optimizers": "optax:adamw", "hyperparameters": {"mask": lambda _: x > 1}},
        lambda x: {
            "optimizers": "optax:adamw",
            "hyperparameters": {"weight_decay": lambda k: x * k},
        },
        lambda x: {"optimizers": cbs.with_eval_params(optax.sgd(0.1), lambda _, w: x * w)},
    ],
)
def test_a_changed_function_in_an_optimizer_is_refused(make):
    assert not resume(make(1.0), make(1.0)).warnings
    with pytest.raises(cbs.InputError, match="computes something else"):
        resume(make(1.0), make(2.0))


def test_an_optimizer_is_held_to_every_size_that_it_has_had():
    def table(first):
        return {"mine": lambda batch_size: optax.sgd({4: first, 8: 0.1}[batch_size])}

    grown = resume({"optimizers": table(0.1)}, {"optimizers": table(0.1), "batch_sizes": [8]})
    with pytest.raises(cbs.InputError, match="computes something else"):
        merge(grown.settings, *described(optimizers=table(0.2)), "here")


@pytest.mark.parametrize(
    ("setting", "value"), [(jax.default_prng_impl, "rbg"), (jax.threefry_partitionable, False)]
)
def test_other_random_numbers_are_refused(setting, value):
    problem = cbs.Problem.from_flax(cbs.make_model("mlp"), data=images())
    old, _ = described(problem)
    with setting(value), pytest.raises(cbs.InputError, match=f"its jax_.* not {value}"):
        merge(old, *described(problem), "here")


@pytest.mark.slow
def test_after_an_upgrade_code_is_compared_by_what_it_computes(tmp_path, no_page):
    def scan(loss, late_rate, **options):
        optimizer = optax.sgd(optax.piecewise_constant_schedule(0.05, {30: late_rate}))
        options |= {"target": 0, "max_steps": 40, "statistics": False, "timing": False}
        return cbs.scan(with_loss(loss)["problem"], optimizer, out=tmp_path, **options)

    scan(squared_errors, 0.5, batch_sizes=[4])
    file = tmp_path / "settings.json"
    file.write_text(file.read_text().replace(f'"jax": "{jax.__version__}"', '"jax": "0.1"'))
    with pytest.raises(cbs.InputError, match="has another loss"):
        scan(squared_errors, 0.4, batch_sizes=[8])

    def reworded(w, batch):
        return 0.5 * jnp.square(batch[1] - batch[0] @ w)

    assert len(scan(reworded, 0.5, batch_sizes=[8]).runs) == 2


@pytest.mark.slow
def test_a_change_inside_a_callback_is_noticed(tmp_path, no_page):
    def scan(factor):
        def loss(w, batch):
            on_host = lambda y: factor * y  # noqa: E731
            targets = jax.pure_callback(on_host, batch[1], batch[1], vmap_method="expand_dims")
            return squared_errors(w, (batch[0], targets))

        options = {"batch_sizes": [4], "target": 0, "max_steps": 5, "statistics": False}
        return cbs.scan(with_loss(loss)["problem"], "sgd", timing=False, out=tmp_path, **options)

    assert scan(1.0).runs == scan(1.0).runs
    with pytest.raises(cbs.InputError, match="has another loss"):
        scan(2.0)


def digests_with_names():
    policy = jax.checkpoint_policies.save_only_these_names("q", "k", "v", "out")
    loss = jax.checkpoint(lambda *args: checkpoint_name(squared_errors(*args), "q"), policy=policy)
    return str(described(**with_loss(loss))[0]["problem"])


@pytest.mark.slow
def test_a_checkpoint_policy_has_one_digest_in_every_process():
    program = f"import runpy; print(runpy.run_path({__file__!r})['digests_with_names']())"
    root, env = Path(__file__).parents[2], os.environ | {"PYTHONHASHSEED": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=root, env=env, capture_output=True, text=True
    )
    assert done.stdout.strip() == digests_with_names(), done.stderr


def test_a_folder_of_format_1_learns_of_accumulation_at_every_size():
    optimizer = {"mine": optax.MultiSteps(optax.sgd(0.1), 4)}
    old, _ = described(optimizers=optimizer)
    del old["runs"][0]["accumulation"]
    merged = merge(old, *described(optimizers=optimizer, batch_sizes=[8]), "here")
    assert merged.settings["runs"][0]["accumulation"] == 4


def test_another_optimizer_does_not_supersede_the_runs_of_format_1():
    old, _ = described(optimizers={"mine": optax.adam(0.1)})
    del old["optimizers"]["mine"]["eval_params"]
    with pytest.raises(cbs.InputError, match="computes something else"):
        merge(old, *described(optimizers={"mine": optax.contrib.schedule_free_sgd()}), "here")
