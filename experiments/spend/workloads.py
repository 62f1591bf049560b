"""Families of models, each with one large run. Those held out played no part in the design."""

import functools
import random
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbs_jax as cbs

Batch = tuple[jax.Array, jax.Array]
_HELD_OUT_TOKENS, _HELD_OUT_IMAGES = 2**16, 5000
# So many random moves serve in turn. It is a prime, so that each pass pairs them with other images.
_MOVES = 1009


class Data(NamedTuple):
    """Inputs and targets. `augment` varies a batch, by its examples' places in the run."""

    train: tuple[np.ndarray, np.ndarray]
    test: tuple[np.ndarray, np.ndarray]
    augment: Callable[[jax.Array, Batch], Batch] = lambda places, batch: batch


class Workload(NamedTuple):
    """The large run is the model of the last of `widths`, on `examples`.

    Attributes:
        data: Reads it from the folder that has the data sets.
        rate: The usual rate of its optimizer, from which all tuning starts.
    """

    name: str
    data: Callable[[Path], Data]
    model: Callable[[int], nn.Module]
    optimizer: Callable[[optax.Schedule], optax.GradientTransformation]
    rate: float
    widths: tuple[int, ...]
    examples: int
    tokens_per_example: int | None = None
    held_out: bool = False


def text(files: Iterable[Path], context: int) -> Data:
    """ASCII in shuffled blocks of 4 KiB, so that the held-out end is typical."""
    joined = b"".join(file.read_bytes() for file in sorted(files))
    blocks = [joined[start : start + 4096] for start in range(0, len(joined), 4096)]
    random.Random(0).shuffle(blocks)
    tokens = np.frombuffer(b"".join(blocks), np.uint8).clip(31, 126).astype(np.int32) - 31
    rows = np.lib.stride_tricks.sliding_window_view(tokens, context + 1)[::context]
    train, test = ((x[:, :-1], x[:, 1:]) for x in np.split(rows, [-_HELD_OUT_TOKENS // context]))
    return Data(train, test)


def images(source: Path, *, flips: bool = False, is_own_target: bool = False) -> Data:
    """At half their size. Training moves each by up to a pixel."""
    pixels, labels = cbs.load_data(source).train
    count, side, _, channels = pixels.shape
    small = pixels.reshape(count, side // 2, 2, side // 2, 2, channels).mean((2, 4), np.float32)
    small = (small - small.mean()) / small.std()
    targets = small.reshape(count, -1) if is_own_target else labels

    moves = np.random.default_rng(0).integers(6, size=(_MOVES, 3))

    def vary(move: jax.Array, image: jax.Array) -> jax.Array:
        rows, columns, flip = move
        image = jnp.where(flips & (flip % 2 == 1), image[:, ::-1], image)
        padded = jnp.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")
        return jax.lax.dynamic_slice(padded, (rows % 3, columns % 3, 0), image.shape)

    def augment(places: jax.Array, batch: Batch) -> Batch:
        varied = jax.vmap(vary)(jnp.asarray(moves)[places % _MOVES], batch[0])
        return varied, varied.reshape(len(varied), -1) if is_own_target else batch[1]

    end = count - _HELD_OUT_IMAGES
    return Data((small[:end], targets[:end]), (small[end:], targets[end:]), augment)


def teacher(_: Path) -> Data:
    """Gaussian inputs, labelled by a fixed random network with noise."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2_005_000, 24), np.float32)
    logits = np.tanh(x @ rng.standard_normal((24, 48)) / 3) @ rng.standard_normal((48, 10))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1).astype(np.int32)
    return Data((x[:-5000], labels[:-5000]), (x[-5000:], labels[-5000:]))


class Perceptron(nn.Module):
    hidden: tuple[int, ...]
    outputs: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(self.outputs)(x)


class Convolutional(nn.Module):
    """A language model of gated causal convolutions (Dauphin et al. 2017)."""

    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(96, self.width)(tokens)
        for reach in 1, 3:
            padded = jnp.pad(nn.RMSNorm()(x), ((0, 0), (2 * reach, 0), (0, 0)))
            taps = [padded[:, tap * reach :][:, : x.shape[1]] for tap in range(3)]
            x += nn.glu(nn.Dense(2 * self.width)(jnp.concatenate(taps, -1)))
        return nn.Dense(96)(nn.RMSNorm()(x))


class Ngrams(nn.Module):
    """A language model that sees the last four tokens (Bengio et al. 2003)."""

    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        padded = jnp.pad(nn.Embed(96, self.width // 4)(tokens), ((0, 0), (3, 0), (0, 0)))
        x = jnp.concatenate([padded[:, tap:][:, : tokens.shape[1]] for tap in range(4)], -1)
        for _ in range(2):
            x = nn.gelu(nn.Dense(self.width)(x))
        return nn.Dense(96)(x)


class Recurrent(nn.Module):
    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.RNN(nn.GRUCell(self.width))(nn.Embed(96, self.width)(tokens))
        return nn.Dense(96)(x)


def _transformer(depth: int) -> Callable[[int], Any]:
    return lambda width: cbs.make_model("transformer", num_classes=96, width=width, depth=depth)


def _clipped(optimizer: Callable[..., Any], **settings: float) -> Callable[[Any], Any]:
    return lambda rate: optax.chain(optax.clip_by_global_norm(1), optimizer(rate, **settings))


def _python(context: int) -> Callable[[Path], Data]:
    return lambda _: text(Path(sysconfig.get_path("stdlib")).glob("*.py"), context)


_ADAMW = _clipped(optax.adamw, b2=0.95, weight_decay=0.1)
_MOMENTUM = _clipped(optax.sgd, momentum=0.9)
WORKLOADS = [
    Workload(
        "python-transformer", _python(16), _transformer(1), _ADAMW, 3e-3, (16, 32), 250_000, 16
    ),
    Workload(
        "shakespeare-transformer",
        lambda folder: text([folder / "shakespeare.txt"], 32),
        _transformer(2),
        _clipped(optax.adam),
        1e-3,
        (16, 32),
        32_000,
        32,
    ),
    Workload(
        "python-convolutions", _python(32), Convolutional, optax.adam, 1e-3, (16, 48), 125_000, 32
    ),
    Workload(
        "mnist-mlp",
        lambda folder: images(folder / "mnist"),
        lambda width: Perceptron((width, width), 10),
        optax.adam,
        1e-3,
        (32, 96),
        1_000_000,
    ),
    Workload(
        "teacher-mlp",
        teacher,
        lambda width: Perceptron((width, width), 10),
        _MOMENTUM,
        0.1,
        (32, 96),
        2_000_000,
    ),
    Workload(
        "c-transformer",
        lambda folder: text((folder / "linux").rglob("*.h"), 32),
        _transformer(2),
        _ADAMW,
        3e-3,
        (16, 32),
        100_000,
        32,
        held_out=True,
    ),
    Workload(
        "prose-gru",
        lambda folder: text((folder / "pod").glob("*.pod"), 24),
        Recurrent,
        _clipped(optax.adam),
        1e-3,
        (32, 64),
        200_000,
        24,
    ),
    Workload(
        "cpp-ngrams",
        lambda folder: text((folder / "libstdc++").glob("*.h"), 16),
        Ngrams,
        _clipped(optax.adamw, weight_decay=0.01),
        1e-3,
        (24, 80),
        400_000,
        16,
        held_out=True,
    ),
    Workload(
        "cifar-mlp",
        lambda folder: images(folder / "cifar10", flips=True),
        lambda width: Perceptron((width, width), 10),
        _MOMENTUM,
        0.1,
        (32, 96),
        2_000_000,
        held_out=True,
    ),
    Workload(
        "fashion-autoencoder",
        lambda folder: images(folder / "fashion-mnist", is_own_target=True),
        lambda width: Perceptron((width, width // 4, width), 196),
        functools.partial(optax.adamw, weight_decay=0.01),
        1e-3,
        (48, 128),
        2_000_000,
        held_out=True,
    ),
]
