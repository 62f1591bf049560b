"""Brings what an earlier format recorded up to date, as a folder is read."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from cbs_jax import redaction
from cbs_jax.core.options import DEFAULT_PRECISION, OPTIONS, SPANNING_SCHEDULES, Options
from cbs_jax.core.run import Run, digest

# What a folder means if it does not list an option.
IMPLIED_OPTIONS = {
    field.name: field.default
    for field in msgspec.structs.fields(Options)
    if OPTIONS[field.name].recorded and not field.required
} | {"precision": DEFAULT_PRECISION}


def command_identity(words: list[str]) -> dict[str, str]:
    """A command's `text` without its secrets, and a `digest` that no credential is part of."""
    return {"text": redaction.shown(words), "digest": digest(redaction.lasting(words))}


def secrets_left(settings: dict[str, Any]) -> frozenset[str]:
    """Format 2 wrote a command as it was given, secrets and all."""
    return redaction.secrets_in(_command(settings))


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of any format, as today's would be. Nothing else has to know of the others."""
    settings = {"annealed": []} | settings | {"options": IMPLIED_OPTIONS | settings["options"]}
    if "study" not in settings:
        settings["study"] = _study(settings)
        settings.pop("notes", None)
    if settings["format"] == 1:
        settings = _from_format_1(settings)
    if words := _command(settings):
        trainer = settings["problem"]["trainer"] | command_identity(words)
        settings["problem"] = settings["problem"] | {"trainer": trainer}
        settings["plan"] = {"summary": trainer["text"]}
    return settings


def _study(settings: dict[str, Any]) -> dict[str, Any]:
    """Earlier formats did not name their kind of study, but an estimate and a ramp left signs."""
    runs, notes = [Run(**run) for run in settings["runs"]], " ".join(settings.get("notes", ()))
    study = {
        "kind": "ramp" if settings.get("fresh_seeds") else "scan",
        "batch_sizes": settings["options"]["batch_sizes"],
        "labels": list(dict.fromkeys(run.label for run in runs)),
        "out_of_budget": "budget of examples ran out" in notes,
    }
    if runs and "pilots of estimate" in notes:
        # A pilot has one size, or up to three if it is tuned.
        most = 3 if settings["options"]["lr_scaling"] == "tuned" else 1
        has_others = len({run.batch_size for run in runs}) > most
        study |= {
            "kind": "estimate",
            "pilot_batch": runs[0].batch_size,
            "follows_others": has_others,
        }
    return study


def _from_format_1(settings: dict[str, Any]) -> dict[str, Any]:
    """It did not list the annealed optimizers, and it evaluated some runs wrongly."""
    runs = [Run(**run) for run in settings["runs"]]
    annealed = {
        x.optimizer_name for x in runs if x.hyperparameters.get("schedule") in SPANNING_SCHEDULES
    }
    optimizers = {
        name: known | {"wrong_weights": "schedule_free" in (known["kind"] or name)}
        for name, known in settings["optimizers"].items()
    }
    model = settings["problem"]["model"] or ""
    has_batch_norm = "norm=batch" in model and "running averages" not in model
    is_outdated = has_batch_norm and not settings["options"]["eval_chunk"]
    return settings | {
        "annealed": sorted(annealed),
        "optimizers": optimizers,
        "problem": settings["problem"] | {"outdated_chunks": is_outdated},
    }


def without_secrets(folder: Path, secrets: frozenset[str]) -> Iterator[tuple[Path, str]]:
    """Each file in which format 2 left a secret, apart from its settings, and its new text."""
    patterns = "logs/*.log", "runs/*.json", "runs.csv", "report.html"
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        text = file.read_text(encoding="utf-8", errors="replace")
        if file.suffix != ".json":
            yield file, redaction.hide(text, secrets)
        # A short secret may equal one of a run's numbers, and only a failure quotes a command.
        elif failure := (record := json.loads(text)).get("failure"):
            yield file, json.dumps(record | {"failure": redaction.hide(failure, secrets)})


def _command(settings: dict[str, Any]) -> list[str]:
    text = settings["problem"].get("trainer", {}).get("text", "")
    return shlex.split(text) if settings["format"] == 2 and "{batch_size}" in text else []
