"""The output folders of Hugging Face's Trainer."""

import itertools
import json
import pickletools
import re
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbs_jax.errors import InputError
from cbs_jax.logs.files import read_text
from cbs_jax.logs.formats.log import BATCHES, DEVICES, EPOCH_STEPS, Log
from cbs_jax.logs.records import from_values

_KEPT = ["learning_rate", "seed", "weight_decay", "adam_beta1", "adam_beta2", "max_grad_norm"]
_KEPT += ["optim", "lr_scheduler_type", "warmup_steps", "warmup_ratio"]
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
            rows = [x for x in states[file]["log_history"] if "train_loss" not in x]
        except (json.JSONDecodeError, LookupError, TypeError):
            raise InputError(f"a trainer_state.json in {run} is damaged; remove it") from None
        state, table = states[file], from_values(rows, str(file))
        saved = (x.with_name("training_args.bin") for x in (file, *states))
        arguments = next((_values(x) for x in saved if x.exists()), {})
        settings = {name: arguments[name] for name in _KEPT if name in arguments}
        settings["batch_size"] = state.get("train_batch_size")
        if accumulation := arguments.get("gradient_accumulation_steps"):
            settings |= {BATCHES: accumulation, DEVICES: arguments.get("num_processes", 1)}
        else:
            table.notes.append(_LEFT_OUT)
        # On a stream, its epoch is only the share of the steps that is done.
        if (state.get("epoch") or 0) > 0.1 and state.get("num_train_epochs") != sys.maxsize:
            settings[EPOCH_STEPS] = state["global_step"] / state["epoch"]
        table.unit = "updates"
        yield Log(run, table, settings)


def _run(file: Path) -> Path:
    return file.parents[1] if file.parent.name.startswith("checkpoint-") else file.parent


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
