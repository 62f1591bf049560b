import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from tests.problems import regression, regression_data, squared_errors

OPTIONS = {"target": 0.01, "max_steps": 400, "timing": False}


def outcomes(result):
    return {run.run_id: (run.status, run.steps, run.sfo) for run in result.runs}


@pytest.mark.slow
@pytest.mark.parametrize("opaque", [False, True])
def test_layouts_agree_with_each_other_and_with_a_lone_run(opaque):
    problem = regression(opaque=opaque)
    auto, fused, split = (
        cbs.scan(problem, "sgd(lr=[0.05,50]),adam(lr=0.1)", batch_sizes=[3, 10, 200], seeds=2,
                 layout=layout, **OPTIONS)
        for layout in ("auto", "fused", "split")
    )  # fmt: skip
    assert outcomes(auto) == outcomes(fused) == outcomes(split)
    assert {run.status for run in auto.runs if run.learning_rate == 50} == {"diverged"}
    (run,) = (r for r in auto.runs if (r.optimizer, r.batch_size, r.seed) == ("adam", 10, 1))
    alone = cbs.steps_to_target(
        problem, cbs.adam(0.1), 10, key=jax.random.key(1), target=0.01, max_steps=400
    )
    assert (run.status, run.steps, run.sfo) == ("reached", alone.steps, alone.steps * 10)
    assert run.final_loss == pytest.approx(float(alone.final_loss), rel=1e-3)
    assert (run.curve["steps"][-1], run.curve["value"][-1]) == (run.steps, run.final_loss)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["auto", "fused"])
def test_compilations_do_not_grow_with_the_runs(layout, compilations):
    def count(optimizers, **grid):
        compilations.clear()
        cbs.scan(regression(), optimizers, layout=layout, **grid, **OPTIONS)
        return len(compilations)

    few = count("sgd", batch_sizes=[4])
    many = count(
        "sgd,adam",
        batch_sizes=[4, 5, 32, 150],
        seeds=3,
        learning_rates=[0.03, 0.1],
        hyperparameters={"b1": [0.5, 0.9]},
    )
    # One program starts lanes, and one advances them.
    assert few == many == 2


def test_factories_get_what_they_name_traced_or_not():
    def by_hand(learning_rate, batch_size, total_steps):
        return optax.sgd(lambda k: learning_rate * batch_size * (1 - k / total_steps))

    def by_optax(lr, batch_size, total_steps):
        return optax.sgd(optax.linear_schedule(lr * batch_size, 0.0, total_steps))

    runs = cbs.scan(
        regression(), [by_hand, by_optax], learning_rates=[0.002], batch_sizes=[5, 20], target=0.0,
        max_epochs=1, timing=False,
    ).runs  # fmt: skip
    assert [(r.optimizer, r.steps) for r in runs] == [
        ("by_hand", 40), ("by_hand", 10), ("by_optax", 40), ("by_optax", 10),
    ]  # fmt: skip
    losses = [run.final_loss for run in runs]
    assert losses[:2] == pytest.approx(losses[2:], rel=1e-4)


@pytest.mark.slow
def test_named_optax_optimizers_match_their_transformations():
    x, y = regression_data()
    problem = cbs.Problem(
        init=lambda key: jnp.zeros((5, 2)),
        loss=lambda w, batch: jnp.mean((batch["x"] @ w - batch["y"][:, None]) ** 2),
        data={"x": x, "y": y},
    )
    named = "optax:adamw(weight_decay=0.5)", "optax:yogi", "optax:muon", "optax:adabelief"
    made = (
        optax.adamw(0.1, weight_decay=0.5),
        optax.yogi(0.1),
        optax.contrib.muon(0.1),
        optax.adabelief(0.1),
    )
    options = {"batch_sizes": [8], "target": 0.0, "max_steps": 10, "timing": False}
    first = cbs.scan(problem, named, learning_rates=0.1, **options).runs
    second = cbs.scan(problem, dict(enumerate(made)), **options).runs
    assert [r.final_loss for r in first] == pytest.approx([r.final_loss for r in second], rel=1e-4)
    assert (first[0].hyperparameters, second[0].learning_rate) == ({"weight_decay": 0.5}, None)


@pytest.mark.slow
def test_multi_steps_is_an_optimizer_and_may_stand_beside_a_factory():
    optimizers = {
        "made": optax.MultiSteps(optax.sgd(0.1), 2),
        "factory": lambda learning_rate: optax.MultiSteps(optax.sgd(learning_rate), 2),
        "plain": "sgd",
    }
    options = {"target": 0.0, "max_examples": 80, "timing": False, "statistics": False}
    result = cbs.scan(regression(), optimizers, learning_rates=0.1, batch_sizes=[4, 8], **options)
    made, _, factory, _, _, plain = (run.final_loss for run in result.runs)
    assert (made, factory) == pytest.approx((plain, plain), rel=1e-5)
    assert [run.accumulation for run in result.runs] == [2, 2, 2, 2, None, None]
    # Two micro-batches of 4 are a batch of 8, and are reported as one.
    made, _, plain = (group.points for group in result.fit().groups)
    assert [(x.batch_size, x.at_least) for x in made] == [(8, 10), (16, 5)]
    assert made[0].at_least == plain[1].at_least
    assert re.search(r"micro-batches.*made +16 +>5 +>80", str(result), re.S)
    with pytest.raises(cbs.InputError, match="micro-batches; name the scan's folder"):
        cbs.fit([run.to_dict() for run in result.runs])
    with pytest.raises(cbs.InputError, match="made accumulates gradients"):
        cbs.estimate(regression(), {"made": optimizers["made"]}, batch_sizes=[4], target=0.1)


