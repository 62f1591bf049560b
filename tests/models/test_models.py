import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.models.resnet import BatchNorm


@pytest.mark.parametrize(
    ("name", "shape", "count"),
    [
        ("resnet20", (32, 32, 3), 272_474),
        ("resnet20-paper", (32, 32, 3), 275_786),
        ("resnet18", (28, 28, 1), 11_175_370),
        ("resnet32", (32, 32, 3), 466_906),
        ("mlp", (28, 28, 1), 784 * 64 + 64 + 64 * 10 + 10),
    ],
)
def test_parameter_counts(name, shape, count):
    variables = jax.eval_shape(cbs.make_model(name).init, jax.random.key(0), jnp.zeros((1, *shape)))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


@pytest.mark.parametrize("kept", [3, 8, 10])
@pytest.mark.parametrize("ghost_size", [None, 4])
def test_batch_norm_is_flaxs_on_each_stretch_of_kept_examples(kept, ghost_size):
    x = np.random.default_rng(0).normal(3, 2, size=(10, 2, 2, 3)).astype(np.float32)
    layer, peer = BatchNorm(ghost_size), nn.BatchNorm(epsilon=1e-5)
    variables = layer.init(jax.random.key(0), x, False)
    found, _ = layer.apply(variables, x, False, np.arange(10) < kept, mutable=True)
    stretches = np.split(x[:kept], range(ghost_size or kept, kept, ghost_size or kept))
    expected = [peer.apply(variables, part, False, mutable=True)[0] for part in stretches]
    np.testing.assert_allclose(found[:kept], np.concatenate(expected), atol=1e-4)
    assert np.isfinite(found).all()


def test_running_averages_follow_pytorchs_rule():
    x = np.random.default_rng(0).normal(3, 2, size=(6, 4)).astype(np.float32)
    variables = BatchNorm().init(jax.random.key(0), x, False)
    _, new = BatchNorm().apply(variables, x, False, np.arange(6) < 5, mutable=True)
    np.testing.assert_allclose(new["batch_stats"]["mean"], 0.1 * x[:5].mean(0), rtol=1e-5)
    np.testing.assert_allclose(
        new["batch_stats"]["var"], 0.9 + 0.1 * x[:5].var(0, ddof=1), rtol=1e-5
    )
