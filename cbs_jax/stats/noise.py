"""σ² and ‖∇f‖², from the spread among several gradients taken at one θ."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from cbs_jax.errors import InputError
from cbs_jax.optim.rules import PyTree
from cbs_jax.optim.trees import positions_in
from cbs_jax.stats.history import History
from cbs_jax.stats.view import Leaves, View, widen

# The second pair is the first under H⁻¹. "doubt" bounds the variance of one estimate of ‖∇f‖².
NOISE_COLUMNS = ("sigma2", "signal", "sigma2_h", "signal_h", "doubt", "batch_size", "step")


class Noise(NamedTuple):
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
            own, count = share.astype(mean.dtype), parts.astype(mean.dtype)
            mean, squares = jnp.where(restart, 0, mean), jnp.where(restart, 0, squares)
            gap = jnp.where(own > 0, g.astype(mean.dtype) - mean, 0)
            means.append(mean + own * gap)
            # The squares are those of weights whose mean is 1.
            sums.append(count * (1 - own) * (squares / jnp.maximum(count - 1, 1) + own * gap**2))
        return Spread(parts, means, sums)

    def noise(self, examples: jax.Array | int) -> Noise:
        variance = [squares / jnp.maximum(self.parts - 1, 1) for squares in self.squares]
        return Noise(variance, self.parts, jnp.asarray(examples), self.mean)


def match_noise(noise: Noise, grads: PyTree) -> Noise:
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
        mean, given = [widen(x) for x in mean], [widen(x) for x in given]
        before, after = (optax.tree.norm(x, ord="inf") for x in (mean, given))
        factor = after / jnp.where(before > 0, before, 1)
        gap = optax.tree.norm(optax.tree.add_scale(given, -factor, mean), ord="inf")
        factor = jnp.where((jnp.frexp(factor)[0] == 0.5) & (gap <= 1e-3 * after), factor, 1)
        mean, variance = optax.tree.scale(factor, mean), optax.tree.scale(factor**2, variance)
    return noise._replace(variance=variance, mean=mean)


def observe_noise(
    history: History,
    step: jax.Array,
    noise: Noise,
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
    of_mean, squared = layers[:, 0].sum() / noise.parts, jnp.maximum(layers[:, 1].sum(), 0)
    # Exact for noise that lies wholly along ∇f, which is the worst case.
    doubt = 4 * squared * of_mean + 2 * of_mean**2 * noise.parts / jnp.maximum(noise.parts - 1, 1)
    layers *= jnp.array([noise.examples, 1, noise.examples, 1])
    values = jnp.append(layers.sum(0), jnp.array([doubt, noise.parts * noise.examples, step]))
    weight = jnp.where(jnp.isfinite(values).all() & (noise.parts > 1), weight, 0)
    return history.add(step, values, weight), jnp.where(weight > 0, layers[:, :2], 0)
