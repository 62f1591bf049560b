"""The results folder, whose format `docs/results.md` describes. Nothing here needs JAX."""

import contextlib
import csv
import dataclasses
import errno
import io
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import msgspec

from cbs_jax import redaction
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import COLUMNS, REPORTED, Run, Status, plain
from cbs_jax.errors import InputError, check_local
from cbs_jax.store import migration, schema

FORMAT = 3
_KIND = "cbs_jax scan"
_LOCK, _RESERVE, _DRAFT = ".lock", ".reserve", ".draft"
# While a user's trainer runs, its processes note here which files they open.
OPENED = ".opened"
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = check_local(path)
        self._secrets_left: frozenset[str] = frozenset()

    def holds_a_scan(self) -> bool:
        """Whether it looks so. Other programs' logs may have a `settings.json` too."""
        with contextlib.suppress(OSError), (self.path / "settings.json").open("rb") as file:
            return _KIND.encode() in file.read(256)
        return False

    def read_settings(self) -> dict[str, Any] | None:
        """The scan's settings, or None if the folder is new. Other people's files are refused."""
        file = self.path / "settings.json"
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; name a folder")
        names = names_in(self.path)
        if file.name not in names:
            if other := names - {_LOCK, _RESERVE, OPENED, f"settings.json{_DRAFT}"}:
                raise InputError(
                    f"{self.path} holds other work ({min(other)}), not a scan; name another folder"
                )
            return None
        settings = _read_json(file)
        if settings.get("kind") != _KIND or not isinstance(settings.get("format"), int):
            raise InputError(
                f"{file} is damaged, or was not written by cbs_jax; name another folder"
            )
        if settings["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {settings['format']}, and this cbs_jax reads up to "
                f"{FORMAT}; upgrade cbs_jax"
            )
        with _checking(file):
            schema.check_settings(settings)
            self._secrets_left = migration.secrets_left(settings)
            return migration.upgraded(settings)

    @contextlib.contextmanager
    def locked(self, warn: Callable[[str], None] = warnings.warn) -> Iterator[None]:
        """Keeps other processes out. The system frees the lock if this one dies."""
        lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                if can_lock(self.path):
                    lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
                else:
                    warn(f"the file system cannot lock {self.path}; start no second scan on it")
            except filelock.Timeout:
                raise InputError(
                    f"another process is scanning into {self.path}; wait, or name another folder"
                ) from None
        with lock:
            try:
                # Room for the records of runs that end just as the disk fills up.
                with writing(self.path / _RESERVE):
                    (self.path / _RESERVE).write_bytes(os.urandom(2**21))
                yield
            finally:
                (self.path / _RESERVE).unlink(missing_ok=True)

    def write_settings(self, settings: dict[str, Any]) -> None:
        if self._secrets_left:
            for file, text in migration.without_secrets(self.path, self._secrets_left):
                write_atomically(file, text)
        self._secrets_left = frozenset()
        document = dict.fromkeys(["kind", "format"]) | settings | {"kind": _KIND, "format": FORMAT}
        write_atomically(self.path / "settings.json", json.dumps(plain(document), indent=1))

    def read_runs(self, settings: dict[str, Any]) -> list[Run]:
        """Every run that the settings list, as far as it has come."""
        started = names_in(self.path / "runs")
        runs = (Run(**listed) for listed in settings["runs"])
        return [self._read_run(run) if f"{run.run_id}.json" in started else run for run in runs]

    def has_only_failures(self, settings: dict[str, Any]) -> bool:
        """Such a folder has nothing to keep, and takes a mended trainer."""
        runs = self.read_runs(settings) if "trainer" in settings["problem"] else []
        return any(run.failure for run in runs) and not any(run.steps and run.curve for run in runs)

    def _read_run(self, listed: Run) -> Run:
        file = self.path / "runs" / f"{listed.run_id}.json"
        record = _read_json(file)
        with _checking(file):
            run = schema.parse_run(record, listed)
        if run.failure and self._secrets_left:
            run = dataclasses.replace(run, failure=redaction.hide(run.failure, self._secrets_left))
        # Its budget may have been raised. A user's own trainer can end before it.
        spent = run.max_steps if run.stopping_rule == REPORTED else run.steps
        if run.status == Status.EXHAUSTED and spent < listed.max_steps:
            run = dataclasses.replace(run, status=Status.RUNNING, statistics=None)
        return dataclasses.replace(
            run, max_steps=listed.max_steps, accumulation=listed.accumulation
        )

    def supersede(self, run_id: str) -> None:
        """Moves a run's record and checkpoints under `superseded/`, so that it starts again."""
        for path in (*self.path.glob(f"checkpoints/{run_id}*"), self.path / f"runs/{run_id}.json"):
            if path.exists():
                with writing(target := self.path / "superseded" / path.relative_to(self.path)):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    path.replace(target)

    def write_run(self, run: Run) -> None:
        file, text = self.path / "runs" / f"{run.run_id}.json", json.dumps(plain(run))
        try:
            write_atomically(file, text)
        except InputError:
            (self.path / _RESERVE).unlink(missing_ok=True)
            write_atomically(file, text)

    def write_table(self, runs: Sequence[Run]) -> None:
        write_atomically(self.path / "runs.csv", table_text(runs))


