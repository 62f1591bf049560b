"""Scores search, estimate and three cheap guesses against full three-seed scans.

Every study is kept under --work, so repeating the command resumes.
"""

import argparse
import json
from pathlib import Path

from experiments.suite import scoring
from experiments.suite.trials import measure
from experiments.suite.workloads import is_held_out, workloads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", default="cifar10", metavar="NAME|PATH")
    parser.add_argument("--work", type=Path, default=Path("cbs-results/suite"))
    parser.add_argument("--out", type=Path, default=Path("experiments/results/suite"))
    parser.add_argument("--only", default="", help="workloads to measure, with commas between")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    suite = workloads(options.cifar10)
    files = [options.out / f"{workload.name}.json" for workload in suite]
    for position, (workload, file) in enumerate(zip(suite, files, strict=True)):
        if workload.name in options.only.split(",") if options.only else not file.exists():
            found = measure(workload, options.work / workload.name)
            file.write_text(json.dumps({"held_out": is_held_out(position)} | found) + "\n")
    print(scoring.tables({x.stem: json.loads(x.read_text()) for x in files if x.exists()}))


if __name__ == "__main__":
    main()
