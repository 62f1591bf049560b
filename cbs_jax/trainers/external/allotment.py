"""Gives each of a command's simultaneous runs a device and a port of its own."""

import os
import re
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path

from cbs_jax.errors import InputError
from cbs_jax.text import counted
from cbs_jax.trainers.external import project

# Where a command numbers the machine's devices, and not those that it was allotted.
_VARIABLE = r"(?:CUDA|HIP|NVIDIA|ROCR|TPU|ASCEND_RT)_VISIBLE_(?:DEVICES|CHIPS)|ZE_AFFINITY_MASK"
_BY_JOB = re.compile(rf"""(?P<name>{_VARIABLE}|\bdevice)=["']?(?=\{{job\}})""")
_FIXED_PORT = re.compile(
    r"(master[-_]port|main_process_port)[= ]\d|rdzv[-_]endpoint[= ]\S+:[1-9]", re.IGNORECASE
)
_GIVEN_PORTS: set[int] = set()


def check(words: Sequence[str], scripts: Iterable[Path], jobs: int) -> None:
    """Raises if so many `jobs` at once would take others' devices, or meet on one port."""
    places = [
        (match["name"], _allotted(match, words)) for x in words for match in _BY_JOB.finditer(x)
    ]
    for name, devices in places:
        if devices is not None and len(devices) < jobs:
            raise InputError(
                f"{name} allots {counted(len(devices), 'device')}; lower --jobs from {jobs}"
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


def with_device(words: Sequence[str], job: int) -> list[str]:
    """Where `{job}` names a device, it is that one among those which a scheduler allotted."""

    def filled(word: str) -> str:
        for match in reversed(list(_BY_JOB.finditer(word))):
            if devices := _allotted(match, words):
                word = word[: match.end()] + word[match.end() :].replace("{job}", devices[job], 1)
        return word

    return list(map(filled, words))


def free_port() -> int:
    """One that no process listens on, and that no run which is still starting has been given."""
    if len(_GIVEN_PORTS) > 1000:
        _GIVEN_PORTS.clear()
    while True:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port: int = probe.getsockname()[1]
        if port not in _GIVEN_PORTS:
            _GIVEN_PORTS.add(port)
            return port


def port_variables(port: int, job: int) -> dict[str, str]:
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
