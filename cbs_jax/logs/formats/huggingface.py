"""The output folders of Hugging Face's Trainer."""

import itertools
import json
import pickletools
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbs_jax.errors import InputError
from cbs_jax.logs.files import read_text
from cbs_jax.logs.formats.log import BATCHES, EPOCH_STEPS, Log
from cbs_jax.logs.records import from_values

_KEPT = "learning_rate", "seed", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm"
_LEFT_OUT = (
    "Hugging Face's train_batch_size leaves out gradient accumulation and other processes' "
    "devices. Without training_args.bin those are unknown; give any with --devices."
)


def read(files: Sequence[Path]) -> Iterator[Log]:
    """Each checkpoint repeats the history before it, so a run is read from its latest."""
    for run, own in itertools.groupby(sorted(files, key=_run), _run):
        try:
            states = {file: json.loads(read_text(file)) for file in own}
            file = max(states, key=lambda file: states[file]["global_step"])
            # A run's closing summary has train_loss, which is one mean over all its steps.
            rows = [x for x in states[file]["log_history"] if "train_runtime" not in x]
        except (json.JSONDecodeError, LookupError, TypeError):
            raise InputError(f"a trainer_state.json in {run} is damaged; remove it") from None
        state, table = states[file], from_values(rows, str(file))
        saved = (x.with_name("training_args.bin") for x in (file, *states))
        arguments = next((_numbers(x) for x in saved if x.exists()), {})
        settings = {name: arguments[name] for name in _KEPT if name in arguments}
        settings["batch_size"] = state.get("train_batch_size")
        if accumulation := arguments.get("gradient_accumulation_steps"):
            settings[BATCHES] = accumulation * arguments.get("num_processes", 1)
        else:
            table.notes.append(_LEFT_OUT)
        # On a stream, its epoch is only the share of the steps that is done.
        if (state.get("epoch") or 0) > 0.1 and state.get("num_train_epochs") != sys.maxsize:
            settings[EPOCH_STEPS] = state["global_step"] / state["epoch"]
        table.unit = "updates"
        yield Log(run, table, settings)


def _run(file: Path) -> Path:
    return file.parents[1] if file.parent.name.startswith("checkpoint-") else file.parent


def _numbers(file: Path) -> dict[str, Any]:
    """The named numbers in a pickle, which is only scanned, since loading it would run its code."""
    try:
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            codes = [x for x in pickletools.genops(archive.open(name)) if "PUT" not in x[0].name]
    except (zipfile.BadZipFile, StopIteration, ValueError):
        return {}
    pairs = itertools.pairwise(codes)
    return {
        str(key): x
        for (_, key, _), (code, x, _) in pairs
        if code.name.startswith(("BININT", "BINF"))
    }
