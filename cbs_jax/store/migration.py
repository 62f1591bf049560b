"""Brings what an earlier format recorded up to date, as a folder is read."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cbs_jax import redaction
from cbs_jax.core.run import digest


def command_identity(words: list[str]) -> dict[str, str]:
    """A command's `text` without its secrets, and a `digest` that no credential is part of."""
    return {"text": redaction.shown(words), "digest": digest(redaction.lasting(words))}


def secrets_left(settings: dict[str, Any]) -> frozenset[str]:
    """Format 2 wrote a command as it was given, secrets and all."""
    return redaction.secrets_in(_command(settings))


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of any format, as today's would be."""
    if not (words := _command(settings)):
        return settings
    trainer = settings["problem"]["trainer"] | command_identity(words)
    return settings | {
        "problem": settings["problem"] | {"trainer": trainer},
        "plan": {"summary": trainer["text"]},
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
