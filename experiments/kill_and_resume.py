"""Kills a chaotic scan at random moments, and compares each resumed result with an unbroken one.

python -m experiments.kill_and_resume [--kills 20] [--seed 0]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cbs_jax as cbs

SEEDS, STEPS = 3, 20_000
FLAGS = f"--optimizer adam(lr=0.5) --batch-sizes 4 --seeds {SEEDS} --target 0 --max-steps {STEPS}"


def problem() -> cbs.Problem:
    """A loss so rough that a change of one bit in the weights grows to the first digit."""

    def loss(
        w: jax.Array, state: Any, x: jax.Array, key: jax.Array, train: bool
    ) -> tuple[Any, Any]:
        jitter = 0.1 * jax.random.normal(key) * train
        value = jnp.mean(2 + jnp.sin(3 * x @ w + state + jitter)) + 0.01 * w @ w
        return value, 0.9 * state + 0.1 * value

    data = np.random.default_rng(0).normal(size=(200, 5))
    return cbs.Problem.with_state(
        init=lambda key: (jax.random.normal(key, (5,)), 0.0), loss=loss, data=data
    )


def launch(folder: Path) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "cbs_jax", "scan", "--problem", f"{__file__}:problem"]
    options = [
        *FLAGS.split(),
        "--checkpoint-seconds",
        "0.1",
        "--out",
        str(folder),
        "-q",
        "--no-timing",
    ]
    return subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL)


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.005)


def records(folder: Path) -> dict[str, Any]:
    """Each run's whole record: its steps, curve and statistics. No timing is among them."""
    return {file.name: json.loads(file.read_text()) for file in folder.glob("runs/*.json")}


def kill_once(folder: Path, share: float, delay: float | None) -> tuple[bool, bool]:
    """Kills a scan `delay` seconds after it has saved this share of its steps, or else in a save.

    Returns whether it had runs to go, and whether it left a checkpoint half written.
    """

    def saving() -> bool:
        return any(folder.glob("checkpoints/*/*tmp*"))

    def far_enough() -> bool:
        steps = sum(record["steps"] for record in records(folder).values())
        return (folder / "settings.json").exists() and steps >= share * SEEDS * STEPS

    process = launch(folder)
    wait_until(far_enough, process)
    if delay is None:
        wait_until(saving, process)
    else:
        time.sleep(delay)
    process.kill()
    process.wait()
    return not cbs.load(folder).finished, saving()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Path(scratch, "unbroken")
        if launch(unbroken).wait() or len(records(unbroken)) != SEEDS:
            sys.exit("the unbroken scan failed")

        def trial(number: int) -> tuple[bool, bool, bool]:
            rng, folder = random.Random(f"{arguments.seed} {number}"), Path(scratch, str(number))
            delay = None if number % 2 else rng.uniform(0, 0.1)
            killed = kill_once(folder, rng.uniform(-0.05, 0.8), delay)
            return *killed, launch(folder).wait() == 0 and records(folder) == records(unbroken)

        with ThreadPoolExecutor(2) as pool:
            outcomes = list(pool.map(trial, range(arguments.kills)))
    unfinished, during_a_save, equal = map(sum, zip(*outcomes, strict=True))
    print(f"{len(outcomes)} kills, {unfinished} with runs to go, {during_a_save} during a save")
    print(f"{equal} resumed results equal the unbroken one")
    sys.exit(equal != len(outcomes))


if __name__ == "__main__":
    main()
