"""Times `cbs-jax fit`, from start to exit, on a million rows in each layout."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from experiments.markdown import table

ROWS, SIZES, REPEATS = 1_000_000, 16 * 2 ** np.arange(6), 3


def sources(folder: Path) -> Iterator[tuple[str, Path]]:
    rng, file = np.random.default_rng(0), folder / "log"
    size, step = SIZES[np.arange(ROWS) % len(SIZES)], 1 + np.arange(ROWS) // len(SIZES)
    needed = 1e4 * (1 + 128 / size) * rng.lognormal(0, 0.01, ROWS)
    long = pd.DataFrame({"batch_size": size, "step": step, "loss": (needed / step).round(6)})
    long.assign(run="adam").to_csv(file, index=False)
    yield "Long curves, CSV", file
    long.to_json(file, orient="records", lines=True)
    yield "Long curves, JSON Lines", file
    steps = np.arange(1, ROWS + 1)
    wide = {f"bs{b} - loss": (1e4 * (1 + 128 / b) / steps).round(6) for b in SIZES}
    pd.DataFrame({"Step": steps} | wide).to_csv(file, index=False)
    yield "Six wide curves, CSV", file
    pd.DataFrame({"batch_size": size, "steps_to_target": needed.round()}).to_csv(file, index=False)
    yield "Finished runs, one a row, CSV", file
    for b, run in long.groupby("batch_size"):
        (folder / f"bs{b}").mkdir()
        with (folder / f"bs{b}/events.out.tfevents.0").open("wb") as stream:
            for at, loss in zip(run["step"], run["loss"], strict=True):
                event = Event(step=at, summary={"value": [{"tag": "loss", "simple_value": loss}]})
                RecordWriter(stream).write(event.SerializeToString())
    yield "TensorBoard events", folder


def seconds(source: Path) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "cbs_jax", "fit", str(source), "--target", "1"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            [name, f"{np.median([seconds(source) for _ in range(REPEATS)]):.1f}"]
            for name, source in sources(Path(folder))
        ]
    print(table(["A million rows of", "Seconds"], rows))


if __name__ == "__main__":
    main()
