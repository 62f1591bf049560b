"""Drives groups of runs through a program, a slice at a time.

A board is the set of rows that one call advances, over all processes. When a row's runs have ended,
the next group in the queue takes its place.
"""

import dataclasses
import itertools
import math
import queue
import threading
import time
from collections.abc import Iterator, Mapping

import jax
import numpy as np

from cbs_jax.engine.lane import Lane
from cbs_jax.engine.plan import Group
from cbs_jax.engine.program import Program
from cbs_jax.engine.stopping import MAX_STEPS, Data, Status
from cbs_jax.stats.view import Leaves
from cbs_jax.study import cluster
from cbs_jax.study.design import Design
from cbs_jax.study.ledger import Entry, Ledger, twin_name
from cbs_jax.study.snapshots import restore, snapshot, without_weights

SLICE_SECONDS, LONGEST_SLICE, SLICE_STEPS = 1.0, 6.0, 8


def slice_seconds(pace: float) -> float:
    """Room for several steps: a CPU maps its working memory afresh at each call, which is slow."""
    return min(max(SLICE_SECONDS, SLICE_STEPS * pace), LONGEST_SLICE)


@dataclasses.dataclass(frozen=True)
class Job:
    """What all the boards of a scan share."""

    design: Design
    ledger: Ledger
    stop: threading.Event
    # Seconds a step for each run: alone, and as its group goes. Either may be empty.
    alone: Mapping[int, float]
    paces: Mapping[int, float]


@dataclasses.dataclass
class _Slot:
    """A group in a row. If θ comes from twins, they run first."""

    group: Group
    twin: bool
    running: dict[int, int] = dataclasses.field(default_factory=dict)  # lane -> run
    twins: dict[int, Leaves] = dataclasses.field(default_factory=dict)
    # Gradients in the next slice, if the pace is unknown.
    work: float = 1
    pace: float = 0  # Seconds a gradient in the last slice.


class Board:
    def __init__(
        self, job: Job, program: Program, data: Data, waiting: "queue.SimpleQueue[Group]"
    ) -> None:
        self._job, self._program, self._data, self._waiting = job, program, data, waiting
        counts = [1] if program.shape.split else cluster.gather(program.place.count)
        first = 0 if program.shape.split else sum(counts[: jax.process_index()])
        self._own = range(first, first + program.place.count)
        self._slots: list[_Slot | None] = [None] * sum(counts)
        self._rows: dict[int, Lane] = {}

    def run(self) -> None:
        """Returns when the queue is done, or has saved and stopped on request."""
        interval, saved, stopping = (
            self._job.design.settings.checkpoint_seconds,
            time.monotonic(),
            False,
        )
        while not stopping and self._fill():
            started = time.monotonic()
            pace = max(slot.pace for slot in self._slots if slot)
            self._advance(min(slice_seconds(pace), interval / 2))
            now = time.monotonic()
            # Save now if the next slice could overrun the interval.
            due = now + 2 * (now - started) >= saved + interval
            votes = cluster.gather((self._job.stop.is_set(), due))
            stopping, due = map(any, zip(*votes, strict=True))
            saved = now if due else saved
            self._report(save=(due or stopping) and self._job.ledger.folder is not None)

    def _fill(self) -> bool:
        """Gives each idle row its next work. Returns whether any row has some."""
        for row, slot in enumerate(self._slots):
            if slot and slot.running:
                continue
            if slot and slot.twin:
                slot = dataclasses.replace(slot, twin=False, work=1)
            else:
                try:
                    slot = _Slot(self._waiting.get_nowait(), self._job.design.reference == "twin")
                except queue.Empty:
                    slot = None
            self._slots[row] = slot
            if slot:
                self._load(row, slot)
        return any(self._slots)

    def _load(self, row: int, slot: _Slot) -> None:
        design, ledger, lanes = self._job.design, self._job.ledger, []
        # A run keeps its lane when its neighbours have ended, so that it keeps its rounding too.
        for place, index in enumerate(slot.group.runs):
            if ledger.runs[design.runs[index].run_id].status != "running":
                lanes.append(self._program.start())
                continue
            lane = self._program.start(design.start(index, twin=slot.twin))
            lane = lane._replace(limit=np.asarray(design.limits[index], lane.limit.dtype))  # type: ignore[arg-type]
            saved = ledger.load(self._name(index, slot), snapshot(design.task.bank, lane))
            lanes.append(restore(design.task.bank, lane, saved) if saved else lane)
            slot.running[place] = index
        if row in self._own:
            self._rows[row] = self._program.put(lanes, row - self._own.start)

    def _advance(self, seconds: float) -> None:
        program, work = self._program, []
        for row in self._own:
            if row not in self._rows:
                self._rows[row] = program.put([], row - self._own.start)
            if slot := self._slots[row]:
                pace = self._job.paces.get(slot.group.runs[0])
                gradients = math.ceil(seconds / pace if pace else slot.work)
                work.append((slot.group.width, min(gradients, MAX_STEPS)))
            else:
                work.append((program.shape.widths[0], 0))
        started = time.perf_counter()
        rows = program.advance(self._data, [self._rows[row] for row in self._own], work)
        self._rows = dict(zip(self._own, rows, strict=True))
        elapsed = time.perf_counter() - started
        for slot in filter(None, self._slots):
            slot.pace = self._job.paces.get(slot.group.runs[0]) or elapsed / math.ceil(slot.work)
            slot.work = max(slot.work * min(seconds / elapsed, 16), 1)

    def _report(self, save: bool) -> None:
        news = [(row, *item) for row in self._own for item in self._read(row, save)]
        # Every process holds a shared row, and one account of it is enough.
        speaks = cluster.is_leader() or not self._program.shape.split
        news = list(itertools.chain(*cluster.gather(news if speaks else [])))
        for row, place, entry in news:
            if entry.ended and (slot := self._slots[row]):
                del slot.running[place]
        self._job.ledger.enter([entry for *_, entry in news])

    def _read(self, row: int, save: bool) -> Iterator[tuple[int, Entry]]:
        """For each running lane of a row: its place and its news."""
        if not (slot := self._slots[row]):
            return
        design = self._job.design
        lanes = self._program.get(without_weights(self._rows[row]))
        if save or any(has_ended(lanes[place]) for place in slot.running):
            lanes = self._program.get(self._rows[row])
        for place, index in slot.running.items():
            lane, run = lanes[place], None
            status = Status(int(lane.training.status))
            ended = has_ended(lane)
            paused = ended and status == Status.RUNNING
            if slot.twin and ended:
                slot.twins[index] = lane.training.params
            elif not slot.twin:
                run = design.record(index, lane, self._job.alone.get(index))
                if ended and not paused:
                    statistics = design.statistics(index, lane, slot.twins.get(index))
                    run = dataclasses.replace(run, statistics=statistics)
            keep = (slot.twin or status == Status.EXHAUSTED) if ended else save
            keep = paused or (keep and self._job.ledger.folder is not None)
            state = snapshot(design.task.bank, lane) if keep else None
            yield place, Entry(self._name(index, slot), ended, run, state)

    def _name(self, index: int, slot: _Slot) -> str:
        run_id = self._job.design.runs[index].run_id
        return twin_name(run_id) if slot.twin else run_id


def has_ended(lane: Lane) -> bool:
    """For good, or at its limit."""
    return bool(lane.training.status != Status.RUNNING or lane.checks.last_step >= lane.limit)
