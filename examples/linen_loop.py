"""Statistics in a data-parallel Linen loop. The devices' own gradients reveal σ²."""

from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

import cbs_jax as cbs


def main() -> cbs.theory.Assessment:
    images, labels = cbs.load_data("mnist5k").train
    inputs = images.reshape(len(images), -1) / np.float32(255)
    model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
    optimizer = cbs.track_statistics(inner=cbs.momentum(0.1))

    def loss(params: Any, x: jax.Array, y: jax.Array) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    def step(params: Any, state: optax.OptState, x: jax.Array, y: jax.Array) -> Any:
        # Two parts on each device, so that this also works with a single one.
        result = cbs.value_and_grad(loss, axis_name="data", splits=2)(params, x, y)
        _, grads = result
        updates, state = optimizer.update(grads, state, params, noise=result.noise)
        return optax.apply_updates(params, updates), state

    whole, split = PartitionSpec(), PartitionSpec("data")
    mesh = Mesh(np.array(jax.devices()), "data")
    parallel_step = jax.jit(
        jax.shard_map(step, mesh=mesh, in_specs=(whole, whole, split, split), out_specs=whole)
    )
    params = model.init(jax.random.key(0), inputs[:1])
    state = optimizer.init(params)
    for batch in np.random.default_rng(0).integers(len(labels), size=(200, 32 * mesh.size)):
        params, state = jax.block_until_ready(
            parallel_step(params, state, inputs[batch], labels[batch])
        )

    for name, layer in cbs.get_statistics(state).layers.items():
        print(f"{name}: σ² = {layer['sigma2']:.3g}, ‖g‖ = {layer['grad_norm']:.3g}")
    found = cbs.theory.assess(state, params)
    print(
        f"bound {found.bound:.3g}, tight estimate {found.tight_estimate:.3g}",
        *found.notes,
        sep="\n",
    )
    return found


if __name__ == "__main__":
    main()
