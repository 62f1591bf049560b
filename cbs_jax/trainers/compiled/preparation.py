"""All that comes before the first step: plan, compile, and time.

A step is timed while its call has the machine to itself.
"""

import dataclasses
import math
import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import psutil

from cbs_jax import hosts
from cbs_jax.core.run import Run, Status
from cbs_jax.engine.gradient import Width
from cbs_jax.text import counted, in_bytes
from cbs_jax.trainers.compiled import caches
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.identity import speed_digest
from cbs_jax.trainers.compiled.memory import MemoryPlanner, Waiter, device_memory
from cbs_jax.trainers.compiled.microbatch import shared_microbatch
from cbs_jax.trainers.compiled.plan import Costs, Group, Plan, ProgramShape
from cbs_jax.trainers.compiled.program import Start
from cbs_jax.trainers.compiled.threads import cores
from cbs_jax.trainers.compiled.worker import LONGEST_SLICE, SLICE_STEPS
from cbs_jax.trainers.protocol import Watcher

# The least that a trial's steps take. On a busy machine they have to span several of its turns.
QUIET_TRIAL, BUSY_TRIAL = 0.004, 0.03
# A trial takes no more steps than fit in this time, and one that is longer is not repeated.
LONGEST_TRIAL = LONGEST_SLICE / 2
# Where a device's costs are sampled: wide enough to fill it. The plan extrapolates from there.
SAMPLED_LANES = 8
SAMPLED_WIDTH = 2048


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A plan, with its compiled programs and their timings."""

    planner: MemoryPlanner
    plan: Plan  # With only the groups that have runs to go.
    # Seconds a step for each run: alone, and as its group goes. Either may be empty.
    alone: dict[int, float]
    paces: dict[int, float]
    description: dict[str, Any]

    def workers(self, shape: ProgramShape) -> int:
        """How many calls to make at once. A lone CPU device takes one a core, memory allowing."""
        if jax.default_backend() != "cpu" or jax.device_count() > 1:
            return 1
        shared = self.planner.data_bytes
        needed = self.planner.program(shape).bytes_needed
        return max(min(cores(), (self.planner.limit - shared) // max(needed - shared, 1)), 1)


def prepare(
    design: Design,
    runs: Sequence[Run],
    watcher: Watcher,
    wait_for: Waiter = operator.call,
    *,
    dry_run: bool = False,
    recorded: Mapping[str, Any] | None = None,
) -> Prepared:
    """`runs` are the design's parts, as they stand, and `recorded` is their folder's last plan.

    The plan covers them all, and rests on the folder's timings, so resuming keeps it.
    """
    pending = {index for index, run in enumerate(runs) if run.status == Status.RUNNING}
    widths = len({runs[index].batch_size for index in pending})
    watcher.say(f"compiling, with runs to go at {counted(widths, 'batch size')}")
    limit = min(hosts.gather(design.options.memory or device_memory()))
    recorded = recorded or {}
    microbatch = shared_microbatch(design)
    # Another number of cores would choose another, and so round a resumed run differently.
    microbatch = microbatch and (recorded.get("shared_microbatch") or microbatch)
    planner = MemoryPlanner(design, limit, wait_for, microbatch)
    # On a CPU, a run on each core is faster than vmapped lanes, so there is nothing to time.
    timed = jax.default_backend() != "cpu" and design.options.lanes is None and not design.mesh
    device = jax.devices()[0].device_kind
    if timed and recorded.get("costs") and recorded.get("device") == device:
        costs: Costs | None = Costs(**recorded["costs"])
    else:
        costs = device_costs(design, planner) if timed else None
    whole = planner.plan(costs)
    needed = max(planner.program(shape).bytes_needed for shape in whole.shapes)
    summary = str(whole) + (", with the data fed from the host" if planner.has_buffers else "")
    memory = f"{in_bytes(needed)} of {in_bytes(limit)} a device"
    message = f"layout {summary}; {memory}"
    if jax.default_backend() != "cpu" or design.options.precision == "bfloat16":
        message += f"; {design.options.precision} products"
    watcher.say(message)

    plan = _left(whole, pending)
    vmapped = any(shape.lanes > 1 for shape in whole.shapes)
    alone: dict[int, float] = {}
    if design.options.timing and not dry_run:
        solo = _left(planner.plan(alone=True), pending) if vmapped else plan
        alone = wait_for(lambda: time_steps(design, solo, planner))
    paces = {} if vmapped else alone
    # Devices wait for each other after each slice, so their shares must take equally long.
    if not paces and (dry_run or jax.device_count() > 1):
        paces = wait_for(lambda: time_steps(design, plan, planner))
    description = {
        "layout": whole.layout,
        "summary": summary,
        "memory": needed,
        "memory_limit": limit,
        "worst_case_seconds": _worst_case(design, plan, runs, paces) if paces else None,
        "device": device,
        "costs": costs and costs._asdict(),
        "devices": jax.device_count(),
        "shared_microbatch": planner.shared_microbatch,
        "groups": [_described(group, runs) for group in whole.groups],
    }
    return Prepared(planner, plan, alone, paces, description)


def _described(group: Group, runs: Sequence[Run]) -> dict[str, Any]:
    """With only as many micro-batches as its own runs take."""
    shape, width, members = group
    if width.padded and width.pieces > 1:
        pieces = math.ceil(max(runs[index].batch_size for index in members) / width.microbatch)
        width = width._replace(size=pieces * width.microbatch, pieces=pieces)
    return {"width": width._asdict(), "lanes": shape.lanes, "split": shape.split, "runs": members}


def _left(plan: Plan, pending: set[int]) -> Plan:
    groups = tuple(group for group in plan.groups if pending.intersection(group.runs))
    return dataclasses.replace(plan, groups=groups)


def _worst_case(design: Design, plan: Plan, runs: Sequence[Run], paces: dict[int, float]) -> float:
    """The seconds that the steps take if every run uses up its budget."""
    left = [run.max_steps - run.steps if run.status == Status.RUNNING else 0 for run in runs]
    seconds = [max(left[index] * paces[index] for index in group.runs) for group in plan.groups]
    rows = 1 if any(shape.split for shape in plan.shapes) else jax.device_count()
    return (2 if design.reference == "twin" else 1) * max(sum(seconds) / rows, *seconds)


def time_steps(design: Design, plan: Plan, planner: MemoryPlanner) -> dict[int, float]:
    """For each run of `plan`: the seconds of a step of its group, doing nothing but steps."""
    measured: dict[object, float] = {}
    seconds: dict[int, float] = {}
    trial = _trial_seconds()
    for shape, width, runs in plan.groups:
        members = [design.parts[index][-1] for index in runs]
        # Sizes that share a width can still differ in their number of micro-batches.
        kind = (
            width,
            frozenset((x.optimizer, str(x.hyperparameters), x.batch_size) for x in members),
        )
        if kind not in measured:
            measured[kind] = _seconds_a_step(
                planner, shape, width, list(map(design.start, members)), trial
            )
        seconds |= dict.fromkeys(runs, measured[kind])
    return seconds


def device_costs(design: Design, planner: MemoryPlanner) -> Costs | None:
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
    while lanes > 1 and not planner.fits(ProgramShape(tuple(dict.fromkeys(arrays)), lanes)):
        lanes //= 2
    if lanes == 1:
        return None

    def seconds(count: int) -> list[float]:
        # Spread over the scan, so that each optimizer is likely to have a lane.
        starts = [design.start(runs[lane * len(runs) // count]) for lane in range(count)]
        return [
            _seconds_a_step(
                planner,
                ProgramShape(tuple(dict.fromkeys(arrays)), count),
                width,
                [x._replace(choice=x.choice._replace(batch_size=width.size)) for x in starts],
                BUSY_TRIAL,  # These are kept, so they take the safer length.
            )
            for width in arrays
        ]

    costs = Costs(list(widths), lanes, seconds(1), seconds(lanes))
    if design.options.cache:
        hosts.decide(lambda: caches.remember(key, costs))
    return costs


def _trial_seconds() -> float:
    busy_cores = sum(psutil.cpu_percent(interval=0.05, percpu=True)) / 100
    return BUSY_TRIAL if max(hosts.gather(busy_cores)) > 0.5 else QUIET_TRIAL


def _seconds_a_step(
    planner: MemoryPlanner, shape: ProgramShape, width: Width, starts: Sequence[Start], trial: float
) -> float:
    program = planner.program(shape)
    lanes = list(map(program.start, starts))
    rows = [program.put(lanes, row) for row in range(program.place.count)]
    data = planner.data(program)

    def seconds(steps: int) -> float:
        work = [(width, steps if row == 0 else 0) for row in range(len(rows))]
        started = time.perf_counter()
        rows[:] = program.advance(data, rows, work, steps_only=True)
        return hosts.gather(time.perf_counter() - started)[0]

    return seconds_each(seconds, trial)


def seconds_each(seconds: Callable[[int], float], trial: float = QUIET_TRIAL) -> float:
    """The time of one step, from that of calls which take so many steps.

    It is the least of two trials or more, since an interruption can spoil one.
    """
    idle = min(seconds(0) for _ in range(3))
    least = max(trial, 2 * idle)
    steps = 1
    trials: list[float] = []
    while True:
        busy = seconds(steps) - idle
        if busy < least:
            # Aim a little high, but distrust a time that is lost in the call's own.
            steps = math.ceil(steps * 1.5 * least / max(busy, least / 50))
            continue
        trials.append(busy / steps)
        # A call's first step also maps the working memory, so even slow steps need company.
        company = min(SLICE_STEPS, int(LONGEST_TRIAL / min(trials)))
        if steps >= company and (len(trials) > 1 or busy > LONGEST_TRIAL):
            return min(trials)
        steps = max(steps, company)
