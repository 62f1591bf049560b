"""Times one Adam step of a plain Flax loop on one device, by micro-batch and accumulation.

python -m experiments.step_times --out FILE.csv
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
import pandas as pd

import cbs_jax as cbs

ROUNDS = 3
WINDOW_SECONDS = 0.1
ACCUMULATIONS = 1, 4
OPTIMIZER = optax.adam(1e-3)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    options: dict[str, Any]
    example_shape: tuple[int, ...]
    microbatch_sizes: tuple[int, ...]


WORKLOADS = {
    "resnet20": Workload("resnet20", {}, (32, 32, 3), (4, 16, 64, 256, 1024, 4096)),
    "transformer-128x2": Workload(
        "transformer", {"width": 128, "depth": 2}, (256,), (1, 4, 16, 64, 256, 1024)
    ),
    "transformer-768x6": Workload(
        "transformer", {"width": 768, "depth": 6}, (256,), (1, 4, 16, 64, 256)
    ),
}


def train_step(model: Any, variables: Any, moments: Any, inputs: Any, labels: Any) -> Any:
    """The leading axis of `inputs` and `labels` counts micro-batches."""

    def loss(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        logits, _ = model.apply(variables | {"params": params}, x, True, mutable=["batch_stats"])
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, y))

    def add_gradient(total: Any, microbatch: Any) -> Any:
        return optax.tree.add(total, jax.grad(loss)(params, *microbatch)), None

    params = variables["params"]
    total, _ = jax.lax.scan(add_gradient, optax.tree.zeros_like(params), (inputs, labels))
    updates, moments = OPTIMIZER.update(optax.tree.scale(1 / len(inputs), total), moments)
    return variables | {"params": optax.apply_updates(params, updates)}, moments


def make_timer(workload: Workload, size: int, accumulation: int) -> Callable[[int], float]:
    """Compiles the step, and returns a function from a number of steps to their mean seconds."""
    model = cbs.make_model(workload.name, **workload.options)
    key = jax.random.key(0)
    shape = accumulation, size, *workload.example_shape
    inputs = jax.random.randint(key, shape, 0, 256).astype(jnp.uint8)
    label_shape = shape if workload.name == "transformer" else shape[:2]
    labels = jax.random.randint(key, label_shape, 0, model.num_classes)
    variables = dict(jax.jit(model.init)(key, inputs[0, :1]))
    state = variables, OPTIMIZER.init(variables["params"])
    jitted = jax.jit(functools.partial(train_step, model), donate_argnums=(0, 1))
    step = jitted.lower(*state, inputs, labels).compile()

    def seconds_per_step(steps: int) -> float:
        nonlocal state
        started = time.perf_counter()
        for _ in range(steps):
            state = step(*state, inputs, labels)
        jax.block_until_ready(state)
        return (time.perf_counter() - started) / steps

    return seconds_per_step


def measure(name: str, largest: int) -> list[dict[str, Any]]:
    workload = WORKLOADS[name]
    sizes = [size for size in workload.microbatch_sizes if size <= largest]
    setups = [(size, accumulation) for size in sizes for accumulation in ACCUMULATIONS]
    with ThreadPoolExecutor() as pool:
        timers = list(pool.map(lambda setup: make_timer(workload, *setup), setups))

    for timer in timers:
        timer(1)
    windows = [max(3, round(WINDOW_SECONDS / timer(2))) for timer in timers]
    rounds = [
        [timer(steps) for timer, steps in zip(timers, windows, strict=True)] for _ in range(ROUNDS)
    ]
    return [
        {
            "workload": name,
            "device": jax.devices()[0].device_kind,
            "devices": 1,
            "microbatch_size": size,
            "accumulation": accumulation,
            "seconds_per_step": statistics.median(seconds),
            "fastest": min(seconds),
            "slowest": max(seconds),
        }
        for (size, accumulation), *seconds in zip(setups, *rounds, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--largest", type=int, default=4096, help="the largest micro-batch")
    parser.add_argument("--out", type=Path, help="a CSV file for the measurements")
    options = parser.parse_args()
    rows: list[dict[str, Any]] = []
    for name in options.workloads.split(","):
        rows += measure(name, options.largest)
        if options.out:
            pd.DataFrame(rows).to_csv(options.out, index=False, float_format="%.4g")
    print(pd.DataFrame(rows).to_string(index=False))


if __name__ == "__main__":
    main()
