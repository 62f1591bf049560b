"""The trainer that starts nothing. It names the runs that it wants, and reads their logs later.

It knows no scheduler, so a run that is still going looks like one that was pre-empted. Either is
asked for again, with a new log, and whichever log is whole first counts.
"""

import contextlib
import dataclasses
import functools
import itertools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cbs_jax.core.options import Options
from cbs_jax.core.run import Run, Status, place_of
from cbs_jax.logs.judging import Judge
from cbs_jax.logs.reports import Failure, Report, checked, fields_in
from cbs_jax.store.folder import writing
from cbs_jax.store.run_store import RunStore
from cbs_jax.trainers.external.base import ExternalTrainer
from cbs_jax.trainers.external.command import LONGEST_LINE, Command
from cbs_jax.trainers.external.inputs import recognise_queued
from cbs_jax.trainers.protocol import Job, Stop, Stopped, Watcher

ATTEMPTS = 3
_LAST_LINES, _LAST_CHARACTERS = 10, 200
# A trainer may round its budget down to this share, as to whole epochs.
_SHORT = 0.9
# What Python, a shell or a scheduler says when a run does not end by itself.
_ABORTED = re.compile(r"Traceback|Error\b|error:|Killed|Terminated|CANCELLED|(?i:pre-?empt)")
# Each run has its own, below those that a system hands out, since two may share a node.
_PORTS = range(20_000, 32_000)


class Attempt(NamedTuple):
    """What one log holds: its reports, and the last lines after them."""

    reports: list[Report]
    last_lines: list[str]

    @property
    def step(self) -> int:
        return self.reports[-1].step if self.reports else 0

    @property
    def may_have_ended(self) -> bool:
        return bool(self.reports) and not any(map(_ABORTED.search, self.last_lines))

    def ends_near(self, steps: float) -> bool:
        """Whether it came within 1% of so many steps, or had no further report due by then."""
        before = self.reports[-2].step if self.reports[1:] else 0
        return self.step >= 0.99 * steps or 2 * self.step - before > steps


