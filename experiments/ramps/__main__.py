"""Prints the tables of `README.md`. With --data, it first measures whatever is not kept."""

import argparse
from pathlib import Path

from experiments.ramps import checks, language
from experiments.ramps.workloads import workloads


def markdown() -> str:
    tables = (
        language.markdown("`plan`", "Seesaw"),
        language.markdown(*language.OF_A_LADDER),
        language.markdown("OLMo-core", "Levanter", "MaxText"),
        checks.markdown(),
    )
    return "\n\n".join(tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of the data sets")
    parser.add_argument("--only", help="measure these workloads, with commas between, and stop")
    options = parser.parse_args()

    def is_wanted(name: str) -> bool:
        return not options.only or name in options.only.split(",")

    if data := options.data:
        for model in (x for x in language.MODELS if is_wanted(x.name)):
            language.measure(model, data)
        for workload in workloads(str(data / "cifar10"), data / "shakespeare.txt"):
            if is_wanted(workload.name):
                checks.measure(workload)
    if not options.only:
        print(markdown())


if __name__ == "__main__":
    main()
