"""Peer (c): Flax and optax, with one jitted call a step."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cbs_jax as cbs
from experiments.benchmark.contest import B1, RATE, Batches, Workload

OPTIMIZERS = {
    "sgd": optax.sgd(RATE),
    "momentum": optax.sgd(RATE * (1 - B1), momentum=B1),
    "adam": optax.adam(RATE),
}


def jax_peak() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")


class Flax:
    """The data stays on the device, the state is donated, and no loss is read between steps."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.batches = workload, Batches(len(workload.order))
        self.model = cbs.make_model(workload.model)
        self.data = jnp.asarray(workload.images), jnp.asarray(workload.labels)
        self.states = {name: self.start(name) for name in workload.optimizers}
        step = jax.jit(self.step, static_argnums=0, donate_argnums=1)
        self.steps = {
            (name, size): step.lower(name, state, self.data, workload.order[:size]).compile()
            for name, state in self.states.items()
            for size in workload.batch_sizes
        }

    def start(self, optimizer: str) -> Any:
        shapes = jax.eval_shape(self.model.init, jax.random.key(0), self.data[0][:2])
        averages = jax.tree.map(jnp.ones_like, shapes.get("batch_stats", {}))
        params = jax.tree.map(jnp.array, self.workload.weights)
        return params, averages, OPTIMIZERS[optimizer].init(params), jnp.zeros(())

    def step(self, optimizer: str, state: Any, data: Any, indices: jax.Array) -> Any:
        params, averages, moments, total = state
        apply = functools.partial(self.model.apply, mutable=["batch_stats"])

        def loss(params: Any) -> Any:
            logits, new = apply({"params": params, "batch_stats": averages}, data[0][indices], True)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data[1][indices])
            return losses.mean(), new["batch_stats"]

        (value, averages), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = OPTIMIZERS[optimizer].update(grads, moments)
        return optax.apply_updates(params, updates), averages, moments, total + value

    def first_losses(self, batch_size: int, steps: int) -> list[float]:
        name, totals = self.workload.optimizers[-1], [0.0]
        state = self.start(name)
        for indices in self.workload.order[: steps * batch_size].reshape(steps, batch_size):
            state = self.steps[name, batch_size](state, self.data, indices)
            totals.append(float(state[-1]))
        return [after - before for before, after in itertools.pairwise(totals)]

    def train(self, batch_sizes: Sequence[int], examples: int) -> None:
        for name, size in itertools.product(self.states, batch_sizes):
            step, state = self.steps[name, size], self.states[name]
            for _ in range(examples // size):
                state = step(state, self.data, self.workload.order[self.batches.next(size)])
            self.states[name] = jax.block_until_ready(state)

    def device_peak(self) -> int | None:
        return jax_peak()
