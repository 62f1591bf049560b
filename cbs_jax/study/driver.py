"""The one loop that joins a strategy, a trainer and a store. Nothing here needs JAX."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

from cbs_jax import hosts
from cbs_jax.analysis.forecast import Branch
from cbs_jax.core.evidence import Evidence, is_untimed
from cbs_jax.core.objective import objective_of
from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Run, RunSpec, Status, failure_of
from cbs_jax.errors import InputError, SourceError
from cbs_jax.store.folder import Folder
from cbs_jax.store.run_store import RunStore
from cbs_jax.study import signals
from cbs_jax.study.requests import RELEASE, Requests, Strategy
from cbs_jax.study.spending import Spending, branch_examples
from cbs_jax.study.tuning import Series
from cbs_jax.trainers.protocol import Job, Progress, Stop, Stopped, Trainer, Watcher, seconds_left
from cbs_jax.trainers.runs import make_run, rate_at

_SHOW_SECONDS = 0.1


class Driver:
    """Gives a strategy's requests to a trainer, unless the store already has their answers.

    Attributes:
        series: One for each optimizer, given or tuned rate, and budget.
        run_of: Gives the run that a `RunSpec` stands for, before it starts.
    """

    def __init__(
        self, trainer: Trainer, watcher: Watcher, record: dict[str, Any], *, is_grid: bool
    ) -> None:
        """The settings keep `record`. The runs of a study that `is_grid` are the trainer's own."""
        options = trainer.options
        self.trainer, self._watcher, self._is_grid = trainer, watcher, is_grid
        self._record = record | {"labels": list(dict.fromkeys(x.label for x in trainer.runs))}
        self._stop = Stop(options.time_limit)
        self.spending = Spending(trainer)
        folder = None if options.out is None else Folder(options.out)
        self.store = RunStore(folder, trainer, watcher.warn)
        has_results = any(run.status == Status.COMPLETED for run in self.store.runs.values())
        self._keeps_failures = has_results and bool(record.get("tries_once"))
        self._in_hand: dict[str, RunSpec] = {}  # The trainer's jobs, by the IDs of their runs.
        self._branched: set[str] = set()  # The IDs of the runs whose branches were asked for.
        self._shown = -math.inf
        self._started: tuple[float, list[Run]] | None = None

        self._givens = [
            (optimizer, rate, budget)
            for optimizer in trainer.optimizers
            for rate in optimizer.rates[: 1 if optimizer.is_tuned(options) else None]
            for budget in options.fixed_examples or [None]
        ]
        self._accumulation = {(run.label, run.batch_size): run.accumulation for run in trainer.runs}
        self.run_of = functools.cache(self._run_of)
        self.series = list(map(self._series, range(len(self._givens))))

    def plan(self) -> Evidence:
        """Plans and times the runs that are left, but trains and writes nothing."""
        self.store.add(self.trainer.runs)
        plan = {"worst_case_seconds": 0}
        if any(run.status == Status.RUNNING for run in self._standing()):
            plan = self.trainer.prepare(self.store, Stop(), self._watcher)
        settings = self.store.settings | {"plan": plan, "study": self._record}
        return Evidence(list(self.store.runs.values()), settings)

    def run(self, strategy: Strategy[Any], keep: Callable[[Evidence], None]) -> Evidence:
        """Follows `strategy` until it ends or is stopped. The first process then calls `keep`."""
        store = self.store
        with store.opened(), self.trainer.continuing(store, self._watcher):
            self._begin_record()
            with signals.deferring(self._stop, self.trainer.options.handle_signals) as caught:
                if self._is_grid:
                    store.add(self.trainer.runs)
                try:
                    self._follow(strategy)
                    self._conclude()
                except Stopped:
                    self._interrupt()
                except SourceError:
                    store.write_table()
                    store.states.save_paused()
                    raise
                finally:
                    self._stop.set()  # No worker outlives an error in this thread.
                    self.trainer.close()
                store.states.save_paused()
                # A signal to one process ends them all, and in the same way.
                caught += [number for theirs in hosts.gather(caught) for number in theirs]
            statuses = {run.status for run in store.runs.values()}
            if statuses == {Status.DIVERGED}:
                self.trainer.explain_divergence()
            if statuses == {Status.FAILED}:
                raise InputError(f"every run failed. {failure_of(next(iter(store.runs.values())))}")
            hosts.decide(lambda: keep(store.evidence()))
            return store.evidence()

    def _series(self, number: int) -> Series:
        optimizer, rate, budget = self._givens[number]
        options = self.trainer.options
        watched = {name: getattr(options, name) for name in ("target", "metric", "stopping_rule")}
        return Series(
            objective_of(Run(batch_size=1, fixed_examples=budget), watched),
            number,
            rate_at=functools.partial(rate_at, rate, options=options),
            grid=optimizer.rate_grid if optimizer.is_tuned(options) else None,
            in_turn=not (self.trainer.can_pause or budget),
        )

    def _run_of(self, spec: RunSpec) -> Run:
        optimizer, given, budget = self._givens[spec.series]
        options, examples = self.trainer.options, self.trainer.examples
        rate = spec.learning_rate if optimizer.is_tuned(options) else given
        size = spec.ramp or spec.batch_size
        run = make_run(
            optimizer, rate, size, spec.seed, options, examples, budget, spec.shortened_by
        )
        return dataclasses.replace(run, accumulation=self._accumulation[run.label, run.batch_size])

    def _job(self, spec: RunSpec, limit: int) -> Job:
        if not spec.fork:
            return Job(self.run_of(spec), limit)
        parent = self.run_of(spec._replace(batch_size=spec.fork.batch_size, fork=None))
        name = f"{parent.run_id}-at-{spec.fork.step}-b{spec.batch_size}"
        return Job(dataclasses.replace(self.run_of(spec), run_id=name), limit, parent, spec.fork)

    def _follow(self, strategy: Strategy[Any]) -> None:
        requests = next(strategy, None)
        while requests is not None or self._in_hand:
            answers = self._request(requests or {})
            for job, run in self.trainer.wait(self._show_if_due) if self._in_hand else ():
                if job.parent and job.fork:
                    end = job.limit if run.diverged else int(run.steps)
                    branch = Branch(run.batch_size, job.fork.step, end - job.fork.step, run.reached)
                    self.store.add_branch(job.parent, branch, run.examples_checked)
                spec = self._in_hand.pop(run.run_id)
                answers[spec] = self._answer(spec, job)
            requests = None
            with contextlib.suppress(StopIteration):
                requests = None if self.spending.ran_out else strategy.send(answers)
        if self._started:
            self._show()

    def _request(self, requests: Requests) -> dict[RunSpec, Run]:
        """Submits the jobs that need training, and returns the runs of those that do not."""
        known, jobs = {}, []
        for spec, limit in requests.items():
            job = self._job(spec, limit)
            run = self.store.runs.get(job.run.run_id, job.run)
            if limit == RELEASE:
                self.store.states.drop(run.run_id)
                self.store.states.drop(f"{run.run_id}-at-*")
                continue
            granted = limit if spec.fork else self.spending.grant(spec, limit, run)
            if not granted:
                continue
            job = job._replace(limit=granted)
            if self._is_done(job, run):
                known[spec] = self._answer(spec, job)
            else:
                self._in_hand[run.run_id] = spec
                jobs.append(job)
        if jobs and not self._started:
            plan = self.trainer.prepare(self.store, self._stop, self._watcher)
            self.store.set_progress(plan, unfinished=not self._is_grid)
            self._started = time.monotonic(), self._standing()
        self.store.add([job.run for job in jobs if not job.parent])
        for job in jobs:
            self.trainer.submit(job)
        return known

    def _is_done(self, job: Job, run: Run) -> bool:
        if job.parent:
            return self.store.branch(job.parent, run.batch_size) is not None
        if run.status == Status.FAILED:  # Under an earlier command, since no strategy asks again.
            return self._keeps_failures
        return run.status.has_ended or max(run.curve.get("steps", ()), default=0) >= job.limit

    def _answer(self, spec: RunSpec, job: Job) -> Run:
        """What the store knows of a job that is done."""
        branch = job.parent and self.store.branch(job.parent, spec.batch_size)
        if job.parent and branch:
            self._branched.add(job.parent.run_id)
            status = Status.REACHED if branch.reached else Status.STOPPED
            return dataclasses.replace(job.run, status=status, steps=branch.start + branch.steps)
        run = self._as_far_as(self.store.runs[job.run.run_id], job.limit)
        self.spending.charge(spec, int(run.steps), run.examples_repeated)
        return run

    def _as_far_as(self, run: Run, limit: int) -> Run:
        """A strategy must not see how much further a resumed run went than it asked for."""
        if run.status == Status.FAILED or is_untimed(run):
            return dataclasses.replace(run, status=Status.FAILED, curve={})
        evaluated = run.curve["steps"]
        if not self.trainer.can_pause:  # It reports when it likes, which may be beyond the limit.
            limit = int(evaluated[evaluated >= limit].min(initial=MAX_STEPS))
        # A noisy loss is known to have reached the target only some steps later.
        last = int(evaluated.max(initial=run.steps))
        has_ended = run.status.has_ended and last <= limit
        steps = run.steps if has_ended else min(last, limit)
        return dataclasses.replace(
            run,
            status=run.status if has_ended or run.fixed_examples else Status.STOPPED,
            steps=steps,
            curve={name: column[evaluated <= steps] for name, column in run.curve.items()},
        )

    def _begin_record(self) -> None:
        earlier = self.store.settings.get("study", self._record)
        follows_others = earlier["kind"] != self._record["kind"] or earlier.get("follows_others")
        self.store.settings["study"] = self._record | {"follows_others": bool(follows_others)}

    def _end_record(self) -> None:
        """Adds what the study has used, so that its answer needs nothing but the settings."""
        asked, evaluated = {}, list[int | None]()
        for spec in self.spending.spent:
            name = self.run_of(spec).run_id
            run = self.store.runs.get(name, self.run_of(spec))
            branches = self.store.branches(run) if name in self._branched else []
            asked[name] = self.spending.total_of(spec) + branch_examples(branches)
            evaluated.append(run.examples_checked)
            evaluated += [self.store.branch_checks(run, x.batch_size) for x in branches]
        self.store.settings["study"] |= {
            "asked": asked,
            "examples_checked": None if None in evaluated else sum(filter(None, evaluated)),
            "out_of_budget": self.spending.ran_out,
        }

    def _interrupt(self) -> None:
        for name, spec in self._in_hand.items():
            if not spec.fork:
                self.spending.charge(spec, int(self.store.runs.get(name, self.run_of(spec)).steps))
        self._end_record()
        self.store.set_progress(None, unfinished=not self._is_grid)

    def _conclude(self) -> None:
        # An earlier command may have left runs going that this strategy had no need of.
        needless = [
            dataclasses.replace(run, status=Status.STOPPED)
            for run in self.store.runs.values()
            if run.status == Status.RUNNING and run.label in self._record["labels"]
        ]
        self._end_record()
        self.store.set_progress(None)
        self.store.update([] if self._is_grid else needless, write=True)
        self.store.write_table()

    def _standing(self) -> list[Run]:
        """The runs that progress is shown for, as they stand."""
        if self._is_grid:
            return [self.store.runs[run.run_id] for run in self.trainer.runs]
        return list(self.store.runs.values())

    def _show_if_due(self) -> None:
        """Showing goes through all the runs, so it cannot be done after each of many quick ones."""
        if time.monotonic() > self._shown + _SHOW_SECONDS:
            self._show()

    def _show(self) -> None:
        runs, left = self._standing(), None
        if self._is_grid and self._started:
            started, before = self._started
            left = seconds_left(
                before, runs, self.trainer.seconds_a_step, time.monotonic() - started
            )
        self._watcher.show(Progress(runs, left, open_ended=not self._is_grid))
        self._shown = time.monotonic()
