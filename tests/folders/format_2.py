"""Four studies, and the script that recorded the folders which the release fd29ab0 made of them.

Run it from the folder `fd29ab0`, with that release installed:

    JAX_DISABLE_MOST_OPTIMIZATIONS=1 python ../format_2.py
"""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax

import cbs_jax as cbs

SECRET = "made-up-0123456789-for-a-test"


def problem(scale=1.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(512, 10)).astype(np.float32)
    y = (x.sum(1) + rng.normal(size=512)).astype(np.float32)
    return cbs.Problem(
        init=lambda key: jnp.zeros(10),
        example_loss=lambda w, batch: scale * (batch[0] @ w - batch[1]) ** 2,
        data=(x, y),
    )


def train(trial):
    needed = 20 * (1 + 400 / trial.batch_size)
    for step in range(10, trial.max_steps + 1, 10):
        yield step, needed / step


def study(name, out, sizes=(4, 16, 64), **more):
    options = {"batch_sizes": sizes, "timing": False, "statistics": False, "out": out}
    if name == "own-code":
        options |= {"target": 1.1, "max_steps": 60}
        return cbs.scan(problem(more.pop("scale", 1.0)), optax.adam(0.03), **options | more)
    if name == "search":
        return cbs.search(problem(), "sgd(lr=0.01)", fixed_examples=2048, **options | more)
    if name == "function":
        return cbs.search(train, target=1, max_steps=5000, **options | more)
    command = f"python3 train.py {{batch_size}} --api-key {SECRET}"
    return cbs.scan(command=command, target=1, **options | more)


if __name__ == "__main__":
    names = "own-code", "search", "function", "command"
    runs = {name: [run.to_dict() for run in study(name, name).runs] for name in names}
    Path("runs.json").write_text(json.dumps(runs, indent=1))
    answers = {name: cbs.fit(name).to_dict()["groups"][0] for name in names}
    kept = "use", "recommended", "recommended_interval", "b_star", "b_star_interval"
    answers = {name: {key: group[key] for key in kept} for name, group in answers.items()}
    Path("answers.json").write_text(json.dumps(answers, indent=1))
