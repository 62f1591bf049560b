"""A user's command as a trainer. Each simultaneous run gets a device and a port of its own."""

import contextlib
import itertools
import math
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from cbs_jax import redaction
from cbs_jax.core.run import digest
from cbs_jax.errors import InputError, option
from cbs_jax.logs.reports import Failure, fields_in
from cbs_jax.store.migration import command_identity
from cbs_jax.text import counted
from cbs_jax.trainers.external import processes, project
from cbs_jax.trainers.external.hook import sitecustomize as hook
from cbs_jax.trainers.external.interface import GRACE_SECONDS, START, Trial
from cbs_jax.trainers.external.reachable import Reach

_PLACEHOLDER = re.compile(r"\{([\w.-]+)\}")
# The share of one device and micro-batch, for a script that takes that.
_DIVIDED_SIZE = re.compile(r"\{batch_size ?/ ?([1-9]\d{0,8})\}")
_SHELL_WORDS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}
# A trainer is named after the first such file among its arguments. That is part of its runs' IDs.
_SCRIPTS = ".py", ".sh", ".yaml", ".yml", ".toml", ".gin", ".jl", ".r"
_INTERPRETER = re.compile(r"python[\d.]*t?$")
LONGEST_LINE = 2**20

# Where a command numbers the machine's devices, and not those that it was allotted.
_VARIABLE = r"(?:CUDA|HIP|NVIDIA|ROCR|TPU|ASCEND_RT)_VISIBLE_(?:DEVICES|CHIPS)|ZE_AFFINITY_MASK"
_BY_JOB = re.compile(rf"""(?P<name>{_VARIABLE}|\bdevice)=["']?(?=\{{job\}})""")
_FIXED_PORT = re.compile(
    r"(master[-_]port|main_process_port)[= ]\d|rdzv[-_]endpoint[= ]\S+:[1-9]", re.IGNORECASE
)
_GIVEN_PORTS: set[int] = set()


def split(command: str | Sequence[str]) -> list[str]:
    """Text is split as a shell would, but none is run."""
    try:
        return shlex.split(command) if isinstance(command, str) else list(map(os.fspath, command))
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot split the command into arguments: {error}") from None


def fill(word: str, values: Mapping[str, object]) -> str:
    """Braces around any other name are the user's own, and stay."""
    return _PLACEHOLDER.sub(lambda match: str(values.get(match[1], match[0])), word)


