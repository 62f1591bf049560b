"""Checks the results on an accelerator, then benchmarks it, within eight minutes and offline.

python -m experiments.gpu_check [--out FILE.json]
"""

import argparse
import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import cbs_jax as cbs
from cbs_jax.models.resnet import ResNet
from experiments.benchmark.rounds import share_one_accelerator

SECONDS = 470
# The largest relative error in a loss that each precision may make.
TOLERANCES = {"float32": 1e-4, "tensorfloat32": 1e-2, "bfloat16": 5e-2}
# Whatever ends in time is reported, so the quickest comes first.
BATCH_SIZES = {"mlp": "4,32,256,2048", "resnet20-paper": "4,32,256,2048"}


def against_closed_form(precision: str) -> float:
    """Gradient descent on least squares, whose every iterate NumPy can write down."""
    rng, steps = np.random.default_rng(0), 20
    x, y = rng.normal(size=(64, 16)), rng.normal(size=(64, 16))
    problem = cbs.Problem(
        init=lambda key: jnp.zeros((16, 16)),
        example_loss=lambda w, batch: ((batch[0] @ w - batch[1]) ** 2).sum(1) / 2,
        data=(x, y),
    )
    (run,) = cbs.scan(
        problem, "sgd(lr=0.1)", batch_sizes=[64], target=0, max_steps=steps, precision=precision
    ).runs
    shrink = np.linalg.matrix_power(np.eye(16) - 0.1 * x.T @ x / 64, steps)
    weights = (np.eye(16) - shrink) @ np.linalg.lstsq(x, y)[0]
    return float(abs((run.final_loss or 0) / (((x @ weights - y) ** 2).sum(1).mean() / 2) - 1))


def lanes_against_lone_runs() -> float:
    """Vmapped, padded lanes of a ResNet against the same runs one at a time."""
    images, labels = cbs.load_data("mnist5k").train
    model = ResNet(widths=(16,), blocks=1)
    problem = cbs.Problem.from_flax(model, data=(images[:256, ::2, ::2], labels[:256]))

    def losses(lanes: int) -> np.ndarray:
        result = cbs.scan(
            problem,
            "sgd,momentum",
            batch_sizes=[8, 24],
            target=0,
            max_steps=4,
            lanes=lanes,
            precision="float32",
            timing=False,
        )
        return np.array([run.final_loss for run in result.runs])

    return float(np.abs(losses(4) / losses(1) - 1).max())


def benchmark(model: str, out: str | None, seconds: float) -> bool:
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    has_torch = subprocess.run(probe, capture_output=True).returncode == 0
    peers = "eager,tuned,flax" if has_torch else "flax"
    command = [sys.executable, "-m", "experiments.benchmark", "--models", model, "--peers", peers]
    command += ["--optimizers", "sgd,momentum,adam", "--batch-sizes", BATCH_SIZES[model]]
    # Its own process group, so that the deadline can end the contenders too.
    with subprocess.Popen(command + (["--out", out] if out else []), process_group=0) as process:
        try:
            return process.wait(max(seconds, 0)) == 0
        except subprocess.TimeoutExpired:
            print(f"{model} did not end in time; run it alone: {' '.join(command)}")
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", help="a JSON file for the benchmark's measurements")
    parser.add_argument("--allow-cpu", action="store_true", help="to try this script itself")
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    share_one_accelerator()
    if jax.default_backend() == "cpu" and not options.allow_cpu:
        parser.error('JAX sees no accelerator; install ".[cuda]"')
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")

    checks = [
        (f"{name}, closed form", against_closed_form(name), x) for name, x in TOLERANCES.items()
    ]
    checks.append(("lanes, lone runs", lanes_against_lone_runs(), 1e-3))
    for name, error, tolerance in checks:
        verdict = "passed" if error <= tolerance else "FAILED"
        print(f"{name}: relative error {error:.1e}, {verdict}", flush=True)
    timed = [benchmark(model, options.out, deadline - time.monotonic()) for model in BATCH_SIZES]
    return int(not all([*timed, *(error <= tolerance for _, error, tolerance in checks)]))


if __name__ == "__main__":
    sys.exit(main())
