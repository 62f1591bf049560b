"""Times studies of the built-in transformer from start to exit, against eager PyTorch."""

import argparse
import json
import pydoc_data.topics
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from experiments.commands.timing import timed
from experiments.markdown import ratios, table

STUDIES = {
    "A scan": ["scan"],
    "A tuned search": ["search", "--optimizer", "adam", "--lr-scaling", "tuned"],
}
# The two start from other random weights, and take the examples in other orders.
LOSS_TOLERANCE = 0.03


def measure(study: list[str], data: str, tokens: float, rounds: int) -> dict[str, Any]:
    """For us and for PyTorch: the seconds of each round from cold, and the runs' final losses."""
    found: dict[str, Any] = {name: {"seconds": []} for name in ("ours", "pytorch")}
    flags = ["--model", "transformer", "--data", data, "--fixed-tokens", str(tokens), "--json"]

    def record(name: str, command: list[str], cache: str) -> list[dict[str, Any]]:
        seconds, output = timed(command, cache)
        found[name]["seconds"].append(round(seconds, 1))
        found[name]["losses"] = [round(run["final_loss"], 4) for run in output["runs"]]
        print(f"{study[0]}, {name}: {seconds:.1f} s", file=sys.stderr)
        return list(output["runs"])

    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as folder:
            runs = record("ours", ["cbs_jax", *study, *flags, "--out", f"{folder}/out"], folder)
            work = json.dumps([[x["batch_size"], x["steps"], x["learning_rate"]] for x in runs])
            record("pytorch", ["experiments.commands.torch_transformer", data, work], folder)
        # A rate that is too high makes a run chaotic, so single runs may differ by more.
        if statistics.median(_gaps(found)) > LOSS_TOLERANCE:
            raise RuntimeError(f"the two do not train alike: {found}")
    return found


def _gaps(found: dict[str, Any]) -> list[float]:
    pairs = zip(found["ours"]["losses"], found["pytorch"]["losses"], strict=True)
    return [abs(theirs / ours - 1) for ours, theirs in pairs]


def markdown(studies: dict[str, Any]) -> str:
    rows = [
        [
            name,
            len(x["ours"]["losses"]),
            *(f"{statistics.median(own['seconds']):.0f}" for own in x.values()),
            ratios(x["pytorch"]["seconds"], x["ours"]["seconds"]),
            f"{max(_gaps(x)):.1%}",
        ]
        for name, x in studies.items()
    ]
    header = "Runs", "From cold, s", "PyTorch, s", "Speed against PyTorch", "Largest loss gap"
    return table(["A transformer", *header], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=pydoc_data.topics.__file__, help="a file of text")
    parser.add_argument("--tokens", type=float, default=1e6)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="a JSON file for the measurements")
    options = parser.parse_args()
    work = str(Path(options.data).absolute()), options.tokens, options.rounds
    found = {name: measure(study, *work) for name, study in STUDIES.items()}
    if options.out:
        options.out.write_text(json.dumps(found) + "\n")
    print(markdown(found))


if __name__ == "__main__":
    main()
