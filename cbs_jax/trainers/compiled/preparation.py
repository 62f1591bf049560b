"""All that comes before the first step: plan, compile, and time."""

import dataclasses
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from cbs_jax import hosts
from cbs_jax.core.run import Run, Status
from cbs_jax.text import counted, in_bytes
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.grouping import Costs
from cbs_jax.trainers.compiled.memory import Planner, Waiter, device_memory
from cbs_jax.trainers.compiled.plan import Plan, Shape
from cbs_jax.trainers.compiled.timing import device_costs, time_steps
from cbs_jax.trainers.progress import Watcher


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A plan, with its compiled programs and their timings."""

    planner: Planner
    plan: Plan  # With only the groups that have runs to go.
    # Seconds a step for each run: alone, and as its group goes. Either may be empty.
    alone: dict[int, float]
    paces: dict[int, float]
    description: dict[str, Any]

    def workers(self, shape: Shape) -> int:
        """How many calls to make at once. A lone CPU device takes one a core, memory allowing."""
        if jax.default_backend() != "cpu" or jax.device_count() > 1:
            return 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        shared, needed = self.planner.data_bytes, self.planner.program(shape).bytes_needed
        return max(min(cores or 1, (self.planner.limit - shared) // max(needed - shared, 1)), 1)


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
    planner = Planner(design, limit, wait_for)
    # On a CPU, a run on each core is faster than vmapped lanes, so there is nothing to time.
    timed = jax.default_backend() != "cpu" and design.options.lanes is None and not design.mesh
    device, recorded = jax.devices()[0].device_kind, recorded or {}
    if timed and recorded.get("costs") and recorded.get("device") == device:
        costs: Costs | None = Costs(**recorded["costs"])
    else:
        costs = device_costs(design, planner) if timed else None
    whole = planner.plan(costs)
    needed = max(planner.program(shape).bytes_needed for shape in whole.shapes)
    summary = str(whole) + (", with the data fed from the host" if planner.has_supplies else "")
    memory = f"{in_bytes(needed)} of {in_bytes(limit)} a device"
    stated = jax.default_backend() != "cpu" or design.options.precision == "bfloat16"
    watcher.say(f"layout {summary}; {memory}" + f"; {design.options.precision} products" * stated)

    plan, vmapped = _left(whole, pending), any(shape.lanes > 1 for shape in whole.shapes)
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
        "groups": [
            {"width": width._asdict(), "lanes": shape.lanes, "split": shape.split, "runs": members}
            for shape, width, members in whole.groups
        ],
    }
    return Prepared(planner, plan, alone, paces, description)


def _left(plan: Plan, pending: set[int]) -> Plan:
    groups = tuple(group for group in plan.groups if pending.intersection(group.runs))
    return dataclasses.replace(plan, groups=groups)


def _worst_case(design: Design, plan: Plan, runs: Sequence[Run], paces: dict[int, float]) -> float:
    """The seconds that the steps take if every run uses up its budget."""
    left = [run.max_steps - run.steps if run.status == Status.RUNNING else 0 for run in runs]
    seconds = [max(left[index] * paces[index] for index in group.runs) for group in plan.groups]
    rows = 1 if any(shape.split for shape in plan.shapes) else jax.device_count()
    return (2 if design.reference == "twin" else 1) * max(sum(seconds) / rows, *seconds)
