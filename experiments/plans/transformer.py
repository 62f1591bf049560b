"""Plans a transformer's run on this machine, and then times the plan and its two neighbours.

Run `python -m experiments.plans.transformer BOOK.txt OUT`, with nothing else running. The timed
runs use a plain optax loop and seeds that the plan never saw.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import cbs_jax as cbs
from experiments.markdown import table

RESULTS = Path(__file__).parents[1] / "results/plans/transformer.json"
CONTEXT, WIDTH, TARGET, RATE, HELD_OUT = 32, 32, 2.25, 0.01, 512
GIVE_UP = 15
SIZES, SEEDS, NEIGHBOUR, EXAMPLES_A_CHECK = [8, 16, 32, 64, 128, 256], range(100, 104), 2, 512


def seconds_to_target(model: Any, data: cbs.Dataset, size: int) -> Callable[[int], float]:
    """Gives a seed's seconds of training, without those of compiling and evaluating."""
    optimizer, steps = optax.adam(RATE), max(EXAMPLES_A_CHECK // size, 1)
    assert data.test
    held_out = tuple(x[:HELD_OUT] for x in data.test)

    @jax.jit
    def loss(params: Any, batch: Any) -> Any:
        logits = model.apply(params, batch[0].astype(int))
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1].astype(int)).mean()

    def step(carry: Any, batch: Any) -> tuple[Any, None]:
        params, state = carry
        updates, state = optimizer.update(jax.grad(loss)(params, batch), state)
        return (optax.apply_updates(params, updates), state), None

    train = jax.jit(lambda carry, batches: jax.lax.scan(step, carry, batches)[0])

    def run(seed: int) -> float:
        params = model.init(jax.random.key(seed), held_out[0][:1].astype(int))
        carry, rng, seconds = (params, optimizer.init(params)), np.random.default_rng(seed), 0.0
        while loss(carry[0], held_out) > TARGET and seconds < GIVE_UP:
            rows = rng.integers(len(data.train[0]), size=(steps, size))
            batches, start = tuple(x[rows] for x in data.train), time.perf_counter()
            carry = jax.block_until_ready(train(carry, batches))
            seconds += time.perf_counter() - start
        return seconds

    run(0)  # Compiles it.
    return run


def measure(text: Path, out: Path) -> dict[str, Any]:
    data = cbs.load_text(text, context=CONTEXT)
    model = cbs.make_model("transformer", num_classes=data.num_classes, width=WIDTH)
    assert data.test
    held_out = tuple(x[:HELD_OUT] for x in data.test)
    problem = cbs.Problem.from_flax(model, data=data.train, eval_data=held_out)
    study: dict[str, Any] = {"batch_sizes": SIZES, "target": TARGET, "seeds": 2, "out": out}
    study |= {"max_steps": 10_000, "statistics": False, "stopping_rule": "validation"}
    plan = cbs.plan(cbs.scan(problem, f"optax:adam(lr={RATE})", **study))
    print(plan)
    (answer,) = plan.groups
    (setup,) = answer.setups
    sizes = [setup.batch_size // NEIGHBOUR, setup.batch_size, setup.batch_size * NEIGHBOUR]
    runs = {size: seconds_to_target(model, data, size) for size in sizes}
    rounds = [[run(seed) for run in runs.values()] for seed in SEEDS]
    return {
        "sizes": sizes,
        "recommended": answer.recommended.value,
        "planned": [3600 * (x or 0) for x in (setup.hours, *(setup.hours_interval or ()))],
        "rounds": rounds,
    }


def markdown(kept: dict[str, Any]) -> str:
    value, low, high = kept["planned"]
    planned = "", f"{value:.1f} ({low:.1f} to {high:.1f})", ""
    measured = (
        f"{statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f})"
        for own in zip(*kept["rounds"], strict=True)
    )
    names = "Half of it", "The plan", "Twice it"
    rows = zip(names, kept["sizes"], planned, measured, strict=True)
    return table(["", "Batch size", "Planned seconds", "Measured: median (range)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    kept = measure(arguments.text, arguments.out)
    RESULTS.write_text(json.dumps(kept, indent=1))
    print(markdown(kept))


if __name__ == "__main__":
    main()
