"""Where a step's time goes, by kind of XLA operation.

Pin it to one core, or work on other threads goes uncounted:

taskset -c 0 python -m experiments.profile_step resnet20 128
"""

import argparse
import collections
import re
import tempfile
from pathlib import Path

import jax

from experiments.benchmark.ours import Ours
from experiments.benchmark.workloads import MODELS, make_workload
from experiments.markdown import table

STEPS = 8
# An operation is of the first kind whose pattern its name holds.
KINDS = {
    "Convolutions": "^conv_",
    "Products and library sums": "^dot|^ynn",
    "Copies, spreading included": "concatenate|pad|slice|copy|transpose",
    "Other reductions": "reduce",
    "Elementwise": "",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("batch_size", type=int)
    options = parser.parse_args()
    sizes = [options.batch_size]
    ours = Ours(make_workload(options.model, None, sizes, ["adam"]))
    nanoseconds: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            ours.train(sizes, STEPS * options.batch_size)
        (trace,) = Path(folder).glob("**/*.pb")
        planes = jax.profiler.ProfileData.from_file(str(trace)).planes
        for event in (event for plane in planes for line in plane.lines for event in line.events):
            if "hlo_op" in dict(event.stats) and not re.match("while|cond|call|end:", event.name):
                kind = next(kind for kind, name in KINDS.items() if re.search(name, event.name))
                nanoseconds[kind] += int(event.duration_ns)
    shares = [f"{nanoseconds[kind] / nanoseconds.total():.0%}" for kind in KINDS]
    print(table(["Model", "b", *KINDS], [[f"`{options.model}`", *sizes, *shares]]))


if __name__ == "__main__":
    main()
