"""Uses an installed cbs_jax as a newcomer would: the default scan, a resume and an NNX model."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from flax import nnx

import cbs_jax as cbs


def command(line: str) -> str:
    program = Path(sys.executable).with_name("cbs-jax")
    return subprocess.run(
        [program, *line.split()], check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def check_default_scan() -> None:
    assert command("scan --out default").count("Use batch size") == 3
    command("report default")


def check_resume() -> None:
    scan = "scan --optimizer adam --lr 0.01 --batch-sizes 64 --json --no-timing"
    (cut,) = json.loads(command(f"{scan} --out resumed --max-steps 50"))["runs"]
    (resumed,) = json.loads(command(f"{scan} --out resumed"))["runs"]
    (unbroken,) = json.loads(command(f"{scan} --out unbroken"))["runs"]
    assert (cut["status"], resumed["status"]) == ("exhausted", "reached")
    assert resumed["final_loss"] == unbroken["final_loss"]
    # The whole pass at step 50 shows that the run went on from its checkpoint.
    assert resumed["examples_checked"] > unbroken["examples_checked"]


def check_nnx() -> None:
    def model(rngs: nnx.Rngs) -> nnx.Module:
        return nnx.Sequential(
            nnx.Linear(784, 32, rngs=rngs),
            nnx.BatchNorm(32, rngs=rngs),
            nnx.relu,
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(32, 10, rngs=rngs),
        )

    images, labels = cbs.load_data("mnist5k").train
    problem = cbs.Problem.from_flax(model, data=(images.reshape(5000, -1) / 255, labels))
    (run,) = cbs.scan(problem, cbs.adam(0.01), batch_sizes=[64], target=0.3).runs
    assert run.status == "reached"


if __name__ == "__main__":
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "optax"))
    print(f"Python {platform.python_version()}", *versions, sep=", ", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = folder
        check_default_scan()
        check_resume()
        check_nnx()
