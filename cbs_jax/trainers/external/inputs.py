"""Notices when a user's trainer has changed, so that a study never mixes the runs of two.

A trainer's *inputs* are the files that its Python processes open, the files and variables that any
input names, and all that a function can reach. Where a program cannot be watched, they are every
file of its project. Whatever the trainer changes as it runs is an *output*, and never counts.
"""

import contextlib
import json
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from cbs_jax.core.run import Status
from cbs_jax.errors import InputError
from cbs_jax.store.folder import OPENED, writing
from cbs_jax.store.resuming import if_unchanged
from cbs_jax.store.run_store import RunStore
from cbs_jax.trainers.external import project
from cbs_jax.trainers.external.hook import sitecustomize as hook
from cbs_jax.trainers.external.interface import GRACE_SECONDS, UserTrainer

_SETTINGS = ".yaml", ".yml", ".toml", ".gin", ".conf", ".cfg", ".ini", ".env"
_PROSE = ".md", ".rst", ".ipynb"


class Record(msgspec.Struct):
    """What a folder keeps of its trainer. Files go by their absolute paths.

    Attributes:
        files, variables, values: A digest of each input, by its name.
        opened, listed: The files that Python read or looked for, and the folders that it listed.
        outputs: The names of the files and values that the trainer changes.
        is_watched: Whether its program is a Python that has reported what it opens.
        working_folder: By which a project is recognised after it has moved.
        started: When the latest study began, by the clock of the folder's file system.
    """

    files: dict[str, str] = {}
    variables: dict[str, str] = {}
    values: dict[str, str] = {}
    opened: set[str] = set()
    listed: set[str] = set()
    outputs: set[str] = set()
    is_watched: bool = False
    working_folder: str = ""
    started: float = 0


