"""What the built-in models have in common."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Classifier(nn.Module):
    """A model whose batches can be padded.

    It is called as `model(x, train, mask)`, draws no random numbers, and gives the examples that
    `mask` keeps the logits that they would have without the others.
    """

    num_classes: int = 10


def as_features(x: jax.Array) -> jax.Array:
    """Floats of the default precision, with bytes read as pixels and scaled to [0, 1]."""
    return x.astype(float) / 255 if x.dtype == jnp.uint8 else x.astype(float)
