"""What the processes of a scan say to each other. With one process it is all a plain call.

Every process runs the same loop. The first, the leader, alone reads and writes the folder.
"""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from cbs_jax.errors import HostLost, InputError

T = TypeVar("T")
_SMALLEST, _LARGEST = 2**12, 2**24


def is_leader() -> bool:
    return jax.process_index() == 0


def gather(value: T) -> list[T]:
    """Every process's `value`. All of them must call this together."""
    if jax.process_count() == 1:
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


def _all_gather(block: np.ndarray) -> np.ndarray:
    try:
        return np.array(multihost_utils.process_allgather(block))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise HostLost(
            "lost contact with another process; what was saved is intact, so repeat the command, "
            "on any number of hosts"
        ) from error
