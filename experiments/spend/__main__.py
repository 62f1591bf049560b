"""Prints the tables of `README.md`. With --data, it first measures whatever is not kept."""

import argparse
import json
from pathlib import Path
from typing import Any

from experiments.spend import ladders, searches
from experiments.spend.training import Runs
from experiments.spend.workloads import WORKLOADS, Workload

RESULTS = Path(__file__).parents[1] / "results/spend"
HELD_OUT = [workload for workload in WORKLOADS if workload.held_out]
DEVELOPMENT = [workload for workload in WORKLOADS if not workload.held_out]


def kept(workload: Workload) -> dict[str, Any]:
    file = RESULTS / f"{workload.name}.json"
    return dict(json.loads(file.read_text())) if file.exists() else {}


def complete(workload: Workload, data: Path) -> None:
    def keep(**new: Any) -> None:
        text = json.dumps(kept(workload) | new, separators=(",", ":"))
        (RESULTS / f"{workload.name}.json").write_text(text + "\n")

    if "ladders" not in kept(workload):
        keep(ladders=ladders.measure(Runs(workload, RESULTS, data)))
    if workload.held_out and "searches" not in kept(workload):
        keep(searches=searches.measure(Runs(searches.smaller(workload), RESULTS, data)))


def markdown() -> str:
    found = {workload.name: kept(workload)["ladders"] for workload in WORKLOADS}
    tables = (
        ladders.summary(found, HELD_OUT),
        ladders.summary(found, DEVELOPMENT),
        ladders.each_trial(found, WORKLOADS),
        searches.summary({workload.name: kept(workload)["searches"] for workload in HELD_OUT}),
    )
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of the data sets")
    parser.add_argument("--only", help="measure these workloads, with commas between, and stop")
    options = parser.parse_args()
    for workload in WORKLOADS if options.data else ():
        if not options.only or workload.name in options.only.split(","):
            complete(workload, options.data)
    if not options.only:
        print(markdown())


if __name__ == "__main__":
    main()
