"""The default scan's runs and evaluations, for a script with only NumPy and its framework."""

import json
import sys
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import stdtrit

RATES = {"sgd": 0.3, "momentum": 0.3, "adam": 0.01}
SIZES = [2**power for power in range(3, 11)]
TARGET, EPOCHS, EVAL_BATCH = 0.1, 200, 125
# Takes a step on the examples at some indices, and gives the losses of others.
Trainer = tuple[Callable[[np.ndarray], None], Callable[[np.ndarray], np.ndarray]]


def load() -> tuple[np.ndarray, np.ndarray]:
    """The pixels and labels in the file that the command line names."""
    with np.load(sys.argv[1]) as file:
        return file["x"].reshape(len(file["x"]), -1).astype(np.float32) / 255, file["y"]


def train_all(start: Callable[[str], Trainer], n: int) -> None:
    """Trains each optimizer at each size, and prints the runs as `cbs-jax scan --json` does."""
    runs = [
        {"batch_size": size, "steps": steps_to_target(*start(optimizer), size, n)}
        for optimizer in RATES
        for size in SIZES
    ]
    print(json.dumps({"runs": runs}))


def steps_to_target(
    step: Callable[[np.ndarray], None],
    losses: Callable[[np.ndarray], np.ndarray],
    size: int,
    n: int,
) -> int:
    """The loss is evaluated at steps that are 3% apart."""
    due, eval_batches = 1, np.random.default_rng(1).permutation(n).reshape(-1, EVAL_BATCH)
    for steps, batch in enumerate(_batches(size, n), 1):
        step(batch)
        if steps == due:
            if _passes(map(losses, np.roll(eval_batches, steps, axis=0)), n):
                return steps
            due = max(due + 1, due * 103 // 100)
    raise RuntimeError("a run missed the target")


def _batches(size: int, n: int) -> Iterator[np.ndarray]:
    rng, order = np.random.default_rng(0), np.empty(0, np.int64)
    for _ in range(EPOCHS * n // size):
        if len(order) < size:
            order = np.concatenate([order, rng.permutation(n)])
        batch, order = order[:size], order[size:]
        yield batch


def _passes(eval_batches: Iterator[np.ndarray], n: int) -> bool:
    """Like cbs_jax, it gives up as soon as a t-test puts the mean above the target."""
    seen, total, squares, quantile = 0, 0.0, 0.0, stdtrit(EVAL_BATCH - 1, 0.999)
    for losses in eval_batches:
        seen, total, squares = seen + EVAL_BATCH, total + losses.sum(), squares + losses @ losses
        variance = max(squares - total**2 / seen, 0) / (seen - 1)
        if total / seen - TARGET > quantile * (variance / seen * (1 - seen / n)) ** 0.5:
            return False
    return True
