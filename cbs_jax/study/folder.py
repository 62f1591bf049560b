"""The results folder, whose format `docs/results.md` describes. Nothing here needs JAX."""

import contextlib
import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from cbs_jax.errors import InputError
from cbs_jax.stats.record import columns_from_json, statistics_from_json
from cbs_jax.study.records import COLUMNS, Run, plain

FORMAT = 1
_KIND = "cbs_jax scan"
_LOCK, _RESERVE, _DRAFT = ".lock", ".reserve", ".draft"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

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
        if not file.exists():
            names = (entry.name for entry in self.path.glob("*"))
            if other := [
                name for name in names if name not in (_LOCK, _RESERVE, f"settings.json{_DRAFT}")
            ]:
                raise InputError(
                    f"{self.path} holds other work ({min(other)}), not a scan; name another folder"
                )
            return None
        settings = _read_json(file)
        if settings.get("kind") != _KIND or not isinstance(settings.get("format"), int):
            raise InputError(f"{file} was not written by cbs_jax; name another folder")
        if settings["format"] > FORMAT:
            raise InputError(
                f"{self.path} has format {settings['format']}, and this cbs_jax reads up to "
                f"{FORMAT}; upgrade cbs_jax"
            )
        return settings

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The system frees the lock if this one dies."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock = filelock.FileLock(self.path / _LOCK).acquire(blocking=False)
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
        document = dict.fromkeys(["kind", "format"]) | settings | {"kind": _KIND, "format": FORMAT}
        write_atomically(self.path / "settings.json", json.dumps(plain(document), indent=1))

    def read_runs(self, settings: dict[str, Any]) -> list[Run]:
        """Every run that the settings list, as far as it has come."""
        runs = []
        for listed in settings["runs"]:
            file = self.path / "runs" / f"{Path(listed['run_id']).name}.json"
            record = _read_json(file) if file.exists() else listed
            try:
                curve = columns_from_json(record.get("curve", {}))
                statistics = record.get("statistics") and statistics_from_json(record["statistics"])
                record = record | {"curve": curve, "statistics": statistics}
                if record.get("status") == "exhausted" and record["steps"] < listed["max_steps"]:
                    record |= {"status": "running", "statistics": None}  # Its budget was raised.
                runs.append(Run(**record | {"max_steps": listed["max_steps"]}))
            except (KeyError, TypeError, ValueError, AttributeError):
                raise _damaged(file) from None
        return runs

    def write_run(self, run: Run) -> None:
        file, text = self.path / "runs" / f"{run.run_id}.json", json.dumps(plain(run))
        try:
            write_atomically(file, text)
        except InputError:
            (self.path / _RESERVE).unlink(missing_ok=True)
            write_atomically(file, text)

    def write_table(self, runs: Sequence[Run]) -> None:
        rows = (run.to_dict().values() for run in runs)
        write_atomically(self.path / "runs.csv", to_csv([COLUMNS, *rows]))


def to_csv(rows: Iterable[Iterable[Any]]) -> str:
    """CSV in which text stays text: a spreadsheet takes none of it for a formula."""

    def cell(value: Any) -> Any:
        if isinstance(value, dict):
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
def writing(path: Path) -> Iterator[None]:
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
        document = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except ValueError:
        raise _damaged(file) from None
    if not isinstance(document, dict):
        raise _damaged(file)
    return document


def _damaged(file: Path) -> InputError:
    cure = (
        "delete it to train that run again" if file.parent.name == "runs" else "name another folder"
    )
    return InputError(f"{file} is damaged, or was not written by cbs_jax; restore it, or {cure}")
