"""The trainer that drives a user's own function or command, a few runs at a time.

Each run that is alive is a `LiveRun`, which a thread of its own follows. Such a run has no state
that we could keep. When it reaches its step limit, the driver asks the strategy whether to extend
it. If not, it is stopped.
"""

import contextlib
import dataclasses
import errno
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from cbs_jax.core.options import Options
from cbs_jax.core.run import Run, Status, place_of
from cbs_jax.errors import InputError, option
from cbs_jax.logs.judging import Judge, is_cut_short
from cbs_jax.logs.reports import Failure
from cbs_jax.store.folder import writing
from cbs_jax.store.resuming import if_unchanged
from cbs_jax.store.run_store import RunStore
from cbs_jax.trainers.external.base import ExternalTrainer
from cbs_jax.trainers.external.inputs import listed, recognised
from cbs_jax.trainers.external.interface import (
    GRACE_SECONDS,
    START,
    Training,
    UserTrainer,
)
from cbs_jax.trainers.protocol import Job, Stop, Stopped, Watcher

POLL_SECONDS = 0.2
# Over fewer seconds than this, the times of reports say more about pipes and threads than steps.
_SHORTEST_TIMED = 0.02
_CUT_SHORT = (
    "The trainer ended without an error at step {:,}, short of its budget, as when a job is "
    "pre-empted. If it ends there again, that is taken for its own limit."
)

_LAST_LINES = 10
_LAST_CHARACTERS = 2000
_FULL_BYTES = 2**20


