"""Notes which of the user's own files a Python process opens.

Python imports this as a trainer's process starts. That may be another Python than ours, so it uses
only the standard library of 3.8. Each note is a line of JSON: a kind, and an absolute path.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import itertools
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

# The variable that names the file of notes.
NOTES = "CBS_JAX_OPENED"
STARTED, READ, WRITTEN, LISTED = "started", "read", "written", "listed"
EVENTS = {"open": READ, "os.listdir": LISTED, "os.scandir": LISTED, "os.rename": WRITTEN}
_PACKAGE = str(Path(__file__).absolute().parents[3]) + os.sep
_STANDARD_LIBRARY = str(Path(os.__file__).parent) + os.sep
_SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/", "/run/", "/bin/", "/lib/"
_INSTALLED = "/usr/bin/", "/usr/lib/", "/usr/share/", "/usr/local/bin/"
_NOT_OWN = _PACKAGE, _STANDARD_LIBRARY, *_SYSTEM, *_INSTALLED
_TOOLS_STATE = {".cache", ".netrc", ".aws", ".ssh", ".kube", ".triton", ".nv", "gcloud"}
# So many files of one kind in a folder are a data set, which need not be followed file by file.
_MOST_ALIKE = 200
_MOST = 20_000


def is_own(path: str) -> bool:
    """Whether a file is the user's, and not a library's or the system's."""
    for packages in "site-packages", "dist-packages":
        before, found, inside = path.partition(packages + os.sep)
        if found:
            return inside.partition(os.sep)[0] in _installed_from_source(before + packages)
    return not path.startswith(_NOT_OWN) and _TOOLS_STATE.isdisjoint(Path(path).parts)


@functools.lru_cache(maxsize=None)  # noqa: UP033 (3.8 has no functools.cache)
def _installed_from_source(packages: str) -> frozenset[str]:
    """The top-level names that came from a folder or a repository, as by `pip install .`."""
    names: set[str] = set()
    for origin in Path(packages).glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError):
            if "conda" not in origin.with_name("INSTALLER").read_text():
                files = origin.with_name("RECORD").read_text().splitlines()
                names.update(line.split(",")[0].split("/")[0] for line in files)
    return frozenset(x for x in names if x != "cbs_jax" and not x.endswith(("-info", ".pth")))


def auditor(note: Callable[[str, str], None]) -> Callable[[str, tuple[Any, ...]], None]:
    """An audit hook that calls `note` once with each kind and path."""
    seen: set[tuple[str, str]] = set()
    alike: dict[tuple[str, str, str], int] = {}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in EVENTS:
            return
        kind = EVENTS[event]
        name = arguments[1 if event == "os.rename" else 0]
        if event == "open" and arguments[2] & os.O_ACCMODE:
            if not arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
                audit(event, (name, "r", os.O_RDONLY))  # As for a memory map, which may only read.
            kind = WRITTEN
        # Nothing here may fail the user's own call, which can also be on a descriptor.
        with contextlib.suppress(OSError, TypeError, ValueError):
            if _is_quoting():
                return
            path = os.path.abspath(os.fsdecode(name))  # noqa: PTH100 (this also drops any `..`)
            if "__pycache__" in path:
                if kind != READ:
                    return
                path = importlib.util.source_from_cache(path)
            # To Python's own search for modules, any new file would matter.
            is_search = kind == LISTED and path in map(os.path.abspath, sys.path)
            is_code = path.endswith(".py")
            if (kind, path) in seen or is_search or (len(seen) > _MOST and not is_code):
                return
            seen.add((kind, path))
            group = kind, path.rpartition(os.sep)[0], path.rpartition(".")[2]
            alike[group] = alike.get(group, 0) + 1
            if (is_code or alike[group] <= _MOST_ALIKE) and is_own(path):
                note(kind, path)

    return audit


def _is_quoting() -> bool:
    """Whether a file is being opened for a line of a traceback or a warning."""
    frames = itertools.islice(traceback.walk_stack(sys._getframe()), 4)
    return any(frame.f_code.co_filename.endswith("tokenize.py") for frame, _ in frames)


def append_note(notes: str, kind: str, path: str) -> None:
    """One write, so that the lines of several processes do not mix."""
    if path != notes:
        # A descriptor that stayed open could be closed by the user's code, and given out again.
        descriptor = os.open(notes, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, (json.dumps([kind, path]) + "\n").encode())
        finally:
            os.close(descriptor)


def _start() -> None:
    with contextlib.suppress(KeyError, OSError, AttributeError):
        notes = os.environ[NOTES]
        sys.addaudithook(auditor(functools.partial(append_note, notes)))
        append_note(notes, STARTED, "")
    # The installation may have a module of this name too.
    here = str(Path(__file__).parent)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _start()
