"""The steps at which a run is evaluated and its gradient noise is sampled. This needs no JAX.

The steps are cut into stretches, and a noise sample sits in the middle of each.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cbs_jax.core.options import MAX_STEPS

# A long run takes one gradient for its noise samples in this many steps.
STEPS_PER_GRADIENT = 24


def _edges() -> np.ndarray:
    """The first step of each stretch."""
    edges = [1]
    while edges[-1] < 2**31:
        edges.append(edges[-1] + max(min(edges[-1], 32), edges[-1] // 4))
    return np.array(edges)


EDGES = _edges()
LENGTHS = np.diff(EDGES).astype(np.int32)
MIDDLES = np.minimum((EDGES[:-1] + EDGES[1:] - 1) // 2, 2**31 - 1).astype(np.int32)
GRADIENTS = np.maximum(LENGTHS // STEPS_PER_GRADIENT, 2)
# The gradients of all the noise samples before each.
GRADIENTS_BEFORE = np.cumsum(GRADIENTS) - GRADIENTS


def _grid() -> np.ndarray:
    steps = [1]
    while steps[-1] < MAX_STEPS:
        steps.append(min(max(steps[-1] + 1, steps[-1] * 103 // 100), MAX_STEPS))
    return np.array(steps, np.int32)


# Every run is evaluated at these steps, at most 3% apart, and at its last.
GRID = _grid()


def gradients_within(steps: int) -> int:
    """The gradients that noise samples have taken by the end of so many steps."""
    return int(GRADIENTS[steps >= MIDDLES].sum())


def coming_gradients(
    steps: int, noise_gradients: int | None, last: int
) -> Iterator[tuple[bool, int]]:
    """What a run takes up to its step `last`, in order: whether for a noise sample, and how many.

    So far it has taken so many `steps`, and so many gradients for noise samples, if it has any.
    """
    while steps < last:
        if noise_gradients is None:
            yield False, last - steps
            return
        sample = int(np.searchsorted(GRADIENTS_BEFORE, noise_gradients, "right")) - 1
        if ahead := min(int(MIDDLES[sample]) - 1, last) - steps:
            yield False, ahead
            steps += ahead
        else:
            yield True, int(GRADIENTS_BEFORE[sample + 1]) - noise_gradients
            noise_gradients = int(GRADIENTS_BEFORE[sample + 1])


def noise_gradients_taken(done: Any, taken: Any) -> Any:
    """On the host: the gradients of the `done` noise samples, and those `taken` since."""
    return GRADIENTS_BEFORE[done] + taken
