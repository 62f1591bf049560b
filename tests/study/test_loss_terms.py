"""Losses with an auxiliary term, and a separate loss for evaluation, against plain loops."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from tests.problems import regression_data, squared_errors

X, Y = regression_data(n=16)
MASK = np.float32(np.arange(16) % 3 > 0)
QUICK = {"timing": False, "statistics": False}
MAIN_TERMS = {
    "a mean": lambda w, batch: squared_errors(w, batch).mean(),
    "a masked mean": lambda w, batch: squared_errors(w, batch) @ batch[2] / batch[2].sum(),
    "a sum": lambda w, batch: squared_errors(w, batch).sum() / 16,
}


def balance(w, batch):
    """Like a mixture of experts' term, it is a product of means over the batch."""
    gates = jax.nn.sigmoid(batch[0] @ w) @ batch[2] / batch[2].sum()
    return gates**2 + (1 - gates) ** 2


def stream(seed):
    while True:
        yield X, Y, MASK


def final_loss(problem, **options):
    study = {"batch_sizes": [16], "fixed_examples": 48} | QUICK | options
    result = cbs.scan(problem, "sgd(lr=0.3,schedule=constant)", **study)
    return result.runs[0].final_loss, " ".join(result.notes)


@pytest.mark.parametrize("name", MAIN_TERMS)
@pytest.mark.parametrize("microbatch", [None, 4, 6])
def test_the_auxiliary_term_is_each_microbatchs_own_and_is_never_scored(name, microbatch):
    main, whole, size = MAIN_TERMS[name], (X, Y, MASK), microbatch or 16
    parts = [[x[first : first + size] for x in whole] for first in range(0, 16, size)]

    def by_hand(w):
        return main(w, whole) + sum(len(part[0]) / 16 * balance(w, part) for part in parts)

    w = jnp.zeros(5)
    for _ in range(3):
        w -= 0.3 * jax.grad(by_hand)(w)
    problem = cbs.Problem(
        init=lambda key: jnp.zeros(5),
        loss=lambda w, batch: cbs.LossTerms(main(w, batch), balance(w, batch)),
        data=stream,
        eval_data=whole,
    )
    found, notes = final_loss(problem, microbatch_size=microbatch)
    assert found == pytest.approx(float(main(w, whole)), rel=1e-5)
    assert ("auxiliary term" in notes) == bool(microbatch)


def test_without_naming_that_term_accumulation_is_refused_with_the_cure():
    def loss(w, batch):
        return squared_errors(w, batch).mean() + jnp.mean(batch[0] @ w) ** 2

    problem = cbs.Problem(init=lambda key: jnp.zeros(5), loss=loss, data=(X, Y))
    with pytest.raises(cbs.InputError, match="LossTerms"):
        final_loss(problem, microbatch_size=4)


def test_a_plain_pair_is_not_taken_for_terms():
    problem = cbs.Problem(init=lambda key: jnp.zeros(5), loss=lambda w, _: (w @ w, 1.0), data=X)
    with pytest.raises(cbs.InputError, match="LossTerms"):
        final_loss(problem)


def test_a_loss_for_evaluation_is_scored_and_not_trained():
    def errors(outputs, targets):
        return (outputs[:, 0] - targets) ** 2 / 2

    def distances(outputs, targets):
        return jnp.abs(outputs[:, 0] - targets)

    w = np.zeros(5)
    for _ in range(3):
        w -= 0.3 * X.T @ (X @ w - Y) / 16
    plain = cbs.Problem(
        init=lambda key: jnp.zeros(5),
        example_loss=squared_errors,
        eval_loss=lambda w, batch: jnp.abs(batch[0] @ w - batch[1]),
        data=(X, Y),
    )
    model = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.zeros)
    of_flax = cbs.Problem.from_flax(model, data=(X, Y), loss=errors, eval_loss=distances)
    with_terms = cbs.Problem.from_flax(
        model, data=(X, Y), loss=lambda *both: cbs.LossTerms(errors(*both), jnp.float32(7))
    )
    for problem in plain, of_flax:
        assert final_loss(problem)[0] == pytest.approx(np.abs(X @ w - Y).mean(), rel=1e-5)
    assert final_loss(with_terms)[0] == pytest.approx(np.mean((X @ w - Y) ** 2) / 2, rel=1e-5)
