"""Gradient-noise samples: extra batches, drawn independently, on which a run takes no step.

The steps are cut into stretches. Halfway through each, a noise sample takes several gradients at
one θ. They have the run's own batch size, because under BatchNorm the loss itself depends on it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.engine.timetable import EDGES, GRADIENTS, GRADIENTS_BEFORE, LENGTHS, MIDDLES
from cbs_jax.stats.history import History
from cbs_jax.stats.noise import NOISE_COLUMNS, Spread, observe_noise
from cbs_jax.stats.summary import GradientSums
from cbs_jax.stats.trajectory import Trajectory, start_trajectory
from cbs_jax.stats.view import Leaves, View


class NoiseSamples(NamedTuple):
    done: jax.Array
    taken: jax.Array  # Gradients of the sample in hand.
    spread: Spread
    noise: History
    sums: GradientSums
    product: jax.Array  # The latest sample's ∇f(θ_k)ᵀ(θ_k − θ_1).


def start_statistics(params: Leaves) -> tuple[Trajectory, NoiseSamples]:
    spread = Spread.empty(params)
    none = jnp.zeros((), jnp.int32)
    zero = jnp.zeros((), float)
    noise = History.empty(len(NOISE_COLUMNS))
    sums = GradientSums(spread.mean, zero)
    return start_trajectory(params, with_m=True), NoiseSamples(
        none, none, spread, noise, sums, zero
    )


def is_due(samples: NoiseSamples, steps_taken: jax.Array) -> jax.Array:
    """Whether the next gradient belongs to a noise sample."""
    return jnp.asarray(MIDDLES)[samples.done] - 1 == steps_taken


def gradients_taken(samples: NoiseSamples) -> jax.Array:
    return jnp.asarray(GRADIENTS_BEFORE, jnp.int32)[samples.done] + samples.taken


def add_gradient(samples: NoiseSamples, grads: Leaves) -> NoiseSamples:
    spread = samples.spread.add(grads, restart=samples.taken == 0)
    return samples._replace(taken=samples.taken + 1, spread=spread)


def is_complete(samples: NoiseSamples) -> jax.Array:
    return samples.taken == jnp.asarray(GRADIENTS)[samples.done]


def typical_gradient(samples: NoiseSamples) -> Leaves:
    """The root mean square of the noise sample's gradients, which is what v would take in."""
    spread = samples.spread
    pairs = zip(spread.mean, spread.squares, strict=True)
    return [jnp.sqrt(mean**2 + squares / spread.parts) for mean, squares in pairs]


def conclude(
    samples: NoiseSamples,
    travelled: Leaves,
    view: View,
    batch_size: jax.Array,
    trained: Leaves | None,
) -> NoiseSamples:
    """Ends a complete sample, taken at θ_1 + `travelled`. Only the `trained` weights count."""
    step = jnp.asarray(MIDDLES)[samples.done]
    length = jnp.asarray(LENGTHS)[samples.done]
    mean = samples.spread.mean
    found = samples.spread.noise(batch_size)
    weight = length
    if trained is not None:
        variance, kept = (list(map(jnp.multiply, trained, x)) for x in (found.variance, mean))
        found = found._replace(variance=variance, mean=kept)
        # Until some weight moves, as at the start of a warm-up, frozen ones cannot be told apart.
        weight *= jnp.array([x.any() for x in trained]).any()
    noise, _ = observe_noise(samples.noise, step, found, view, weight)
    product = sum((g * x).sum().astype(float) for g, x in zip(mean, travelled, strict=True))
    sums = GradientSums(
        [total + length * g for total, g in zip(samples.sums.gradient, mean, strict=True)],
        samples.sums.product + length * product,
    )
    done = samples.done + 1
    taken = jnp.zeros_like(samples.taken)
    return NoiseSamples(done, taken, samples.spread, noise, sums, jnp.asarray(product))


def ended_at(samples: NoiseSamples, steps: int) -> tuple[History, GradientSums]:
    """On the host: the sums, with the last sample standing for the steps up to the run's end."""
    extra = steps - int(EDGES[int(samples.done)] - 1)
    weights = np.array(samples.noise.weights, float)
    if weights.any():
        weights[np.flatnonzero(weights)[-1]] += extra
    pairs = zip(samples.sums.gradient, samples.spread.mean, strict=True)
    sums = GradientSums(
        [total + extra * g for total, g in pairs], samples.sums.product + extra * samples.product
    )
    return samples.noise._replace(weights=weights), sums  # type: ignore[arg-type]
