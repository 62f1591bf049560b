"""What a scan tells its caller while it runs."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cbs_jax.core.run import Run, Status, constant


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
