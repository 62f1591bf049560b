"""A small language model: a decoder with pre-norm blocks and learned positions, as in GPT-2."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.errors import InputError
from cbs_jax.models.base import Classifier

HEAD_SIZE = 32


class Transformer(Classifier):
    """From token IDs of shape (examples, context), the logits of the token after each."""

    width: int = 64
    depth: int = 2

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        if x.ndim != 2 or not jnp.issubdtype(x.dtype, jnp.integer):
            raise InputError(
                f"a transformer needs rows of token IDs, not {x.dtype} of shape {x.shape[1:]}"
            )
        dtype = jnp.result_type(float)
        small = nn.initializers.normal(0.02)

        def dense(x: jax.Array, features: int) -> jax.Array:
            return nn.Dense(features, use_bias=False, param_dtype=dtype)(x)

        def norm(x: jax.Array) -> jax.Array:
            return jnp.asarray(nn.RMSNorm(param_dtype=dtype)(x))

        positions = self.param("positions", small, (1, x.shape[1], self.width), dtype)
        embed = nn.Embed(self.num_classes, self.width, param_dtype=dtype, embedding_init=small)
        x = embed(x.astype(jnp.int32)) + positions
        for _ in range(self.depth):
            x += dense(_attend(dense(norm(x), 3 * self.width)), self.width)
            x += dense(nn.gelu(dense(norm(x), 4 * self.width)), self.width)
        return dense(norm(x), self.num_classes)


def _attend(projected: jax.Array) -> jax.Array:
    """Causal attention, from each token's query, key and value side by side."""
    examples, context, width = *projected.shape[:2], projected.shape[2] // 3
    parts = jnp.split(projected, 3, axis=-1)
    size = min(HEAD_SIZE, width)
    # With the heads ahead of the tokens, a CPU copies less than in `jax.nn.dot_product_attention`.
    query, key, value = (x.reshape(examples, context, -1, size).swapaxes(1, 2) for x in parts)
    scores = (query * size**-0.5) @ key.mT
    scores = jnp.where(jnp.tri(context, dtype=bool)[None, None], scores, np.finfo(scores.dtype).min)
    mixed = jax.nn.softmax(scores) @ value
    return mixed.swapaxes(1, 2).reshape(examples, context, width)
