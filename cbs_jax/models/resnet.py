"""Residual networks of basic blocks (He et al. 2016), padded and initialised as in PyTorch.

They have a BatchNorm of their own, which the padding of a batch cannot disturb.
"""

import functools
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from cbs_jax.models.base import Classifier, as_images

NORMS = ("batch", "ghost", "group")
KAIMING_FAN_OUT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")

# PyTorch's defaults, which the paper's experiments use.
EPSILON = 1e-5
MOMENTUM = 0.9


class Stem(NamedTuple):
    """The first convolution, and whether a 3×3 max-pool of stride 2 follows it."""

    features: int
    kernel: int
    stride: int
    padding: int
    pool: bool


class ResNet(Classifier):
    """A stem, then stages of `blocks` basic blocks; every stage but the first halves the map."""

    stem: Stem = Stem(16, kernel=3, stride=1, padding=1, pool=False)
    widths: tuple[int, ...] = (16, 32, 64)
    blocks: int = 3
    norm: str = "batch"
    ghost_size: int = 32

    @property
    def microbatch_multiple(self) -> int:
        return {"batch": 0, "ghost": self.ghost_size, "group": 1}[self.norm]

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        def layer(x: jax.Array, features: int, kernel: int, stride: int, padding: int) -> jax.Array:
            x = nn.Conv(
                features,
                (kernel, kernel),
                stride,
                padding,
                use_bias=False,
                kernel_init=KAIMING_FAN_OUT,
                param_dtype=x.dtype,
            )(x)
            if self.norm == "group":
                x = nn.GroupNorm(math.gcd(8, features), epsilon=EPSILON, param_dtype=x.dtype)(x)
            else:
                x = BatchNorm(self.ghost_size if self.norm == "ghost" else None)(x, not train, mask)
            return x

        *first, pool = self.stem
        x = layer(as_images(x), *first)
        if pool:
            x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        x = nn.relu(x)  # It commutes with the pooling, which leaves it a quarter of the work.
        for stage, width in enumerate(self.widths):
            for block in range(self.blocks):
                stride = 2 if stage > 0 and block == 0 else 1
                y = layer(nn.relu(layer(x, width, 3, stride, 1)), width, 3, 1, 1)
                if stride > 1 or x.shape[-1] != width:
                    x = layer(x, width, 1, stride, 0)
                x = nn.relu(x + y)
        return nn.Dense(self.num_classes, param_dtype=x.dtype)(x.mean((1, 2)))


class BatchNorm(nn.Module):
    """Batch normalisation over the examples that `mask` keeps.

    With `ghost_size`, each stretch of that many examples is normalised alone (Hoffer et al. 2017).
    Flax's own layer returns NaN for an empty mask, which a padded ghost batch has.
    """

    ghost_size: int | None = None

    @nn.compact
    def __call__(
        self, x: jax.Array, use_running_average: bool, mask: jax.Array | None = None
    ) -> jax.Array:
        features = x.shape[-1]
        scale = self.param("scale", nn.initializers.ones, (features,), x.dtype)
        bias = self.param("bias", nn.initializers.zeros, (features,), x.dtype)
        mean = self.variable("batch_stats", "mean", jnp.zeros, (features,), x.dtype)
        var = self.variable("batch_stats", "var", jnp.ones, (features,), x.dtype)
        with jax.numpy_rank_promotion("allow"):
            if use_running_average:
                gain = scale * jax.lax.rsqrt(var.value + EPSILON)
                return jnp.asarray((x - mean.value) * gain + bias)
            updates = not self.is_initializing() and self.is_mutable_collection("batch_stats")
            running = [mean.value, var.value] if updates else []
            size = min(self.ghost_size or len(x), len(x))
            y, running = _normalise(x, scale, bias, running, mask, size)
        if updates:
            mean.value, var.value = running
        return jnp.asarray(y)


# Layers of one shape then share their trace and its derivative.
@functools.partial(jax.jit, static_argnames="size", inline=True)
def _normalise(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array,
    running: list[jax.Array],
    mask: jax.Array | None,
    size: int,
) -> tuple[jax.Array, list[jax.Array]]:
    """Normalises each `size` examples, and moves the `running` mean and variance, if given."""
    examples = x.shape[0]
    features = x.shape[-1]
    spare = -examples % size
    kept = jnp.ones(examples, x.dtype) if mask is None else mask.astype(x.dtype)
    kept = jnp.pad(kept, (0, spare)).reshape(-1, size, 1, 1)
    ghosts = jnp.pad(x.reshape(examples, -1, features), ((0, spare), (0, 0), (0, 0)))
    ghosts = ghosts.reshape(len(kept), size, -1, features)
    count = kept.sum(1, keepdims=True) * ghosts.shape[2]

    def average(values: jax.Array) -> jax.Array:
        values = values * kept if spare or mask is not None else values
        return values.sum((1, 2), keepdims=True) / jnp.maximum(count, 1)

    def moved(old: jax.Array, value: jax.Array) -> jax.Array:
        pooled = (value * count).sum((0, 1, 2)) / count.sum()
        return MOMENTUM * old + (1 - MOMENTUM) * pooled

    mean = average(ghosts)
    # As in Flax. With no centred copy, the layer and its gradient make the fewest passes.
    var = jnp.maximum(average(ghosts * ghosts) - mean * mean, 0)
    if running:
        unbiased = var * count / jnp.maximum(count - 1, 1)
        running = [moved(running[0], mean), moved(running[1], unbiased)]
    gain = scale * jax.lax.rsqrt(var + EPSILON)
    y = ghosts * gain + (bias - mean * gain)
    return y.reshape(-1, *x.shape[1:])[:examples], running
