"""How long a step takes when a call has the machine to itself."""

import time

from cbs_jax.engine.plan import Group, Plan
from cbs_jax.study import cluster
from cbs_jax.study.design import Design
from cbs_jax.study.memory import Planner

# Long enough that the cost of the call itself does not count.
REHEARSAL_SECONDS = 0.02


def time_steps(design: Design, plan: Plan, planner: Planner) -> dict[int, float]:
    """For each run of `plan`: the seconds of a step of its group, with no checks and no probes."""
    measured: dict[object, float] = {}
    seconds: dict[int, float] = {}
    for group in plan.groups:
        members = [design.runs[index] for index in group.runs]
        kind = group.width, frozenset((run.optimizer, str(run.hyperparameters)) for run in members)
        if kind not in measured:
            measured[kind] = _rehearse(design, group, planner)
        seconds |= dict.fromkeys(group.runs, measured[kind])
    return seconds


def _rehearse(design: Design, group: Group, planner: Planner) -> float:
    program = planner.program(group.shape)
    lanes = [program.start(design.start(index)) for index in group.runs]
    rows = [program.put(lanes, row) for row in range(program.place.count)]
    data, steps = planner.data(program), 1
    trials: list[float] = []
    while len(trials) < 2:
        work = [(group.width, steps if row == 0 else 0) for row in range(len(rows))]
        started = time.perf_counter()
        rows = program.advance(data, rows, work, rehearse=True)
        elapsed = cluster.gather(time.perf_counter() - started)[0]
        if elapsed >= REHEARSAL_SECONDS:
            trials.append(elapsed / steps)
        else:
            steps = int(steps * min(1.5 * REHEARSAL_SECONDS / elapsed, 100)) + 1
    return min(trials)
