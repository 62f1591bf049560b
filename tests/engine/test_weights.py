"""Every average of a loss over masked tokens counts the tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbs_jax as cbs

IS_LONG = np.arange(64) < 4
MASK = (np.arange(32) < np.where(IS_LONG, 32, 1)[:, None]).astype("f")
DATA = {"x": np.where(IS_LONG, 1.0, 3.0)[:, None] * np.ones((64, 32), "f"), "mask": MASK}
STILL = {"batch_sizes": [8], "max_steps": 2, "statistics": False, "timing": False}


def loss(w, batch):
    return ((batch["x"] - w) ** 2 * batch["mask"]).sum() / batch["mask"].sum()


def accuracy(w, batch):
    return (batch["x"] < 2 + w).mean(where=batch["mask"] > 0)


def problem(loss=loss):
    parts = {"data": DATA, "eval_data": DATA, "accuracy": accuracy}
    return cbs.Problem(init=lambda key: jnp.zeros(()), loss=loss, **parts)


@pytest.mark.parametrize("rule", ["full", "validation"])
def test_a_check_against_a_target(rule):
    options = {"stopping_rule": rule, "eval_chunk": 8, "target": 3.6}
    (run,) = cbs.scan(problem(), "sgd(lr=1e-9)", **STILL, **options).runs
    assert (run.status, run.final_loss) == ("reached", pytest.approx((128 + 9 * 60) / 188))
    assert run.train_accuracy == pytest.approx(128 / 188)


def test_a_single_run():
    options = {"key": jax.random.key(0), "target": 0, "max_steps": 1, "eval_chunk": 8}
    outcome = cbs.steps_to_target(problem(), cbs.sgd(0.0), 8, **options)
    assert outcome.final_loss == pytest.approx((128 + 9 * 60) / 188)


def test_a_loss_that_cannot_be_split_is_checked_whole():
    def two_counts(w, batch):
        return loss(w, batch) + (batch["x"] * w + 1).sum() / batch["mask"].sum() / batch["x"].max()

    data = jax.tree.map(lambda x: np.tile(x, (5, 1)), DATA)
    own = cbs.Problem(init=lambda key: jnp.zeros(()), loss=two_counts, data=data)
    (run,) = cbs.scan(own, "sgd(lr=1e-9)", target=0, **STILL).runs
    assert run.final_loss == pytest.approx(two_counts(0.0, data))


def test_a_mean_of_an_epochs_batches_is_refused():
    with pytest.raises(cbs.InputError, match="counts all batches equally"):
        cbs.scan(problem(), "sgd", stopping_rule="epoch-mean", target=1, **STILL)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_ramp_and_its_statistics_see_the_whole_batchs_gradient(seed):
    rng = np.random.default_rng(seed)
    x, mask = rng.normal(size=(6, 2, 5)), rng.random((6, 2, 5)) < rng.random((6, 1, 1))
    mask[0], mask[1], mask[2, 0, 0] = False, True, True
    ramped = cbs.follow_ramp(optax.sgd(1.0), cbs.Ramp({0: 4, 4: 8}), microbatch_size=2)
    optimizer, w = cbs.track_statistics(inner=ramped, batch_size=2), jnp.ones(())
    state, updates = optimizer.init(w), []
    for part in range(6):
        grads = jax.grad(loss)(w, {"x": x[part], "mask": mask[part]})
        update, state = optimizer.update(grads, state, w, weight=mask[part].sum())
        updates.append(update)
    first, second = (2 * (x[x_] - 1)[mask[x_]].mean() for x_ in (slice(2), slice(2, 6)))
    np.testing.assert_allclose(updates, [0, first, 0, 0, 0, second], rtol=1e-5)
    assert cbs.get_statistics(state).grad_norm == pytest.approx(abs(second), rel=1e-5)
