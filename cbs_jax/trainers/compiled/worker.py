"""Drives groups of runs through a program, a slice at a time.

A worker has the rows that one call advances, over all processes. When the runs of a row have ended,
the next group in the queue takes its place.
"""

import dataclasses
import itertools
import math
import queue
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from cbs_jax import hosts
from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Run, Status
from cbs_jax.engine.evaluation import Data
from cbs_jax.engine.gradient import Width
from cbs_jax.engine.lane import Lane
from cbs_jax.errors import InputError, SourceError
from cbs_jax.stats.view import Leaves
from cbs_jax.store.checkpoints import State
from cbs_jax.store.run_store import RunStore, twin_name
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.memory import trim_heap
from cbs_jax.trainers.compiled.prefetch import Feeder, Prefetcher
from cbs_jax.trainers.compiled.program import Program
from cbs_jax.trainers.compiled.reading import Reader
from cbs_jax.trainers.compiled.snapshots import branch_from, restore, snapshot, without_weights
from cbs_jax.trainers.protocol import Job, Stop

# A slice lasts SLICE_SECONDS, or as long as SLICE_STEPS steps take, up to LONGEST_SLICE seconds.
SLICE_SECONDS = 1.0
SLICE_STEPS = 8
LONGEST_SLICE = 6.0
# After a run whose state has more bytes than this, freed memory is handed back to the system.
LARGE_LANE = 2**24


def slice_seconds(pace: float) -> float:
    """Room for several steps: a CPU maps its working memory afresh at each call, which is slow."""
    return min(max(SLICE_SECONDS, SLICE_STEPS * pace), LONGEST_SLICE)


def mark_name(run: Run, step: int) -> str:
    """The name under which a run's state at that step is kept, for branches to start from."""
    return f"{run.run_id}-at-{step}"


class Assignment(NamedTuple):
    """The jobs for the lanes of one row. A lane whose job is None stands idle."""

    width: Width
    jobs: Sequence[Job | None]
    # Seconds a step, where they were measured: of each job's stages alone, and of the row.
    alone: Sequence[dict[int, float] | None]
    pace: float | None


class Shared(NamedTuple):
    """What all the workers of a scan have in common."""

    design: Design
    store: RunStore
    stop: Stop
    # Each job's run as it last stood, by its ID.
    results: dict[str, Run]


class _News(NamedTuple):
    """How one lane stands after a slice. A twin has no record."""

    row: int
    lane: int
    name: str
    ended: bool
    run: Run | None
    state: State | None


@dataclasses.dataclass
class _Slot:
    """An assignment in a row. If θ comes from twins, they run first."""

    work: Assignment
    twin: bool
    # Both by lane: the jobs that have not ended, and the last parameters of twins.
    running: dict[int, Job] = dataclasses.field(default_factory=dict)
    twins: dict[int, Leaves] = dataclasses.field(default_factory=dict)
    # The gradients in the next slice, if the pace is unknown.
    gradients: float = 1
    pace: float = 0  # Seconds a gradient in the last slice.
    feeder: Feeder | None = None  # For a row of this process, if its data is not on the device.


