import itertools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from cbs_jax.engine import cpu_convolution, rewrite
from cbs_jax.engine.cpu import on_fast_path


def assert_same_gradients(fun, *arrays):
    def gradients(*arrays):
        y, pull_back = jax.vjp(fun, *arrays)
        return y, *pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    found, expected = jax.jit(on_fast_path(gradients))(*arrays), jax.jit(gradients)(*arrays)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_match_autodiff(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.choice([1, 2, 2, 2, 2, 3]), int(rng.choice([1, 1, 1, 2]))
    image, kernel = rng.integers(1, 7, rank), rng.integers(1, 4, rank)
    strides, spread, dilation = (tuple(rng.integers(1, 3, rank).tolist()) for _ in range(3))
    padding = [
        (int(k * d // 2 + rng.integers(2)), int(k)) for k, d in zip(kernel, dilation, strict=True)
    ]
    axes = "DHW"[-rank:]
    layout, x, w = None, (3, 2 * groups, *image), (4, 2, *kernel)
    if seed % 3:
        layout, x, w = (
            (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
            (3, *image, 2 * groups),
            (*kernel, 2, 4),
        )
    assert_same_gradients(
        lambda x, w: lax.conv_general_dilated(
            x, w, strides, padding, spread, dilation, layout, groups
        ),
        *(rng.normal(size=shape).astype(np.float32) for shape in (x, w)),
    )


@pytest.fixture
def retraced():
    """Forgets the rewritten convolutions, so that a patched choice of form takes effect."""
    rewrite._call.cache_clear()
    yield
    rewrite._call.cache_clear()


@pytest.mark.parametrize(
    "form", list(itertools.product(cpu_convolution.INDICES, repeat=2)), ids="-".join
)
def test_every_form_of_product_matches_autodiff(form, monkeypatch, retraced):
    monkeypatch.setattr(
        cpu_convolution._Convolution, "_cost", lambda _, other, *__: -(other == form)
    )
    rng = np.random.default_rng(0)
    layout = "NHWC", "HWIO", "NHWC"
    assert_same_gradients(
        lambda x, w: lax.conv_general_dilated(x, w, (2, 1), ((3, 1), (1, 2)), None, (1, 2), layout),
        *(rng.normal(size=shape).astype(np.float32) for shape in ((2, 6, 2, 3), (3, 3, 3, 4))),
    )


def test_a_weight_gradient_too_large_for_the_cache_is_summed_in_chunks():
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=s).astype(np.float32) / 30 for s in ((24, 32, 32, 8), (3, 3, 8, 8)))

    def layer(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    gradient = on_fast_path(jax.grad(lambda w: layer(x, w).sum()))
    assert "stablehlo.while" in jax.jit(gradient).lower(w).as_text()
    assert_same_gradients(layer, x, w)


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [(2, 2, "VALID"), (3, 2, ((1, 1), (1, 1))), (3, 1, "SAME"), (2, 3, "SAME"), (6, 1, "VALID")],
)
def test_pooling_matches_autodiff_ties_included(window, stride, padding):
    x = np.random.default_rng(0).integers(3, size=(2, 7, 8, 3)).astype(np.float32)
    assert_same_gradients(lambda x: nn.max_pool(x, (window,) * 2, (stride,) * 2, padding), x)


def test_every_convolution_in_nested_code_is_channels_last_and_ungrouped():
    def loss(w, x):
        layer = jax.checkpoint(jax.jit(lambda x: lax.conv(x, w, (1, 1), "SAME")))
        body = lambda x, _: (lax.cond(x.sum() > 0, layer, jnp.sin, x), None)  # noqa: E731
        return lax.scan(body, x, length=2)[0].sum()

    def layouts(fun):
        text = (
            jax.jit(jax.vmap(fun))
            .lower(jnp.ones((2, 16, 16, 3, 3)), jnp.ones((2, 2, 16, 12, 12)))
            .as_text()
        )
        return set(re.findall(r"dim_numbers = (.*?), window.*?feature_group_count = (\d+)", text))

    assert layouts(on_fast_path(jax.grad(loss))) == {
        ("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]", "1")
    }
    assert len(layouts(jax.grad(loss))) > 1


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((3, 5, 4), (4, 6)),
        ((2, 1, 3, 4), (4, 2, 3)),
        ((3, 5, 4), (4,)),
        ((2, 5, 12), (12, 2, 3)),
    ],
)
def test_a_dense_layer_over_sequences_matches_autodiff(x, w):
    def dense(x, w):
        return jnp.tensordot(x, w, 1)

    arrays = [np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in (x, w)]
    assert_same_gradients(dense, *arrays)
    gradient = on_fast_path(jax.grad(lambda x, w: dense(x, w).sum(), 1))
    assert "(([0], [0]), ([], []))" in str(jax.make_jaxpr(gradient)(*arrays))
