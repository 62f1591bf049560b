"""Hugging Face's Trainer: its output folders, and the lines that it prints.

Its steps are updates. It logs a NaN training loss as 0, which `series` knows from other tools too.
"""

import contextlib
import itertools
import pickletools
import re
import statistics
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs import names
from cbs_jax.logs.files import read_text
from cbs_jax.logs.formats import (
    BATCHES,
    DEVICES,
    PLANNED,
    UNRECORDED,
    Log,
    each,
    without_second_evaluations,
)
from cbs_jax.logs.records import from_values, parsed
from cbs_jax.logs.table import Table

_KEPT = ["learning_rate", "seed", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm"]
_KEPT += ["optim", "lr_scheduler_type", "warmup_steps", "warmup_ratio"]
# Version 5 quotes the numbers.
PRINTED = re.compile(r"\{(?=[^{}\n]*(?:loss|runtime)': )(?=[^{}\n]*'epoch': )'[^{}\n]*\}")
_FIELD = re.compile(r"'([^']+)': '?([^',}]*)")
_BAR = re.compile(r"\d%\|[^|]*\| *(\d+)/(\d+) \[")


def read(files: Sequence[Path]) -> Iterator[Log]:
    runs: dict[Path, list[Path]] = {}
    for file in files:
        is_checkpoint = file.parent.name.startswith("checkpoint-")
        runs.setdefault(file.parents[1] if is_checkpoint else file.parent, []).append(file)
    return each(runs, lambda run: _read_run(run, runs[run]))


def _read_run(run: Path, files: Sequence[Path]) -> Log:
    """Each checkpoint repeats the history before it, so a run is read from its latest."""
    states = {}
    for file in files:
        with contextlib.suppress(InputError, LookupError, TypeError):  # Killed while it saved.
            state = parsed(read_text(file), str(file), 0)
            states[state["global_step"], len(state["log_history"])] = file, state
    if not states:
        raise InputError(f"the trainer_state.json in {run} is empty or damaged; remove it")
    file, state = states[max(states)]
    table = _without_repeats(from_values(state["log_history"], str(file)))
    table.unit = "updates"
    table.frame[PLANNED] = state.get("max_steps") or np.nan
    # On a stream, its epoch is only the share of the steps that is done.
    if state.get("num_train_epochs") == sys.maxsize:
        table.frame = table.frame.drop(columns="epoch", errors="ignore")
    saved = (x.with_name("training_args.bin") for x in (file, *files))
    arguments = next((_values(x) for x in saved if x.exists()), {})
    settings = {name: arguments[name] for name in _KEPT if name in arguments}
    settings["batch_size"] = state.get("train_batch_size")
    settings[BATCHES] = arguments.get("gradient_accumulation_steps")
    settings[DEVICES] = arguments.get("num_processes", 1) if settings[BATCHES] else UNRECORDED
    return Log(run, table, settings)


def _without_repeats(table: Table) -> Table:
    """Drops the summary's mean over all steps, and a second evaluation, as of the best model."""
    frame = table.frame.drop(columns="train_loss", errors="ignore")
    for name in names.having(frame, "held-out loss"):
        frame = without_second_evaluations(frame, "step", name)
    return table.holding(frame)


def read_printed(text: str, file: Path) -> Table:
    """The lines have no step, so it comes from the progress bar, or else epochs are the axis."""
    rows, bars = {}, {}
    for number, line in enumerate(text.split("\n")):
        if bar := _BAR.search(line):
            bars[number] = int(bar[1]), int(bar[2])
        if printed := PRINTED.search(line):
            rows[number] = dict(_FIELD.findall(printed[0]))
    frame = pd.DataFrame(rows.values(), index=list(rows))
    table = Table(str(file), frame, "line", is_of_curves=True)
    if "loss" not in frame:
        return table
    trained = frame.index[frame["loss"].notna()]
    if "step" not in frame and (progress := _progress(bars, frame.index, trained)):
        frame["step"], frame[PLANNED] = progress
        table.unit = "updates"
    epochs = frame["epoch"][trained]
    if "step" not in frame and (epochs == epochs.shift()).any() and "." in epochs.iloc[0]:
        raise table.error(
            "its epochs are rounded so that they repeat, and no progress bar gives the steps; "
            "name the runs' output folders, which have a trainer_state.json"
        )
    return _without_repeats(table)


def _progress(
    bars: dict[int, tuple[int, int]], lines: pd.Index, trained: pd.Index
) -> tuple[pd.Series, int] | None:
    """The step of each line and the last step, if the bars keep pace with the lines."""
    shown = pd.DataFrame(bars.values(), index=list(bars), columns=["step", "total"])
    totals = shown["total"].reindex(trained, method="ffill").dropna()
    if totals.empty:
        return None
    total = int(statistics.mode(totals))  # Evaluations have bars of their own.
    steps = shown["step"][shown["total"] == total]
    # A bar is redrawn only ten times a second, but always after a line is printed.
    before, after = (steps.reindex(lines, method=side) for side in ("ffill", "bfill"))

    def misses(side: pd.Series) -> int:
        """Lines come at the multiples of one gap."""
        own = side[trained].fillna(0)
        gaps = own.diff().fillna(own)
        gap = statistics.mode(gaps)
        return int(((gaps != gap) | (own % gap != 0)).sum()) if gap > 0 else len(own)

    best = min(after.fillna(before), before, key=misses)
    is_regular = misses(best) <= 2 + len(trained) / 20 and 2 * misses(best) < len(trained)
    return (best.fillna(0), total) if is_regular else None


def _values(file: Path) -> dict[str, Any]:
    """What follows each text in a pickle, which is only scanned, since loading it runs its code."""
    try:
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            codes = [(x.name, value) for x, value, _ in pickletools.genops(archive.open(name))]
    except (zipfile.BadZipFile, StopIteration, ValueError):
        return {}
    # An enum's value comes after the name of its class.
    pairs = itertools.pairwise(x for x in codes if not re.search("PUT|GLOBAL", x[0]))
    return {str(key): x for (_, key), (code, x) in pairs if re.match("BIN(INT|FLOAT|UNI)", code)}
