"""How long a step takes when a call has the machine to itself."""

import math
import time
from collections.abc import Sequence

import jax

from cbs_jax import hosts
from cbs_jax.engine.gradient import Width
from cbs_jax.trainers.compiled import caches
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.grouping import Costs
from cbs_jax.trainers.compiled.identity import speed_digest
from cbs_jax.trainers.compiled.memory import Planner
from cbs_jax.trainers.compiled.plan import Plan, Shape
from cbs_jax.trainers.compiled.program import Start
from cbs_jax.trainers.compiled.worker import LONGEST_SLICE, SLICE_STEPS

# Long enough that the cost of the call itself does not count.
TRIAL_SECONDS = 0.02
# Where a device's costs are sampled: wide enough to fill it. The plan extrapolates from there.
SAMPLED_LANES, SAMPLED_WIDTH = 8, 2048


def time_steps(design: Design, plan: Plan, planner: Planner) -> dict[int, float]:
    """For each run of `plan`: the seconds of a step of its group, with no checks and no probes."""
    measured: dict[object, float] = {}
    seconds: dict[int, float] = {}
    for shape, width, runs in plan.groups:
        members = [design.parts[index][-1] for index in runs]
        kind = width, frozenset((run.optimizer, str(run.hyperparameters)) for run in members)
        if kind not in measured:
            measured[kind] = _seconds_a_step(
                planner, shape, width, list(map(design.start, members))
            )
        seconds |= dict.fromkeys(runs, measured[kind])
    return seconds


def device_costs(design: Design, planner: Planner) -> Costs | None:
    """What lanes and examples cost on this device; None if there is no room or need for lanes."""
    most = design.options.microbatch_size or math.inf
    runs = [stage for *_, stage in design.parts]
    sizes = sorted({int(min(run.batch_size, most)) for run in runs})
    widths = sizes[0], max(size for size in sizes if size <= max(SAMPLED_WIDTH, sizes[0]))
    if widths[0] == widths[1] and len(sizes) > 1:
        widths = sizes[0], sizes[1]
    lanes = min(SAMPLED_LANES, -(-len(runs) // jax.device_count()))
    key = speed_digest(design, widths, lanes)
    if known := design.options.cache and hosts.decide(lambda: caches.recall(key)):
        return Costs(*known)

    arrays = [Width(size, design.task.model.paddable) for size in widths]
    while lanes > 1 and not planner.fits(Shape(tuple(dict.fromkeys(arrays)), lanes)):
        lanes //= 2
    if lanes == 1:
        return None

    def seconds(count: int) -> list[float]:
        # Spread over the scan, so that each optimizer is likely to have a lane.
        starts = [design.start(runs[lane * len(runs) // count]) for lane in range(count)]
        return [
            _seconds_a_step(
                planner,
                Shape(tuple(dict.fromkeys(arrays)), count),
                width,
                [x._replace(choice=x.choice._replace(batch_size=width.size)) for x in starts],
            )
            for width in arrays
        ]

    costs = Costs(list(widths), lanes, seconds(1), seconds(lanes))
    if design.options.cache:
        hosts.decide(lambda: caches.remember(key, costs))
    return costs


def _seconds_a_step(planner: Planner, shape: Shape, width: Width, starts: Sequence[Start]) -> float:
    program = planner.program(shape)
    lanes = list(map(program.start, starts))
    rows = [program.put(lanes, row) for row in range(program.place.count)]
    data, steps = planner.data(program), 1
    trials: list[float] = []
    while len(trials) < 2:
        work = [(width, steps if row == 0 else 0) for row in range(len(rows))]
        started = time.perf_counter()
        rows = program.advance(data, rows, work, steps_only=True)
        elapsed = hosts.gather(time.perf_counter() - started)[0]
        if (enough := enough_steps(steps, elapsed)) == steps:
            trials.append(elapsed / steps)
        steps = enough
    return min(trials)


def enough_steps(steps: int, elapsed: float) -> int:
    """`steps`, if a call of so many was long enough to time, and otherwise more.

    A call has a cost of its own that grows with the model, so slow steps need company too.
    """
    if elapsed < TRIAL_SECONDS:
        return int(steps * min(1.5 * TRIAL_SECONDS / elapsed, 100)) + 1
    return max(steps, min(SLICE_STEPS, int(LONGEST_SLICE / 2 / (elapsed / steps))))
