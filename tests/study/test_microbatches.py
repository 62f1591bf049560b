"""Accumulated gradients, against those of the whole batch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbs_jax as cbs
from cbs_jax.engine.gradient import batch_gradient, listed, loss_and_gradient
from cbs_jax.problem.problem import model_of
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.plan import make_width
from tests.problems import assert_same, images, regression

RNG, KEY, N = np.random.default_rng(0), jax.random.key(0), 11
X, Y = RNG.normal(size=(2, N, 6)).astype(np.float32)
# The examples have from none to all of their tokens, and the first pieces have none at all.
MASK = np.arange(6) < np.array([0, 0, 0, 0, 1, 6, 2, 5, 1, 6, 3])[:, None]
TOKENS = RNG.integers(7, size=(N, 6))


def on_tokens(reduce):
    def loss(w, batch):
        return reduce((batch["x"] * w - batch["y"]) ** 2, batch["mask"], w)

    data = {"x": X, "y": Y, "mask": MASK}
    return cbs.Problem(init=lambda key: jax.random.normal(key, (6,)), loss=loss, data=data)


def token_by_token(errors, mask, _):
    def add(sums, column):
        return (sums[0] + (column[0] * column[1]).sum(), sums[1] + column[1].sum()), None

    total, count = jax.lax.scan(add, (0.0, 0), (errors.T, mask.T))[0]
    return total / count


def design(problem, piece, sizes=(N,)):
    options = {"optimizers": "sgd", "batch_sizes": sizes, "target": 0, "microbatch_size": piece}
    return make_design(problem, make_options(problem.num_examples, **options))


def accumulated(problem, piece):
    task = design(problem, piece).task
    width = make_width(N, False, piece, task.model.paddable)
    data = jax.tree.map(jnp.asarray, problem.data)

    def gradient():
        variables = task.model.init(KEY)
        indices = listed(jnp.arange(N))
        return batch_gradient(task, *variables, KEY, data, indices, jnp.int32(N), width)

    return jax.jit(gradient)()


def assert_is_the_whole_batchs(problem, piece):
    model = model_of(problem)
    whole = jax.jit(lambda: loss_and_gradient(model, *model.init(KEY), problem.data, KEY, None))()
    for found, expected in zip(
        *map(jax.tree.leaves, (accumulated(problem, piece), whole)), strict=True
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reduce", "piece"),
    [
        (lambda e, m, w: (e * m).sum() / m.sum(), 4),
        (lambda e, m, w: (e * m).sum() / m.sum(), 1),
        (lambda e, m, w: e.mean(where=m) + 0.1 * w @ w, 3),
        (lambda e, m, w: (e * m).sum() / jnp.maximum(m.sum(), 1) + e.mean(), 2),
        (lambda e, m, w: (e * m).mean() / (m.mean() + 0.1), 4),
        (lambda e, m, w: (e * (m / m.sum())).sum(), 4),
        (lambda e, m, w: jnp.where(m.sum() > 0, (e * m).sum() / m.sum(), 0), 4),
        (jax.checkpoint(lambda e, m, w: e.mean(where=m)), 4),
        (token_by_token, 4),
        (lambda e, m, w: e[np.arange(len(e)), m.sum(1) - 1].mean(), 4),
        (lambda e, m, w: jnp.average(e, weights=m), 5),
        (lambda e, m, w: ((e * m).sum(1) / (m.sum(1) + 1)).mean(), 4),
        (lambda e, m, w: (e * m).sum(), 4),
    ],
)
def test_a_loss_over_masked_tokens_equals_the_whole_batchs(reduce, piece):
    assert_is_the_whole_batchs(on_tokens(reduce), piece)


@pytest.mark.parametrize(
    "reduce",
    [
        lambda e, m, w: jnp.sqrt(e.mean()),
        lambda e, m, w: e.max(),
        lambda e, m, w: (e.mean(1) * np.linspace(0, 1, len(e))).mean(),
        lambda e, m, w: jnp.where(jnp.arange(len(e)) < 2, e.mean(1), 0).mean(),
        lambda e, m, w: (e @ e.T).mean(),
        lambda e, m, w: e.mean(where=e > 1),
        lambda e, m, w: (e.sum(0) / m.sum(0)).mean(),
        lambda e, m, w: e.sum() + w @ w,
    ],
)
def test_a_loss_that_pieces_would_change_is_refused(reduce):
    with pytest.raises(cbs.InputError, match="micro-batches would not add up"):
        design(on_tokens(reduce), 4)
    assert design(on_tokens(reduce), N).options.microbatch_size == N


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_final_loss_over_masked_tokens_does_not_depend_on_the_chunks(penalty):
    problem = on_tokens(lambda e, m, w: e.mean(where=m) + (w @ w if penalty else 0))
    options = {"fixed_examples": N, "eval_chunk": 3, "statistics": False, "timing": False}
    run = cbs.scan(problem, "sgd(lr=1e-9)", batch_sizes=[N], **options).runs[0]
    w = np.asarray(jax.random.normal(KEY, (6,)))
    assert run.final_loss == pytest.approx(((X * w - Y) ** 2)[MASK].mean() + penalty * w @ w)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        causal = nn.make_causal_mask(x[..., 0])
        return x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=causal), None


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(7, 4)(tokens) + nn.Embed(6, 4)(jnp.arange(6))
        layers = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return nn.Dense(7)(nn.RNN(nn.GRUCell(4))(layers()(x, None)[0]))


def masked_cross_entropy(logits, targets):
    labels, mask = targets
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(where=mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [Decoder(), lambda rngs: nnx.Sequential(nnx.Embed(7, 7, rngs=rngs), nnx.gelu)]
)
def test_a_users_flax_model_is_accumulated_exactly(make):
    data = TOKENS, (TOKENS[::-1], MASK)
    assert_is_the_whole_batchs(cbs.Problem.from_flax(make, data=data, loss=masked_cross_entropy), 4)


def test_state_passes_through_each_piece_in_turn():
    def loss(w, sums, batch, key, train):
        return (w * batch).mean(), 2 * sums + batch.sum()

    problem = cbs.Problem.with_state(init=lambda key: (1.0, 0.0), loss=loss, data=np.arange(11.0))
    (value, sums), gradient = accumulated(problem, 4)
    assert (value, sums, gradient) == pytest.approx((5, 4 * 6 + 2 * 22 + 27, 5))


@pytest.mark.slow
def test_batch_norm_becomes_ghost_batch_norm_and_says_so():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.BatchNorm(use_running_average=not train)(nn.Dense(5)(x))
            return nn.Dense(7)(nn.Dropout(0.0, deterministic=not train)(x))

    problem = cbs.Problem.from_flax(Net(), data=(X, TOKENS[:, 0]))
    model, parts = model_of(problem), np.split(np.arange(N), [4, 8])
    losses = [model.train(*model.init(KEY), (X[i], TOKENS[i, 0]), KEY, None)[0] for i in parts]
    assert accumulated(problem, 4)[0][0] == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)
    options = {"target": 0, "max_steps": 1, "statistics": False, "timing": False}
    result = cbs.scan(problem, "sgd", batch_sizes=[8], microbatch_size=4, **options)
    assert "normalises each micro-batch of 4 alone" in " ".join(str(result).split())


def test_a_piece_holds_whole_ghost_batches():
    model = cbs.make_model("resnet8", num_classes=3, norm="ghost", ghost_size=4)
    with pytest.raises(cbs.InputError, match="multiple of the ghost size, 4"):
        design(cbs.Problem.from_flax(model, data=images()), 6)


@pytest.mark.slow
@pytest.mark.parametrize("opaque", [False, True])
def test_a_scan_is_the_same_in_pieces_and_its_folder_keeps_to_them(opaque, tmp_path, no_page):
    def shift(key, example):
        return example[0] + 0.1 * jax.random.normal(key), example[1]

    problem = regression(opaque=opaque, augment=shift)
    options = {"batch_sizes": [3, 14], "target": 0.02, "max_steps": 80, "timing": False}
    found = cbs.scan(problem, "sgd(lr=0.05)", microbatch_size=4, out=tmp_path, **options)
    assert "accumulated 4 at a time" in found.settings["plan"]["summary"]
    assert_same(found, cbs.scan(problem, "sgd(lr=0.05)", **options))
    with pytest.raises(cbs.InputError, match="its microbatch_size is 4"):
        cbs.scan(problem, "sgd(lr=0.05)", out=tmp_path, **options)
