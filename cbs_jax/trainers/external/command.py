"""A user's command as a trainer."""

import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import psutil

from cbs_jax.errors import InputError
from cbs_jax.results.run import digest
from cbs_jax.trainers.external.interface import GRACE_SECONDS, START, Failure, Trial

_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
# The files among a command's arguments that decide what it trains.
_CODE = ".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".jl", ".r"
# A run's processes inherit this variable, by which those that leave its group are found.
_MARK = "CBS_JAX_RUN"
_LONGEST_LINE = 2**20


class Command:
    """Meets the protocol `UserTrainer`. Text is split as a shell would, but none is run."""

    def __init__(self, command: str | Sequence[str]) -> None:
        try:
            self._words = (
                shlex.split(command) if isinstance(command, str) else list(map(os.fspath, command))
            )
        except (ValueError, TypeError) as error:
            raise InputError(f"cannot split the command into arguments: {error}") from None
        if isinstance(command, str) and (
            found := _SHELL_WORDS.intersection(command.split(), self._words)
        ):
            raise InputError(
                f"the command is not run by a shell; move its {min(found)} to a script"
            )
        if not (self._words and shutil.which(self._words[0])):
            raise InputError(
                f"found no program {''.join(self._words[:1])!r}; start the command with one, or "
                "with env to set variables"
            )
        self.placeholders = {x for word in self._words for x in _PLACEHOLDER.findall(word)}
        self.knows_budget = "max_steps" in self.placeholders
        paths = [word.rpartition("=")[2] for word in self._words]
        modules = (x for flag, x in itertools.pairwise(self._words) if flag == "-m")
        paths += (x.replace(".", "/") + end for x in modules for end in (".py", "/__main__.py"))
        self._files = [x for x in paths if x.lower().endswith(_CODE) and os.access(x, os.R_OK)]
        self.name = Path([*self._files, self._words[0]][0]).name

    def identity(self) -> dict[str, str]:
        contents = [Path(file).read_bytes().hex() for file in self._files if Path(file).is_file()]
        return {"text": shlex.join(self._words), "code": digest(contents)}

    def training(self, trial: Trial) -> "Process":
        values = trial._asdict()
        values = {**values.pop("hyperparameters"), **values}
        filled = (_PLACEHOLDER.sub(lambda x: str(values.get(x[1], x[0])), x) for x in self._words)
        return Process(list(filled))


class Process:
    """Meets the protocol `Training`."""

    def __init__(self, arguments: list[str]) -> None:
        self._arguments, self._mark = arguments, uuid.uuid4().hex
        self._process: subprocess.Popen[str] | None = None
        self._starting, self._is_ended = threading.Lock(), False

    def reports(self, log: TextIO) -> Generator[tuple[Any, Any], None, None]:
        print(START + shlex.join(self._arguments), file=log)
        if not ((process := self._start()) and (output := process.stdout)):
            return
        threading.Thread(target=self._end_with, args=[process], daemon=True).start()
        try:
            while line := output.readline(_LONGEST_LINE):
                if report := _report_in(line):
                    yield report
                else:
                    log.write(line)
            if (code := process.wait()) < 0:
                cause = ", as when memory runs out" * (code == -signal.SIGKILL)
                raise Failure(f"was ended by signal {-code} ({signal.strsignal(-code)}){cause}")
            if code:
                raise Failure(f"exited with code {code}")
        finally:
            self.end(GRACE_SECONDS)
            output.close()

    def end(self, grace: float) -> None:
        """SIGTERM lets a launcher such as srun cancel its job. What ignores that is killed."""
        with self._starting:
            self._is_ended = True
        if leader := self._process:
            members, deadline = list(self._members(leader)), time.monotonic() + grace
            _signal(members, signal.SIGTERM)
            while any(map(_is_alive, members)) and time.monotonic() < deadline:
                time.sleep(0.02)
            _signal(list(self._members(leader)), signal.SIGKILL)
            leader.wait()
            self._process = None  # Its number may now go to another process.

    def _end_with(self, leader: subprocess.Popen[str]) -> None:
        """A child that outlived the trainer would keep its output open."""
        leader.wait()
        self.end(GRACE_SECONDS)

    def _start(self) -> subprocess.Popen[str] | None:
        with self._starting:
            try:
                self._process = (
                    None
                    if self._is_ended
                    else subprocess.Popen(
                        self._arguments,
                        stdin=subprocess.DEVNULL,
                        stdout=subprocess.PIPE,
                        stderr=subprocess.STDOUT,
                        errors="replace",
                        env=os.environ | {"PYTHONUNBUFFERED": "1", _MARK: self._mark},
                        start_new_session=True,
                    )
                )
            except (OSError, ValueError) as error:
                raise Failure(f"could not be started ({error})") from None
            return self._process

    def _members(self, leader: subprocess.Popen[str]) -> Iterator[psutil.Process]:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if (
                    os.getsid(process.pid) == leader.pid
                    or process.environ().get(_MARK) == self._mark
                ):
                    yield process


def _report_in(line: str) -> tuple[Any, Any] | None:
    """The step and loss of a line's JSON object, before which a launcher may have put a label."""
    with contextlib.suppress(ValueError, RecursionError, KeyError):
        report, _ = json.JSONDecoder().raw_decode(line, line.index('{"' if '{"' in line else "{"))
        step, loss = report["step"], report["loss"]
        # Strict JSON has no NaN, so some write it as text.
        if type(step) in (int, float) and type(loss) in (int, float, str):
            return step, float(loss)
    return None


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
