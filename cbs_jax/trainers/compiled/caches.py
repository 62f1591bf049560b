"""What a repeated scan finds ready: its compiled programs, and the timings behind its plan."""

import contextlib
import json
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

from cbs_jax.data import user_cache
from cbs_jax.errors import InputError
from cbs_jax.store.folder import can_lock, write_atomically

# A cache of programs drops those that were used longest ago, to stay within this.
PROGRAM_BYTES = 2**30
_CACHE_ERROR = "Error (reading|writing) persistent compilation cache"
T = TypeVar("T")
_LOCK = threading.Lock()


def is_wanted() -> bool:
    """Not if the user has switched JAX's cache off, or has set one of their own."""
    config: Any = jax.config
    return bool(config.jax_enable_compilation_cache and not config.jax_compilation_cache_dir)


def compile_cached(compile: Callable[[], T], wait_for: Callable[[Callable[[], T]], T]) -> T:
    """Has `wait_for` call `compile` under JAX's persistent cache, unless the user has their own."""
    config: Any = jax.config
    folder = writable("programs") if is_wanted() else None
    if not (folder and can_lock(folder)):
        return wait_for(compile)
    ours = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": PROGRAM_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }

    def cached() -> T:
        with _LOCK:  # JAX's settings belong to the whole process.
            theirs = {name: getattr(config, name, config.values[name]) for name in ours}
            try:
                _configure(ours)
                return compile()
            finally:
                _configure(theirs)

    with _mending(folder):
        return wait_for(cached)


@contextlib.contextmanager
def _mending(folder: Path) -> Iterator[None]:
    """Deletes the entries that JAX fails on. Left there, they would cause a warning every time."""
    started = time.time_ns()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _CACHE_ERROR)
        yield
    others = [x for x in caught if not re.match(_CACHE_ERROR, str(x.message))]
    for x in others:
        warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)
    if len(others) == len(caught):
        return
    for entry in folder.glob("*-cache"):
        # Beside each entry JAX notes when it was last used, unless it was killed while writing.
        used = entry.with_name(entry.name.removesuffix("cache") + "atime")
        with contextlib.suppress(OSError):
            if not used.exists() or int.from_bytes(used.read_bytes(), "little") >= started:
                entry.unlink()
                used.unlink()


def recall(key: str) -> Any:
    """The JSON data that `remember` kept, or None."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        return json.loads((user_cache() / "timings" / f"{key}.json").read_bytes())
    return None


def remember(key: str, value: Any) -> None:
    if folder := writable("timings"):
        with contextlib.suppress(InputError):  # A scan does not need its caches.
            write_atomically(folder / f"{key}.json", json.dumps(value))


def writable(name: str) -> Path | None:
    """That folder of the user's cache, if it can be written."""
    try:
        folder = user_cache() / name
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # The latter if there is no home.
        return None
    return folder if os.access(folder, os.W_OK) else None


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
