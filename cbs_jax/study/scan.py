"""A scan from start to end. Its work goes on in other threads, so this one can hear a signal."""

import dataclasses
import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

import jax

from cbs_jax.engine.plan import Group, Shape
from cbs_jax.study import COMPILER, cluster, signals
from cbs_jax.study.design import Design
from cbs_jax.study.folder import Folder
from cbs_jax.study.ledger import Ledger
from cbs_jax.study.preparation import Prepared, prepare
from cbs_jax.study.progress import Progress, Watcher, estimate
from cbs_jax.study.records import Run
from cbs_jax.study.result import ScanResult
from cbs_jax.study.runner import Board, Job

T = TypeVar("T")
POLL_SECONDS = 0.2


class Scan:
    def __init__(
        self, design: Design, folder: Folder | None, watcher: Watcher, *, steered: bool = False
    ) -> None:
        self._design, self._watcher, self._stop = design, watcher, threading.Event()
        self._deadline = time.monotonic() + (design.settings.time_limit or math.inf)
        self._ledger = Ledger(folder, design, watcher.warn, steered=steered)

    def dry_run(self) -> ScanResult:
        """Plans and times the runs that are left, but trains and writes nothing."""
        plan = {"worst_case_seconds": 0}
        if self._has_work():
            arguments = self._design, self._runs(), self._watcher, self._stop
            plan = prepare(*arguments, dry_run=True).description
        return ScanResult(list(self._ledger.runs.values()), self._ledger.settings | {"plan": plan})

    def run(self, finish: Callable[[ScanResult], None]) -> ScanResult:
        """Trains the runs that are left. The leader then calls `finish`, unless a signal came."""
        ledger = self._ledger
        with ledger.opened():
            with signals.deferring(self._stop):
                try:
                    self._work()
                finally:
                    self._stop.set()  # No board outlives an error in this thread.
                ledger.save_paused()
                ledger.write_table()
            path = ledger.folder.path if ledger.folder else None
            result = ScanResult(list(ledger.runs.values()), ledger.settings, path)
            cluster.decide(lambda: finish(result))
            return result

    def _work(self) -> None:
        prepared = self._prepare() if self._has_work() else None
        self._ledger.begin(prepared.description if prepared else None)
        if prepared:
            self._ledger.reopen(self._design.runs)
            self._train(self._design, prepared)

    def _runs(self) -> list[Run]:
        """The design's runs as they stand. A scan takes up any that a search has stopped."""
        runs = (self._ledger.runs[run.run_id] for run in self._design.runs)
        return [
            dataclasses.replace(x, status="running") if x.status == "stopped" else x for x in runs
        ]

    def _progress(self, runs: Sequence[Run], seconds_left: float | None) -> Progress:
        return Progress(runs, seconds_left)

    def _has_work(self) -> bool:
        return any(run.status == "running" for run in self._runs())

    def _prepare(self) -> Prepared | None:
        """Compiling cannot be interrupted, but has nothing to save, so a stop leaves it behind."""
        abandoned = threading.Event()
        thread, outcome = _in_thread(
            lambda: prepare(self._design, self._runs(), self._watcher, abandoned), COMPILER
        )
        while not futures.wait([outcome], POLL_SECONDS).done:
            # Several processes must stop together, which they can only do between slices.
            if self._should_stop() and jax.process_count() == 1:
                abandoned.set()
                return None
        thread.join()
        return outcome.result()

    def _train(self, design: Design, prepared: Prepared) -> bool:
        """Returns whether it got to the end without being asked to stop."""

        def standing() -> list[Run]:
            return [self._ledger.runs[run.run_id] for run in design.runs]

        before, started = standing(), time.monotonic()
        job = Job(design, self._ledger, self._stop, prepared.alone, prepared.paces)
        for shape in prepared.plan.shapes:
            boards = self._start_boards(job, prepared, shape)
            busy = True
            while busy:
                busy = bool(futures.wait(boards, POLL_SECONDS).not_done)
                left = estimate(before, standing(), prepared.paces, time.monotonic() - started)
                self._watcher.show(self._progress(standing(), left))
                self._should_stop()
            for board in boards:
                board.result()
            if any(cluster.gather(self._stop.is_set())):
                return False
        self._ledger.save_paused(if_due=True)
        return True

    def _start_boards(
        self, job: Job, prepared: Prepared, shape: Shape
    ) -> list[futures.Future[None]]:
        program = prepared.planner.program(shape)
        data = prepared.planner.data(program)
        waiting: queue.SimpleQueue[Group] = queue.SimpleQueue()
        for group in prepared.plan.groups:
            if group.shape == shape:
                waiting.put(group)

        def work() -> None:
            try:
                Board(job, program, data, waiting).run()
            except BaseException as error:
                self._stop.set()  # The other boards save, then the error is raised.
                if shape.split and isinstance(error, jax.errors.JaxRuntimeError):
                    cluster.gather(None)  # Says so if the cause is a lost host.
                raise

        return [_in_thread(work)[1] for _ in range(prepared.boards(shape))]

    def _should_stop(self) -> bool:
        if time.monotonic() > self._deadline:
            self._stop.set()
        return self._stop.is_set()


def _in_thread(
    fun: Callable[[], T], name: str | None = None
) -> tuple[threading.Thread, futures.Future[T]]:
    """Starts `fun` under this thread's JAX settings, which a new thread would not inherit."""
    x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            with jax.enable_x64(x64), jax.default_matmul_precision(precision):
                outcome.set_result(fun())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=name)
    thread.start()
    return thread, outcome
