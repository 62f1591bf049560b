"""Runs one of the paper's studies and keeps its results, or rebuilds the figures and tables.

With a study, any other flags go to `cbs-jax scan`. Without one, nothing is trained.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import cbs_jax as cbs
from cbs_jax import cli
from cbs_jax.store.folder import write_atomically
from cbs_jax.text import counted
from experiments.paper.figures import figures
from experiments.paper.keeping import keep, keep_prediction
from experiments.paper.rules import under
from experiments.paper.studies import (
    EXPERIMENTS,
    LARGE_EVAL_BATCH,
    RESULTS,
    RULES,
    STUDIES,
    full_loss_folder,
    prediction_file,
)
from experiments.paper.tables import long_tables, stand_in_note, tables

# A branch needs a K that is finer than whole epochs.
_ESTIMATE = "--optimizer", "adam", "--stopping-rule", "full", "--no-timing"
_FULL_LOSS = *_ESTIMATE, "--eval-chunk", str(LARGE_EVAL_BATCH), "--no-statistics"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m experiments.paper", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("study", nargs="?", help=", ".join(STUDIES))
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--estimate", action="store_true", help="predict Adam's answer instead")
    instead.add_argument("--full-loss", action="store_true", help="evaluate Adam in large batches")
    parser.add_argument("--out", type=Path, help="the scan's folder (default: in cbs-results)")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where results are kept")
    parser.add_argument("--figures", type=Path, help="another folder for the figures and tables")
    options, flags = parser.parse_known_args(arguments)
    if options.study not in (None, *STUDIES):
        parser.error(f"name the study before any flag, as one of: {', '.join(STUDIES)}")
    options.tables = (options.figures or options.results) / "paper.md"
    options.figures = options.figures or options.results / "figures"
    if not options.study:
        if flags or options.out or options.estimate or options.full_loss:
            parser.error("those flags need a study; name it first")
        if not options.results.is_dir():
            parser.error(f"there is no folder {options.results}")
        _rebuild(options)
        print("\n\n".join(f"{name}:\n\n{text}" for name, text in tables(options.results).items()))
        print(f"{stand_in_note(options.results)}\nEach run is listed in {options.tables}")
        return 0

    command = ["estimate", *_ESTIMATE] if options.estimate else ["scan"]
    file, kept = EXPERIMENTS / f"{options.study}.toml", options.results / options.study
    if options.full_loss:
        command, kept = ["scan", *_FULL_LOSS], full_loss_folder(options.results, options.study)
    folder = options.out or Path("cbs-results", f"{command[0]}-{kept.name}")
    code = cli.main([*command, str(file), "--out", str(folder), *flags])
    if code or "--dry-run" in flags:
        return code
    if options.estimate:
        keep_prediction(folder, prediction_file(options.results, options.study))
        return 0
    result = cbs.load(folder)
    if any(run.steps for run in result.runs):
        _report_and_keep(result, folder, kept)
        _rebuild(options)
    return 0


def _report_and_keep(result: cbs.Result, folder: Path, kept: Path) -> None:
    if result.settings["options"]["stopping_rule"] == "both":
        for rule in RULES:
            page = cbs.report.write_report(under(result, rule), folder / rule)
            print(f"By the rule {rule}: {page}")
        result = under(result, "epoch-mean")
    taken, started = len(keep(result, kept)), sum(run.steps > 0 for run in result.runs)
    others = "; it has longer ones for the rest" * (taken < started)
    print(f"Kept {taken} of {counted(started, 'run')} in {kept}{others}")


def _rebuild(options: argparse.Namespace) -> None:
    for name, content in figures(options.results):
        write_atomically(options.figures / name, content)
    write_atomically(options.tables, long_tables(options.results))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except cbs.InputError as error:
        sys.exit(f"error: {error}")
