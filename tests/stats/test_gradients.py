import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbs_jax as cbs
from tests.problems import images, regression_data

X, Y = regression_data(32)
W = jnp.zeros(5)


def loss(w, x, y):
    return jnp.mean((x @ w - y) ** 2) / 2


def check(result, parts):
    """`parts` lists the examples in each part."""
    value, grads = result
    each = np.array([-(X[part].T @ Y[part]) / len(part) for part in parts])
    np.testing.assert_allclose(value, np.mean(Y**2) / 2, rtol=1e-5)
    np.testing.assert_allclose(grads, each.mean(0), rtol=1e-5)
    np.testing.assert_allclose(result.noise.variance[0], each.var(0, ddof=1), rtol=1e-4)
    assert (result.noise.parts, result.noise.examples) == np.shape(parts)


def test_across_a_vmapped_axis():
    fun = jax.vmap(cbs.value_and_grad(loss, axis_name="data"), (None, 0, 0), None, axis_name="data")
    check(fun(W, X.reshape(4, 8, 5), Y.reshape(4, 8)), np.arange(32).reshape(4, 8))


def test_aux_and_other_arguments_come_through_as_in_jax():
    def with_aux(scale, w, x, *, y):
        return scale * jnp.mean((x @ w - y) ** 2), {"rows": x, "mean": x.mean(0)}

    arguments = 3.0, W, X[:10]
    found = cbs.value_and_grad(with_aux, 1, True, batch_argnums=2)(*arguments, y=1.0)
    expected = jax.value_and_grad(with_aux, 1, True)(*arguments, y=1.0)
    for a, b in zip(jax.tree.leaves(tuple(found)), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


@pytest.mark.parametrize(("y", "message"), [(Y, "does not divide"), (1.0, "by keyword")])
def test_a_batch_that_cannot_be_split_is_named(y, message):
    with pytest.raises(cbs.InputError, match=message):
        cbs.value_and_grad(loss, splits=3)(W, X, y)


def masked_mean(w, x, mask):
    return jnp.sum(mask * (w - x) ** 2) / jnp.sum(mask) + 0.1 * w**2


def tokens(w, x, mask):
    return mask.sum()


def padded(seed):
    """Eight rows of up to six tokens. Of four parts, the second is all padding."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, size=8) * (np.arange(8) % 4 != 1)
    return rng.normal(size=(8, 6)).astype("f4"), (np.arange(6) < lengths[:, None]).astype("f4")


def assert_as_in_jax(found, expected):
    assert jax.tree.structure(tuple(found)) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(tuple(found)), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def test_with_weights_a_mean_over_tokens_and_every_kind_of_aux_equal_jaxs():
    def with_aux(w, x, mask):
        errors = (w - x) ** 2
        return masked_mean(w, x, mask), {
            "count": mask.sum().astype(int),
            "size": jnp.asarray(len(x)),
            "sum": errors.sum(),
            "mean": errors.mean(),
            "largest": errors.max(0),
            "accuracy": jnp.sum(mask * (errors < 1)) / mask.sum(),
            "any": (x > 2).any(),
            "columns": errors.T,
            "flat": errors.ravel(),
            "pairs": x @ x.T,
            "scaled": errors.mean() * len(x),
            "spread": errors.std(0),
            "per cent": (100 * mask.mean()).astype(int),
        }

    ours = jax.jit(cbs.value_and_grad(with_aux, has_aux=True, weight=tokens, splits=4))
    theirs = jax.jit(jax.value_and_grad(with_aux, has_aux=True))
    for seed in range(10):
        assert_as_in_jax(ours(0.5, *padded(seed)), theirs(0.5, *padded(seed)))


def test_weights_and_counts_span_an_axis():
    def with_count(*args):
        return masked_mean(*args), tokens(*args)

    def with_total(*args):
        return masked_mean(*args), jax.lax.psum(tokens(*args).astype(int), "data")

    x, mask = padded(0)
    fun = cbs.value_and_grad(with_count, has_aux=True, weight=tokens, axis_name="data")
    found = jax.vmap(fun, (None, 0, 0), None, axis_name="data")(0.5, x[:, None], mask[:, None])
    assert_as_in_jax(found, jax.value_and_grad(with_count, has_aux=True)(0.5, x, mask))
    fun = cbs.value_and_grad(with_total, has_aux=True, weight=tokens, axis_name="data")
    (_, total), _ = jax.vmap(fun, (None, 0, 0), None, axis_name="data")(
        0.5, x[:, None], mask[:, None]
    )
    assert total == mask.sum()
    unweighted = cbs.value_and_grad(masked_mean, axis_name="data")
    with pytest.raises(cbs.InputError, match="parts may not add up.*weight="):
        jax.vmap(unweighted, (None, 0, 0), None, axis_name="data")(0.5, x[:, None], mask[:, None])


def test_the_noise_of_weighted_parts_is_the_variance_of_the_gradient():
    _, mask = padded(0)
    fun = jax.vmap(cbs.value_and_grad(masked_mean, weight=tokens, splits=4), (None, 0, None))
    noise = jax.jit(fun)(0.5, np.random.default_rng(0).normal(size=(4000, 8, 6)), mask).noise
    # Each token adds 2(w - x), whose variance is 4.
    assert np.mean(noise.variance[0] / noise.parts) == pytest.approx(4 / mask.sum(), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fun",
    [
        masked_mean,
        lambda w, x, mask: jnp.mean((w - x) ** 2, where=mask > 0),
        lambda w, x, mask: jnp.sum((w - x) ** 2 * (mask / mask.sum())),
        lambda w, x, mask: jnp.sum((w - x)[jnp.arange(len(x)), 0] ** 2),
        lambda w, x, mask: jnp.sqrt(jnp.mean((w - x) ** 2)),
        lambda w, x, mask: jax.nn.logsumexp(w * x @ x.T, 1).mean(),
        lambda w, x, mask: jnp.mean((w - x) ** 2) + w**2 / len(x),
        lambda w, x, mask: jnp.sum((w - x) ** 2) / (len(x) - 1),
        lambda w, x, mask: jax.nn.softplus(w * (x[::2] - x[1::2])).mean(),
        lambda w, x, mask: jnp.mean((w - x - x[::-1]) ** 2),
        lambda w, x, mask: jnp.mean((w * x).reshape(-1, 2, 6).prod(1)),
        lambda w, x, mask: jnp.mean((w * x - x[0]) ** 2),
        lambda w, x, mask: jnp.mean(w * x[:, 0] * jnp.arange(len(x))),
        lambda w, x, mask: jnp.mean(w * x * jnp.roll(x, 1, 0)),
        lambda w, x, mask: jax.lax.cumlogsumexp(w * x).mean(),
        lambda w, x, mask: jnp.mean(w * x * (x - x.mean())),
        lambda w, x, mask: jnp.mean(x * jnp.exp(w * x) / jnp.exp(w * x).mean()),
    ],
)
def test_without_weights_what_is_no_plain_mean_is_still_right_and_warns(fun):
    with pytest.warns(UserWarning, match="not look like a plain mean.*weight="):
        found = jax.jit(cbs.value_and_grad(fun, splits=4))(0.5, *padded(0))
    assert_as_in_jax(found, jax.jit(jax.value_and_grad(fun))(0.5, *padded(0)))
    assert (found.noise.parts, found.noise.examples) == (1, 8)


def test_masks_that_are_all_alike_keep_their_noise():
    with pytest.warns(UserWarning, match="weight="):
        found = jax.jit(cbs.value_and_grad(masked_mean))(0.5, padded(0)[0], np.ones((8, 6)))
    assert found.noise.parts == 2


def test_a_plain_mean_does_not_warn(recwarn):
    model, (pixels, labels) = cbs.make_model("resnet8"), images(8)

    def cross_entropy(params, x, y):
        logits, _ = model.apply(params, x, train=True, mutable=["batch_stats"])
        decay = 1e-4 * optax.tree.norm(params, squared=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean() + decay

    params = jax.eval_shape(model.init, jax.random.key(0), pixels)
    jax.eval_shape(cbs.value_and_grad(cross_entropy), params, pixels, labels)
    for fun in (
        loss,
        lambda w, x, y: jax.lax.scan(lambda total, v: (total + loss(v * w, x, y), 0), 0.0, w)[0],
        lambda w, x, y: jnp.sum((x @ w - y) ** 2) / len(x),
        lambda w, x, y: jnp.sum((x @ w - y) ** 2 * (1 / len(x))),
        lambda w, x, y: -jax.nn.log_softmax(x * w)[jnp.arange(len(x)), y.astype(int)].mean(),
        lambda w, x, y: jnp.cumsum(jnp.sort(x * w)[:, ::-1], 1)[:, 1:].mean(),
        lambda w, x, y: jnp.mean((x * w - (x * w).mean(0)) / (x * w).std(0) * x),
    ):
        jax.eval_shape(cbs.value_and_grad(fun, splits=32), W, X, Y)
    assert not recwarn.list


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_part_draws_its_own_random_numbers_unless_the_batch_shares_them(make_key):
    def draws(w, x, shape):
        noise = jax.random.normal(key, shape(x))
        return jnp.mean(w * x * noise), x * noise

    key = make_key(0)
    fun = cbs.value_and_grad(draws, has_aux=True, splits=4)
    (_, each), _ = fun(1.0, np.ones(8), shape=jnp.shape)
    (_, shared), _ = fun(1.0, np.ones(8), shape=lambda x: ())
    assert len(np.unique(each)) == 8
    np.testing.assert_array_equal(shared, np.full(8, jax.random.normal(key)))


def test_a_key_that_cannot_be_varied_is_named():
    def fixed(w, x):
        return jnp.mean(w * x * jax.random.normal(jax.random.key(0), x.shape))

    with pytest.warns(UserWarning, match="makes its own key"):
        jax.eval_shape(cbs.value_and_grad(fixed), 1.0, np.ones(8))


def test_an_nnx_module_has_its_state_updated_as_under_nnx():
    def step(value_and_grad):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        fun = value_and_grad(lambda model, x: jnp.mean(model(x) ** 2))
        _, grads = nnx.jit(lambda model, x: tuple(fun(model, x)))(model, X + 5)
        norm, dropout = model.layers
        return norm.mean[...], int(dropout.rngs.count[...]), jax.tree.structure(grads)

    (mean, *rest), (_, *expected) = step(cbs.value_and_grad), step(nnx.value_and_grad)
    np.testing.assert_allclose(mean, 0.01 * (X + 5).mean(0), rtol=1e-4)
    assert rest == expected


def test_weights_do_not_hide_a_second_divisor():
    def both(w, x, mask):
        return masked_mean(w, x, mask) + jnp.mean((w * x) ** 2)

    with pytest.warns(UserWarning, match="different divisors"):
        found = jax.jit(cbs.value_and_grad(both, weight=tokens))(0.5, *padded(0))
    assert_as_in_jax(found, jax.value_and_grad(both)(0.5, *padded(0)))


def test_only_the_keys_that_draw_for_each_example_are_varied():
    def draws(w, x, keys):
        shared, own = jax.random.normal(fixed), jax.random.normal(keys[1], x.shape)
        return jnp.mean(w * x * shared * own), (x * shared, own)

    fixed, keys = jax.random.key(0), jax.random.split(jax.random.key(1), 3)
    (_, (shared, own)), _ = cbs.value_and_grad(draws, has_aux=True)(1.0, np.ones(4), keys=keys)
    assert (len(np.unique(shared)), len(np.unique(own))) == (1, 4)


@pytest.mark.slow
def test_a_loss_that_cannot_be_traced_at_other_sizes_still_works(recwarn):
    def eager(w, x):
        return jnp.mean((w - x.reshape(4)) ** 2) * (2 if w > 0 else 1)

    found = cbs.value_and_grad(eager, weight=lambda *_: 1)(1.0, np.arange(8))
    assert_as_in_jax(found, (jnp.float32(23), jnp.float32(-10)))
    cbs.value_and_grad(loss)(W, X.astype(float), Y.astype(int))
    assert not recwarn.list