class TrainerInputs:
    """Keeps a `Record` up to date through one study."""

    def __init__(self, trainer: UserTrainer, recorded: Any, notes: Path) -> None:
        """`notes` is the file in which processes note what they open."""
        self._trainer = trainer
        self._notes = notes
        self._notes_read = 0
        self._record = _moved_here(msgspec.convert(recorded or {}, Record))
        self._reach = trainer.reach()
        self._run_started = self._record.started
        self._digests: dict[str, tuple[Any, str]] = {}
        self._words: dict[str, set[str]] = {}
        self._rewritten: set[str] = set()  # The inputs that the latest runs wrote to.
        self._steady: set[str] = set()  # Those that a whole run has left as they were.
        if recorded and notes.exists():  # The last study was killed.
            last_alive = notes.stat().st_mtime
            self._read_notes()
            self._find_outputs(self._all_files(), last_alive + GRACE_SECONDS)

    def to_dict(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self._record, order="sorted"))

    def changes(self) -> list[str]:
        """The names of the inputs that differ from the record, are gone or are new."""
        record = self._record
        files, words = self._used_files()
        before = record.variables
        now = project.variables_named(words)
        values = self._reach.digests
        # The items of a list that the trainer changes are its own too.
        items = tuple(f"{name}[{digit}" for name in record.outputs for digit in range(10))
        # A value that has come or gone shows in the digest of whatever held it.
        shared = [x for x in record.values if x in values and not x.startswith(items)]
        return [
            *(name for name in shared if values[name] != record.values[name]),
            *self.edited_files(),
            *(_shown(path) for path in sorted(files - record.files.keys())),
            *(f"the variable {x}" for x in sorted(before | now) if before.get(x) != now.get(x)),
        ]

    def edited_files(self) -> list[str]:
        return [_shown(x) for x, known in self._record.files.items() if self._digest(x) != known]

    def newer_than(self, moment: float) -> list[str]:
        """For a folder with no record: the files of the trainer that have changed since then."""
        files, _ = self._used_files(by_module_name=True)
        return [_shown(x) for x in sorted(files) if Path(x).stat().st_mtime > moment]

    def begin(self) -> None:
        """Takes the inputs as they are now, before the study's first run."""
        record = self._record
        self._notes.write_bytes(b"")
        self._notes_read = 0
        record.started = self._now()
        self._run_started = record.started
        record.opened |= self._reach.module_files
        files, words = self._used_files()
        record.files = self._digests_of(files | record.files.keys())
        record.variables = project.variables_named(words)
        record.values = {x: y for x, y in self._reach.digests.items() if x not in record.outputs}

    def after_queued_runs(self, last_run: float) -> None:
        """Nobody saw those runs, so new files, and changes until the last one's end, are theirs."""
        self._find_outputs([], last_run + GRACE_SECONDS)
        for path in self._all_files() - self._record.files.keys():
            if _changed_at(path) > self._record.started and not self._is_source(path):
                self._set_apart(path)

    def before_queued_runs(self) -> None:
        """Nobody will see what they open, so a module counts if some input names it."""
        files, _ = self._used_files(by_module_name=True)
        self._record.opened |= {path for path in files if path.endswith(project.CODE)}
        self.begin()

    def before_runs(self) -> None:
        """No run is going, so only what changes from now on may be the trainer's doing."""
        self._run_started = self._now()

    def take_notes(self) -> None:
        """Records each file soon after it is read, so that an edit during a run is noticed."""
        self._now()  # If the study is killed, that tells the next one until when the trainer ran.
        self._read_notes()

    def _read_notes(self) -> None:
        record = self._record
        with self._notes.open("rb") as stream:
            stream.seek(self._notes_read)
            lines = stream.read().rpartition(b"\n")[0].splitlines(keepends=True)
        self._notes_read += sum(map(len, lines)) + bool(lines)
        for kind, path in _parsed(lines):
            if kind == hook.STARTED:
                record.is_watched = self._trainer.is_python
            elif kind == hook.LISTED:
                record.listed.add(path)
            elif kind == hook.WRITTEN and path in record.opened and path in record.files:
                self._rewritten.add(path)
            elif kind == hook.WRITTEN:
                self._set_apart(path)
            elif path not in record.opened and path not in record.outputs:
                self._take_first_reading(path)

    def after_run(self, *, thorough: bool) -> None:
        """Sets the outputs apart. If `thorough`, it also looks through the project for inputs."""
        record = self._record
        self.take_notes()
        self._find_outputs(self._all_files() if thorough else [], math.inf)
        if thorough:
            files, words = self._used_files()
            if not record.is_watched:
                nearby = project.files_under(self._trainer.folders)
                files |= self._outside_output_folders(x for x in nearby if x.suffix not in _PROSE)
            record.files = self._digests_of(files - record.files.keys()) | record.files
            record.variables = project.variables_named(words) | record.variables
            self._steady = set(record.files)

    def end(self) -> None:
        """A value that differs after the study is the function's own state, such as a count."""
        now, _, module_files = self._trainer.reach()
        self._record.opened |= module_files
        self.after_run(thorough=True)
        for name, before in list(self._record.values.items()):
            if now.get(name, before) != before:
                self._record.outputs.add(name)
                del self._record.values[name]

    def _take_first_reading(self, path: str) -> None:
        record = self._record
        record.opened.add(path)
        is_generated = _is_own_file(path) and _changed_at(path) > self._run_started
        # A watched program's own writes have been noted, so changed settings are the user's edit.
        is_edit = self._is_source(path) or (record.is_watched and path.endswith(_SETTINGS))
        if is_generated and not is_edit:
            self._rewritten.add(path)
            if path not in record.files:
                self._set_apart(path)
        else:
            record.files = self._digests_of([path]) | record.files

    def _find_outputs(self, others: Iterable[str], until: float) -> None:
        """Among the recorded files and `others`, going by the changes up to that time."""
        record = self._record
        for path in set(others) - record.files.keys():
            if record.started < _changed_at(path) <= until and not self._is_source(path):
                self._set_apart(path)
        for path, known in list(record.files.items()):
            if not self._run_started < _changed_at(path) <= until:
                continue
            was_read = path in record.opened
            # Python's own writes are noted, and native code writes checkpoints but seldom text.
            is_edit = self._is_source(path) or (was_read and project.text_of(Path(path)))
            is_restated = was_read and self._digest(path) == known
            if (path in self._rewritten or not is_edit) and not is_restated:
                self._set_apart(path)
        self._rewritten.clear()

    def _set_apart(self, output: str) -> None:
        self._record.outputs.add(output)
        self._record.files.pop(output, None)
        self._record.opened.discard(output)

    def _is_source(self, path: str) -> bool:
        """Whether a change to this file is the user's, whenever it comes."""
        is_given = Path(path) in self._trainer.named_paths or path in self._steady
        suffixes = project.CODE + _SETTINGS if is_given else project.CODE
        return path.lower().endswith(suffixes)

    def _all_files(self) -> set[str]:
        nearby = project.files_under([*self._trainer.folders, *self._data_folders()])
        return {*map(str, nearby), *self._used_files()[0]}

    def _used_files(self, *, by_module_name: bool = False) -> tuple[set[str], set[str]]:
        """The files that the trainer is known to use or names, and all the words in them."""
        record, trainer = self._record, self._trainer
        nearby = list(project.files_under(trainer.folders))
        waiting = {*map(str, trainer.named_paths), *record.opened}
        waiting |= self._outside_output_folders(project.files_under(self._data_folders()))
        files: set[str] = set()
        words = new_words = project.words_in(" ".join(self._reach.texts))
        while waiting or new_words:
            waiting |= set(map(str, project.files_named(new_words, nearby)))
            if by_module_name:
                parts = {part for word in new_words for part in word.split(".")}
                waiting |= {str(x) for x in nearby if x.suffix == ".py" and x.stem in parts}
            found = {x for x in waiting - files - record.outputs if _is_own_file(x)}
            files |= found
            waiting = set()
            new_words = set().union(*map(self._words_of, found)) - words
            words = words | new_words
        return files, words

    def _data_folders(self) -> list[Path]:
        """The folders that the trainer is given or lists, but for those that hold the project."""
        named = *self._trainer.named_paths, *map(Path, sorted(self._record.listed))
        holds_project = {x for root in self._trainer.folders for x in (root, *root.parents)}
        return [x for x in named if x not in holds_project and _is_folder(x)]

    def _outside_output_folders(self, files: Iterable[Path]) -> set[str]:
        """Other studies of the same trainer leave their files in the folders that it writes to."""
        written = {x for output in self._record.outputs for x in Path(output).parents}
        written -= {x for root in self._trainer.folders for x in (root, *root.parents)}
        kept = (x for x in files if written.isdisjoint(x.parents) or x.suffix in project.CODE)
        return set(map(str, kept)) - self._record.outputs

    def _words_of(self, path: str) -> set[str]:
        if path not in self._words:
            self._words[path] = project.words_in(project.text_of(Path(path)) or "")
        return self._words[path]

    def _digests_of(self, paths: Iterable[str]) -> dict[str, str]:
        digests = {path: self._digest(path) for path in sorted(paths)}
        return {path: digest for path, digest in digests.items() if digest}

    def _digest(self, path: str) -> str | None:
        """None if the file cannot be read. It is read again only once it has changed."""
        with contextlib.suppress(OSError):
            status = Path(path).stat()
            stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            if Path(path).is_file() and self._digests.get(path, [None])[0] != stamp:
                self._digests[path] = stamp, project.file_digest(Path(path))
            return self._digests[path][1] if path in self._digests else None
        return None

    def _now(self) -> float:
        """By the file system's clock, which on a cluster need not be this host's."""
        self._notes.touch()
        return self._notes.stat().st_mtime


