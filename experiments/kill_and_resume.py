"""Kills a chaotic scan at random moments, and compares each resumed result with an unbroken one.

python experiments/kill_and_resume.py [--kills 20] [--seed 0]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cbs_jax as cbs

FLAGS = (
    "--optimizer adam(lr=0.5) --batch-sizes 4 --seeds 3 --target 0 --max-steps 20000 --no-timing"
)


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
    options = [*FLAGS.split(), "--checkpoint-seconds", "0.2", "--out", str(folder), "--quiet"]
    return subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL)


def wait_for(folder: Path, pattern: str, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None and not any(folder.glob(pattern)):
        time.sleep(0.002)


def records(folder: Path) -> dict[str, Any]:
    """Each run's whole record: its steps, curve and statistics. No timing is among them."""
    return {file.name: json.loads(file.read_text()) for file in folder.glob("runs/*.json")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, drafts = random.Random(arguments.seed), "checkpoints/*/*tmp*"
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = Path(scratch, "unbroken")
        process = launch(unbroken)
        wait_for(unbroken, "settings.json", process)
        started = time.monotonic()
        wait_for(unbroken, "scaling.png", process)
        duration = time.monotonic() - started
        if process.wait() or len(records(unbroken)) != 3:
            sys.exit("the unbroken scan failed")

        kills = during_a_save = unfinished = equal = 0
        while kills < arguments.kills:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            process = launch(folder)
            wait_for(folder, "settings.json", process)
            time.sleep(rng.uniform(0, 0.8 * duration))
            if kills % 2:
                wait_for(folder, drafts, process)
            process.kill()
            if process.wait() == 0:  # It had ended by itself.
                continue
            kills += 1
            during_a_save += any(folder.glob(drafts))
            unfinished += not cbs.load(folder).finished
            equal += launch(folder).wait() == 0 and records(folder) == records(unbroken)
    print(f"{kills} kills, {unfinished} with runs to go, {during_a_save} during a save")
    print(f"{equal} resumed results equal the unbroken one")
    sys.exit(equal != kills)


if __name__ == "__main__":
    main()
