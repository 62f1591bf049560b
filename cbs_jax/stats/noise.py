"""σ² and ‖∇f‖², from the spread among several gradients taken at one θ.

Their ratio is the noise scale. `NoiseWindow` keeps it for the latest steps, inside a compiled loop.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from cbs_jax.errors import InputError
from cbs_jax.optim.rules import PyTree
from cbs_jax.optim.trees import positions_in
from cbs_jax.stats.history import History
from cbs_jax.stats.view import Leaves, View, widen

# "signal" is ‖∇f‖², and the second pair is the first under H⁻¹. "signal_variance" bounds the
# variance of one estimate of the signal.
NOISE_COLUMNS = (
    "sigma2",
    "signal",
    "sigma2_h",
    "signal_h",
    "signal_variance",
    "batch_size",
    "step",
)


class GradientNoise(NamedTuple):
    """The spread among `parts` independent gradients, each the mean over `examples` examples."""

    variance: Leaves  # The unbiased sample variance of each coordinate.
    parts: jax.Array
    examples: jax.Array
    # Their mean, which may have been clipped or scaled by the time that an optimizer gets it.
    mean: PyTree = None


class Spread(NamedTuple):
    """A running mean and sum of squared deviations of gradients (Welford 1962)."""

    parts: jax.Array
    mean: Leaves
    squares: Leaves

    @classmethod
    def empty(cls, like: Leaves) -> Self:
        mean, squares = ([jnp.zeros_like(widen(x)) for x in like] for _ in range(2))
        return cls(jnp.zeros((), jnp.int32), mean, squares)

    def add(self, grads: Leaves, restart: jax.Array) -> "Spread":
        """Takes in one more gradient; with `restart`, as the first."""
        parts = jnp.where(restart, 1, self.parts + 1)
        means, sums = [], []
        for g, mean, squares in zip(grads, self.mean, self.squares, strict=True):
            g = g.astype(mean.dtype)
            gap = jnp.where(restart, 0, g - mean)
            means.append(g - gap * ((parts - 1) / parts).astype(g.dtype))
            sums.append(jnp.where(restart, 0, squares) + gap * (g - means[-1]))
        return Spread(parts, means, sums)

    def add_weighted(self, grads: Leaves, restart: jax.Array, share: jax.Array) -> "Spread":
        """The same for one that has this `share` of the weights so far (West 1979)."""
        parts = jnp.where(restart, 1, self.parts + 1)
        means, sums = [], []
        for g, mean, squares in zip(grads, self.mean, self.squares, strict=True):
            own = share.astype(mean.dtype)
            count = parts.astype(mean.dtype)
            mean, squares = jnp.where(restart, 0, mean), jnp.where(restart, 0, squares)
            gap = jnp.where(own > 0, g.astype(mean.dtype) - mean, 0)
            means.append(mean + own * gap)
            # The squares are those of weights whose mean is 1.
            sums.append(count * (1 - own) * (squares / jnp.maximum(count - 1, 1) + own * gap**2))
        return Spread(parts, means, sums)

    def noise(self, examples: jax.Array | int) -> GradientNoise:
        variance = [squares / jnp.maximum(self.parts - 1, 1) for squares in self.squares]
        return GradientNoise(variance, self.parts, jnp.asarray(examples), self.mean)


def match_noise(noise: GradientNoise, grads: PyTree) -> GradientNoise:
    """`noise` for the arrays that `grads` has, which may have been masked, clipped or unscaled.

    Only loss scaling is followed, which divides all of a gradient by a power of two. Any other
    change leaves the noise that of the loss, since clipping a mean says nothing of its parts.
    """
    given, means = jax.tree.leaves(grads), jax.tree.leaves(noise.mean)
    try:
        positions = positions_in(noise.mean, grads)
    except (ValueError, TypeError):
        positions = []
    mean, variance = ([arrays[i] for i in positions] for arrays in (means, noise.variance))
    if list(map(jnp.shape, mean)) != list(map(jnp.shape, given)):
        raise InputError("noise= must come from the call that gave these gradients")
    if any(a is not b for a, b in zip(mean, given, strict=True)):
        mean = [widen(x) for x in mean]
        given = [widen(x) for x in given]
        before, after = (optax.tree.norm(x, ord="inf") for x in (mean, given))
        factor = after / jnp.where(before > 0, before, 1)
        gap = optax.tree.norm(optax.tree.add_scale(given, -factor, mean), ord="inf")
        factor = jnp.where((jnp.frexp(factor)[0] == 0.5) & (gap <= 1e-3 * after), factor, 1)
        mean, variance = optax.tree.scale(factor, mean), optax.tree.scale(factor**2, variance)
    return noise._replace(variance=variance, mean=mean)


def observe_noise(
    history: History,
    step: jax.Array,
    noise: GradientNoise,
    view: View,
    weight: jax.Array,
    trained: jax.Array | None = None,
) -> tuple[History, jax.Array]:
    """Adds the estimates from `noise`, whose mean is a list of arrays, standing for `weight` steps.

    They cover only the arrays that are `trained`, a flag for each, if that is given.
    Also returns each array's part of σ² and of ‖∇f‖², or zeros if the estimates were unusable.
    """
    # The mean's square exceeds the true gradient's by the mean's own variance.
    signal = [
        jnp.square(widen(g)) - variance / noise.parts
        for g, variance in zip(noise.mean, noise.variance, strict=True)
    ]
    terms = noise.variance, signal, view.weigh(noise.variance), view.weigh(signal)
    layers = jnp.array([[x.sum() for x in term] for term in terms], float).T
    layers = layers if trained is None else jnp.where(trained[:, None], layers, 0)
    of_mean = layers[:, 0].sum() / noise.parts
    squared = jnp.maximum(layers[:, 1].sum(), 0)
    # Exact for noise that lies wholly along ∇f, which is the worst case.
    signal_variance = 4 * squared * of_mean + 2 * of_mean**2 * noise.parts / jnp.maximum(
        noise.parts - 1, 1
    )
    layers *= jnp.array([noise.examples, 1, noise.examples, 1])
    values = jnp.append(
        layers.sum(0), jnp.array([signal_variance, noise.parts * noise.examples, step])
    )
    weight = jnp.where(jnp.isfinite(values).all() & (noise.parts > 1), weight, 0)
    return history.add(step, values, weight), jnp.where(weight > 0, layers[:, :2], 0)


class NoiseScale(NamedTuple):
    """σ²/‖∇f‖² over the latest steps, as arrays. Each is NaN until two steps have measured noise.

    Attributes:
      value: NaN while ‖∇f‖² is within two standard errors of 0.
      error: the standard error of `value`.
      lower_bound: the scale if ‖∇f‖² were two standard errors higher. It is known even while
        `value` is not.
    """

    value: jax.Array
    error: jax.Array
    lower_bound: jax.Array


class NoiseWindow(NamedTuple):
    """The latest estimates of σ² and ‖∇f‖², a row a step, in a ring. `added` counts them all."""

    rows: jax.Array
    added: jax.Array

    @classmethod
    def empty(cls, steps: int) -> Self:
        return cls(jnp.zeros((steps, 2), float), jnp.zeros((), jnp.int32))

    def add(self, row: jax.Array, restart: jax.Array) -> "NoiseWindow":
        """Takes in a row unless it is all zero, after forgetting the others if `restart`."""
        added = jnp.where(restart, 0, self.added)
        is_usable = row.any()
        place = added % len(self.rows)
        row = jnp.where(is_usable, row.astype(self.rows.dtype), self.rows[place])
        return NoiseWindow(self.rows.at[place].set(row), added + is_usable)

    def noise_scale(self) -> NoiseScale:
        filled = jnp.minimum(self.added, len(self.rows))
        rows = jnp.roll(self.rows, -self.added, axis=0)[::-1]  # The latest comes first.
        is_real = (jnp.arange(len(rows)) < filled)[:, None]
        count = jnp.where(filled > 1, filled.astype(float), jnp.nan)
        sigma2, signal = rows.sum(0, where=is_real) / count
        # Differences between neighbours keep a trend from counting as noise (von Neumann 1941).
        gaps = jnp.where(is_real[1:], jnp.diff(rows, axis=0), 0)

        def error_of(gaps: jax.Array) -> jax.Array:
            return jnp.sqrt(jnp.sum(gaps**2) / (2 * (count - 1) * count))

        margin = 2 * error_of(gaps[:, 1])
        value = sigma2 / jnp.where(signal > margin, signal, jnp.nan)
        error = error_of(gaps[:, 0] - value * gaps[:, 1]) / signal
        return NoiseScale(value, error, sigma2 / (jnp.maximum(signal, 0) + margin))