def test_state_is_carried_and_keys_change_at_each_step():
    def loss(params, state, batch, key, train):
        draw = jax.random.uniform(key)
        new = {"steps": state["steps"] + 1, "last": draw}
        repeats = 100.0 * (draw == state["last"])
        return 0 * params + (repeats if train else -state["steps"]), new

    problem = cbs.Problem.with_state(
        init=lambda key: (0.0, {"steps": 0, "last": -1.0}), loss=loss, data=np.zeros(10)
    )
    (run,) = cbs.scan(problem, "sgd", batch_sizes=[2], target=-7, max_steps=50).runs
    assert (run.status, run.steps) == ("reached", 7)
    assert not run.curve["batch_loss"].any()
    assert run.seconds > 0


@pytest.mark.parametrize(
    ("budget", "steps", "sfo"),
    [
        ({"max_epochs": 1.5}, 10, 300),
        ({"max_examples": 100, "max_steps": 5}, 3, 90),
        ({"max_epochs": 2, "sampling": "epochs"}, 14, 400),
    ],
)
def test_budgets(budget, steps, sfo):
    problem = regression()
    (run,) = cbs.scan(problem, "sgd", batch_sizes=[30], target=0.0, timing=False, **budget).runs
    assert (run.status, run.steps, run.sfo) == ("exhausted", steps, sfo)
    assert run.final_loss == run.train_loss > 0


def test_stops_on_validation_accuracy():
    def close(w, batch):
        return squared_errors(w, batch) < 0.05

    problem = regression(eval_data=regression_data(100, seed=1), accuracy=close)
    (run,) = cbs.scan(
        problem, "sgd", batch_sizes=[8], target=0.9, stopping_rule="validation", metric="accuracy"
    ).runs
    assert run.status == "reached"
    assert run.validation_accuracy >= 0.9 > run.curve["value"][:-1].max()
    assert 0.7 < run.train_accuracy <= 1


def test_checks_take_chunks_of_the_size_asked_for():
    problem = custom(loss=lambda w, batch: 0 * w.sum() + len(batch[1]))
    options = {"key": jax.random.key(0), "target": 0, "max_steps": 1, "eval_chunk": 25}
    assert cbs.steps_to_target(problem, cbs.sgd(0.1), 4, **options).final_loss == 25


def custom(**parts):
    return cbs.Problem(**{"init": lambda key: jnp.zeros(5), "data": regression_data()} | parts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"batch_sizes": [0]}, "batch size.*from 1 to 200"),
        ({"batch_sizes": [201]}, "number of examples.*201"),
        ({"batch_sizes": [2.5]}, "whole number"),
        ({"batch_sizes": []}, "at least one"),
        ({"target": np.nan}, "target must be a finite"),
        ({"learning_rates": [np.inf]}, "learning rate must be a finite"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": 10**8}, "from 1 to 100000"),
        ({"seeds": itertools.count()}, "the limit is 100,000"),
        ({"batch_sizes": range(1, 10**12)}, "the limit is 100,000"),
        ({"seeds": 1000, "batch_sizes": range(1, 200)}, "199,000 runs"),
        (
            {
                "optimizers": "adam",
                "hyperparameters": dict.fromkeys(["b1", "b2", "eps"], range(999)),
            },
            "the limit is 100,000",
        ),
        ({"out": "gs://bucket/run"}, "is a URL"),
        ({"max_epochs": -1}, "max_epochs"),
        ({"layout": "fuzed"}, "did you mean 'fused'"),
        ({"optimizers": "adma"}, "did you mean 'adam'"),
        ({"optimizers": "adamw"}, "did you mean 'optax:adamw'"),
        ({"optimizers": "adam(b3=1)"}, "unknown hyperparameter of adam 'b3'"),
        ({"optimizers": "adam(b1=2)"}, "b1 must be"),
        ({"optimizers": "optax:lbfgs"}, "needs a line search"),
        ({"optimizers": "sgd,sgd"}, "two optimizers"),
        ({"optimizers": optax.adam}, "give learning_rates"),
        ({"optimizers": optax.adam(1.0), "learning_rates": 0.1}, "hides its rate"),
        ({"hyperparameters": {"b1": [0.5]}}, "unknown hyperparameter 'b1'"),
        ({"stopping_rule": "validation"}, "eval_data"),
        (
            {"problem": regression(eval_data=regression_data(d=3)), "stopping_rule": "validation"},
            "the loss on eval_data failed",
        ),
        ({"metric": "accuracy"}, "needs the stopping rule"),
        ({"problem": custom(loss=squared_errors)}, r"scalar, not shape \(4,\)"),
        ({"problem": custom(example_loss=lambda w, b: w.sum())}, "one value for each"),
        ({"problem": custom(loss=lambda w, b: b["x"])}, r"loss failed at .*test_scan.py:\d+"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(change, message, compilations):
    arguments = {"problem": regression(), "optimizers": "sgd", "batch_sizes": [4], "target": 0.1}
    with pytest.raises(cbs.InputError, match=message) as caught:
        cbs.scan(**arguments | change)
    assert "\n" not in str(caught.value)
    assert not compilations


def test_arrays_of_unequal_length_are_named():
    with pytest.raises(cbs.InputError, match=r"data\['x'\] has 3, data\['y'\] has 2"):
        custom(loss=squared_errors, data={"x": np.ones(3), "y": [1, 2]})


def test_integers_that_jax_would_wrap_are_refused():
    with pytest.raises(cbs.InputError, match=r"data\['id'\] does not fit in int32"):
        custom(loss=squared_errors, data={"id": np.array([1, 2**40])})
