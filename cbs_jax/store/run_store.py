"""The runs of a study as they stand, mirrored in its folder if it has one."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

from cbs_jax import hosts
from cbs_jax.analysis.forecast import Branch
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import Run, Status, digest, listing
from cbs_jax.store.checkpoints import Checkpoints
from cbs_jax.store.folder import Folder
from cbs_jax.store.resuming import Merged, Recognisable, Rerun, merge
from cbs_jax.store.states import StateStore

# The longest time for which `runs.csv` lags behind the runs' own files.
TABLE_SECONDS = 5


class RunStore:
    """Every process of a scan calls these methods together, and the first one writes."""

    def __init__(
        self, folder: Folder | None, study: Recognisable, warn: Callable[[str], None]
    ) -> None:
        """Reads the folder, and raises if it holds another study. Nothing is written yet."""
        self.folder, self._study, self._warn = folder, study, warn
        checkpoints = Checkpoints(folder.path / "checkpoints", warn) if folder else None
        self.states = StateStore(checkpoints, study.options.checkpoint_seconds)
        self._asked = study.describe(with_digests=bool(folder) or hosts.count() > 1)
        hosts.check_same(
            {name: self._asked.get(name) for name in ("problem", "optimizers", "jax")}
            | {"reference": self._asked["options"]["reference"]}
            | {"runs": {"digest": digest(list(map(listing, study.runs)))}}
        )
        self._lock, self._tabled = threading.Lock(), time.monotonic()
        self._writable: Folder | None = None
        self._read()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the folder for this study. Afterwards nothing more is written to it."""
        with contextlib.ExitStack() as stack:
            if folder := self.folder:
                hosts.decide(lambda: stack.enter_context(folder.locked(self._warn)))
                self._read()  # Another scan may have ended since the first look.
                self.note_assumption(", ".join(self._merged.assumed))
                for warning in self._merged.warnings if hosts.is_leader() else ():
                    self._warn(warning)
            try:
                yield
            finally:
                self.states.close()
                with self._lock:
                    self._writable = None

    @property
    def reruns(self) -> list[Rerun]:
        """Where today's code has yet to show that it repeats the folder's runs."""
        return self._merged.reruns

    def evidence(self) -> Evidence:
        return Evidence(
            list(self.runs.values()), self.settings, self.folder.path if self.folder else None
        )

    def set_progress(self, plan: dict[str, Any] | None, *, unfinished: bool = False) -> None:
        """Writes the settings. Nothing is written before, so a study that cannot run leaves none.

        `unfinished` says that a strategy has more runs to choose.
        """
        self.settings["unfinished"] = unfinished
        self.settings["plan"] = plan or self.settings["plan"]
        if not self._writable:
            self._writable = self.folder
            self._write(lambda folder: list(map(folder.supersede, self._merged.superseded)))
            self._drop_needless_states(self.runs.values())
        self._write(lambda folder: folder.write_settings(self.settings))
        self.write_table()

    def keep_inputs(self, inputs: dict[str, Any]) -> None:
        """Records what a user's trainer depends on."""
        if inputs != self.settings["inputs"]:
            self.settings["inputs"] = inputs
            self._write(lambda folder: folder.write_settings(self.settings))

    def note_assumption(self, changed: str) -> None:
        """Records any change that the user has said makes no difference."""
        if changed:
            self.settings["assumed_unchanged"] = [
                *self.settings.get("assumed_unchanged", ()),
                changed,
            ]

    def add(self, runs: Sequence[Run]) -> None:
        """Lists those of `runs` that are new, and marks the stopped and the failed as running."""
        if new := [run for run in runs if run.run_id not in self.runs]:
            self.runs |= {run.run_id: run for run in new}
            self.settings["runs"] = [*self.settings["runs"], *map(listing, new)]
            self._write(lambda folder: folder.write_settings(self.settings))
        for run in (self.runs[run.run_id] for run in runs):
            if run.status == Status.STOPPED:
                self.runs[run.run_id] = dataclasses.replace(run, status=Status.RUNNING)
            elif run.status == Status.FAILED:
                self.runs[run.run_id] = Run(**listing(run))

    def update(self, runs: Sequence[Run], *, write: bool) -> None:
        """Takes in how some listed runs now stand, and if `write`, puts that in their files."""
        self.runs.update({run.run_id: run for run in runs})
        if write and runs:
            self._write(lambda folder: self._write_runs(folder, runs))
            self._drop_needless_states(runs)

    def branch(self, pilot: Run, batch_size: int) -> Branch | None:
        """The outcome of the pilot's branch at that size, if it has one yet."""
        return next((x for x in self.branches(pilot) if x.batch_size == batch_size), None)

    def branches(self, pilot: Run) -> list[Branch]:
        return [Branch(*x) for x in self.settings.get("branches", {}).get(pilot.run_id, ())]

    def branch_checks(self, pilot: Run, batch_size: int) -> int | None:
        """The examples that the evaluations of that branch took. Format 1 did not count them."""
        checked = self.settings.get("branch_checks", {}).get(pilot.run_id, {})
        return cast("int | None", checked.get(str(batch_size)))

    def add_branch(self, pilot: Run, branch: Branch, examples_checked: int) -> None:
        checked = self.settings.setdefault("branch_checks", {}).setdefault(pilot.run_id, {})
        checked[str(branch.batch_size)] = examples_checked
        self.settings.setdefault("branches", {}).setdefault(pilot.run_id, []).append(branch)
        self._write(lambda folder: folder.write_settings(self.settings))

    def write_table(self) -> None:
        self._write(lambda folder: folder.write_table(list(self.runs.values())))

    def _read(self) -> None:
        def read() -> tuple[Merged, list[Run]]:
            old = self.folder and self.folder.read_settings()
            if not (self.folder and old) or self.folder.has_only_failures(old):
                return Merged(self._asked | {"runs": [], "plan": {}}, [], [], [], []), []
            merged = merge(old, self._asked, self._study, self.folder.path)
            runs = self.folder.read_runs(merged.settings)
            return merged, [Run(**listing(x)) if x.run_id in merged.superseded else x for x in runs]

        self._merged, runs = hosts.decide(read)
        self.settings, self.runs = self._merged.settings, {run.run_id: run for run in runs}

    def _write(self, write: Callable[[Folder], object]) -> None:
        with self._lock:
            if folder := self._writable:
                hosts.decide(lambda: write(folder))

    def _write_runs(self, folder: Folder, runs: Sequence[Run]) -> None:
        for run in runs:
            folder.write_run(run)
        if time.monotonic() > self._tabled + TABLE_SECONDS:
            folder.write_table(list(self.runs.values()))
            self._tabled = time.monotonic()

    def _drop_needless_states(self, runs: Iterable[Run]) -> None:
        """An exhausted or stopped run keeps its checkpoint, in case it is to go on."""
        for run in runs:
            if run.status in (Status.REACHED, Status.COMPLETED, Status.DIVERGED):
                self.states.drop(run.run_id)
                self.states.drop(twin_name(run.run_id))


def twin_name(run_id: str) -> str:
    """The name of the state of a run's twin, which has the same start and other batches."""
    return f"{run_id}-twin"
