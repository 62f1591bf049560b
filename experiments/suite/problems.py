"""The suite's problems, all small enough for two cores."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbs_jax as cbs
from cbs_jax.models.resnet import ResNet

VOCABULARY, CONTEXT = 16, 8
Pairs = tuple[np.ndarray, np.ndarray]


def quadratic(noise: float) -> cbs.Problem:
    """Least squares whose curvatures fall as 1/i. The least loss is about noise²/2."""
    rng = np.random.RandomState(0)
    x = rng.randn(8192, 64) / np.sqrt(np.arange(1, 65))
    y = x @ rng.choice([-1, 1], 64) + noise * rng.randn(8192)
    return cbs.Problem(
        init=lambda key: 0.1 * jax.random.normal(key, (64,)),
        example_loss=lambda w, batch: (batch[0] @ w - batch[1]) ** 2 / 2,
        data=(x.astype(np.float32), y.astype(np.float32)),
    )


def digits(shrink: int = 1) -> Pairs:
    images, labels = cbs.load_data("mnist5k").train
    return _shrunk(images, shrink), labels


def cifar(source: str) -> Pairs:
    """The first 5,000 images at 8×8, centred."""
    images, labels = (part[:5000] for part in cbs.load_data(source).train)
    small = _shrunk(images, 4)
    return (small - small.mean(0)) / small.std(), labels


def _shrunk(images: np.ndarray, factor: int) -> np.ndarray:
    n, size, _, channels = images.shape
    blocks = images.reshape(n, size // factor, factor, size // factor, factor, channels)
    return np.asarray(blocks.mean((2, 4)) / 255, np.float32)


def teacher() -> Pairs:
    """Gaussian inputs, labelled by a fixed random network."""
    rng = np.random.RandomState(0)
    x = rng.randn(8192, 32)
    labels = (np.tanh(x @ rng.randn(32, 16) / 3) @ rng.randn(16, 10)).argmax(1)
    return x.astype(np.float32), labels


def classifier(model: str, data: Pairs, **shape: Any) -> cbs.Problem:
    return cbs.Problem.from_flax(cbs.make_model(model, **shape), data=data)


def small_resnet() -> cbs.Problem:
    """Six convolutions with BatchNorm, on 7×7 digits."""
    return cbs.Problem.from_flax(ResNet(widths=(16, 32), blocks=1), data=digits(4))


class Transformer(nn.Module):
    """One pre-norm block with causal attention."""

    width: int = 32

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width)(tokens)
        x += nn.Embed(CONTEXT, self.width)(jnp.arange(CONTEXT))
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(self.width)(nn.relu(nn.Dense(2 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


def language_model() -> cbs.Problem:
    """Text from a Markov chain in which the last two tokens decide the next one's odds."""
    rng, model = np.random.RandomState(0), Transformer()
    logits = 2 * rng.randn(VOCABULARY, 1, VOCABULARY) + 2 * rng.randn(1, VOCABULARY, VOCABULARY)
    text = list(rng.randint(VOCABULARY, size=(2, 4096)))
    while len(text) <= CONTEXT:
        text.append((logits[text[-2], text[-1]] + rng.gumbel(size=(4096, VOCABULARY))).argmax(1))

    def loss(params: Any, tokens: jax.Array) -> jax.Array:
        predicted = model.apply(params, tokens[:, :-1])
        mean: jax.Array = optax.softmax_cross_entropy_with_integer_labels(
            predicted, tokens[:, 1:]
        ).mean()
        return mean

    blank = jnp.zeros((1, CONTEXT), int)
    return cbs.Problem(init=lambda key: model.init(key, blank), loss=loss, data=np.stack(text, 1))
