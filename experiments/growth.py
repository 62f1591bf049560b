"""How a scan's time and memory grow with its steps and its runs, and what saving costs.

python -m experiments.growth
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import cbs_jax as cbs
from cbs_jax.store.checkpoints import Checkpoints

CASES = (2, 10_000), (2, 100_000), (20, 10_000)


def measure(runs: int, steps: int) -> str:
    saving, save = [], Checkpoints.save

    def timed_save(*arguments: Any, **options: Any) -> None:
        started = time.perf_counter()
        save(*arguments, **options)
        saving.append(time.perf_counter() - started)

    Checkpoints.save = timed_save  # type: ignore[method-assign]
    problem = cbs.Problem.from_flax(cbs.make_model("mlp"), data=cbs.load_data().train)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"seeds": runs, "max_steps": steps, "out": folder}
        result = cbs.scan(problem, "adam", batch_sizes=[16], target=-1, **options)
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    program = result.settings["plan"]["memory"] / 2**20
    cells = f"{seconds:.0f} | {program:.2f} | {peak / 1024:.0f} | {sum(saving) / seconds:.1%}"
    return f"| {runs} | {steps:,} | {cells} |"


def main() -> None:
    print("| Runs | Steps a run | Seconds | Program, MiB | Process peak, MiB | Saving |")
    print("|---" * 6 + "|")
    for case in CASES:
        # A new process for each, so that each has its own peak.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(measure, *case).result(), flush=True)


if __name__ == "__main__":
    main()
