import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbs_jax as cbs
from cbs_jax.engine.gradient import Width, batch_gradient, listed
from cbs_jax.engine.lane import Task
from cbs_jax.problem.model import Model
from cbs_jax.problem.problem import model_of

X = np.random.default_rng(0).normal(5, 3, size=(40, 4)).astype(np.float32)
Y = (X[:, 0] > 5).astype(int)
KEY = jax.random.key(0)


class LinenCall(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dense(2)(nn.Dropout(0.3, deterministic=not train)(x))


class LinenSetup(nn.Module):
    def setup(self):
        self.norm, self.dropout, self.dense = nn.BatchNorm(), nn.Dropout(0.3), nn.Dense(2)

    def __call__(self, x, *, deterministic=True):
        x = self.dropout(self.norm(x, deterministic), deterministic=deterministic)
        self.sow("intermediates", "x", x)
        return self.dense(x)


class LinenField(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=not self.training)(x)
        return nn.Dense(2)(nn.Dropout(0.3)(x, not self.training))


class NnxModes(nnx.Module):
    def __init__(self, *, rngs):
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        self.dense = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.dense(self.dropout(self.norm(x)))


class NnxCall(NnxModes):
    def __call__(self, x, train):
        x = self.norm(x, use_running_average=not train)
        return self.dense(self.dropout(x, deterministic=not train))


MODELS = [LinenCall(), LinenSetup(), LinenField(), NnxModes, lambda r: NnxCall(rngs=r)]


@pytest.mark.parametrize("running_averages", [False, True])
@pytest.mark.parametrize("module", MODELS)
def test_checks_have_no_dropout_and_the_chosen_statistics(module, running_averages):
    model = model_of(cbs.Problem.from_flax(module, data=(X, Y), running_averages=running_averages))
    params, state = model.init(KEY)
    (kernel,) = (leaf for leaf in jax.tree.leaves(params) if leaf.ndim == 2)
    normalised = X if running_averages else (X - X.mean(0)) / X.std(0)
    expected = optax.softmax_cross_entropy_with_integer_labels(normalised @ kernel, Y)
    losses, correct = model.evaluate(params, state, (X, Y))
    np.testing.assert_allclose(losses, expected, atol=1e-3)
    np.testing.assert_array_equal(correct, np.argmax(normalised @ kernel, 1) == Y)


@pytest.mark.parametrize("module", MODELS)
def test_training_drops_out_by_the_key_and_updates_the_averages(module):
    model = model_of(cbs.Problem.from_flax(module, data=(X, Y)))
    params, state = model.init(KEY)
    (first, new), (again, _), (other, _) = (
        model.train(params, state, (X, Y), jax.random.key(seed), None) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    np.testing.assert_allclose(jax.tree.leaves(new)[0], 0.01 * X.mean(0), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("module", [LinenCall(), NnxModes])
def test_a_run_with_batch_norm_and_dropout_is_the_same_alone_and_among_others(module):
    problem = cbs.Problem.from_flax(module, data=(X, Y))
    options = {"target": 0.0, "max_steps": 12, "timing": False}
    (alone,) = cbs.scan(problem, "adam(lr=0.05)", batch_sizes=[7], seeds=[1], **options).runs
    crowd = cbs.scan(
        problem, "sgd,adam(lr=0.05)", batch_sizes=[7, 16], seeds=2, layout="fused", **options
    )
    (among,) = (run for run in crowd.runs if run.run_id == alone.run_id)
    np.testing.assert_allclose(among.curve["batch_loss"], alone.curve["batch_loss"], rtol=1e-4)
    assert among.final_loss == pytest.approx(alone.final_loss, rel=1e-4)


def test_a_custom_loss_is_averaged():
    targets = X[:, :2]
    model = model_of(cbs.Problem.from_flax(nn.Dense(2), data=(X, targets), loss=optax.l2_loss))
    params, state = model.init(KEY)
    losses, accuracy = model.evaluate(params, state, (X, targets))
    assert jnp.mean(losses) == pytest.approx(np.mean((X @ params["kernel"] - targets) ** 2) / 2)
    assert accuracy is None


class Noise(nn.Module):
    stream: str

    @nn.compact
    def __call__(self, carry, _):
        return carry, jax.random.uniform(self.make_rng(self.stream))


class Recurrent(nn.Module):
    stream: str
    splits: tuple

    @nn.compact
    def __call__(self, x):
        steps = nn.scan(Noise, variable_broadcast="params", split_rngs=dict(self.splits), length=4)
        return self.param("w", nn.initializers.ones, ()) * steps(self.stream)(x, None)[1]


class AsksFirst(nn.Module):
    @nn.compact
    def __call__(self, x):
        draws = jax.random.uniform(self.make_rng("dropout"), (4,)) if self.has_rng("dropout") else 0
        return self.param("w", nn.initializers.ones, (4,)) * draws


@pytest.mark.parametrize(
    "module",
    [
        Recurrent("dropout", (("params", False), ("dropout", True))),
        Recurrent("mine", (("params", False), ("mine", True))),
        Recurrent("mine", (("mine", True),)),
        Recurrent("dropout", (("params", True),)),
        AsksFirst(),
    ],
)
def test_a_linen_model_gets_every_random_stream_that_it_uses(module):
    model = model_of(cbs.Problem.from_flax(module, data=(X, Y), loss=lambda draws, _: draws))
    draws, _ = model.train(*model.init(KEY), (X[:4], Y[:4]), KEY, None)
    assert len(np.unique(draws)) == 4


def test_accumulated_pieces_get_keys_of_their_own():
    def train(w, state, batch, key, mask):
        return (w * batch).sum(1) * jax.random.uniform(key), state

    model, pieces = Model(None, train, None, paddable=True), Width(4, False, pieces=4)
    data = jnp.eye(4), listed(jnp.arange(4)), jnp.int32(4)
    _, grads = batch_gradient(Task(model, None, None, None), jnp.ones(4), (), KEY, *data, pieces)
    assert len(np.unique(grads)) == 4


def test_a_model_that_asks_for_a_dropout_stream_has_none_in_a_check():
    model = model_of(cbs.Problem.from_flax(AsksFirst(), data=(X, Y), loss=lambda draws, _: draws))
    assert not model.evaluate(*model.init(KEY), (X[:4], Y[:4]))[0].any()
