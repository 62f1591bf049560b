"""Which runs go side by side, at what width, in which program."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from cbs_jax.engine.gradient import Width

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
    # What all the devices share: nothing, each "batch", or the "model" as well.
    split: str = ""


@dataclasses.dataclass(frozen=True)
class Concessions:
    """What a plan gives up to fit in memory."""

    lanes: float = math.inf  # The most lanes in a row.
    piece: float = math.inf  # The most examples in a gradient; larger batches are accumulated.
    alone: float = math.inf  # The largest batch on one device; larger ones are split over all.
    model: bool = False  # Whether a split batch has its parameters and state split too.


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
        programs, lanes = len(self.shapes), max(shape.lanes for shape in self.shapes)
        parts = [
            "one compiled program" if programs == 1 else f"{programs} programs",
            "one run a call" if lanes == 1 else f"up to {lanes} vmapped runs a call",
        ]
        if cut := [group.width for group in self.groups if group.width.pieces > 1]:
            parts.append(f"gradients accumulated {max(w.size // w.pieces for w in cut)} at a time")
        if split := [group for group in self.groups if group.shape.split]:
            what = "batches and model" if split[0].shape.split == "model" else "batches"
            parts.append(f"{what} split over the devices from width {split[0].width.size}")
        return f"{self.layout}: {', '.join(parts)} ({self.reason})"


def make_plan(
    batch_sizes: Sequence[int],
    *,
    paddable: bool,
    short_batches: bool,
    on_cpu: bool,
    layout: str = "auto",
    lanes: int | None = None,
    rows: int = 1,
    concessions: Concessions = Concessions(),
) -> Plan:
    """The plan for runs with these batch sizes, on `rows` devices. Neighbours are grouped first."""
    reason, most = "as asked", lanes or (CPU_LANES if on_cpu else ACCELERATOR_LANES)
    if lanes is None and on_cpu and layout != "fused":
        reason, most = "on a CPU, a run on each core is faster than vmapped lanes", 1
    most = int(min(most, concessions.lanes))
    members: dict[Width, list[int]] = {}
    shared: dict[Width, list[int]] = {}
    for sizes in _buckets(sorted(set(batch_sizes)), paddable, vmapped=most > 1):
        width = _width(sizes[-1], short_batches or len(sizes) > 1, concessions.piece)
        runs = [run for run, size in enumerate(batch_sizes) if size in sizes]
        (shared if sizes[-1] > concessions.alone else members).setdefault(width, []).extend(runs)

    room = {width: lanes or max(EXAMPLES_IN_FLIGHT // width.size, 1) for width in members}
    # Runs go to other devices before they share one.
    wanted = {w: min(most, room[w], -(-len(runs) // rows)) for w, runs in members.items()}
    widest, tightest = max(wanted.values(), default=1), min(room.values(), default=1)
    if layout == "auto":
        layout = "fused" if widest <= tightest else "split"
        if lanes is None and not on_cpu:
            reason = (
                "every width has room" if layout == "fused" else "wide batches need fewer lanes"
            )
    split = "model" if concessions.model else "batch"
    groups = []
    for width, runs in (members | shared).items():
        if width in shared:
            shape = Shape((width,) if layout == "split" else tuple(shared), 1, split)
        elif layout == "fused":
            shape = Shape(tuple(members), min(widest, tightest))
        else:
            shape = Shape((width,), wanted[width])
        for first in range(0, len(runs), shape.lanes):
            groups.append(Group(shape, width, tuple(runs[first : first + shape.lanes])))
    if concessions != Concessions():
        reason = "memory demands it"
    return Plan("split" if members and shared else layout, reason, tuple(groups))


def _width(size: int, padded: bool, piece: float) -> Width:
    if size <= piece:
        return Width(size, padded)
    pieces = math.ceil(size / piece)
    return Width(pieces * int(piece), padded or size % piece > 0, pieces)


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
