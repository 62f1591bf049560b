"""A ladder's folder: a folder for each rung, and a record of what it was asked."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from cbs_jax.core.answer import Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.errors import InputError
from cbs_jax.store.folder import read_study, write_atomically

RECORD = "ladder.json"
# An empty file in the folder of a ladder that has rungs to go.
UNFINISHED = ".unfinished"


class _Record(msgspec.Struct):
    question: Question
    rungs: list[str]  # The folders of those that have begun.
    planned: int


def ladder_of(
    rungs: Sequence[Evidence], planned: int, question: Question, folder: Path | None
) -> Evidence:
    """The evidence of a ladder of `planned` rungs, of which these have begun."""
    study = {"kind": "ladder", "planned": planned, "question": dataclasses.asdict(question)}
    settings = {"study": study, "unfinished": len(rungs) < planned}
    return dataclasses.replace(Evidence.joining(rungs), settings=settings, folder=folder)


def write_ladder(ladder: Evidence) -> None:
    if ladder.folder is None:
        return
    rungs = [rung.folder.name for rung in ladder.parts if rung.folder]
    record = {
        "question": ladder.study["question"],
        "rungs": rungs,
        "planned": ladder.study["planned"],
    }
    write_atomically(ladder.folder / RECORD, json.dumps(record, indent=1))
    if ladder.finished:
        (ladder.folder / UNFINISHED).unlink(missing_ok=True)
    else:
        write_atomically(ladder.folder / UNFINISHED, "")


def read_ladder(folder: Path) -> Evidence:
    try:
        record = msgspec.json.decode((folder / RECORD).read_bytes(), type=_Record)
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{folder / RECORD} is damaged ({error}); repeat the ladder") from None
    rungs = [read_study(folder / name) for name in record.rungs]
    return ladder_of(rungs, record.planned, record.question, folder)