def read_study(folder: str | os.PathLike[str]) -> Evidence:
    """The runs and settings in a study's folder."""
    opened = Folder(folder)
    if not (opened.path / "settings.json").is_file() or not (settings := opened.read_settings()):
        found = "holds no settings.json" if opened.path.is_dir() else "is not a folder"
        raise InputError(
            f"{opened.path} {found}; name the folder that a study wrote. Any logs go to fit"
        )
    return Evidence(opened.read_runs(settings), settings, opened.path)


def study_of_table(file: str | os.PathLike[str]) -> Evidence | None:
    """The study whose own `runs.csv` that is, unedited. The table alone lacks its settings."""
    path = check_local(file)
    if path.name != "runs.csv" or not Folder(path.parent).holds_a_scan():
        return None
    study = read_study(path.parent)
    with contextlib.suppress(OSError, ValueError, KeyError, csv.Error):
        with path.open(encoding="utf-8", newline="") as stream:
            rows = list(csv.DictReader(stream))
        # The table of an earlier format has fewer columns.
        written = csv.DictReader(io.StringIO(table_text(study.runs)))
        if all(row.items() <= own.items() for row, own in zip(rows, written, strict=True)):
            return study
    return None


def names_in(folder: Path) -> set[str]:
    """Empty if there is no such folder. A failure to list it must not pass for that."""
    try:
        return {entry.name for entry in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}; repeat the command") from error


def table_text(runs: Iterable[Run]) -> str:
    """What `runs.csv` holds."""
    return to_csv([COLUMNS, *(run.to_dict().values() for run in runs)])


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    """CSV in which text stays text: a spreadsheet takes none of it for a formula."""

    def cell(value: Any) -> Any:
        if isinstance(value, dict | list):
            return json.dumps(value)
        return f"'{value}" if isinstance(value, str) and value[:1] in tuple("=+-@\t\r") else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def write_atomically(file: Path, content: str | bytes) -> None:
    """A reader, or a crash, sees the old file or the new one, never a part."""
    draft = file.with_name(file.name + _DRAFT)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                stream.write(content.encode() if isinstance(content, str) else content)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Says which file could not be written, and that earlier ones stand."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}; what was saved before is intact, "
            "so mend that and repeat the command"
        ) from error


def _read_json(file: Path) -> dict[str, Any]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    with _checking(file):
        if not isinstance(document := json.loads(content), dict):
            raise ValueError("it is not a JSON object")
    return document


@contextlib.contextmanager
def _checking(file: Path) -> Iterator[None]:
    """Names `file` as the cause of a fault in its contents."""
    try:
        yield
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        is_run = file.parent.name == "runs"
        cure = "delete it to train that run again" if is_run else "name another folder"
        raise InputError(f"{file} is damaged ({error}); restore it, or {cure}") from None


def can_lock(folder: Path) -> bool:
    """Whether locks work there. Some network file systems, such as Lustre, can be without them.

    There, filelock takes any lock file for a held lock, however long ago its owner ended.
    """
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=folder) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                return error.errno not in _UNSUPPORTED
    return True
