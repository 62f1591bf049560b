"""The one loop that joins a strategy, a trainer and a store. Nothing here needs JAX."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence

from cbs_jax import hosts
from cbs_jax.analysis.forecast import Branch
from cbs_jax.core.run import Run, Status
from cbs_jax.errors import InputError, SourceError
from cbs_jax.results.notes import failure_of
from cbs_jax.results.scan import ScanResult
from cbs_jax.store.folder import Folder
from cbs_jax.store.run_store import RunStore
from cbs_jax.strategy.trials import RELEASE, Limits, Outcome, Strategy, Trial
from cbs_jax.study import signals
from cbs_jax.study.budget import Budget
from cbs_jax.study.trials import Trials
from cbs_jax.trainers.progress import Progress, Watcher, seconds_left
from cbs_jax.trainers.protocol import Job, Stop, Stopped, Trainer


class Driver:
    """Gives a strategy's requests to a trainer, unless the store already has their answers."""

    def __init__(self, trainer: Trainer, watcher: Watcher, *, is_grid: bool) -> None:
        """`is_grid` says that the study's runs are known beforehand, and are the trainer's."""
        options = trainer.options
        self._trainer, self._watcher, self._is_grid = trainer, watcher, is_grid
        self._stop = Stop(options.time_limit)
        self.trials, self.budget = Trials(trainer), Budget(trainer)
        folder = None if options.out is None else Folder(options.out)
        self.store = RunStore(folder, trainer, watcher.warn)
        self._in_hand: dict[str, Trial] = {}  # The trainer's jobs, by the IDs of their runs.
        self._started: tuple[float, list[Run]] | None = None

    def plan(self) -> ScanResult:
        """Plans and times the runs that are left, but trains and writes nothing."""
        self.store.add(self._trainer.runs)
        plan = {"worst_case_seconds": 0}
        if any(run.status == Status.RUNNING for run in self._standing()):
            plan = self._trainer.prepare(self.store, Stop(), self._watcher)
        return ScanResult(list(self.store.runs.values()), self.store.settings | {"plan": plan})

    def run(
        self,
        strategy: Strategy[None],
        keep: Callable[[ScanResult], None],
        notes: Sequence[str] = (),
        *,
        is_search: bool = False,
    ) -> ScanResult:
        """Follows `strategy` until it ends or is stopped. The first process then calls `keep`."""
        store = self.store
        with store.opened(), self._trainer.continuing(store, self._watcher):
            store.settings["searched"] = is_search
            with signals.deferring(self._stop, self._trainer.options.handle_signals) as caught:
                if self._is_grid:
                    store.add(self._trainer.runs)
                try:
                    self._follow(strategy)
                    self._conclude(notes)
                except Stopped:
                    for name, trial in self._in_hand.items():
                        if not trial.fork:
                            self.budget.charge(
                                trial, store.runs.get(name, self.trials.run(trial)).steps
                            )
                    store.set_progress(None, unfinished=not self._is_grid)
                except SourceError:
                    store.write_table()
                    store.states.save_paused()
                    raise
                finally:
                    self._stop.set()  # No worker outlives an error in this thread.
                    self._trainer.close()
                store.states.save_paused()
                # A signal to one process ends them all, and in the same way.
                caught += [number for theirs in hosts.gather(caught) for number in theirs]
            if {run.status for run in store.runs.values()} == {Status.DIVERGED}:
                self._trainer.explain_divergence()
            if {run.status for run in store.runs.values()} == {Status.FAILED}:
                raise InputError(f"every run failed. {failure_of(next(iter(store.runs.values())))}")
            hosts.decide(lambda: keep(store.result()))
            return store.result()

    def runs_asked(self, series: int | None = None) -> list[Run]:
        """The runs that the strategy has asked for, as they stand: all, or those of one series."""
        asked = (self.trials.run(x) for x in self.budget.spent if series in (None, x.series))
        return [self.store.runs.get(run.run_id, run) for run in asked]

    def _follow(self, strategy: Strategy[None]) -> None:
        limits = next(strategy, None)
        while limits is not None or self._in_hand:
            outcomes = self._request(limits or {})
            for job, run in self._trainer.wait(self._show) if self._in_hand else ():
                if job.parent and job.fork:
                    steps = job.limit if run.status == Status.DIVERGED else run.steps
                    reached, start = run.status == Status.REACHED, job.fork.step
                    branch = Branch(run.batch_size, start, steps - start, reached)
                    self.store.add_branch(job.parent, branch, run.examples_checked)
                trial = self._in_hand.pop(run.run_id)
                outcomes[trial] = self._outcome(trial, job)
            limits = None
            with contextlib.suppress(StopIteration):
                limits = None if self.budget.ran_out else strategy.send(outcomes)

    def _request(self, limits: Limits) -> dict[Trial, Outcome]:
        """Submits the jobs that need training, and returns the outcomes of those that do not."""
        known, jobs = {}, []
        for trial, limit in limits.items():
            job = self.trials.job(trial, limit)
            run = self.store.runs.get(job.run.run_id, job.run)
            if limit == RELEASE:
                self.store.states.drop(run.run_id)
                self.store.states.drop(f"{run.run_id}-at-*")
            elif granted := limit if trial.fork else self.budget.grant(trial, limit, run):
                if self._is_done(job := job._replace(limit=granted), run):
                    known[trial] = self._outcome(trial, job)
                else:
                    self._in_hand[run.run_id] = trial
                    jobs.append(job)
        if jobs and not self._started:
            plan = self._trainer.prepare(self.store, self._stop, self._watcher)
            self.store.set_progress(plan, unfinished=not self._is_grid)
            self._started = time.monotonic(), self._standing()
        self.store.add([job.run for job in jobs if not job.parent])
        for job in jobs:
            self._trainer.submit(job)
        return known

    def _is_done(self, job: Job, run: Run) -> bool:
        if job.parent:
            return self.store.branch(job.parent, run.batch_size) is not None
        if run.status == Status.FAILED:  # Under an earlier command, since no strategy asks again.
            return False
        return run.status.has_ended or max(run.curve.get("steps", ()), default=0) >= job.limit

    def _outcome(self, trial: Trial, job: Job) -> Outcome:
        """What the store knows of a job that is done."""
        if job.parent and (branch := self.store.branch(job.parent, trial.batch_size)):
            status = Status.REACHED if branch.reached else Status.STOPPED
            return Outcome(status, branch.start + branch.steps)
        outcome = self.trials.outcome(run := self.store.runs[job.run.run_id], job.limit)
        self.budget.charge(trial, outcome.steps, run.examples_repeated)
        return outcome

    def _conclude(self, notes: Sequence[str]) -> None:
        """Records that the strategy has ended."""
        labels, notes = dict.fromkeys(run.label for run in self._trainer.runs), list(notes)
        if self.budget.ran_out:
            notes.append(
                "The budget of examples ran out; a larger one keeps these runs, and goes on."
            )
            begun = {self.trials.run(trial).label for trial in self.budget.spent}
            if others := [label for label in labels if label not in begun]:
                notes.append(f"It left nothing for {', '.join(others)}.")
        # An earlier command may have left runs going that this strategy had no need of.
        needless = [
            dataclasses.replace(run, status=Status.STOPPED)
            for run in self.store.runs.values()
            if run.status == Status.RUNNING and run.label in labels and not self._is_grid
        ]
        self.store.set_progress(None, notes=notes)
        self.store.update(needless, write=True)
        self.store.write_table()

    def _standing(self) -> list[Run]:
        """The runs that progress is shown for, as they stand."""
        if self._is_grid:
            return [self.store.runs[run.run_id] for run in self._trainer.runs]
        return list(self.store.runs.values())

    def _show(self) -> None:
        runs, left = self._standing(), None
        if self._is_grid and self._started:
            started, before = self._started
            left = seconds_left(
                before, runs, self._trainer.seconds_a_step, time.monotonic() - started
            )
        self._watcher.show(Progress(runs, left, open_ended=not self._is_grid))
