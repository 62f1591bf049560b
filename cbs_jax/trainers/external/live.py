"""A run of a user's trainer while it is alive, followed by a thread of its own."""

import contextlib
import dataclasses
import errno
import os
import shutil
import threading
import time
from typing import TextIO

from cbs_jax.core.options import Options
from cbs_jax.core.run import Run, Status
from cbs_jax.trainers.external.interface import GRACE_SECONDS, START, Failure, Training
from cbs_jax.trainers.external.judging import Judge
from cbs_jax.trainers.protocol import Job

_LAST_LINES, _LAST_CHARACTERS = 10, 2000
_FULL_BYTES = 2**20


class LiveRun:
    """It pauses at its job's limit, until it is given a further job or is ended."""

    def __init__(
        self, job: Job, training: Training, log: TextIO, options: Options, news: threading.Event
    ) -> None:
        """`news` is set whenever it pauses or has gone."""
        self.job: Job | None = job
        self.name, self.is_paused = job.run.run_id, False
        self._training, self._log, self._options, self._news = training, log, options, news
        self._judge, self._limit = Judge(job.run, options.target), job.limit
        self._change, self.is_ended = threading.Condition(), False
        self._failure: str | None = None
        # What kept it from writing its log or its own files, which every later run would meet.
        self.disk_error: OSError | None = None
        self._heard, self._first = time.monotonic(), (0, 0.0)
        self._is_timed = options.timing and options.jobs == 1
        self._gone_by: float | None = None
        threading.Thread(target=self._follow, daemon=True).start()

    @property
    def is_gone(self) -> bool:
        """Whether it has ended, or is a function that has had its time to."""
        return self._gone_by is not None and time.monotonic() >= self._gone_by

    def go_on(self, job: Job) -> None:
        with self._change:
            self.job, self._limit = job, job.limit
            self.is_paused, self._heard = False, time.monotonic()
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
                self._fail(f"reported no step and loss for {limit:g} seconds, the silence_limit")
                self.end(min(limit, GRACE_SECONDS))

    def record(self) -> Run:
        """The run as it stands."""
        with self._change:
            run, (step, then) = self._judge.record(), self._first
            if self._failure:
                run = dataclasses.replace(run, curve={}, final_loss=None)
                return dataclasses.replace(run, status=Status.FAILED, failure=self._failure)
            # The steps before the first report are given the same pace, and starting up no time.
            timed = self._judge.step - step if self._is_timed else 0
            seconds = (self._heard - then) * run.steps / timed if timed > 0 else None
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
            self._first = self._first if self._first[1] else (self._judge.step, self._heard)
            if self._judge.status.has_ended:
                return False
            if (
                self.job
                and self._limit <= self._judge.step
                and self._limit < self.job.run.max_steps
            ):
                self.is_paused, self._is_timed = True, False
                self._news.set()
                self._change.wait_for(lambda: self.is_ended or not self.is_paused)
            return not self.is_ended

    def _fail(self, cause: str) -> None:
        """Records the cause with the log's last lines, unless the run is already over."""
        with self._change:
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


def _tail(log: TextIO) -> list[str]:
    log.flush()
    size = os.fstat(log.fileno()).st_size
    end = os.pread(log.fileno(), _LAST_CHARACTERS, max(size - _LAST_CHARACTERS, 0))
    lines = [x for x in end.decode(errors="replace").splitlines() if x.strip()]
    starts = (number for number, line in enumerate(lines, 1) if line.startswith(START))
    return lines[max(starts, default=0) :][-_LAST_LINES:]