class Worker:
    """Takes assignments from a queue, and trains them with one program."""

    def __init__(
        self,
        shared: Shared,
        program: Program,
        data: Data,
        reader: Reader | None,
        waiting: "queue.SimpleQueue[Assignment]",
    ) -> None:
        self._design, self._store, self._stop, self._results = shared
        self._program = program
        self._data = data
        self._waiting = waiting
        self._reader = reader
        self._error: SourceError | None = None
        counts = [1] if program.shape.split else hosts.gather(program.place.count)
        first = 0 if program.shape.split else sum(counts[: jax.process_index()])
        self._own = range(first, first + program.place.count)
        self._slots: list[_Slot | None] = [None] * sum(counts)
        self._rows: dict[int, Lane] = {}

    def run(self) -> None:
        """Returns when the queue is done, or has saved and stopped on request."""
        try:
            self._train()
        finally:
            for slot in self._slots:
                if slot and slot.feeder:
                    slot.feeder.close()
        for error in hosts.gather(self._error):
            if error:
                raise error

    def _train(self) -> None:
        interval = self._design.options.checkpoint_seconds
        saved = time.monotonic()
        stopping = False
        while not stopping and self._fill():
            started = time.monotonic()
            pace = max(slot.pace for slot in self._slots if slot)
            self._advance(min(slice_seconds(pace), interval / 2))
            now = time.monotonic()
            # Save now if the next slice could overrun the interval.
            due = now + 2 * (now - started) >= saved + interval
            votes = hosts.gather((self._stop.is_set() or bool(self._error), due))
            stopping, due = map(any, zip(*votes, strict=True))
            saved = now if due else saved
            self._report(save=(due or stopping) and self._store.folder is not None)

    def _fill(self) -> bool:
        """Gives each idle row its next work. Returns whether any row has some."""
        for row, slot in enumerate(self._slots):
            if slot and slot.running:
                continue
            if slot and slot.feeder:
                slot.feeder.close()
            if slot and slot.twin:
                slot = dataclasses.replace(slot, twin=False, gradients=1)
            else:
                try:
                    slot = _Slot(self._waiting.get_nowait(), self._design.reference == "twin")
                except queue.Empty:
                    slot = None
            self._slots[row] = slot
            if slot:
                self._load(row, slot)
        return any(self._slots)

    def _load(self, row: int, slot: _Slot) -> None:
        self._rows.pop(row, None)
        if self._program.lane_bytes > LARGE_LANE:
            trim_heap()
        lanes = [
            self._lane(job, slot.twin) if job else self._program.start() for job in slot.work.jobs
        ]
        slot.running = {lane: job for lane, job in enumerate(slot.work.jobs) if job}
        if row not in self._own:
            return
        self._rows[row] = self._program.put(lanes, row - self._own.start)
        if self._reader and self._program.buffer:
            runs = {place: (lanes[place], job.run.seed) for place, job in slot.running.items()}
            parts = self._reader, self._design.task.sampler, self._program.buffer, runs
            reads = hosts.is_leader() or not self._program.shape.split
            prefetcher = Prefetcher(*parts, is_twin=slot.twin) if reads else None
            slot.feeder = Feeder(self._program, row - self._own.start, prefetcher, self._stop)

    def _most_gradients(self, row: int, slot: _Slot) -> int:
        """As many as the row has examples for, once it has been given any that it needs."""
        if not slot.feeder:
            return MAX_STEPS
        try:
            self._rows[row], left = slot.feeder.refill(self._rows[row], slot.running)
        except SourceError as error:
            self._error = error  # It is raised once the runs are saved.
            left = 0
        return left

    def _lane(self, job: Job, twin: bool) -> Lane:
        """A job's lane on the host: from its saved state, or from its parent's, or else fresh."""
        optimizers = self._design.task.optimizer_set
        states = self._store.states
        lane = self._program.start(self._design.start(job.run, job.step, twin=twin))
        lane = lane._replace(limit=np.asarray(job.limit, lane.limit.dtype))  # type: ignore[arg-type]
        like = snapshot(optimizers, lane)
        if saved := states.load(twin_name(job.run.run_id) if twin else job.run.run_id, like):
            return restore(optimizers, lane, saved)
        if not (job.parent and job.fork):
            return lane
        saved = states.load(mark_name(job.parent, job.fork.step), like, keep=True)
        if not saved:
            raise InputError("the state that a branch starts from was damaged; repeat the command")
        return branch_from(optimizers, lane, saved, job.fork.speed)

    def _advance(self, seconds: float) -> None:
        program = self._program
        work = []
        for row in self._own:
            if row not in self._rows:
                self._rows[row] = program.put([], row - self._own.start)
            if slot := self._slots[row]:
                most = self._most_gradients(row, slot)
                slot.gradients = min(slot.gradients, max(most, 1))
                gradients = math.ceil(
                    seconds / slot.work.pace if slot.work.pace else slot.gradients
                )
                work.append((slot.work.width, min(gradients, most)))
            else:
                work.append((program.shape.widths[0], 0))
        started = time.perf_counter()
        rows = program.advance(self._data, [self._rows[row] for row in self._own], work)
        self._rows = dict(zip(self._own, rows, strict=True))
        elapsed = time.perf_counter() - started
        for slot in filter(None, self._slots):
            slot.pace = slot.work.pace or elapsed / math.ceil(slot.gradients)
            slot.gradients = max(slot.gradients * min(seconds / elapsed, 16), 1)
            slot.gradients = min(slot.gradients, MAX_STEPS)

    def _report(self, save: bool) -> None:
        """Shares the news of this process's lanes with the others, and puts it all in the store."""
        news = [item for row in self._own for item in self._read(row, save)]
        store = self._store
        if not self._program.shape.split:  # Every process has its own account of a shared row.
            news = list(itertools.chain(*hosts.gather(news)))
        self._results.update({x.name: x.run for x in news if x.run})
        # Records go first: they are small, and a full disk must not cost a finished run.
        listed = [x for x in news if x.run and x.name in store.runs]
        for write in False, True:
            store.update(
                [x.run for x in listed if x.run and (x.ended or save) == write], write=write
            )
        for row, lane, name, ended, run, state in news:
            slot = self._slots[row]
            if ended and slot:
                del slot.running[lane]
            if state and run and ended and not run.status.has_ended:
                store.states.pause(name, state)
            elif state:
                store.states.save(name, state, last=ended)

    def _read(self, row: int, save: bool) -> Iterator[_News]:
        """The news of each running lane of a row."""
        slot = self._slots[row]
        if not slot:
            return
        design = self._design
        lanes = self._program.get(without_weights(self._rows[row]))
        if save or any(_has_ended(lanes[place]) for place in slot.running):
            lanes = self._program.get(self._rows[row])
        for place, job in slot.running.items():
            lane = lanes[place]
            ended = _has_ended(lane)
            run = design.record(job.run, lane, slot.work.alone[place])
            if slot.twin and ended:
                slot.twins[place] = lane.training.params
            elif run.status.has_ended and not slot.twin:
                statistics = design.statistics(job.run, lane, slot.twins.get(place))
                run = dataclasses.replace(run, statistics=statistics)
            # An exhausted run may get a larger budget, and a twin's end is needed on resuming.
            is_saved = (slot.twin or run.status == Status.EXHAUSTED) if ended else save
            pauses = ended and not run.status.has_ended
            keep = pauses or (is_saved and self._store.folder is not None)
            state = snapshot(design.task.optimizer_set, lane) if keep else None
            name = twin_name(run.run_id) if slot.twin else run.run_id
            yield _News(row, place, name, ended, None if slot.twin else run, state)


def _has_ended(lane: Lane) -> bool:
    """Whether the run has ended, or has come to a pause or to the end of a stage."""
    pauses = lane.evaluations.last_step >= lane.limit or not lane.steps_in_stage
    return bool(lane.training.status != Status.RUNNING.code or pauses)
