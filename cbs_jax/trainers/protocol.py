"""What the driver asks of a trainer. Nothing here needs JAX."""

import math
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from cbs_jax.core.run import Fork, Run, Status, constant
from cbs_jax.store.resuming import Recognisable
from cbs_jax.store.run_store import RunStore
from cbs_jax.trainers.runs import OptimizerSettings


class Progress(NamedTuple):
    runs: Sequence[Run]
    seconds_left: float | None
    open_ended: bool = False  # Whether a strategy may add runs.


class Watcher:
    """Hears of a scan's progress. This one passes on only its warnings."""

    def say(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        warnings.warn(text, RuntimeWarning, stacklevel=2)

    def show(self, progress: Progress) -> None:
        pass


def seconds_left(
    before: Sequence[Run],
    runs: Sequence[Run],
    pace_of: Callable[[Run], float | None],
    elapsed: float,
) -> float | None:
    """The seconds left, given that it took `elapsed` to get from `before` to `runs`.

    A run is expected to need as many examples as the ended run nearest in batch size, of its own
    optimizer if there is one. Until any has ended, it is expected to use up its budget.
    """
    ended = {
        (run.label, run.batch_size): run.sfo
        for run in constant(runs)
        if run.status in (Status.REACHED, Status.EXHAUSTED)
    }
    expected: dict[tuple[str, int], float] = {}
    done = left = 0.0
    for old, run in zip(before, runs, strict=True):
        pace = pace_of(run) or run.batch_size
        done += (run.steps - old.steps) * pace
        if run.status == Status.RUNNING:
            key = label, size = run.label, run.batch_size
            if key not in expected:
                peers = (
                    (other != label, abs(math.log(b / size)), n) for (other, b), n in ended.items()
                )
                expected[key] = min(peers, default=(math.inf,))[-1] / size
            steps = expected[key]
            if run.ramp and steps < math.inf:
                steps = run.ramp.steps_within(int(steps * size))
            left += (min(run.max_steps, max(steps, 1.2 * run.steps)) - run.steps) * pace
    return elapsed * left / done if done > 0 else None


class Job(NamedTuple):
    """A run to train until it ends, or until its first evaluation from the step `limit`."""

    run: Run
    limit: int
    # For a branch, which is not among the store's runs: the run whose state it takes up, and where.
    parent: Run | None = None
    fork: Fork | None = None
    # For a ramp, which is trained a stage at a time: a step of the stage in hand.
    step: int = 0


class Stop(threading.Event):
    """A request to save and stop, which also comes by itself after `seconds`."""

    def __init__(self, seconds: float | None = None) -> None:
        super().__init__()
        self._deadline = time.monotonic() + (seconds or math.inf)

    def is_set(self) -> bool:
        return super().is_set() or time.monotonic() > self._deadline


class Stopped(Exception):
    """A signal or the time limit has ended the work in hand, which has been saved."""


class Trainer(Recognisable, Protocol):
    """Trains runs, and keeps their records and states in a store as it goes."""

    @property
    def optimizers(self) -> Sequence[OptimizerSettings]: ...

    @property
    def can_pause(self) -> bool:
        """Whether a run can wait at its limit while others train, and then go on from there."""

    @property
    def has_eval_params(self) -> bool:
        """Whether some optimizer is evaluated at other weights than those that it trains."""

    def can_branch(self, run: Run) -> bool:
        """Whether a run's state could go on at another batch size."""

    def continuing(self, store: RunStore, watcher: Watcher) -> AbstractContextManager[None]:
        """Raises unless it would have made the store's runs as they are. A study goes on within."""

    def prepare(self, store: RunStore, stop: Stop, watcher: Watcher) -> dict[str, Any]:
        """Gets ready, once, before the first job. Returns its plan as JSON data."""

    def submit(self, job: Job) -> None:
        """Takes on a job, without waiting for it."""

    def wait(self, on_tick: Callable[[], None]) -> list[tuple[Job, Run]]:
        """Returns some jobs that are done, with their runs as they now stand, or raises `Stopped`.

        Meanwhile it calls `on_tick` a few times a second.
        """

    def examples_to_repeat(self, run: Run) -> int:
        """What it would have to train on again, to take that run further."""

    def close(self) -> None:
        """Ends whatever is still training."""

    def seconds_a_step(self, run: Run) -> float | None:
        """How long a step of that run takes, if that is known."""

    def explain_divergence(self) -> None:
        """Raises `InputError` if the reason why every run diverged is not the learning rate."""
