"""The runs of a study as they stand, mirrored in its folder if it has one."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from cbs_jax.errors import InputError
from cbs_jax.study import cluster
from cbs_jax.study.checkpoints import Arrays, Checkpoints
from cbs_jax.study.design import Design
from cbs_jax.study.folder import Folder
from cbs_jax.study.identity import describe_scan, merge
from cbs_jax.study.records import Run, digest

TABLE_SECONDS = 5


class Entry(NamedTuple):
    """News of one lane. A twin has no record."""

    name: str
    ended: bool
    run: Run | None
    state: Arrays | None


def twin_name(run_id: str) -> str:
    return f"{run_id}-twin"


class Ledger:
    """Its methods are collective: every process calls them together, and the leader writes."""

    def __init__(self, folder: Folder | None, design: Design, warn: Callable[[str], None]) -> None:
        self.folder, self._design = folder, design
        self._lock, self._tabled = threading.Lock(), time.monotonic()
        self._checkpoints = folder and Checkpoints(folder.path / "checkpoints", warn)
        self._asked = describe_scan(design, recognisable=bool(folder) or jax.process_count() > 1)
        options = {
            k: v for k, v in self._asked["options"].items() if k not in ("memory", "time_limit")
        }
        scan = digest([self._asked | {"options": options, "versions": None}, folder is None])
        if len(set(cluster.gather(scan))) > 1:
            raise InputError("the processes were given different scans; run one command on all")
        self._read()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the folder for this scan. Afterwards nothing more is written to it."""
        with contextlib.ExitStack() as stack:
            if folder := self.folder:
                cluster.decide(lambda: stack.enter_context(folder.locked()))
                self._read()  # Another scan may have ended since the first look.
            try:
                yield
            finally:
                with self._lock:
                    self._checkpoints = None

    def begin(self, plan: dict[str, Any] | None) -> None:
        """Writes the settings, once it is clear that the scan can run."""
        self.settings["plan"] = plan or self.settings["plan"]
        if folder := self.folder:
            cluster.decide(lambda: folder.write_settings(self.settings))
            cluster.decide(self._tidy)
            self.write_table()

    def load(self, name: str, like: Arrays) -> Arrays | None:
        if not (checkpoints := self._checkpoints):
            return None
        with self._lock:
            return cluster.decide(lambda: checkpoints.load(name, like))

    def enter(self, entries: Sequence[Entry]) -> None:
        self.runs.update({entry.run.run_id: entry.run for entry in entries if entry.run})
        if due := [entry for entry in entries if entry.state or entry.ended]:
            with self._lock:
                cluster.decide(lambda: self._write(due))

    def write_table(self) -> None:
        if folder := self.folder:
            cluster.decide(lambda: folder.write_table(list(self.runs.values())))

    def _read(self) -> None:
        def read() -> tuple[dict[str, Any], list[Run]]:
            if self.folder and (old := self.folder.read_settings()):
                settings = merge(old, self._asked, self._design, self.folder.path)
                settings["plan"] = old["plan"]
                return settings, self.folder.read_runs(settings)
            return self._asked | {"plan": {}}, [Run(**listed) for listed in self._asked["runs"]]

        self.settings, runs = cluster.decide(read)
        self.runs = {run.run_id: run for run in runs}

    def _write(self, entries: Sequence[Entry]) -> None:
        if not (self.folder and self._checkpoints):
            return
        # Records go first: they are small, and a full disk must not cost a finished run.
        for run in (entry.run for entry in entries if entry.run):
            self.folder.write_run(run)
            self._drop_if_final(run)
        for name, ended, _, state in entries:
            if state:
                self._checkpoints.save(name, state, last=ended)
        if time.monotonic() > self._tabled + TABLE_SECONDS:
            self.folder.write_table(list(self.runs.values()))
            self._tabled = time.monotonic()

    def _tidy(self) -> None:
        for run in self.runs.values():
            self._drop_if_final(run)

    def _drop_if_final(self, run: Run) -> None:
        """An exhausted run keeps its checkpoint, in case the budget is raised."""
        if self._checkpoints and run.status not in ("running", "exhausted"):
            self._checkpoints.drop(run.run_id)
            self._checkpoints.drop(twin_name(run.run_id))
