"""The trainer that starts nothing. It names the runs that it wants, and reads their logs later.

It knows no scheduler, so a run that is still going looks like one that was killed. Either is
asked for again, with a new log, and whichever log is whole first counts.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cbs_jax.core.options import MAX_STEPS, Options
from cbs_jax.core.run import Run, Status, place_of
from cbs_jax.logs.judging import Judge
from cbs_jax.logs.reports import EXIT_MARK, START_MARK, Failure, Report, checked, fields_in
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
# What Python says of a crash, and what a shell or a scheduler says of a job that it ends.
_CRASH = re.compile(r"Traceback|Error\b")
_KILLED = re.compile(r"error:|Killed|Terminated|CANCELLED|(?i:pre-?empt)")
_EXIT = re.compile(rf"{EXIT_MARK} (\d+)")
# Each run has its own, below those that a system hands out, since two may share a node.
_PORTS = range(20_000, 32_000)


class Attempt(NamedTuple):
    """One start of a run, as its log has it.

    Attributes:
        last_lines: Those after its last report.
        is_marked: Whether our script started it, and so notes its `exit_code` unless it is killed.
    """

    reports: list[Report]
    last_lines: list[str]
    is_marked: bool = False
    exit_code: int | None = None

    @property
    def step(self) -> int:
        return self.reports[-1].step if self.reports else 0

    @property
    def has_crashed(self) -> bool:
        if self.exit_code is not None:
            return self.exit_code != 0
        return any(map(_CRASH.search, self.last_lines))

    @property
    def may_have_ended(self) -> bool:
        """Whether nothing speaks against its having ended by itself."""
        if self.is_marked or self.has_crashed:
            return self.exit_code == 0
        return not any(map(_KILLED.search, self.last_lines))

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
        logs = [log for log in self._folder.glob("*.log") if self._read(log)[0].reports]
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
        log = self._log_of(run, len(self._logs_of(run)) + 1)
        port = _PORTS[zlib.crc32(str(log).encode()) % len(_PORTS)]
        command = self._command.filled(self._trial(run, job=0), port)
        return {"run_id": run.run_id, "command": command, "log": str(log)}

    def _outcome(self, run: Run) -> Run:
        """The run as its first whole attempt has it. Without one, it is running or has failed."""
        logs, failures = self._logs_of(run), []
        trained = run.batch_size * sum(attempts[-1].step for attempts in logs)
        for attempt in itertools.chain(*logs):
            try:
                measured = self._judged(run, attempt)
            except Failure as cause:
                failures.append("\n".join([f"The trainer {cause}.", *attempt.last_lines]))
            else:
                seconds = measured.seconds if self.options.timing else None
                repeated = max(trained - measured.sfo, 0)
                return dataclasses.replace(measured, seconds=seconds, examples_repeated=repeated)
        run = dataclasses.replace(run, failure=failures[-1] if failures else None)
        # A crash that comes twice at one step, as when memory runs out, would come again.
        crashes = [attempts[-1].step for attempts in logs if attempts[-1].has_crashed]
        is_hopeless = len(set(crashes)) < len(crashes)
        if len(logs) >= ATTEMPTS or is_hopeless:
            return dataclasses.replace(run, status=Status.FAILED, examples_repeated=trained)
        return run

    def _judged(self, run: Run, attempt: Attempt) -> Run:
        """Raises `Failure` unless the attempt shows how the run ended."""
        judge, target = Judge(run, self.options.target), self.options.target
        for report in attempt.reports:
            judge.add(report._asdict())
            if judge.status.has_ended:
                return judge.record()
        if target is None:
            is_near = judge.has_final_loss and attempt.may_have_ended
            if is_near or judge.has_evaluated_the_end:
                judge.finish()
                return judge.record()
        elif attempt.reports and attempt.may_have_ended:
            judge.finish()
            is_past_target = judge.status == Status.REACHED and judge.report.loss <= target
            if is_past_target or self._ended_by_itself(run, attempt, target):
                return judge.record()
        raise Failure(_why_unfinished(attempt, target))

    def _ended_by_itself(self, run: Run, attempt: Attempt, target: float) -> bool:
        """Whether it took all the steps that it was given, or that it gives itself."""
        last = attempt.reports[-1]
        given_cap = run.max_steps if run.max_steps < MAX_STEPS else math.inf
        if attempt.ends_near(min(last.max_steps or math.inf, given_cap)):
            return True
        # Short of a cap, a time limit also ends a job twice at one step. It leaves no exit code.
        has_cap = last.max_steps or given_cap < math.inf
        if attempt.exit_code == 0 and (last.loss <= target or not has_cap):
            return True
        if attempt.exit_code is None and has_cap and last.loss > target:
            return False
        # A trainer's own cap is in steps or in epochs. It shows where one run has ended twice.
        return any(
            attempt.ends_near(own) and _SHORT * attempt.step <= own
            for size, steps in self._repeated_ends()
            for own in (steps, steps * size / run.batch_size)
        )

    def _repeated_ends(self) -> Iterator[tuple[int, int]]:
        for run in self._store.runs.values():
            attempts = itertools.chain(*self._logs_of(run))
            ends = [attempt.step for attempt in attempts if attempt.may_have_ended]
            if ends.count(max(ends, default=0)) > 1:
                yield run.batch_size, max(ends)

    def _logs_of(self, run: Run) -> list[list[Attempt]]:
        """The attempts in each of its logs."""
        logs = (self._log_of(run, number) for number in itertools.count(1))
        return list(map(self._read, itertools.takewhile(Path.exists, logs)))

    def _log_of(self, run: Run, number: int) -> Path:
        return self._folder / f"{run.run_id}.{number}.log"

    def _read_log(self, log: Path) -> list[Attempt]:
        with log.open(encoding="utf-8", errors="replace") as stream:
            attempts = list(_attempts_in(iter(lambda: stream.readline(LONGEST_LINE), "")))

        def shown(lines: list[str]) -> list[str]:
            return [self._command.hidden(line)[:_LAST_CHARACTERS] for line in lines]

        return [attempt._replace(last_lines=shown(attempt.last_lines)) for attempt in attempts]


def _attempts_in(lines: Iterable[str]) -> Iterator[Attempt]:
    """A job that is requeued goes on in the same log, from its start or from a checkpoint."""
    attempt = Attempt([], [])
    for line in filter(None, map(str.strip, lines)):
        report, exited = _report_in(line), _EXIT.search(line)
        if line.endswith(START_MARK):
            yield from [attempt] if attempt.reports else []
            attempt = Attempt([*attempt.reports], [], is_marked=True)
        elif exited:
            attempt = attempt._replace(exit_code=int(exited[1]))
        elif report is None:
            attempt.last_lines[:] = [*attempt.last_lines[1 - _LAST_LINES :], line]
        else:
            if report.step < attempt.step:
                yield from [] if attempt.is_marked else [attempt]
                kept = [earlier for earlier in attempt.reports if earlier.step < report.step]
                attempt = Attempt(kept, [], attempt.is_marked)
            attempt.reports.append(report)
            attempt.last_lines.clear()
    yield attempt


def _report_in(line: str) -> Report | None:
    with contextlib.suppress(Failure):
        return checked(fields) if (fields := fields_in(line)) else None
    return None


def _why_unfinished(attempt: Attempt, target: float | None) -> str:
    where = f"after step {attempt.step:,}" if attempt.reports else "before it reported a loss"
    if attempt.has_crashed:
        return f"ended with an error {where}"
    if not attempt.may_have_ended:
        return f"was killed {where}, or is still running"
    if not attempt.reports:
        return 'has reported nothing such as {"step": 10, "loss": 2.3}'
    cure = "report at its last step" if target is None else 'report that as "max_steps"'
    return (
        f"has no report after step {attempt.step:,}, as when a job is pre-empted or still "
        f"running; if it means to end there, make it {cure}"
    )
