"""The suite's problems, all small enough for two cores."""

from pathlib import Path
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


def factorisation() -> cbs.Problem:
    """Noisy entries of a matrix of rank 4. An example moves only one row of each factor."""
    rng = np.random.RandomState(0)
    left, right = rng.randn(2, 128, 4)
    rows, columns = rng.randint(128, size=(2, 8192))
    entries = (left[rows] * right[columns]).sum(1) / 2 + 0.2 * rng.randn(8192)
    return cbs.Problem(
        init=lambda key: 0.1 * jax.random.normal(key, (2, 128, 8)),
        example_loss=lambda w, batch: ((w[0, batch[0]] * w[1, batch[1]]).sum(1) - batch[2]) ** 2,
        data=(rows, columns, entries.astype(np.float32)),
    )


def default_problem() -> cbs.Problem:
    """What `cbs-jax scan` trains when it is given no flags."""
    return classifier("mlp", cbs.load_data("mnist5k").train)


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


def autoencoder() -> cbs.Problem:
    """14×14 digits through a code of 16 numbers, with the squared error of each image."""
    images = digits(2)[0].reshape(-1, 196)
    model = nn.Sequential(
        [nn.Dense(48), nn.gelu, nn.Dense(16), nn.Dense(48), nn.gelu, nn.Dense(196)]
    )
    return cbs.Problem(
        init=lambda key: model.init(key, images[:1]),
        example_loss=lambda params, x: ((model.apply(params, x) - x) ** 2).sum(1),
        data=images,
    )


def characters(text: Path, context: int, width: int, depth: int) -> cbs.Problem:
    """The built-in transformer on a text, with its last 32,768 characters held out."""
    alphabet, tokens = np.unique(np.fromfile(text, np.uint8), return_inverse=True)
    rows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    train, test = ((x[:, :-1], x[:, 1:]) for x in np.split(rows, [-(2**15) // context]))
    model = cbs.make_model("transformer", num_classes=len(alphabet), width=width, depth=depth)
    return cbs.Problem.from_flax(model, data=train, eval_data=test)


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