class LiveRun:
    """A run that is alive. At its job's limit it pauses, until it gets another job or is ended."""

    def __init__(
        self, job: Job, training: Training, log: TextIO, options: Options, news: threading.Event
    ) -> None:
        """`news` is set whenever it pauses or has gone."""
        self.job: Job | None = job
        self.name = job.run.run_id
        self.is_paused = False
        self._training = training
        self._log = log
        self._options = options
        self._news = news
        self._judge = Judge(job.run, options.target)
        self._limit = job.limit
        self._change = threading.Condition()
        self.is_ended = False
        self._failure: str | None = None
        # What kept it from writing its log or its own files, which every later run would meet.
        self.disk_error: OSError | None = None
        self._heard = time.monotonic()  # When it last reported.
        self._first = (0, 0.0)  # The step and the time of its first report.
        self._is_timed = options.timing and options.jobs == 1
        self._gone_by: float | None = None
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def is_gone(self) -> bool:
        """Whether it has ended, or is a function that has had its time to."""
        return self._gone_by is not None and time.monotonic() >= self._gone_by

    def go_on(self, job: Job) -> None:
        with self._change:
            self.job = job
            self._limit = job.limit
            self.is_paused = False
            self._heard = time.monotonic()
            self._change.notify()

    def end(self, grace: float = GRACE_SECONDS) -> None:
        """Ends it without waiting. What it reports from now on is ignored."""
        with self._change:
            if not self.is_ended:
                self.is_ended = True
                self._gone_by = self._gone_by or time.monotonic() + grace + 1
                threading.Thread(target=self._training.end, args=[grace], daemon=True).start()
            self._change.notify()

    def kill(self) -> None:
        self._training.end(0)

    def end_if_silent(self) -> None:
        limit = self._options.silence_limit
        with self._change:
            if not (self.is_paused or self.is_ended) and time.monotonic() > self._heard + limit:
                if self._judge.has_final_loss:
                    self._judge.finish()
                self._fail(
                    f"reported no step and loss for {limit:g} seconds, the "
                    f"{option('silence_limit')}"
                )
                self.end(min(limit, GRACE_SECONDS))

    def record(self) -> Run:
        """The run as it stands."""
        with self._change:
            run = self._judge.record()
            step, then = self._first
            if self._failure:
                run = dataclasses.replace(run, curve={}, final_loss=None)
                return dataclasses.replace(run, status=Status.FAILED, failure=self._failure)
            # The steps before the first report are given the same pace, and starting up no time.
            timed = self._judge.step - step if self._is_timed else 0
            span = self._heard - then
            seconds = span * run.steps / timed if timed > 0 and span > _SHORTEST_TIMED else None
            # A trainer's own timing leaves out its evaluations and our pauses.
            seconds = (run.seconds or seconds) if self._options.timing else None
            status = Status.STOPPED if self.is_paused else run.status
            return dataclasses.replace(run, status=status, seconds=seconds)

    def _follow(self) -> None:
        try:
            with contextlib.closing(self._training.reports(self._log)) as reports:
                is_whole = all(map(self._take, reports))
            with self._change:
                if is_whole and not self.is_ended:
                    self._judge.finish()
        except Failure as failure:
            self._fail(str(failure))
        except BaseException as error:
            # Nothing may leave the study waiting.
            self.disk_error = error if isinstance(error, OSError) else None
            self._fail(f"could not be followed ({error!r})")
        finally:
            with self._change, contextlib.suppress(OSError):
                self._gone_by = time.monotonic()
                self._log.close()
            self._news.set()

    def _take(self, report: object) -> bool:
        """Returns whether more reports are wanted."""
        with self._change:
            if self.is_ended:
                return False
            self._judge.add(report, self._limit)
            self._heard = time.monotonic()
            if not self._first[1]:
                self._first = self._judge.step, self._heard
            if self._judge.status.has_ended:
                return False
            if (
                self.job
                and self._limit <= self._judge.step
                and self._limit < self.job.run.max_steps
            ):
                self.is_paused = True
                self._is_timed = False
                self._news.set()
                self._change.wait_for(lambda: self.is_ended or not self.is_paused)
            return not self.is_ended

    def _fail(self, cause: str) -> None:
        """Records the cause with the log's last lines, unless the run is already over."""
        with self._change:
            if self._judge.has_evaluated_the_end and not self._judge.status.has_ended:
                self._judge.finish()
            if self.is_ended or self._judge.status.has_ended or self._log.closed:
                return
            self._failure = f"The trainer {cause}."
            with contextlib.suppress(OSError):
                self._failure = "\n".join([self._failure, *_tail(self._log)])
            for number in errno.ENOSPC, errno.EDQUOT:
                if os.strerror(number) in self._failure:
                    self.disk_error = OSError(number, os.strerror(number))
            # Some writers, such as torch.save, do not say why they failed.
            with contextlib.suppress(OSError):
                disk = shutil.disk_usage(".")
                if disk.free < _FULL_BYTES < disk.total:
                    self.disk_error = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class DrivenTrainer(ExternalTrainer):
    """Meets the protocol `Trainer`. A run that is ended before its time has to start again."""

    def __init__(self, trainer: UserTrainer, options: Options) -> None:
        super().__init__(trainer, options)
        self._waiting: list[Job] = []
        self._live: dict[int, LiveRun] = {}  # By the number of the job that each takes up.
        self._news = threading.Event()
        # The runs that ended by themselves in this study, and may prove to have been cut short.
        self._ended_alone: set[str] = set()
        self._has_looked_through_project = False

    @contextlib.contextmanager
    def continuing(self, store: RunStore, watcher: Watcher) -> Iterator[None]:
        self._store = store
        self._watcher = watcher
        failed = (run for run in store.runs.values() if run.status == Status.FAILED)
        self._failed_at = {run.run_id: run.steps for run in failed}
        if "inputs" not in store.settings:  # Format 2 took every such run for exhausted.
            self._ended_alone = set(store.runs)
        with recognised(self._user, store, self.options.assume_unchanged) as self._inputs:
            self._fail_those_cut_short()
            yield

    def prepare(self, store: RunStore, stop: Stop, watcher: Watcher) -> dict[str, Any]:
        self._stop = stop
        return {"summary": f"{self._user.identity()['text']}, {self.options.jobs} at a time"}

    def submit(self, job: Job) -> None:
        if live := self._paused(job.run):
            live.go_on(job)
        else:
            self._waiting.append(job)

    def examples_to_repeat(self, run: Run) -> int:
        return 0 if self._paused(run) else run.sfo

    def wait(self, on_tick: Callable[[], None]) -> list[tuple[Job, Run]]:
        """A paused run that has not been asked to go on is ended, to free what it holds."""
        for live in self._live.values():
            if live.job is None:
                live.end()
        while True:
            self._news.clear()
            looks = [self._look_at(live) for live in self._live.values()]
            done = [look for look in looks if look]
            self._live = {n: x for n, x in self._live.items() if x.job or not x.is_gone}
            self._follow_inputs(has_run_ended=bool(done))
            on_tick()
            if done:
                self._fail_those_cut_short()
                return [(job, self._store.runs[run.run_id]) for job, run in done]
            if self._stop.is_set():
                self._store.update(
                    [self._store.runs[x.name] for x in self._live.values()], write=True
                )
                raise Stopped
            self._start_waiting()
            self._news.wait(POLL_SECONDS)

    def close(self) -> None:
        try:
            for live in self._live.values():
                live.end()
            while not all(live.is_gone for live in self._live.values()):
                time.sleep(0.02)
        finally:
            for live in self._live.values():
                live.kill()

    def _paused(self, run: Run) -> LiveRun | None:
        alive = (live for live in self._live.values() if live.is_paused and not live.is_ended)
        return next((live for live in alive if live.name == run.run_id), None)

    def _look_at(self, live: LiveRun) -> tuple[Job, Run] | None:
        """Brings the store up to date, and returns the run's job if that is done."""
        job = live.job
        if not job:
            return None
        live.end_if_silent()
        is_done = live.is_paused or live.is_gone
        run = live.record()
        is_final = is_done or run.status.has_ended
        # A run that has started again says nothing new until it has caught up.
        if is_final or run.steps >= self._store.runs[run.run_id].steps:
            self._store.update([run], write=is_final)
        if not is_done:
            return None
        if live.disk_error:
            with writing(f"the files of {place_of(run)}"):
                raise live.disk_error
        if run.status == Status.FAILED:
            self._watcher.warn(f"{place_of(run)}: {run.failure}")
        elif not math.isclose(run.steps, self._failed_at.get(run.run_id, -1), rel_tol=0.1):
            self._ended_alone.add(run.run_id)
        live.job = None
        return job, run

    def _fail_those_cut_short(self) -> None:
        """Such a run measured nothing, and repeating the study tries it again."""
        runs = self._store.runs
        is_told = self._user.uses_budget
        for run in [runs[name] for name in self._ended_alone]:
            if run.status != Status.EXHAUSTED or run.steps >= run.max_steps:
                self._ended_alone.discard(run.run_id)
            elif is_cut_short(run, runs.values(), is_told):
                failure = _CUT_SHORT.format(run.steps)
                failed = dataclasses.replace(run, status=Status.FAILED, failure=failure)
                self._store.update([failed], write=True)
                self._watcher.warn(f"{place_of(run)}: {failure}")

    def _follow_inputs(self, *, has_run_ended: bool) -> None:
        with writing("the record of the trainer's files"):
            self._inputs.take_notes()
        if has_run_ended:
            self._inputs.after_run(thorough=not self._has_looked_through_project)
            self._has_looked_through_project = True
            self._store.keep_inputs(self._inputs.to_dict())

    def _is_unchanged(self) -> bool:
        """No run starts after an edit. Those that have begun may end, and then this raises."""
        self._inputs.after_run(thorough=False)
        edited = self._inputs.edited_files()
        if edited and not self._live:
            raise InputError(
                f"the trainer has changed during the study, in {listed(edited)}; its finished runs "
                f"stand, so undo that and repeat the command. {if_unchanged()}"
            )
        if not self._live:
            self._inputs.before_runs()
        return not edited

    def _start_waiting(self) -> None:
        free = [number for number in range(self.options.jobs) if number not in self._live]
        if not (free and self._waiting and self._is_unchanged()):
            return
        for number in free[: len(self._waiting)]:
            job = self._waiting.pop(0)
            before = self._store.runs[job.run.run_id]
            run = job.run
            run = dataclasses.replace(run, examples_repeated=before.examples_repeated + before.sfo)
            training = self._user.training(self._trial(run, number))
            work = job._replace(run=run), training, self._log_of(run)
            self._live[number] = LiveRun(*work, self.options, self._news)

    def _log_of(self, run: Run) -> TextIO:
        folder = self._store.folder
        if not folder:
            return tempfile.TemporaryFile("a+", 1, "utf-8", errors="replace")
        file = folder.path / "logs" / f"{run.run_id}.log"
        with writing(file):
            file.parent.mkdir(exist_ok=True)
            return file.open("a+", 1, "utf-8", errors="replace")


def _tail(log: TextIO) -> list[str]:
    log.flush()
    size = os.fstat(log.fileno()).st_size
    end = os.pread(log.fileno(), _LAST_CHARACTERS, max(size - _LAST_CHARACTERS, 0))
    lines = [x for x in end.decode(errors="replace").splitlines() if x.strip()]
    starts = (number for number, line in enumerate(lines, 1) if line.startswith(START))
    return lines[max(starts, default=0) :][-_LAST_LINES:]
