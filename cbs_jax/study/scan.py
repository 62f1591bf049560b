"""A scan from start to end: plan, time, train, and answer to the user meanwhile."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import jax

from cbs_jax.engine.plan import Group, Plan
from cbs_jax.engine.program import Program
from cbs_jax.study import COMPILER, cluster, signals
from cbs_jax.study.design import Design
from cbs_jax.study.folder import Folder
from cbs_jax.study.ledger import Ledger
from cbs_jax.study.memory import Planner, device_memory
from cbs_jax.study.progress import Progress, Watcher, estimate
from cbs_jax.study.result import ScanResult
from cbs_jax.study.runner import Board, Job
from cbs_jax.study.timing import time_steps
from cbs_jax.text import in_bytes

POLL_SECONDS = 0.2


class Scan:
    """The work goes on in other threads, so that this one can always hear a signal."""

    def __init__(self, design: Design, folder: Folder | None, watcher: Watcher) -> None:
        self._design, self._watcher, self._stop = design, watcher, threading.Event()
        self._deadline = time.monotonic() + (design.settings.time_limit or float("inf"))
        self._ledger = Ledger(folder, design, watcher.warn)
        self._alone: dict[int, float] = {}
        self._paces: dict[int, float] = {}
        self._abandoned = False

    def rehearse(self) -> ScanResult:
        """Plans and times the runs that are left, but trains and writes nothing."""
        plan = self._prepare(rehearsal=True) if self._pending() else None
        self._ledger.settings["plan"] = plan or self._ledger.settings["plan"] | {
            "worst_case_seconds": 0
        }
        return self._result(None)

    def run(self, finish: Callable[[ScanResult], None]) -> ScanResult:
        """Trains the runs that are left. The leader then calls `finish`, unless a signal came."""
        ledger = self._ledger
        with ledger.opened():
            with signals.deferring(self._stop):
                if not self._pending():
                    ledger.begin(None)
                elif self._wait_until_prepared():
                    try:
                        self._train()
                    finally:
                        self._stop.set()  # No board outlives an error in this thread.
            result = self._result(ledger.folder)
            cluster.decide(lambda: finish(result))
            return result

    def _pending(self) -> set[int]:
        runs = enumerate(self._design.runs)
        return {index for index, run in runs if self._ledger.runs[run.run_id].status == "running"}

    def _result(self, folder: Folder | None) -> ScanResult:
        return ScanResult(
            list(self._ledger.runs.values()), self._ledger.settings, folder.path if folder else None
        )

    def _wait_until_prepared(self) -> bool:
        """Compiling cannot be interrupted, but has nothing to save, so it is simply left behind."""
        prepared: futures.Future[dict[str, Any]] = futures.Future()

        def prepare() -> None:
            try:
                with settings():
                    prepared.set_result(self._prepare(rehearsal=False))
            except BaseException as error:
                prepared.set_exception(error)

        settings = _thread_settings()
        compiler = threading.Thread(target=prepare, name=COMPILER)
        compiler.start()
        while not futures.wait([prepared], POLL_SECONDS).done:
            # Several processes must stop together, which they can only do between slices.
            if self._should_stop() and jax.process_count() == 1:
                self._abandoned = True
                self._ledger.begin(None)
                return False
        compiler.join()
        self._ledger.begin(prepared.result())
        return True

    def _prepare(self, *, rehearsal: bool) -> dict[str, Any]:
        design, pending = self._design, self._pending()
        self._watcher.say(f"compiling for {len(pending)} of {len(design.runs)} runs")
        limit = min(cluster.gather(design.settings.memory or device_memory()))
        planner = self._planner = Planner(design, limit)
        plan = self._plan = planner.plan()
        needed = max(planner.program(shape).bytes_needed for shape in plan.shapes)
        summary = str(plan) + (", with the data fed from the host" if planner.streams else "")
        self._watcher.say(f"layout {summary}; {in_bytes(needed)} of {in_bytes(limit)} a device")

        vmapped = any(shape.lanes > 1 for shape in plan.shapes)
        if design.settings.timing and not (rehearsal or self._abandoned):
            solo = planner.plan(alone=True) if vmapped else plan
            self._alone = time_steps(design, solo, planner, pending)
        if self._alone and not vmapped:
            self._paces = self._alone
        elif rehearsal or jax.device_count() > 1:
            # Devices wait for each other after each slice, so their shares must take equally long.
            self._paces = time_steps(design, plan, planner, pending)
        worst = self._worst_case(pending) if self._paces else None
        return _describe(
            plan, summary=summary, memory=needed, memory_limit=limit, worst_case_seconds=worst
        )

    def _worst_case(self, pending: set[int]) -> float:
        """The seconds that the steps take if every run uses up its budget, one group at a time."""
        runs = [self._ledger.runs[run.run_id] for run in self._design.runs]
        seconds = [
            max(
                (runs[i].max_steps - runs[i].steps) * self._paces[i]
                for i in pending & set(group.runs)
            )
            for group in self._plan.groups
            if pending.intersection(group.runs)
        ]
        rows = 1 if any(shape.split for shape in self._plan.shapes) else jax.device_count()
        passes = 2 if self._design.reference == "twin" else 1
        return passes * max(sum(seconds) / rows, *seconds)

    def _train(self) -> None:
        job = Job(self._design, self._ledger, self._stop, self._alone, self._paces)
        pending, started, settings = self._pending(), time.monotonic(), _thread_settings()
        before = [self._ledger.runs[run.run_id] for run in self._design.runs]

        def work(program: Program, waiting: "queue.SimpleQueue[Group]") -> None:
            try:
                with settings():
                    Board(job, program, data, waiting).run()
            except BaseException as error:
                self._stop.set()  # The other boards save, then the error is raised.
                if program.shape.split and isinstance(error, jax.errors.JaxRuntimeError):
                    cluster.gather(None)  # Says so if the cause is a lost host.
                raise

        for shape in self._plan.shapes:
            waiting: queue.SimpleQueue[Group] = queue.SimpleQueue()
            for group in self._plan.groups:
                if group.shape == shape and pending.intersection(group.runs):
                    waiting.put(group)
            program = self._planner.program(shape)
            data, count = self._planner.data(program), self._boards(program)
            pool = futures.ThreadPoolExecutor(count)
            boards = [pool.submit(work, program, waiting) for _ in range(count)]
            pool.shutdown(wait=False)
            while True:
                busy = futures.wait(boards, POLL_SECONDS).not_done
                runs = [self._ledger.runs[run.run_id] for run in self._design.runs]
                left = estimate(before, runs, self._paces, time.monotonic() - started)
                self._watcher.show(Progress(runs, left))
                self._should_stop()
                if not busy:
                    break
            for board in boards:
                board.result()
            if any(cluster.gather(self._stop.is_set())):
                break
        self._ledger.write_table()

    def _boards(self, program: Program) -> int:
        """A lone CPU device takes a call from each core at once, as far as memory allows."""
        if jax.default_backend() != "cpu" or jax.device_count() > 1:
            return 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        shared = self._planner.data_bytes
        fitting = (self._planner.limit - shared) // max(program.bytes_needed - shared, 1)
        return max(min(cores or 1, fitting), 1)

    def _should_stop(self) -> bool:
        if time.monotonic() > self._deadline:
            self._stop.set()
        return self._stop.is_set()


def _describe(plan: Plan, **facts: Any) -> dict[str, Any]:
    groups = [
        {
            "width": group.width._asdict(),
            "lanes": group.shape.lanes,
            "split": group.shape.split,
            "runs": group.runs,
        }
        for group in plan.groups
    ]
    devices = {"device": jax.devices()[0].device_kind, "devices": jax.device_count()}
    return {"layout": plan.layout, **facts, **devices, "groups": groups}


def _thread_settings() -> Callable[[], Any]:
    """JAX's context managers hold only in the thread that entered them. This carries them over."""
    x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value

    @contextlib.contextmanager
    def settings() -> Iterator[None]:
        with jax.enable_x64(x64), jax.default_matmul_precision(precision):
            yield

    return settings
