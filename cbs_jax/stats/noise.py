"""σ² and ‖∇f‖², from the spread among several gradients taken at one θ."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from cbs_jax.stats.history import History
from cbs_jax.stats.view import Leaves, View, widen

# The second pair is the first under H⁻¹. "doubt" bounds the variance of one estimate of ‖∇f‖².
NOISE_COLUMNS = ("sigma2", "signal", "sigma2_h", "signal_h", "doubt", "batch_size", "step")


class Noise(NamedTuple):
    """The spread among `parts` independent gradients, each the mean over `examples` examples."""

    variance: Leaves  # The unbiased sample variance of each coordinate.
    parts: jax.Array
    examples: jax.Array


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

    def noise(self, examples: jax.Array | int) -> Noise:
        variance = [squares / jnp.maximum(self.parts - 1, 1) for squares in self.squares]
        return Noise(variance, self.parts, jnp.asarray(examples))


def observe_noise(
    history: History, step: jax.Array, mean: Leaves, noise: Noise, view: View, weight: jax.Array
) -> tuple[History, jax.Array]:
    """Adds the estimates from gradients whose mean is `mean`, standing for `weight` steps.

    Also returns each array's part of σ² and of ‖∇f‖², or zeros if the estimates were unusable.
    """
    # The mean's square exceeds the true gradient's by the mean's own variance.
    signal = [
        jnp.square(widen(g)) - variance / noise.parts
        for g, variance in zip(mean, noise.variance, strict=True)
    ]
    terms = noise.variance, signal, view.weigh(noise.variance), view.weigh(signal)
    layers = jnp.array([[x.sum() for x in term] for term in terms], float).T
    of_mean, squared = layers[:, 0].sum() / noise.parts, jnp.maximum(layers[:, 1].sum(), 0)
    # Exact for noise that lies wholly along ∇f, which is the worst case.
    doubt = 4 * squared * of_mean + 2 * of_mean**2 * noise.parts / jnp.maximum(noise.parts - 1, 1)
    layers *= jnp.array([noise.examples, 1, noise.examples, 1])
    values = jnp.append(layers.sum(0), jnp.array([doubt, noise.parts * noise.examples, step]))
    weight = jnp.where(jnp.isfinite(values).all() & (noise.parts > 1), weight, 0)
    return history.add(step, values, weight), jnp.where(weight > 0, layers[:, :2], 0)