class Command:
    """Meets the protocol `UserTrainer`."""

    def __init__(self, command: str | Sequence[str]) -> None:
        self.words = words = split(command)
        operators = _SHELL_WORDS.intersection(
            words, command.split() if type(command) is str else ()
        )
        if operators:
            raise InputError(
                f"the command is not run by a shell; move its {min(operators)} to a script"
            )
        inherited = redaction.credentials_of(os.environ)
        inherited |= project.credentials_in_scripts(map(Path, [*words, ".env"]))
        self._secrets = redaction.secrets_in(words).union(x for x in inherited if len(x) >= 8)
        if not (words and shutil.which(words[0])):
            raise InputError(
                f"found no program {redaction.hide(''.join(words[:1]), self._secrets)!r}; start "
                "the command with one, or with env to set variables"
            )
        self.placeholders = {x for word in words for x in _PLACEHOLDER.findall(word)}
        divisors = [int(x) for word in words for x in _DIVIDED_SIZE.findall(word)]
        self.placeholders |= {"batch_size"} if divisors else set()
        self.size_multiple = math.lcm(*divisors)
        self.knows_budget = self.uses_budget = "max_steps" in self.placeholders

        modules = (x.replace(".", "/") for flag, x in itertools.pairwise(words) if flag == "-m")
        paths = [word.rpartition("=")[2] for word in words]
        paths += (module + end for module in modules for end in (".py", "/__main__.py"))
        self._scripts = [x for x in paths if x.lower().endswith(_SCRIPTS) and os.access(x, os.R_OK)]
        self.name = Path([*self._scripts, words[0]][0]).name

        program = next((x for x in words if x != "env" and not re.match(r"\w+=", x)), "")
        self.is_python = _is_python(program)
        # An interpreter is not the user's code, wherever it lies.
        named = {*words, *paths} - {program if _INTERPRETER.match(Path(program).name) else ""}
        self.named_paths = [project.absolute(x) for x in sorted(named - {""})]
        code = (x for x in self.named_paths if x.suffix.lower() in project.CODE)
        self.folders = [Path.cwd(), *(x.parent for x in code if os.access(x, os.R_OK))]

    def identity(self) -> dict[str, str]:
        return command_identity(self.words)

    def format_2_digest(self) -> str:
        return digest([Path(x).read_bytes().hex() for x in self._scripts if Path(x).is_file()])

    def reach(self) -> Reach:
        return Reach({}, set(self.words), set())

    @contextlib.contextmanager
    def running(self, notes: Path) -> Iterator[None]:
        self._notes = notes
        with processes.Watchdog(GRACE_SECONDS) as self._watchdog:
            yield

    def filled(self, trial: Trial, port: int, words: Sequence[str] = ()) -> list[str]:
        """Its arguments, or those `words`, with the trial's values in their placeholders."""
        values = {"port": port, **trial.hyperparameters, **trial._asdict()}
        del values["hyperparameters"]

        def share(match: re.Match[str]) -> str:
            return str(trial.batch_size // int(match[1]))

        return [fill(_DIVIDED_SIZE.sub(share, word), values) for word in words or self.words]

    def hidden(self, text: str) -> str:
        return redaction.hide(text, self._secrets)

    def training(self, trial: Trial) -> "Process":
        port = _free_port()
        filled = self.filled(trial, port, _with_device(self.words, trial.job))
        # Our hook goes first on Python's path, also where the command sets that path itself.
        folder = str(Path(hook.__file__).parent)
        arguments = [re.sub(r"^PYTHONPATH=", lambda x: f"{x[0]}{folder}:", word) for word in filled]
        variables = _port_variables(port, trial.job) | {
            "PYTHONPATH": ":".join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            hook.NOTES: str(self._notes),
        }
        return Process(arguments, variables, self._secrets, self._watchdog)


def _is_python(program: str) -> bool:
    """Whether it is Python, or a script for it such as torchrun."""
    with contextlib.suppress(OSError), Path(shutil.which(program) or program).open("rb") as file:
        if re.match(rb"#!.*python", file.readline(256)):
            return True
    return bool(_INTERPRETER.match(Path(program).name))


class Process:
    """Meets the protocol `Training`."""

    def __init__(
        self,
        arguments: list[str],
        variables: dict[str, str],
        secrets: frozenset[str],
        watchdog: processes.Watchdog,
    ) -> None:
        self._arguments = arguments
        self._variables = variables
        self._secrets = secrets
        self._watchdog = watchdog
        self._mark = watchdog.new_mark()
        self._process: subprocess.Popen[str] | None = None
        self._starting = threading.Lock()
        self._is_ended = False

    def reports(self, log: TextIO) -> Generator[object, None, None]:
        print(START + shlex.join(map(self._hidden, self._arguments)), file=log)
        process = self._start()
        if process is None or process.stdout is None:
            return
        output = process.stdout
        threading.Thread(target=self._end_with, args=[process], daemon=True).start()
        try:
            while line := output.readline(LONGEST_LINE):
                if report := fields_in(line):
                    yield report
                else:
                    log.write(self._hidden(line))
            code = process.wait()
            if code < 0:
                cause = ", as when memory runs out" if code == -signal.SIGKILL else ""
                raise Failure(f"was ended by signal {-code} ({signal.strsignal(-code)}){cause}")
            if code:
                raise Failure(f"exited with code {code}")
        finally:
            self.end(GRACE_SECONDS)
            output.close()

    def end(self, grace: float) -> None:
        with self._starting:
            self._is_ended = True
        if leader := self._process:
            processes.end_all(self._mark, {leader.pid}, grace)
            leader.wait()
            self._watchdog.forget(leader.pid)
            self._process = None  # Its number may now go to another process.

    def _end_with(self, leader: subprocess.Popen[str]) -> None:
        """A child that outlived the trainer would keep its output open."""
        leader.wait()
        self.end(GRACE_SECONDS)

    def _start(self) -> subprocess.Popen[str] | None:
        with self._starting:
            if self._is_ended:
                return None
            try:
                self._process = subprocess.Popen(
                    self._arguments,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    errors="replace",
                    env=os.environ | self._variables | {processes.MARK: self._mark},
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                raise Failure(self._hidden(f"could not be started ({error})")) from None
            self._watchdog.watch(self._process.pid)
            return self._process

    def _hidden(self, text: str) -> str:
        return redaction.hide(text, self._secrets)


def check_jobs(words: Sequence[str], scripts: Iterable[Path], jobs: int) -> None:
    """Raises if so many `jobs` at once would take others' devices, or meet on one port."""
    places = [
        (match["name"], _allotted(match, words)) for x in words for match in _BY_JOB.finditer(x)
    ]
    for name, devices in places:
        if devices is not None and len(devices) < jobs:
            raise InputError(
                f"{name} allots {counted(len(devices), 'device')}; lower {option('jobs')} "
                f"from {jobs}"
            )
    text = " ".join(words)
    if jobs > 1 and _FIXED_PORT.search(text):
        raise InputError("simultaneous runs would meet on one port; write {port} for its number")
    if "{job}" not in text or places:
        return
    texts = {x.name: project.text_of(x) or "" for x in scripts if x.suffix in project.CODE}
    # A plain list of devices is the user's own choice.
    texts["the command"] = " ".join(x for x in words if "$" in x)
    for where, code in texts.items():
        for name in re.findall(rf"({_VARIABLE})\W{{0,3}}=[^=]", code):
            devices = _devices_in(name)
            if devices is not None and devices[:jobs] != list(map(str, range(jobs))):
                raise InputError(
                    f"{where} sets {name} itself, so {{job}} would pass over the devices "
                    f"that were allotted; start the command with env {name}={{job}} instead"
                )


def _with_device(words: Sequence[str], job: int) -> list[str]:
    """Where `{job}` names a device, it is that one among those which a scheduler allotted."""

    def filled(word: str) -> str:
        for match in reversed(list(_BY_JOB.finditer(word))):
            if devices := _allotted(match, words):
                word = word[: match.end()] + word[match.end() :].replace("{job}", devices[job], 1)
        return word

    return list(map(filled, words))


def _free_port() -> int:
    """One that no process listens on, and that no run which is still starting has been given."""
    if len(_GIVEN_PORTS) > 1000:
        _GIVEN_PORTS.clear()
    while True:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            port: int = listener.getsockname()[1]
        if port not in _GIVEN_PORTS:
            _GIVEN_PORTS.add(port)
            return port


def _port_variables(port: int, job: int) -> dict[str, str]:
    """Those that torch.distributed and torchrun read. The first job keeps any that is set."""
    if job == 0 and "MASTER_PORT" in os.environ:
        return {}
    return {"MASTER_PORT": str(port), "PET_MASTER_PORT": str(port)}


def _allotted(match: re.Match[str], words: Sequence[str]) -> list[str] | None:
    if match["name"] != "device":
        return _devices_in(match["name"])
    # As in docker run --gpus device={job}. Any other `device` counts the visible ones.
    is_docker = any(word.startswith("--gpus") for word in words) and "run" in words
    return _devices_in("CUDA_VISIBLE_DEVICES") if is_docker else None


def _devices_in(variable: str) -> list[str] | None:
    """None if every device is allowed."""
    value = os.environ.get(variable, "all")
    if value == "all":
        return None
    devices = (device.strip() for device in value.split(","))
    return [device for device in devices if device not in ("", "-1", "none", "NoDevFiles")]
