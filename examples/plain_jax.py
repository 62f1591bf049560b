"""Statistics in a plain JAX loop. Micro-batches under `optax.MultiSteps` reveal σ²."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbs_jax as cbs

MICRO_BATCH, MICRO_STEPS = 8, 4


def loss(weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean((x @ weights - y) ** 2) / 2


def main() -> cbs.theory.Assessment:
    rng = np.random.default_rng(0)
    optimizer = cbs.track_statistics(
        inner=optax.MultiSteps(cbs.sgd(0.05), MICRO_STEPS), batch_size=MICRO_BATCH
    )

    @jax.jit
    def step(
        weights: jax.Array, state: optax.OptState, x: jax.Array, y: jax.Array
    ) -> tuple[jax.Array, optax.OptState]:
        updates, state = optimizer.update(jax.grad(loss)(weights, x, y), state, weights)
        return optax.apply_updates(weights, updates), state

    weights = jnp.zeros(10)
    state = optimizer.init(weights)
    for _ in range(100 * MICRO_STEPS):
        x = rng.normal(size=(MICRO_BATCH, 10))
        weights, state = step(weights, state, x, x.sum(1) + rng.normal(size=MICRO_BATCH))

    statistics = cbs.get_statistics(state)
    print(f"σ² = {statistics.sigma2:.3g} ± {statistics.sigma2_error:.2g}")
    found = cbs.theory.assess(state, weights)
    print(f"C1 = {found.C1:.3g}, C2 = {found.C2:.3g}, C3 = {found.C3:.3g}", *found.notes, sep="\n")
    return found


if __name__ == "__main__":
    main()