@contextlib.contextmanager
def recognised(
    trainer: UserTrainer, store: RunStore, assume_unchanged: bool
) -> Iterator[TrainerInputs]:
    """The trainer's inputs, for the length of a study. Raises if they are not the folder's."""
    with tempfile.TemporaryDirectory() as scratch:
        notes = (store.folder.path if store.folder else Path(scratch)).absolute() / OPENED
        recorded = store.settings.get("inputs")
        inputs = TrainerInputs(trainer, recorded, notes)
        if store.folder and _has_results(store):
            changes = (
                inputs.changes() if recorded else _changes_since_format_2(trainer, store, inputs)
            )
            _accept(changes, store, assume_unchanged)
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


def recognise_queued(
    trainer: UserTrainer, store: RunStore, assume_unchanged: bool, logs: Sequence[Path]
) -> None:
    """Records the inputs, or raises if they are not those of the queued runs with these `logs`."""
    assert store.folder
    notes, recorded = store.folder.path.absolute() / OPENED, store.settings.get("inputs")
    inputs = TrainerInputs(trainer, recorded, notes)
    if logs:
        inputs.after_queued_runs(max(log.stat().st_mtime for log in logs))
    if recorded and (logs or _has_results(store)):
        _accept(inputs.changes(), store, assume_unchanged)
    elif _has_results(store):
        _accept(_changes_since_format_2(trainer, store, inputs), store, assume_unchanged)
    store.settings["problem"]["trainer"].pop("code", None)
    with writing(notes):
        inputs.before_queued_runs()
    notes.unlink()
    store.settings["inputs"] = inputs.to_dict()


def _has_results(store: RunStore) -> bool:
    return any(run.curve and run.status != Status.FAILED for run in store.runs.values())


def _accept(changes: list[str], store: RunStore, assume_unchanged: bool) -> None:
    assert store.folder
    if changes and not assume_unchanged:
        raise InputError(
            f"{store.folder.path} holds a different scan: its trainer has changed since, in "
            f"{listed(changes)}; name another folder. {if_unchanged()}"
        )
    store.note_assumption(listed(changes))


def listed(changes: list[str]) -> str:
    more = f" and {len(changes) - 3} more" if len(changes) > 3 else ""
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


def _parsed(lines: Iterable[bytes]) -> Iterator[tuple[str, str]]:
    for line in lines:
        with contextlib.suppress(ValueError):  # A process may have been killed as it wrote.
            kind, path = json.loads(line)
            yield kind, path


def _moved_here(record: Record) -> Record:
    """The record of a project that may have been moved or copied to the working folder."""
    before = record.working_folder + os.sep
    here = str(Path.cwd())

    def moved(path: str) -> str:
        new = here + os.sep + path.removeprefix(before)
        has_moved = path.startswith(before) and (Path(new).exists() or path not in record.files)
        return new if has_moved else path

    return msgspec.structs.replace(
        record,
        files={moved(path): digest for path, digest in record.files.items()},
        opened=set(map(moved, record.opened)),
        listed=set(map(moved, record.listed)),
        outputs=set(map(moved, record.outputs)),
        working_folder=here,
    )


def _changed_at(path: str) -> float:
    """For a file that is gone, when the nearest folder above it changed."""
    for place in Path(path), *Path(path).parents:
        with contextlib.suppress(OSError, ValueError):
            return place.stat().st_ctime
    return 0


def _is_own_file(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return hook.is_own(path) and Path(path).is_file() and os.access(path, os.R_OK)
    return False


def _is_folder(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return path.is_dir()
    return False


def _shown(path: str) -> str:
    return path.removeprefix(str(Path.cwd()) + os.sep)
