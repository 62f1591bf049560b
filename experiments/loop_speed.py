"""A step inside the compiled scan against a hand-written loop around one jitted step.

It also gives what statistics add: their sums at each step, and a long run's share of noise samples.

python -m experiments.loop_speed [--models NAME,…] [--batch-sizes N,…]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbs_jax as cbs
from cbs_jax.engine.timetable import STEPS_PER_GRADIENT
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.memory import MemoryPlanner, device_memory
from cbs_jax.trainers.compiled.plan import Group

ROUNDS, ROUND_SECONDS, EXAMPLES = 5, 1.0, 4096
Steps = Callable[[int], None]


class PlainConvNet(nn.Module):
    """A user's model, built from Flax's own layers."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = x / 255
        for features in 16, 32, 64:
            x = nn.BatchNorm(use_running_average=not train)(nn.Conv(features, (3, 3))(x))
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(10)(x.mean((1, 2)))


def by_hand(model: nn.Module, data: tuple[np.ndarray, np.ndarray], batch_size: int) -> Steps:
    optimizer, (images, labels) = optax.adam(1e-3), data
    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images[:2], True)
    state = variables["params"], variables["batch_stats"], optimizer.init(variables["params"])

    def train(state: Any, x: jax.Array, y: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            variables = {"params": params, "batch_stats": state[1]}
            logits, new = model.apply(variables, x, True, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

        grads, new = jax.grad(loss, has_aux=True)(state[0])
        updates, opt_state = optimizer.update(grads, state[2])
        return optax.apply_updates(state[0], updates), new["batch_stats"], opt_state

    step, rng = jax.jit(train, donate_argnums=0), np.random.default_rng(0)

    def steps(count: int) -> None:
        nonlocal state
        for batch in rng.integers(len(labels), size=(count, batch_size)):
            state = step(state, images[batch], labels[batch])
        jax.block_until_ready(state)

    return steps


def compiled(model: nn.Module, data: Any, sizes: list[int], **options: Any) -> dict[int, Steps]:
    """For each size, the program that a scan under `auto` runs on a CPU, never evaluating."""
    problem = cbs.Problem.from_flax(model, data=data)
    options |= {"optimizers": "adam(lr=1e-3)", "batch_sizes": sizes, "target": 0.0}
    design = make_design(problem, make_options(problem.num_examples, **options))
    planner = MemoryPlanner(design, device_memory())

    def stepper(group: Group) -> Steps:
        program = planner.program(group.shape)
        rows = [
            program.put(
                [program.start(design.start(design.runs[index])) for index in group.runs], 0
            )
        ]

        def steps(count: int) -> None:
            nonlocal rows
            rows = program.advance(
                planner.data(program), rows, [(group.width, count)], steps_only=True
            )

        return steps

    return {group.width.size: stepper(group) for group in planner.plan().groups}


def touching(model: nn.Module, images: np.ndarray) -> Steps:
    """The least that statistics do: read one array the size of the weights, and rewrite three."""
    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), images[:2], True))["params"]
    start, *arrays = (jnp.ones(sum(x.size for x in jax.tree.leaves(shapes))) for _ in range(4))
    touch = jax.jit(lambda start, x: [x[0] + start, x[1] + 1, x[2] + 1], donate_argnums=1)

    def steps(count: int) -> None:
        nonlocal arrays
        for _ in range(count):
            arrays = touch(start, arrays)
        jax.block_until_ready(arrays)

    return steps


def time_alternately(*contenders: Steps) -> list[list[float]]:
    """Seconds a step for each contender, in rounds that alternate. The last may be far quicker."""

    def seconds(steps: Steps, count: int) -> float:
        started = time.perf_counter()
        steps(count)
        return (time.perf_counter() - started) / count

    for steps in contenders:
        steps(1)
    count = max(2, round(ROUND_SECONDS / min(seconds(x, 1) for x in contenders[:-1])))
    rounds = [[seconds(steps, count) for steps in contenders] for _ in range(ROUNDS)]
    return [list(times) for times in zip(*rounds, strict=True)]


def spread(numerators: list[float], denominators: list[float]) -> str:
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"


def workload(name: str) -> tuple[nn.Module, tuple[np.ndarray, np.ndarray]]:
    """A model, and random images of its data set's shape: speed does not depend on the pixels."""
    rng = np.random.default_rng(0)
    shape = (28, 28, 1) if name == "resnet18" else (32, 32, 3)
    data = (
        rng.integers(256, size=(EXAMPLES, *shape), dtype=np.uint8),
        rng.integers(10, size=EXAMPLES),
    )
    return PlainConvNet() if name == "plain-conv" else cbs.make_model(name), data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="plain-conv,resnet20-paper,resnet20,resnet18")
    parser.add_argument("--batch-sizes", default="32,128")
    arguments = parser.parse_args()
    print("| Model | b | By hand, ms | Scan ÷ by hand | With statistics ÷ without | Its floor |")
    print("|---" * 6 + "|")
    for name in arguments.models.split(","):
        model, data = workload(name)
        sizes = list(map(int, arguments.batch_sizes.split(",")))
        off, on = (compiled(model, data, sizes, statistics=wanted) for wanted in (False, True))
        for size in sizes:
            contenders = by_hand(model, data, size), off[size], on[size], touching(model, data[0])
            hand, bare, full, touch = time_alternately(*contenders)
            sampled = 1 + 1 / STEPS_PER_GRADIENT
            full = [sampled * seconds for seconds in full]
            least = [sampled * (a + b) for a, b in zip(bare, touch, strict=True)]
            ratios = " | ".join([spread(bare, hand), spread(full, bare), spread(least, bare)])
            print(
                f"| `{name}` | {size} | {statistics.median(hand) * 1e3:.0f} | {ratios} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