class QueuedTrainer(ExternalTrainer):
    """Meets the protocol `Trainer`. It stops the study once every job waits for a log."""

    def __init__(self, command: Command, options: Options) -> None:
        super().__init__(command, options)
        self._command = command
        self._waiting: list[Job] = []
        self._read = functools.cache(self._read_log)

    @contextlib.contextmanager
    def continuing(self, store: RunStore, watcher: Watcher) -> Iterator[None]:
        assert store.folder
        self._store, self._watcher = store, watcher
        self._folder = store.folder.path.absolute() / "queue"
        # A trainer that has not reported anything yet may still be mended.
        logs = [log for log in self._folder.glob("*.log") if self._read(log).reports]
        recognise_queued(self._command, store, self.options.assume_unchanged, logs)
        yield

    def prepare(self, store: RunStore, stop: Stop, watcher: Watcher) -> dict[str, Any]:
        return {"summary": f"{self._command.identity()['text']}, through a queue"}

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def wait(self, on_tick: Callable[[], None]) -> list[tuple[Job, Run]]:
        judged = [(job, self._outcome(job.run)) for job in self._waiting]
        done = [(job, run) for job, run in judged if run.status.has_ended]
        self._waiting = [job for job, run in judged if not run.status.has_ended]
        if done:
            self._store.update([run for _, run in done], write=True)
            return done
        for _, run in judged:
            if run.failure:
                self._watcher.warn(f"asking again for {place_of(run)}: {run.failure}")
        self._store.settings["study"]["next"] = [self._request(run) for _, run in judged]
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        raise Stopped

    def _request(self, run: Run) -> dict[str, Any]:
        log = self._log_of(run, len(self._attempts_at(run)) + 1)
        port = _PORTS[zlib.crc32(str(log).encode()) % len(_PORTS)]
        command = self._command.filled(self._trial(run, job=0), port)
        return {"run_id": run.run_id, "command": command, "log": str(log)}

    def _outcome(self, run: Run) -> Run:
        """The run as its first whole log has it. Without one, it is running or has failed."""
        attempts, failure = self._attempts_at(run), None
        trained = run.batch_size * sum(attempt.step for attempt in attempts)
        for attempt in attempts:
            try:
                measured = self._judged(run, attempt)
            except Failure as cause:
                failure = "\n".join([f"The trainer {cause}.", *attempt.last_lines])
            else:
                seconds = measured.seconds if self.options.timing else None
                repeated = trained - measured.sfo
                return dataclasses.replace(measured, seconds=seconds, examples_repeated=repeated)
        if len(attempts) >= ATTEMPTS:
            return dataclasses.replace(
                run, status=Status.FAILED, failure=failure, examples_repeated=trained
            )
        return dataclasses.replace(run, failure=failure)

    def _judged(self, run: Run, attempt: Attempt) -> Run:
        """Raises `Failure` unless the log shows how the run ended."""
        judge = Judge(run, self.options.target)
        for report in attempt.reports:
            judge.add(report._asdict())
            if judge.status.has_ended:
                return judge.record()
        has_ended = judge.has_final_loss or not attempt.reports
        if self.options.target is not None and attempt.reports:
            # A trainer may stop by itself at the target.
            is_at_target = judge.report.loss <= self.options.target
            has_ended = is_at_target or self._is_at_its_cap(run, attempt)
        if has_ended:
            judge.finish()
        is_bound = judge.status == Status.EXHAUSTED
        if not has_ended or (is_bound and not self._is_at_its_cap(run, attempt)):
            raise Failure(
                f"has not finished: its log ends at step {attempt.step:,}, as when a job is "
                "pre-empted or still running"
            )
        return judge.record()

    def _is_at_its_cap(self, run: Run, attempt: Attempt) -> bool:
        """Whether it took all the steps that it was given, or that it gives itself."""
        if not attempt.may_have_ended:
            return False
        cap = attempt.reports[-1].max_steps or (run.max_steps if self._command.uses_budget else 0)
        if cap and attempt.ends_near(cap):
            return True
        if attempt.step < _SHORT * cap:
            return False
        # A trainer's own cap is in steps or in epochs. It shows where one run has ended twice.
        return any(
            attempt.ends_near(own) and _SHORT * attempt.step <= own
            for size, steps in self._own_caps()
            for own in (steps, steps * size / run.batch_size)
        )

    def _own_caps(self) -> Iterator[tuple[int, int]]:
        for run in self._store.runs.values():
            ends = [attempt.step for attempt in self._attempts_at(run) if attempt.may_have_ended]
            if ends.count(max(ends, default=0)) > 1:
                yield run.batch_size, max(ends)

    def _attempts_at(self, run: Run) -> Sequence[Attempt]:
        logs = (self._log_of(run, number) for number in itertools.count(1))
        return list(map(self._read, itertools.takewhile(Path.exists, logs)))

    def _log_of(self, run: Run, attempt: int) -> Path:
        return self._folder / f"{run.run_id}.{attempt}.log"

    def _read_log(self, log: Path) -> Attempt:
        reports: list[Report] = []
        lines: list[str] = []
        with log.open(encoding="utf-8", errors="replace") as stream:
            while line := stream.readline(LONGEST_LINE):
                report = _report_in(line)
                if report is None:
                    lines = [*lines[1 - _LAST_LINES :], line.strip()] if line.strip() else lines
                    continue
                # A job that is requeued goes on in the same log, from its start or a checkpoint.
                if reports and report.step < reports[-1].step:
                    reports = [earlier for earlier in reports if earlier.step < report.step]
                reports.append(report)
                lines = []
        return Attempt(reports, [self._command.hidden(x)[:_LAST_CHARACTERS] for x in lines])


def _report_in(line: str) -> Report | None:
    with contextlib.suppress(Failure):
        return checked(fields) if (fields := fields_in(line)) else None
    return None
