"""The steps at which a run is checked and probed. Nothing here needs JAX.

For probes, the steps are cut into stretches, and a probe sits in the middle of each.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cbs_jax.core.options import MAX_STEPS

# A long run takes one probe gradient for this many steps.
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
# The gradients of all the probes before each.
GRADIENTS_BEFORE = np.cumsum(GRADIENTS) - GRADIENTS


def _grid() -> np.ndarray:
    steps = [1]
    while steps[-1] < MAX_STEPS:
        steps.append(min(max(steps[-1] + 1, steps[-1] * 103 // 100), MAX_STEPS))
    return np.array(steps, np.int32)


# Every run is checked at these steps, at most 3% apart, and at its last.
GRID = _grid()


def gradients_within(steps: int) -> int:
    """The gradients that probes have taken by the end of so many steps."""
    return int(GRADIENTS[steps >= MIDDLES].sum())


def coming_gradients(steps: int, probed: int | None, last: int) -> Iterator[tuple[bool, int]]:
    """What a run takes up to its step `last`, in order: whether for a probe, and how many.

    So far it has taken so many `steps`, and so many gradients for probes, if it has any.
    """
    while steps < last:
        if probed is None:
            yield False, last - steps
            return
        probe = int(np.searchsorted(GRADIENTS_BEFORE, probed, "right")) - 1
        if ahead := min(int(MIDDLES[probe]) - 1, last) - steps:
            yield False, ahead
            steps += ahead
        else:
            yield True, int(GRADIENTS_BEFORE[probe + 1]) - probed
            probed = int(GRADIENTS_BEFORE[probe + 1])


def probe_gradients(done: Any, taken: Any) -> Any:
    """On the host: the gradients of so many probes that are `done`, and those `taken` since."""
    return GRADIENTS_BEFORE[done] + taken
