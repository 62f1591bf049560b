"""Holds a user's trainer to the one that a study's folder was made with."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cbs_jax.core.run import Status
from cbs_jax.errors import InputError
from cbs_jax.store.folder import OPENED, writing
from cbs_jax.store.resuming import IF_UNCHANGED
from cbs_jax.store.run_store import RunStore
from cbs_jax.trainers.external.inputs import TrainerInputs
from cbs_jax.trainers.external.interface import UserTrainer


@contextlib.contextmanager
def recognised(
    trainer: UserTrainer, store: RunStore, assume_unchanged: bool
) -> Iterator[TrainerInputs]:
    """The trainer's inputs, for the length of a study. Raises if they are not the folder's."""
    with tempfile.TemporaryDirectory() as scratch:
        notes = (store.folder.path if store.folder else Path(scratch)).absolute() / OPENED
        recorded = store.settings.get("inputs")
        inputs = TrainerInputs(trainer, recorded, notes)
        has_results = any(x.curve and x.status != Status.FAILED for x in store.runs.values())
        if store.folder and has_results:
            changes = (
                inputs.changes() if recorded else _changes_since_format_2(trainer, store, inputs)
            )
            if changes and not assume_unchanged:
                raise InputError(
                    f"{store.folder.path} holds a different scan: its trainer has changed "
                    f"since, in {listed(changes)}; name another folder. {IF_UNCHANGED}"
                )
            store.note_assumption(listed(changes))
        store.settings["problem"]["trainer"].pop("code", None)
        with writing(notes):
            inputs.begin()
        store.settings["inputs"] = inputs.to_dict()
        try:
            with trainer.running(notes):
                yield inputs
        finally:
            inputs.end()
            store.keep_inputs(inputs.to_dict())
            notes.unlink()


def listed(changes: list[str]) -> str:
    more = f" and {len(changes) - 3} more" if changes[3:] else ""
    return ", ".join(changes[:3]) + more


def _changes_since_format_2(
    trainer: UserTrainer, store: RunStore, inputs: TrainerInputs
) -> list[str]:
    """That format has a digest of the script alone, so other files go by their dates."""
    assert store.folder
    if store.settings["problem"]["trainer"].get("code") != trainer.format_2_digest():
        return [trainer.name]
    last_written = max(x.stat().st_mtime for x in store.folder.path.glob("runs/*.json"))
    return [x for x in inputs.newer_than(last_written) if Path(x).name != trainer.name]
