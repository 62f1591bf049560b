"""What every contender is given, and what it has to do. Nothing here needs JAX or PyTorch."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

RATE, B1 = 1e-3, 0.9


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    images: np.ndarray  # Bytes, channels last.
    labels: np.ndarray
    # The initial parameters of the Flax model.
    weights: dict[str, Any]
    # The examples in the order of cbs_jax's first epoch, so that losses can be compared.
    order: np.ndarray
    batch_sizes: tuple[int, ...]
    optimizers: tuple[str, ...]
    on_accelerator: bool


class Contender(Protocol):
    def __init__(self, workload: Workload) -> None:
        """Compiles whatever the batch sizes need."""

    def first_losses(self, batch_size: int, steps: int) -> list[float]:
        """The last optimizer's mini-batch losses, from the initial weights."""

    def train(self, batch_sizes: Sequence[int], examples: int) -> None:
        """Trains each optimizer on so many more examples at each size, and waits for the end."""

    def device_peak(self) -> int | None:
        """The most bytes that an accelerator has held."""


def seconds_of(fun: Callable[..., object], *arguments: Any) -> float:
    started = time.perf_counter()
    fun(*arguments)
    return time.perf_counter() - started


class Batches:
    """Slices of the order of examples, round and round."""

    def __init__(self, examples: int) -> None:
        self._examples, self._end = examples, 0

    def next(self, size: int) -> slice:
        start = self._end if self._end + size <= self._examples else 0
        self._end = start + size
        return slice(start, self._end)
