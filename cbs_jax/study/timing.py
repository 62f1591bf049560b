"""How long a step takes when a run has the machine to itself."""

import time
from collections.abc import Callable

from cbs_jax.engine.plan import Plan, Shape
from cbs_jax.engine.program import Program
from cbs_jax.study.design import Design

# Long enough that the cost of the call itself does not count.
REHEARSAL_SECONDS = 0.015


def time_steps(design: Design, solo: Plan, program_of: Callable[[Shape], Program]) -> list[float]:
    """Seconds a step for each run, checks aside. `solo` is a plan with one lane a group."""
    measured: dict[object, float] = {}
    seconds = [0.0] * len(design.runs)
    for shape, width, (index,) in solo.groups:
        run = design.runs[index]
        key = run.optimizer, str(run.hyperparameters), width
        if key not in measured:
            program = program_of(shape)
            lane, steps, trials = program.start([design.start(index)]), 1, []
            while len(trials) < 2:
                started = time.perf_counter()
                lane = program.advance(lane, width, steps, rehearse=True)
                elapsed = time.perf_counter() - started
                if elapsed >= REHEARSAL_SECONDS:
                    trials.append(elapsed / steps)
                else:
                    steps = int(steps * min(1.5 * REHEARSAL_SECONDS / elapsed, 100)) + 1
            measured[key] = min(trials)
        seconds[index] = measured[key]
    return seconds
