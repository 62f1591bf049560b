"""Brings what an earlier format recorded up to date, as a folder is read."""

import shlex
from pathlib import Path
from typing import Any

from cbs_jax import redaction
from cbs_jax.results.run import digest


def command_identity(words: list[str]) -> dict[str, str]:
    """A command's `text` without its secrets, and a `digest` that no credential is part of."""
    credentials = redaction.credentials_in(words)
    lasting = [redaction.hide(word, credentials) for word in words]
    return {"text": redaction.shown(words), "digest": digest(lasting)}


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


def files_with_commands(folder: Path) -> list[Path]:
    """Where format 2 wrote a command, or what that printed, apart from its settings."""
    patterns = "logs/*.log", "runs/*.json", "runs.csv", "report.html"
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _command(settings: dict[str, Any]) -> list[str]:
    text = settings["problem"].get("trainer", {}).get("text", "")
    return shlex.split(text) if settings["format"] == 2 and "{batch_size}" in text else []
