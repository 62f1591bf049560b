"""Times the default scan from start to exit, against scripts in PyTorch and in Flax."""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import cbs_jax as cbs
from experiments.commands.timing import timed
from experiments.markdown import ratios, table

OURS = "cbs-jax scan"
PEERS = {"PyTorch": "torch_scan", "Flax and optax": "flax_scan"}


def measure(rounds: int) -> dict[str, Any]:
    """By command: its seconds in each round, "cold" and "repeated", and the work that it did."""
    found: dict[str, Any] = {name: {"cold": [], "repeated": []} for name in (OURS, *PEERS)}
    images, labels = cbs.load_data("mnist5k").train
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            np.savez(data := Path(folder, "data.npz"), x=images, y=labels)
            for kind in "cold", "repeated":
                # Each gets a folder of its own, or the repeated scan would find its runs finished.
                commands = {OURS: ["cbs_jax", "scan", "--json", "--out", f"{folder}/{kind}"]}
                commands |= {n: [f"experiments.commands.{x}", str(data)] for n, x in PEERS.items()}
                for name, command in commands.items():
                    seconds, output = timed(command, cache=folder)
                    runs = output["runs"]
                    found[name][kind].append(round(seconds, 2))
                    found[name]["steps"] = sum(run["steps"] for run in runs)
                    found[name]["examples"] = sum(run["steps"] * run["batch_size"] for run in runs)
                    print(f"{name}, {kind}: {seconds:.1f} s", file=sys.stderr)
    found[OURS]["phases"] = profile()
    return found


def profile() -> dict[str, dict[str, float]]:
    """The seconds of each phase of one more scan from cold, of one repeated, and at the least."""
    phases = {}
    with tempfile.TemporaryDirectory() as folder:
        scan = ["experiments.commands.profile", "scan", "--json", "--out"]
        for kind in "cold", "repeated":
            seconds, output = timed([*scan, f"{folder}/{kind}"], cache=folder)
            phases[kind] = output["phases"] | {"The rest": seconds - sum(output["phases"].values())}
        trained = sum(run["sfo"] for run in output["runs"])
        evaluated = sum(run["examples_checked"] for run in output["runs"])
        _, floor = timed(["experiments.commands.floor", str(trained), str(evaluated)], folder)
        _, smallest = timed([*scan, f"{folder}/one", "--batch-sizes", "128"], f"{folder}/empty")
    floor |= {name: smallest["phases"][name] for name in ("Tracing", "Compiling")}
    return phases | {"floor": floor}


def markdown(found: dict[str, Any]) -> str:
    def times(name: str, kind: str) -> list[str]:
        against = "" if name == OURS else ratios(found[name][kind], found[OURS][kind])
        return [f"{statistics.median(found[name][kind]):.1f}", against]

    header = "From cold, s", "Times ours", "Repeated, s", "Times ours", "Steps", "Examples"
    rows = [
        [
            name,
            *times(name, "cold"),
            *times(name, "repeated"),
            f"{x['steps']:,}",
            f"{x['examples']:,}",
        ]
        for name, x in found.items()
    ]
    phases = found[OURS]["phases"]
    split = [
        [kind.title(), *(f"{own.get(name, 0):.1f}" for name in phases["cold"])]
        for kind, own in phases.items()
    ]
    tables = table(["The default scan", *header], rows), table(["Seconds", *phases["cold"]], split)
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a JSON file for the measurements")
    options = parser.parse_args()
    found = measure(options.rounds)
    if options.out:
        options.out.write_text(json.dumps(found) + "\n")
    print(markdown(found))


if __name__ == "__main__":
    main()
