"""What a scan tells its caller while it runs."""

import dataclasses
import math
from collections.abc import Sequence

from cbs_jax.study.records import Run


@dataclasses.dataclass(frozen=True)
class Progress:
    """A scan's state. `seconds_left` is a rough estimate, or None while there is none."""

    stage: str
    total: int
    finished: Sequence[Run] = ()
    active: Sequence[Run] = ()
    seconds_left: float | None = None


def work_left(runs: Sequence[Run], step_seconds: Sequence[float]) -> tuple[float, float]:
    """Seconds of training done, and expected still to do.

    An unfinished run is expected to need as many examples as the finished one of its optimizer
    that is nearest in batch size, or else its whole budget.
    """
    ended: dict[str, list[Run]] = {}
    for run in runs:
        if run.status in ("reached", "exhausted"):
            ended.setdefault(run.label, []).append(run)
    done = left = 0.0
    for run, seconds in zip(runs, step_seconds, strict=True):
        done += run.steps * seconds
        if run.status == "running":
            steps = float(run.max_steps)
            if peers := ended.get(run.label):
                _, sfo = min((abs(math.log(p.batch_size / run.batch_size)), p.sfo) for p in peers)
                steps = min(steps, max(sfo / run.batch_size, 1.2 * run.steps))
            left += (steps - run.steps) * seconds
    return done, left
