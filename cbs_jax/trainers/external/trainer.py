"""The trainer that drives a user's own function or command, a few runs at a time."""

import dataclasses
import itertools
import math
import platform
import tempfile
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, TextIO

from cbs_jax.config import OPTIONS, Options
from cbs_jax.option_types import as_list, check_run_count
from cbs_jax.results.notes import place_of
from cbs_jax.results.run import Run, describe, plain
from cbs_jax.status import Status
from cbs_jax.store.folder import writing
from cbs_jax.store.run_store import RunStore
from cbs_jax.trainers.external.interface import Trial, UserTrainer
from cbs_jax.trainers.external.live import LiveRun
from cbs_jax.trainers.progress import Watcher
from cbs_jax.trainers.protocol import Job, Stop, Stopped
from cbs_jax.trainers.runs import OptimizerSettings, lay_out

POLL_SECONDS = 0.2


class ExternalTrainer:
    """Meets the protocol `Trainer`. A run that is ended before its time has to start again."""

    examples, can_pause = None, False

    def __init__(self, trainer: UserTrainer, options: Options) -> None:
        self._user, self.options = trainer, options
        grid = {name: as_list(values) for name, values in (options.hyperparameters or {}).items()}
        check_run_count(math.prod(map(len, grid.values())))
        self.optimizers = [
            OptimizerSettings(trainer.name, dict(zip(grid, x, strict=True)), options.learning_rates)
            for x in itertools.product(*grid.values())
        ]
        self.runs = [run for _, run in lay_out(self.optimizers, options, None)]
        self._given = {describe(x.name, plain(x.hyperparameters), None): x for x in self.optimizers}
        self._waiting: list[Job] = []
        self._live: dict[int, LiveRun] = {}  # By the number of the job that each takes up.
        self._news = threading.Event()

    def describe(self, *, with_digests: bool) -> dict[str, Any]:
        unknown = (
            "model",
            "parameters",
            "examples",
            "shapes",
            "code",
            "data",
            "eval_data",
            "augment",
        )
        options = {name: getattr(self.options, name) for name, x in OPTIONS.items() if x.recorded}
        description = {
            "problem": dict.fromkeys(unknown) | {"trainer": self._user.identity()},
            "options": options,
            "optimizers": {name: {"kind": None, "code": []} for name in self._given},
            "annealed": [],
            "jax": {},
            "versions": {"python": platform.python_version(), "cbs-jax": version("cbs-jax")},
        }
        return dict(plain(description))

    def update_digest(self, run: Run, *, with_eval_params: bool = True) -> str | None:
        """A trainer that is told its budget may anneal over it."""
        return str(run.max_steps) if self._user.knows_budget else None

    def accumulation(self, run: Run) -> None:
        return None

    def had_varying_digest(self) -> bool:
        return False

    def seconds_a_step(self, run: Run) -> None:
        return None

    def explain_divergence(self) -> None:
        """Only the user's trainer knows."""

    def prepare(self, store: RunStore, stop: Stop, watcher: Watcher) -> dict[str, Any]:
        self._store, self._stop, self._watcher = store, stop, watcher
        return {"summary": f"{self._user.identity()['text']}, {self.options.jobs} at a time"}

    def submit(self, job: Job) -> None:
        if live := self._paused(job.run):
            live.go_on(job)
        else:
            self._waiting.append(job)

    def examples_to_repeat(self, run: Run) -> int:
        return 0 if self._paused(run) else run.sfo

    def wait(self, on_tick: Callable[[], None]) -> list[tuple[Job, Run]]:
        """A paused run that has not been asked to go on is ended, to free what it holds."""
        for live in self._live.values():
            if live.job is None:
                live.end()
        while True:
            self._news.clear()
            done = [x for live in self._live.values() if (x := self._look_at(live))]
            self._live = {n: x for n, x in self._live.items() if x.job or not x.is_gone}
            on_tick()
            if done:
                return done
            if self._stop.is_set():
                self._store.update(
                    [self._store.runs[x.name] for x in self._live.values()], write=True
                )
                raise Stopped
            self._start_waiting()
            self._news.wait(POLL_SECONDS)

    def close(self) -> None:
        try:
            for live in self._live.values():
                live.end()
            while not all(live.is_gone for live in self._live.values()):
                time.sleep(0.02)
        finally:
            for live in self._live.values():
                live.kill()

    def _paused(self, run: Run) -> LiveRun | None:
        alive = (live for live in self._live.values() if live.is_paused and not live.is_ended)
        return next((live for live in alive if live.name == run.run_id), None)

    def _look_at(self, live: LiveRun) -> tuple[Job, Run] | None:
        """Brings the store up to date, and returns the run's job if that is done."""
        if not (job := live.job):
            return None
        live.end_if_silent()
        is_done, run = live.is_paused or live.is_gone, live.record()
        is_final = is_done or run.status.has_ended
        # A run that has started again says nothing new until it has caught up.
        if is_final or run.steps >= self._store.runs[run.run_id].steps:
            self._store.update([run], write=is_final)
        if not is_done:
            return None
        if run.status == Status.FAILED:
            self._watcher.warn(f"{place_of(run)}: {run.failure}")
        live.job = None
        return job, run

    def _start_waiting(self) -> None:
        free = (number for number in range(self.options.jobs) if number not in self._live)
        for number in itertools.islice(free, len(self._waiting)):
            job = self._waiting.pop(0)
            before, run = self._store.runs[job.run.run_id], job.run
            run = dataclasses.replace(run, examples_repeated=before.examples_repeated + before.sfo)
            settings = self._given[run.optimizer_name].hyperparameters
            trial = Trial(
                run.batch_size, run.learning_rate, run.seed, run.max_steps, settings, number
            )
            work = job._replace(run=run), self._user.training(trial), self._log_of(run)
            self._live[number] = LiveRun(*work, self.options, self._news)

    def _log_of(self, run: Run) -> TextIO:
        if not (folder := self._store.folder):
            return tempfile.TemporaryFile("a+", 1, "utf-8", errors="replace")
        with writing(file := folder.path / "logs" / f"{run.run_id}.log"):
            file.parent.mkdir(exist_ok=True)
            return file.open("a+", 1, "utf-8", errors="replace")
