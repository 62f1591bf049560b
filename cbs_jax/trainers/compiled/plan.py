"""Which runs go side by side, at what width, in which program.

Batch sizes are put in buckets that share a width: by timings if there are any, or else by ratio.
Runs that go alone can also share a micro-batch, each taking as many of those as it needs.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cbs_jax.engine.gradient import Width
from cbs_jax.engine.loop import EVAL_COST

# How many lanes a vmapped layout has where nothing was timed.
UNTIMED_LANES = 4

# Without timings, sizes share a vmapped width only within this ratio, which bounds the padding.
SIMILAR = 4
# Each width compiles the gradient again, so beyond this many, neighbouring sizes share one.
MAX_WIDTHS = 16
# A size shares a micro-batch only if that pads it by at most this share.
MOST_PADDING = 1 / 16
# Timings are rough, so a wider plan has to win by this factor.
MARGIN = 1.05


class ProgramShape(NamedTuple):
    """What one program is compiled for."""

    widths: tuple[Width, ...]
    lanes: int
    # What all the devices share: nothing, each "batch", the "model" as well, or the user's "mesh".
    split: str = ""


@dataclasses.dataclass(frozen=True)
class MemoryLimits:
    """What a plan gives up to fit in memory."""

    lanes: float = math.inf  # The most lanes in a row.
    microbatch: float = math.inf  # The most examples in a gradient; larger batches are accumulated.
    alone: float = math.inf  # The largest batch on one device; larger ones are split over all.
    model: bool = False  # Whether a split batch has its parameters and state split too.


class Group(NamedTuple):
    """Runs, by index, that advance in step as the lanes of one call."""

    shape: ProgramShape
    width: Width
    runs: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    layout: str
    reason: str
    groups: tuple[Group, ...]

    @property
    def shapes(self) -> list[ProgramShape]:
        return list(dict.fromkeys(group.shape for group in self.groups))

    def __str__(self) -> str:
        programs = len(self.shapes)
        lanes = max(shape.lanes for shape in self.shapes)
        parts = [
            "one compiled program" if programs == 1 else f"{programs} programs",
            "one run a call" if lanes == 1 else f"up to {lanes} vmapped runs a call",
        ]
        if cut := [
            group.width for group in self.groups if group.width.microbatch < group.width.size
        ]:
            parts.append(f"gradients accumulated {max(w.microbatch for w in cut)} at a time")
        if self.groups[0].shape.split == "mesh":
            parts.append("on all the devices of your mesh")
        elif split := [group for group in self.groups if group.shape.split]:
            what = "batches and model" if split[0].shape.split == "model" else "batches"
            parts.append(f"{what} split over the devices from width {split[0].width.size}")
        return f"{self.layout}: {', '.join(parts)} ({self.reason})"


class Bucket(NamedTuple):
    """Batch sizes that take the width of the largest."""

    sizes: tuple[int, ...]
    lanes: int


class Costs(NamedTuple):
    """Seconds a step on one device, at two `widths`: for one run, and for `lanes` vmapped ones."""

    widths: Sequence[int]
    lanes: int
    alone: Sequence[float]
    together: Sequence[float]

    def seconds(self, width: int, lanes: int) -> float:
        """A step costs a fixed time that grows with the lanes, and a time for each example."""
        fixed, each = self._line(self.alone)
        shared, all_lanes = self._line(self.together)
        if lanes == 1:
            return fixed + each * width
        added = max(shared - fixed, 0) * (lanes - 1) / (self.lanes - 1)
        return min(fixed, shared) + added + all_lanes / self.lanes * lanes * width

    def eval_seconds(self, lanes: int) -> float:
        """What one run's evaluations add for each example that it trains on.

        They score about as many examples as the run trains on: some ten passes in as many epochs.
        They come in large batches, so they have no fixed cost. All of a row's lanes take part.
        """
        if lanes == 1:
            return EVAL_COST * self._line(self.alone)[1]
        return EVAL_COST * self._line(self.together)[1] * lanes / self.lanes

    def _line(self, seconds: Sequence[float]) -> tuple[float, float]:
        narrow, wide = self.widths
        slope = max(seconds[1] - seconds[0], 0) / max(wide - narrow, 1)
        return max(seconds[0] - slope * narrow, 0), slope


def make_plan(
    batch_sizes: Sequence[int],
    *,
    paddable: bool,
    short_batches: bool,
    layout: str = "auto",
    lanes: int | None = None,
    costs: Costs | None = None,
    rows: int = 1,
    limits: MemoryLimits = MemoryLimits(),
    on_mesh: bool = False,
    microbatch_size: int | None = None,
    shared_microbatch: int | None = None,
) -> Plan:
    """The plan for runs with these batch sizes, on `rows` devices. Neighbours are grouped first."""
    counts = collections.Counter(batch_sizes)
    microbatch = min(limits.microbatch, microbatch_size or math.inf)
    sharing: tuple[int, ...] = ()  # The sizes that accumulate in `shared_microbatch`.
    lanes = 1 if on_mesh else lanes
    if costs:
        reason = "the fastest by timings on this device"
        most = len(batch_sizes)
        buckets = by_cost(counts, costs, paddable, layout, int(min(most, limits.lanes)), rows)
    else:
        reason = "as asked"
        most = lanes or (UNTIMED_LANES if layout == "fused" else 1)
        if lanes in (None, 1) and layout != "fused":
            reason = "a run on each core or device"
        most = int(min(most, limits.lanes))
        if piece := shared_microbatch:
            larger = (size for size in sorted(counts) if size >= piece)
            sharing = tuple(size for size in larger if -size % piece <= MOST_PADDING * size)
        stretches = by_ratio(sorted(counts.keys() - sharing), paddable, vmapped=most > 1)
        # Runs go to other devices before they share one.
        buckets = [
            Bucket(sizes, min(most, -(-sum(counts[size] for size in sizes) // rows)))
            for sizes in filter(None, [*stretches, sharing])
        ]
        if layout != "split":
            buckets = [x._replace(lanes=max(x.lanes for x in buckets)) for x in buckets]

    # Widths with the same number of lanes, on the same devices, can share a program.
    split = "model" if limits.model else "batch"
    members: dict[tuple[Width, int, str], list[int]] = {}
    for sizes, count in buckets:
        padded = short_batches or len(sizes) > 1
        at_once = shared_microbatch if shared_microbatch and sizes == sharing else microbatch
        width = make_width(sizes[-1], padded, at_once, paddable)
        kind = (1, split) if sizes[-1] > limits.alone else (count, "")
        kind = (1, "mesh") if on_mesh else kind
        runs = [run for run, size in enumerate(batch_sizes) if size in sizes]
        # Timings assume that the longest runs keep each other company.
        runs = sorted(runs, key=batch_sizes.__getitem__) if costs else runs
        members.setdefault((width, *kind), []).extend(runs)
    groups = []
    for (width, count, shared), runs in members.items():
        fellows = [other[0] for other in members if other[1:] == (count, shared)]
        shape = ProgramShape((width,) if layout == "split" else tuple(fellows), count, shared)
        for first in range(0, len(runs), count):
            groups.append(Group(shape, width, tuple(runs[first : first + count])))
    shapes = {group.shape for group in groups}
    if len(shapes) > 1:
        layout = "split"
    elif layout == "auto" and any(shape.lanes > 1 for shape in shapes):
        layout = "fused"
    if on_mesh:
        reason = "the model places its own arrays"
    elif limits != MemoryLimits():
        reason = "memory demands it"
    return Plan(layout, reason, tuple(groups))


def make_width(size: int, padded: bool, microbatch: float, paddable: bool) -> Width:
    """The width for batches up to `size`, with at most `microbatch` examples in a gradient."""
    if size <= microbatch:
        return Width(size, padded)
    if not paddable:
        return Width(size, False, *divmod(size, int(microbatch)))
    count = math.ceil(size / microbatch)
    return Width(count * int(microbatch), padded or size % microbatch > 0, count)


def by_ratio(sizes: Sequence[int], paddable: bool, *, vmapped: bool) -> list[tuple[int, ...]]:
    """Sorted batch sizes, cut into stretches of similar ones."""
    ratio = SIMILAR if vmapped and paddable else 1.0
    while True:
        stretches: list[tuple[int, ...]] = []
        for size in sizes:
            if stretches and size <= ratio * stretches[-1][0]:
                stretches[-1] += (size,)
            else:
                stretches.append((size,))
        if len(stretches) <= MAX_WIDTHS or not paddable:
            return stretches
        ratio *= 1.1


def by_cost(
    runs: Mapping[int, int], costs: Costs, paddable: bool, layout: str, most: int, rows: int
) -> list[Bucket]:
    """The buckets that end soonest, if all runs need as many examples. `runs` counts each size's.

    `fused` has one number of lanes, and `split` any for each bucket. `auto` has one run alone
    as a second choice, and so compiles two programs at most.
    """
    stretches = by_ratio(sorted(runs), paddable, vmapped=False)
    counts = range(1, min(most, -(-sum(runs.values()) // rows)) + 1)
    menus = {
        "auto": [sorted({1, lanes}) for lanes in counts],
        "fused": [[lanes] for lanes in counts],
        "split": [list(counts)],
    }

    def seconds(bucket: Bucket) -> float:
        # A group lasts as long as its smallest batch needs steps.
        members = [size for size in bucket.sizes for _ in range(runs[size])]
        steps = sum(1 / size for size in members[:: bucket.lanes * rows])
        # Runs come to their long evaluations, near the target, each at its own time.
        evaluations = len(members) / rows * costs.eval_seconds(bucket.lanes)
        return steps * costs.seconds(bucket.sizes[-1], bucket.lanes) + evaluations

    def cheapest(menu: Sequence[int]) -> tuple[float, list[Bucket]]:
        # Dynamic programming: best[i] has the seconds and the buckets for the first i stretches.
        best: list[tuple[float, list[Bucket]]] = [(0.0, [])]
        for end in range(1, len(stretches) + 1):
            found: tuple[float, list[Bucket]] = math.inf, []
            for start in reversed(range(0 if paddable else end - 1, end)):
                sizes = tuple(size for stretch in stretches[start:end] for size in stretch)
                for bucket in (Bucket(sizes, lanes) for lanes in menu):
                    total = best[start][0] + seconds(bucket)
                    if total < found[0]:
                        found = total, [*best[start][1], bucket]
            best.append(found)
        return best[-1]

    plans = [cheapest(menu) for menu in menus[layout]]
    least = min(total for total, _ in plans)
    return next(buckets for total, buckets in plans if total <= MARGIN * least)
