"""Statistics in an NNX loop. Splitting each batch reveals σ²."""

from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import cbs_jax as cbs


def main() -> cbs.theory.Assessment:
    images, labels = cbs.load_data("mnist5k").train
    inputs = images.reshape(len(images), -1) / np.float32(255)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(784, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 10, rngs=rngs))
    optimizer = nnx.Optimizer(model, cbs.track_statistics(inner=cbs.adam(1e-3)), wrt=nnx.Param)

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer[Any], x: jax.Array, y: jax.Array) -> None:
        graph, params = nnx.split(model)

        def loss(params: Any, x: jax.Array, y: jax.Array) -> Any:
            apply: Any = nnx.merge(graph, params, copy=True)
            return optax.softmax_cross_entropy_with_integer_labels(apply(x), y).mean()

        result = cbs.value_and_grad(loss, splits=4)(params, x, y)
        _, grads = result
        optimizer.update(model, grads, noise=result.noise)

    for batch in np.random.default_rng(0).integers(len(labels), size=(200, 64)):
        step(model, optimizer, inputs[batch], labels[batch])

    print("noise scale:", cbs.get_statistics(optimizer.opt_state).noise_scale)
    found = cbs.theory.assess(optimizer.opt_state, nnx.state(model, nnx.Param))
    print(
        f"bound {found.bound:.3g}, tight estimate {found.tight_estimate:.3g}",
        *found.notes,
        sep="\n",
    )
    return found


if __name__ == "__main__":
    main()
