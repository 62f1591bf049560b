"""The files and variables that a user's trainer may depend on, going by their names and places."""

import collections
import contextlib
import fnmatch
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from cbs_jax import redaction
from cbs_jax.core.run import digest
from cbs_jax.store import ladders
from cbs_jax.store.folder import Folder

CODE = ".py", ".sh", ".bash", ".sbatch", ".jl", ".r", ".lua", ".js"
# A larger file is recognised by its size and by evenly spaced blocks.
WHOLE_BYTES = 2**26
_BLOCK_BYTES = 2**16
# A folder with more entries than this is taken for a data set.
MOST_ENTRIES = 1000
# The search ends after this many files, which leaves out the deepest.
MOST_FILES = 20_000
_TEXT_BYTES = 2**18
_NOT_OF_A_PROJECT = {"__pycache__", "node_modules", "cbs-results"}
_WORD = re.compile(r"[\w./~*+=-]+")
# These say where a run is, and not what it trains.
_MACHINE_VARIABLES = re.compile(
    r"(SLURM|PBS|LSB|SGE|OMPI|PMIX?|NCCL|TORCHELASTIC|PET|SSH|XDG|LC|TMUX|CBS_JAX|PYTEST)_.*"
    r"|.*(_VISIBLE_DEVICES|_ADDR|_PORT|JOB_?ID|_HOME|_PROXY|TMPDIR|_NUM_THREADS)"
    r"|_|HOME|HOST(NAME)?|USER|LOGNAME|(OLD)?PWD|(LD_LIBRARY_)?PATH|SHELL|SHLVL|TERM|LANG|DISPLAY"
    r"|COLUMNS|LINES|TE?MP|((LOCAL|NODE|GROUP|ROLE|GLOBAL|MACHINE)_)?RANK"
)


def files_under(folders: Iterable[Path]) -> Iterator[Path]:
    """The nearest first, without those of tools, environments, data sets and our own results."""
    waiting = collections.deque(dict.fromkeys(folders))
    count = 0
    roots = set(waiting)
    while waiting and count < MOST_FILES:
        folder = waiting.popleft()
        entries = []
        with contextlib.suppress(OSError):
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        names = {entry.name for entry in entries}
        is_environment = not names.isdisjoint(["pyvenv.cfg", "conda-meta"])
        is_study = "settings.json" in names and Folder(folder).holds_a_scan()
        is_results = is_study or ladders.RECORD in names
        is_other = is_environment or len(entries) > MOST_ENTRIES
        if is_results or (is_other and folder not in roots):
            continue
        for entry in entries:
            if entry.is_file():
                count += 1
                yield Path(entry.path)
            elif entry.name.startswith(".") or entry.name in _NOT_OF_A_PROJECT:
                continue
            elif entry.is_dir(follow_symlinks=False):
                waiting.append(Path(entry.path))


def text_of(file: Path) -> str | None:
    """The text of a file that is small enough to be code or settings."""
    with contextlib.suppress(OSError, UnicodeDecodeError):
        if file.stat().st_size <= _TEXT_BYTES:
            return file.read_text(encoding="utf-8")
    return None


def file_digest(file: Path) -> str:
    """Renewing a credential in the file does not change it."""
    text = text_of(file)
    if text is not None:
        return digest(_meaning_of(file, text))
    size = file.stat().st_size
    hashed = hashlib.sha256(str(size).encode())
    with file.open("rb") as stream:
        for start in range(0, size, _BLOCK_BYTES * (size // WHOLE_BYTES + 1)):
            stream.seek(start)
            hashed.update(stream.read(_BLOCK_BYTES))
    return hashed.hexdigest()[:12]


def _meaning_of(file: Path, text: str) -> object:
    if redaction.is_secret_name(file.stem) and re.fullmatch(r"[^\s{\[]+\s*", text):
        return None
    if file.name.endswith(".env"):
        return redaction.lasting(text.splitlines())
    text = redaction.without_credentials(text)
    with contextlib.suppress(ValueError, RecursionError):  # A trainer may save its settings back.
        return json.dumps(json.loads(text))
    return text


def credentials_in_scripts(files: Iterable[Path]) -> frozenset[str]:
    """Those that a shell script or a `.env` file gives to the trainer."""
    scripts = (x for x in files if x.name.endswith((".sh", ".bash", ".sbatch", ".env")))
    return redaction.credentials_in([x for y in scripts for x in (text_of(y) or "").splitlines()])


def words_in(text: str) -> set[str]:
    """Whatever in a text could be a path, a part of one, or a variable's name."""
    words = set(_WORD.findall(text))
    words |= {value for word in words for value in word.split("=", 1)}
    return words | {part for word in words for part in re.split(r"[/=]", word)} - {""}


def files_named(words: set[str], among: Iterable[Path]) -> Iterator[Path]:
    """Those of `among` whose name is a word or fits one such as `*.yaml`, and paths to others."""
    patterns = [x for x in words if re.fullmatch(r"\*\.\w+|[\w-]{3,}\*[\w.]*", x)]
    fits = re.compile("|".join(map(fnmatch.translate, patterns))).fullmatch
    for file in among:
        is_in_parts = words >= {file.parent.name, file.stem, file.suffix}  # As in f"conf/{x}.json".
        if file.name in words or is_in_parts or fits(file.name):
            yield file
    yield from (absolute(word) for word in words if word.startswith(("/", "~/", "../")))


def variables_named(words: set[str]) -> dict[str, str]:
    """A digest of each variable that is a word, or that begins with one such as `TRAIN_`."""
    prefixes = tuple(x for x in words if len(x) > 3 and x.endswith("_") and x.isupper())
    return {
        name: digest(redaction.hide(value, redaction.credentials_of({name: value})))
        for name, value in os.environ.items()
        if name in words or name.startswith(prefixes) or name == "PYTHONPATH"
        if not _MACHINE_VARIABLES.fullmatch(name)
        if redaction.credentials_of({name: value}) != {value}
    }


def absolute(name: str) -> Path:
    """Spelt as the hook spells it: without any `..`, and with links as they are."""
    return Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111
