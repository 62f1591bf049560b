"""Plans a transformer's run on this machine, and then times the plan and its two neighbours.

Run `python -m experiments.plans.transformer BOOK.txt OUT`, with nothing else running. The timed
runs use a plain optax loop and seeds that the plan never saw.
"""

import argparse
import functools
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
GIVE_UP, TIMED_SIZES, SECONDS_TIMED = 15, (8, 16, 32, 64), 1.5
SIZES, SEEDS, NEIGHBOUR, EXAMPLES_A_CHECK = [8, 16, 32, 64, 128, 256], range(100, 104), 2, 512


def loop(model: Any, data: cbs.Dataset, size: int) -> Callable[..., tuple[float, int]]:
    """Gives a seed's seconds and steps of training, without those of compiling and evaluating."""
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

    def run(seed: int, most_seconds: float = GIVE_UP) -> tuple[float, int]:
        params = model.init(jax.random.key(seed), held_out[0][:1].astype(int))
        carry, rng, seconds = (params, optimizer.init(params)), np.random.default_rng(seed), 0.0
        done = 0
        while seconds < most_seconds and loss(carry[0], held_out) > TARGET:
            rows = rng.integers(len(data.train[0]), size=(steps, size))
            batches, start = tuple(x[rows] for x in data.train), time.perf_counter()
            carry = jax.block_until_ready(train(carry, batches))
            seconds += time.perf_counter() - start
            done += steps
        return seconds, done

    run(0, most_seconds=1e-9)  # Compiles it.
    return run


def measure(text: Path, out: Path) -> dict[str, Any]:
    data = cbs.load_text(text, context=CONTEXT)
    model = cbs.make_model("transformer", num_classes=data.num_classes, width=WIDTH)
    assert data.test
    held_out = tuple(x[:HELD_OUT] for x in data.test)
    problem = cbs.Problem.from_flax(model, data=data.train, eval_data=held_out)
    study: dict[str, Any] = {"batch_sizes": SIZES, "target": TARGET, "seeds": 2, "out": out}
    study |= {"max_steps": 10_000, "statistics": False, "stopping_rule": "validation"}
    scan = cbs.scan(problem, f"optax:adam(lr={RATE})", **study)
    loop_of = functools.cache(functools.partial(loop, model, data))
    timed = {size: loop_of(size)(0, SECONDS_TIMED) for size in TIMED_SIZES}
    timings = [
        {"devices": 1, "microbatch_size": size, "seconds_per_step": seconds / steps}
        for size, (seconds, steps) in timed.items()
    ]
    plans = {}
    for name, step_times in {"the loop's": timings, "the scan's": None}.items():
        (setup,) = cbs.plan(scan, step_times=step_times).groups[0].setups
        seconds = [3600 * (x or 0) for x in (setup.hours, *(setup.hours_interval or ()))]
        plans[name] = setup.batch_size, seconds
    planned, other = (size for size, _ in plans.values())
    sizes = sorted({planned // NEIGHBOUR, planned, planned * NEIGHBOUR, other})
    rounds = [[loop_of(size)(seed)[0] for size in sizes] for seed in SEEDS]
    return {"sizes": sizes, "plans": plans, "rounds": rounds}


def markdown(kept: dict[str, Any]) -> str:
    def row(size: int, *seconds: float) -> list[object]:
        plans = (
            f"{value:.1f} ({low:.1f} to {high:.1f}), by {name} timings"
            for name, (planned, (value, low, high)) in kept["plans"].items()
            if planned == size
        )
        measured = f"{statistics.median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        return [size, "; ".join(plans), measured]

    rows = map(row, kept["sizes"], *kept["rounds"])
    return table(["Batch size", "Planned seconds", "Measured: median (range)"], rows)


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
