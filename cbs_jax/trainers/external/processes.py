"""Ends the processes of a user's command, even if the study's own process has been killed.

Run as a script, this is the watchdog. It imports nothing of cbs_jax, so that it starts at once.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Collection, Iterable, Iterator
from typing import Self

import psutil

# A run's processes inherit this variable, by which those that leave its session are found.
MARK = "CBS_JAX_RUN"


def end_all(mark: str, sessions: Collection[int], grace: float) -> None:
    """Ends the processes of these `sessions`, and those whose mark begins with `mark`.

    SIGTERM lets a launcher such as srun cancel its job. What ignores that is killed.
    """
    members = list(_members(mark, sessions))
    deadline = time.monotonic() + grace
    _signal(members, signal.SIGTERM)
    while any(map(_is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.02)
    _signal(_members(mark, sessions), signal.SIGKILL)


class Watchdog:
    """A process that ends a study's runs when its input closes, as it does if the study dies."""

    def __init__(self, grace: float) -> None:
        self._mark = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self._mark, str(grace)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            # A signal to the study's whole group must not reach it.
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.communicate()

    def new_mark(self) -> str:
        return f"{self._mark}-{next(self._numbers)}."

    def watch(self, session: int) -> None:
        self._tell(session)

    def forget(self, session: int) -> None:
        self._tell(-session)

    def _tell(self, number: int) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # The study may have ended.
            self._process.stdin.write(f"{number}\n".encode())


def _members(mark: str, sessions: Collection[int]) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            is_in_session = os.getsid(process.pid) in sessions
            if is_in_session or process.environ().get(MARK, "").startswith(mark):
                yield process


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def _watch(mark: str, grace: float) -> None:
    sessions: set[int] = set()
    for number in map(int, sys.stdin):
        if number > 0:
            sessions.add(number)
        else:
            sessions.discard(-number)
    end_all(mark, sessions, grace)


if __name__ == "__main__":
    _watch(sys.argv[1], float(sys.argv[2]))
