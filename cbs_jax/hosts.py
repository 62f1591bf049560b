"""What the processes of a scan say to each other. With one process it is all a plain call.

Every process runs the same loop. The first, the leader, alone reads and writes the folder.
"""

import contextlib
import contextvars
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from cbs_jax.errors import HostLost, InputError

T = TypeVar("T")
_SMALLEST, _LARGEST = 2**12, 2**24
_ALONE = contextvars.ContextVar("alone", default=False)


def count() -> int:
    """The number of processes. Only JAX can have joined several, so it is not imported here."""
    return (
        1 if _ALONE.get() or "jax" not in sys.modules else int(sys.modules["jax"].process_count())
    )


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Counts this as the only process without asking JAX, which would start a backend."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def is_leader() -> bool:
    return count() == 1 or sys.modules["jax"].process_index() == 0


def is_sharded(array: Any) -> bool:
    """Whether `array` lies in parts on several devices, so that no host should hold all of it."""
    return not getattr(array, "is_fully_replicated", True)


def gather(value: T) -> list[T]:
    """Every process's `value`. All of them must call this together."""
    if count() == 1:
        return [value]
    message = np.frombuffer(pickle.dumps(value), np.uint8)
    sizes = [
        int(size)
        for size in _all_gather(np.array([len(message)], np.uint64).view(np.uint8))
        .view(np.uint64)
        .ravel()
    ]
    # Each size of block is compiled once, so there are few of them.
    block = min(max(4 ** ((max(sizes).bit_length() + 1) // 2), _SMALLEST), _LARGEST)
    padded = np.pad(message, (0, -(-max(sizes) // block) * block - len(message)))
    rows = np.concatenate([_all_gather(part) for part in padded.reshape(-1, block)], axis=1)
    return [pickle.loads(row[:size].tobytes()) for row, size in zip(rows, sizes, strict=True)]


def decide(fun: Callable[[], T]) -> T:
    """The leader calls `fun`. Every process gets its result, or raises its `InputError`."""
    outcome: T | InputError | None = None
    if is_leader():
        try:
            outcome = fun()
        except InputError as error:
            outcome = error
        except Exception as error:
            gather(InputError(f"process 0 failed with {type(error).__name__}; see its output"))
            raise
    outcome = gather(outcome)[0]
    if isinstance(outcome, InputError):
        raise outcome
    return outcome  # type: ignore[return-value]


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Bad input in any process's block raises in all of them, so that none is left waiting."""
    try:
        yield
    except InputError as error:
        gather(str(error))
        raise
    for process, message in enumerate(gather(None)):
        if message is not None:
            raise InputError(f"process {process}: {message}")


def check_same(description: dict[str, Any]) -> None:
    """Raises, in every process, unless all of them give the same values."""
    first, *others = gather(description)
    for process, other in enumerate(others, 1):
        for name in first | other:
            if (ours := first.get(name)) != (theirs := other.get(name)):
                shown = "" if isinstance(ours, dict) else f" ({ours} and {theirs})"
                raise InputError(
                    f"processes 0 and {process} differ in their {name}{shown}; run the same "
                    "command on all"
                )


def _all_gather(block: np.ndarray) -> np.ndarray:
    import jax
    from jax.experimental import multihost_utils

    try:
        with jax.set_mesh(None):
            return np.array(multihost_utils.process_allgather(block))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise HostLost(
            "lost contact with another process; what was saved is intact, so repeat the command, "
            "on any number of hosts"
        ) from error
