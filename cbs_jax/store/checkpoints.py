"""Saves a run's state with Orbax, and finds its last good state again."""

import contextlib
import errno
import functools
import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cbs_jax import hosts
from cbs_jax.errors import InputError, option
from cbs_jax.hosts import is_sharded
from cbs_jax.store.folder import names_in

# A save is called damaged only after so many failures, each of files that can be read.
_ATTEMPTS = 3
# What Orbax writes beside the arrays stays well under this.
_OVERHEAD_BYTES = 2**18
# A run's arrays by name: NumPy's, or JAX's for those that lie in shards.
State = dict[str, Any]


class Checkpoints:
    """A folder for each run, in which an Orbax manager keeps its numbered saves.

    Every process calls `save` and `load`. The first alone touches the files, unless the state has
    shards on several hosts: then each process writes and reads its own.
    """

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path = hosts.decide(lambda: path)
        self._warn = warn

    def save(self, name: str, state: State, *, last: bool = False) -> None:
        """Saves a run's state. The save before stays too, unless this is the run's `last`."""
        folder = self._path / name
        together = _has_shards(state)
        # Orbax refuses empty arrays.
        arrays = {key: x if is_sharded(x) else np.asarray(x) for key, x in state.items() if x.size}

        def prepare() -> None:
            with _writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
                _check_room(folder, sum(x.nbytes for x in arrays.values()))

        def write() -> None:
            contents = {"state": arrays, "check": _checksum(name, arrays.values())}
            with _writing(folder), _manager(folder, 1 if last else 2, together) as manager:
                manager.save((manager.latest_step() or 0) + 1, contents)

        hosts.decide(prepare)
        if together:
            with hosts.failing_together():
                write()
        else:
            hosts.decide(write)

    def load(self, name: str, like: State) -> State | None:
        """The run's newest state that is intact and has the names, shapes and dtypes of `like`."""
        saves = hosts.decide(lambda: self._saves(name))
        for path in saves:
            read = functools.partial(_read, name, path, like)
            state = read() if _has_shards(like) else hosts.decide(read)
            if state:
                return state
            instead = "starting this run again" if path == saves[-1] else "using the one before"
            if hosts.is_leader():
                self._warn(f"the checkpoint {path} is damaged, or not that run's; {instead}")
                path.rename(path.with_name(f"damaged-{time.time_ns()}"))
        return None

    def check_shared(self) -> None:
        """Raises unless every process sees the folder that the first one does."""
        token = self._path.with_name(f".shared-{hosts.decide(time.time_ns)}")
        hosts.decide(token.touch)
        seen = hosts.gather(token.exists())
        hosts.decide(token.unlink)
        if not all(seen):
            raise InputError(
                f"each host saves its own shards of the model, but process {seen.index(False)} "
                f"cannot see {self._path.parent}; put {option('out')} on a file system that all "
                "of them share"
            )

    def has(self, name: str) -> bool:
        return bool(self._saves(name))

    def drop(self, pattern: str) -> None:
        """Deletes the checkpoints of the runs whose names match a glob."""
        for folder in self._path.glob(pattern):
            shutil.rmtree(folder, ignore_errors=True)

    def _saves(self, name: str) -> list[Path]:
        """The folders of a run's complete saves, newest first."""
        numbers = filter(str.isdecimal, names_in(self._path / name))
        return [self._path / name / number for number in sorted(numbers, key=int, reverse=True)]


def _has_shards(state: State) -> bool:
    return any(map(is_sharded, state.values()))


def _read(name: str, path: Path, like: State) -> State | None:
    """The state in one save, if it is whole and is that of the run `name`.

    Orbax reports damage and a failing disk alike, so only reading the files tells them apart.
    """
    together = _has_shards(like)
    for attempt in range(_ATTEMPTS):
        time.sleep(0.1 * attempt)
        if state := _read_once(name, path, like):
            return state
        with hosts.failing_together() if together else contextlib.nullcontext():
            _check_readable(path)
    return None


def _check_readable(save: Path) -> None:
    def refuse(error: OSError) -> None:
        raise error

    try:
        for folder, _, files in os.walk(save, onerror=refuse):
            for file in files:
                with Path(folder, file).open("rb") as stream:
                    while stream.read(2**24):
                        pass
    except OSError as error:
        raise _unreadable(save, error) from error


def _unreadable(save: Path, error: BaseException) -> InputError:
    return InputError(f"cannot read {save} ({error!r}); it is kept, so mend that and repeat")


