"""Parallelizing SGD on least squares, on P = 1, 2, 4 and 8 devices, beside Theorem A.1.

python -m experiments.parallel_sgd

With x ~ N(0, I) and y = xᵀθ⋆ + noise, ∇f(θ) = θ − θ⋆, so VI(K, θ⋆) is the mean of ‖θ_k − θ⋆‖² and
one example's gradient has the variance (d+1)‖θ − θ⋆‖² + d·Var(noise). Both are exact.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

import cbs_jax as cbs

D, NOISE, RATE, EPSILON, STEPS, SEEDS = 10, 2.0, 0.02, 0.1, 3000, 256
BATCH_SIZES, MACHINES = (1, 2, 4, 8, 16, 32), (1, 2, 4, 8)


def squared_distances(batch_size: int, key: jax.Array) -> jax.Array:
    """‖θ_k − θ⋆‖² at each step of one machine, from a start at distance 1 of θ⋆ = 0."""
    optimizer = cbs.parallel_sgd(RATE, axis_name="machines")
    key = jax.random.fold_in(key, jax.lax.axis_index("machines"))

    def step(theta: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        draws = jax.random.normal(key, (batch_size, D + 1))
        x, y = draws[:, :D], NOISE * draws[:, D]
        gradient = jax.grad(lambda theta: jnp.mean((x @ theta - y) ** 2) / 2)(theta)
        updates, _ = optimizer.update(gradient, optimizer.init(theta))
        return optax.apply_updates(theta, updates), theta @ theta

    return jax.lax.scan(step, jnp.full(D, D**-0.5), jax.random.split(key, STEPS))[1]


def measured_steps(machines: int, batch_size: int) -> tuple[int | None, float]:
    """The first K with VI(K, θ⋆) ≤ ε, and the largest expected ‖∇f‖²."""
    mesh, whole = Mesh(np.array(jax.devices()[:machines]), "machines"), PartitionSpec()
    seeds = jax.vmap(functools.partial(squared_distances, batch_size))
    run = jax.shard_map(seeds, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    distances = np.mean(jax.jit(run)(jax.random.split(jax.random.key(0), SEEDS)), axis=0)
    passing = np.flatnonzero(np.cumsum(distances) / np.arange(1, STEPS + 1) <= EPSILON)
    return int(passing[0]) + 1 if passing.size else None, float(distances.max())


def main() -> None:
    jax.config.update("jax_num_cpu_devices", max(MACHINES))
    print("| P | " + " | ".join(f"b = {size}" for size in BATCH_SIZES) + " | b⋆ |")
    print("|---" * (len(BATCH_SIZES) + 2) + "|")
    for machines in MACHINES:
        found = {size: measured_steps(machines, size) for size in BATCH_SIZES}
        largest = max(peak for _, peak in found.values())
        inputs = cbs.theory.Inputs(
            sigma2=(D + 1) * largest + D * NOISE**2, G=largest**0.5, initial_distance=1
        )
        theorem = cbs.theory.constants("sgd", inputs, learning_rate=RATE)
        cells = []
        for size, (steps, _) in found.items():
            bound = theorem.steps(size, EPSILON, machines=machines)
            cells.append(f"{steps or '–'} ({f'{bound:.0f}' if bound else '–'})")
        _, best = min((steps * size, size) for size, (steps, _) in found.items() if steps)
        b_star = theorem.b_star(EPSILON, machines=machines)
        print(f"| {machines} | {' | '.join(cells)} | {best} ({b_star:.1f}) |", flush=True)


if __name__ == "__main__":
    main()
