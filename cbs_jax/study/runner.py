"""Drives a plan's groups through their programs, a slice at a time."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent import futures

import jax

from cbs_jax.engine.plan import Group, Plan, Shape, make_plan
from cbs_jax.engine.program import Program
from cbs_jax.engine.task import data_of
from cbs_jax.study.design import Design
from cbs_jax.study.progress import Progress, work_left
from cbs_jax.study.records import Run
from cbs_jax.study.timing import time_steps

SLICE_SECONDS = 1.0


class Runner:
    def __init__(self, design: Design, report: Callable[[Progress], None]) -> None:
        self._design, self._report = design, report
        settings = design.settings
        planner = functools.partial(
            make_plan,
            [run.batch_size for run in design.runs],
            paddable=design.task.model.paddable,
            short_batches=settings.sampling == "epochs",
            on_cpu=jax.default_backend() == "cpu",
        )
        self.plan = planner(layout=settings.layout, lanes=settings.lanes)
        alone = all(shape.lanes == 1 for shape in self.plan.shapes)
        self._solo: Plan = self.plan if alone else planner(layout="fused", lanes=1)
        self.runs = list(design.runs)
        self._programs: dict[Shape, Program] = {}
        self._step_seconds: list[float] | None = None
        self._stop = threading.Event()

    def run(self, on_finish: Callable[[Run], None]) -> list[Run]:
        self._data = jax.device_put(data_of(self._design.problem, self._design.task.rule))
        self._report(Progress(f"compiling; layout {self.plan}", len(self.runs)))
        for shape in self.plan.shapes:
            self._program(shape)
        if self._design.settings.timing:
            self._report(Progress("timing a step at each batch size", len(self.runs)))
            self._step_seconds = time_steps(self._design, self._solo, self._program)
        started = time.perf_counter()
        with futures.ThreadPoolExecutor(_workers()) as pool:
            pending = {pool.submit(self._train, group, on_finish) for group in self.plan.groups}
            try:
                while pending:
                    done, pending = futures.wait(pending, 0.25, futures.FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    self._report(self._progress(time.perf_counter() - started))
            finally:
                self._stop.set()
                pool.shutdown(cancel_futures=True)
        return self.runs

    def _program(self, shape: Shape) -> Program:
        if shape not in self._programs:
            self._programs[shape] = Program(self._design.task, shape, self._data)
            _ = self._programs[shape].compiled
        return self._programs[shape]

    def _train(self, group: Group, on_finish: Callable[[Run], None]) -> None:
        program = self._program(group.shape)
        lanes = program.start([self._design.start(index) for index in group.runs])
        running, steps = dict(enumerate(group.runs)), 1
        while running and not self._stop.is_set():
            started = time.perf_counter()
            lanes = program.advance(lanes, group.width, steps)
            steps = int(steps * min(SLICE_SECONDS / (time.perf_counter() - started), 16)) + 1
            light = lanes._replace(
                training=lanes.training._replace(
                    params=[], model_state=(), pool=[], trajectory=None
                ),
                probes=None,
            )
            for place, index in list(running.items()):
                seconds = self._step_seconds and self._step_seconds[index]
                run = self._design.record(index, program.pick(light, place), seconds or None)
                if run.status != "running":
                    import dataclasses

                    run = dataclasses.replace(
                        run,
                        statistics=self._design.statistics(index, program.pick(lanes, place), None),
                    )
                    on_finish(run)
                    del running[place]
                self.runs[index] = run

    def _progress(self, elapsed: float) -> Progress:
        runs = list(self.runs)
        done, left = work_left(runs, self._step_seconds or [run.batch_size for run in runs])
        return Progress(
            "",
            len(runs),
            finished=[run for run in runs if run.status != "running"],
            active=[run for run in runs if run.status == "running" and run.steps],
            seconds_left=elapsed * left / done if done else None,
        )


def _workers() -> int:
    if jax.default_backend() != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
