"""Which runs go side by side, at what width, in which program."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from cbs_jax.engine.lane import Width

LAYOUTS = ("auto", "fused", "split")
# Batch sizes share a vmapped width only within this ratio, which bounds the work lost to padding.
SIMILAR = 4
# Each width compiles the gradient again, so beyond this many, neighbouring sizes share one.
MAX_WIDTHS = 16
CPU_LANES, ACCELERATOR_LANES = 4, 32
# Beyond this many examples in a step, more lanes cost an accelerator memory and gain no speed.
EXAMPLES_IN_FLIGHT = 2**14


class Shape(NamedTuple):
    """What one program is compiled for."""

    widths: tuple[Width, ...]
    lanes: int


class Group(NamedTuple):
    """Runs, by index, that advance in step as the lanes of one call."""

    shape: Shape
    width: Width
    runs: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    layout: str
    reason: str
    groups: tuple[Group, ...]

    @property
    def shapes(self) -> list[Shape]:
        return list(dict.fromkeys(group.shape for group in self.groups))

    def __str__(self) -> str:
        programs, lanes = len(self.shapes), max((shape.lanes for shape in self.shapes), default=1)
        return (
            f"{self.layout}: {'one compiled program' if programs == 1 else f'{programs} programs'}, "
            f"{'one run a call' if lanes == 1 else f'up to {lanes} vmapped runs a call'}"
            f" ({self.reason})"
        )


def make_plan(
    batch_sizes: Sequence[int],
    *,
    paddable: bool,
    short_batches: bool,
    on_cpu: bool,
    layout: str = "auto",
    lanes: int | None = None,
) -> Plan:
    """The plan for runs with these batch sizes. Neighbours in the list are grouped first."""
    reason = "as asked"
    if lanes is None and on_cpu and layout != "fused":
        lanes = 1
        reason = "on a CPU, a run on each core is faster than vmapped lanes"
    most = lanes or (CPU_LANES if on_cpu else ACCELERATOR_LANES)
    buckets = _buckets(sorted(set(batch_sizes)), paddable, vmapped=most > 1)
    members = {
        Width(sizes[-1], short_batches or len(sizes) > 1): [
            run for run, size in enumerate(batch_sizes) if size in sizes
        ]
        for sizes in buckets
    }
    room = {width: lanes or max(EXAMPLES_IN_FLIGHT // width.size, 1) for width in members}
    wanted = {width: min(most, room[width], len(runs)) for width, runs in members.items()}
    if layout == "auto":
        fits = max(wanted.values()) <= min(room.values())
        layout = "fused" if fits else "split"
        if lanes is None:
            reason = "every width has room" if fits else "the widest batches need fewer lanes"

    fused = Shape(tuple(members), min(max(wanted.values()), min(room.values())))
    groups = []
    for width, runs in members.items():
        shape = fused if layout == "fused" else Shape((width,), wanted[width])
        for first in range(0, len(runs), shape.lanes):
            groups.append(Group(shape, width, tuple(runs[first : first + shape.lanes])))
    return Plan(layout, reason, tuple(groups))


def _buckets(sizes: list[int], paddable: bool, *, vmapped: bool) -> list[list[int]]:
    """Sorted batch sizes, cut into stretches that will share the width of their largest."""
    ratio = SIMILAR if vmapped and paddable else 1.0
    while True:
        buckets: list[list[int]] = []
        for size in sizes:
            if buckets and size <= ratio * buckets[-1][0]:
                buckets[-1].append(size)
            else:
                buckets.append([size])
        if len(buckets) <= MAX_WIDTHS or not paddable:
            return buckets
        ratio *= 1.1
