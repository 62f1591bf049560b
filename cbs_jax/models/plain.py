"""Small models with no normalisation."""

import flax.linen as nn
import jax

from cbs_jax.models.base import Classifier, as_features, as_images


class MLP(Classifier):
    """Dense ReLU layers of the widths in `hidden`. With none, it is logistic regression."""

    hidden: tuple[int, ...] = (64,)

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        x = as_features(x).reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width, param_dtype=x.dtype)(x))
        return nn.Dense(self.num_classes, param_dtype=x.dtype)(x)


class CNN(Classifier):
    """3×3 convolutions, each with ReLU and 2×2 max-pooling, then dense ReLU layers."""

    channels: tuple[int, ...] = (16, 32)
    hidden: tuple[int, ...] = (64,)

    @nn.compact
    def __call__(
        self, x: jax.Array, train: bool = False, mask: jax.Array | None = None
    ) -> jax.Array:
        x = as_images(x)
        for width in self.channels:
            x = nn.Conv(width, (3, 3), param_dtype=x.dtype)(x)
            x = nn.relu(nn.max_pool(x, (2, 2), (2, 2), "SAME"))
        return MLP(self.num_classes, self.hidden)(x)