def _read_once(name: str, path: Path, like: State) -> State | None:
    state = None
    checksum = np.empty(0)
    together = _has_shards(like)
    with hosts.failing_together() if together else contextlib.nullcontext():
        try:
            # A manager keeps a save's arrays in a folder of this name.
            if not (together or "default" in names_in(path)):
                return _read_format_1(path, like)
            state, checksum = _restore(path, like)
        except Exception as error:  # Orbax reports damage in many ways.
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                raise _unreadable(path, error) from error
    if not (all(hosts.gather(bool(state))) if together else state):
        return None
    assert state
    is_intact = np.array_equal(checksum, _checksum(name, state.values()))
    return state if (all(hosts.gather(is_intact)) if together else is_intact) else None


def _restore(path: Path, like: State) -> tuple[State, Any]:
    """The arrays of one save, with only this process's shards read, and the checksum saved."""
    with _orbax() as (ocp, handler, _):
        plain = ocp.RestoreArgs(np.ndarray)
        arrays = {
            key: ocp.ArrayRestoreArgs(sharding=x.sharding) if is_sharded(x) else plain
            for key, x in like.items()
            if x.size
        }
        how = {"state": arrays, "check": plain}
        stored = handler.restore(
            (path / "default").absolute(), args=ocp.args.PyTreeRestore(restore_args=how)
        )
    state = {key: stored["state"][key] if x.size else x for key, x in like.items()}
    if any((x.shape, x.dtype) != (like[key].shape, like[key].dtype) for key, x in state.items()):
        raise ValueError(path)
    return state, stored["check"]


def _read_format_1(path: Path, like: State) -> State:
    """Format 1 kept the arrays end to end, with a CRC of their bytes and one of their layout."""
    with _orbax() as (ocp, handler, alone):
        stored = ocp.Checkpointer(handler, multiprocessing_options=alone).restore(path.absolute())
    payload = np.asarray(stored["bytes"])
    layout = str([(x.shape, x.dtype.name) for x in like.values()])
    if not np.array_equal(stored["check"], [zlib.crc32(payload.data), zlib.crc32(layout.encode())]):
        raise ValueError(path)
    parts = np.split(payload, np.cumsum([x.nbytes for x in like.values()])[:-1])
    return {
        key: part.view(x.dtype).reshape(x.shape)
        for part, (key, x) in zip(parts, like.items(), strict=True)
    }


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Turns a failure to write into one line, and clears away what it left."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        for draft in folder.glob("*tmp*") if hosts.is_leader() else ():
            shutil.rmtree(draft, ignore_errors=True)
        cause = "No space left on device" if "o space left" in str(error) else str(error)
        raise InputError(
            f"cannot write a checkpoint in {folder}: {cause.splitlines()[0][:200]}; finished "
            "runs and earlier checkpoints are intact, so mend that and repeat the command"
        ) from error


def _checksum(name: str, arrays: Iterable[Any]) -> np.ndarray:
    """A CRC of the run's name and its arrays. Every run of an optimizer has the same layout."""
    from cbs_jax.store.fingerprints import sum_of_words  # Only training may import JAX.

    crc = zlib.crc32(name.encode())
    for array in arrays:
        host = np.ascontiguousarray(sum_of_words(array) if is_sharded(array) else array)
        crc = zlib.crc32(host.reshape(-1).view(np.uint8).data, crc)
    return np.array([crc], np.uint32)


def _check_room(folder: Path, size: int) -> None:
    """Raises if the disk is too full. A write that fails midway has Orbax print tracebacks."""
    usage = shutil.disk_usage(folder)
    # Some network file systems report no size at all.
    if usage.total and usage.free < size + _OVERHEAD_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def _manager(folder: Path, keep: int, together: bool) -> Iterator[Any]:
    """Orbax's manager of one run's saves."""
    with _orbax(together) as (ocp, handler, processes):
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            save_root_metadata=False,
            lightweight_initialize=True,
            multiprocessing_options=processes,
        )
        with ocp.CheckpointManager(
            folder.absolute(), item_handlers=handler, options=options
        ) as manager:
            yield manager


@contextlib.contextmanager
def _orbax(together: bool = False) -> Iterator[tuple[Any, Any, Any]]:
    """Orbax, with a handler of trees and the options by which this process acts alone or not."""
    import jax
    import orbax.checkpoint as ocp  # It takes a second to load, and a short scan never needs it.

    def refuse(_: logging.LogRecord) -> bool:
        return False

    own = jax.process_index()
    alone = {} if together else {"primary_host": own, "active_processes": {own}}
    processes = ocp.options.MultiprocessingOptions(**alone)
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=processes, use_compression=False)
    with contextlib.ExitStack() as stack:
        # Orbax logs pages about a failure that it also raises.
        for logger in map(logging.getLogger, ("absl", "asyncio")):
            logger.addFilter(refuse)
            stack.callback(logger.removeFilter, refuse)
        yield ocp, handler, processes
