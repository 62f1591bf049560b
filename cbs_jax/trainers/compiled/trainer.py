"""The trainer that runs a `Problem` in compiled programs.

The user's code is traced in the caller's thread, which has the caller's JAX settings. Compiling and
training go on in other threads, so that the caller's can hear a signal.
"""

import contextlib
import dataclasses
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar, cast

import jax

from cbs_jax import hosts
from cbs_jax.core.options import MAX_STEPS, Options
from cbs_jax.core.run import Run, Status
from cbs_jax.engine.control import unchecked
from cbs_jax.errors import InputError
from cbs_jax.optim.inspection import schedule_end
from cbs_jax.problem.problem import Problem
from cbs_jax.stats.jaxprs import jaxpr_text
from cbs_jax.store.resuming import Rerun, if_unchanged
from cbs_jax.store.run_store import RunStore
from cbs_jax.trainers import COMPILER
from cbs_jax.trainers.compiled import diagnosis, identity
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.memory import check_weights_fit
from cbs_jax.trainers.compiled.optimizers import arguments_of
from cbs_jax.trainers.compiled.plan import ProgramShape
from cbs_jax.trainers.compiled.preparation import prepare
from cbs_jax.trainers.compiled.threads import POLL_SECONDS, in_thread
from cbs_jax.trainers.compiled.worker import Assignment, Shared, Worker, mark_name
from cbs_jax.trainers.protocol import Job, Stop, Stopped, Watcher

T = TypeVar("T")
# A pilot pauses at steps that double, so this many of the latest cover every start of a branch.
KEPT_MARKS = 5


class CompiledTrainer:
    """Meets the protocol `Trainer`. It trains all the jobs that it has been given as one round."""

    can_pause = True

    def __init__(
        self,
        problem: Problem,
        options: Options,
        *,
        is_grid: bool,
        forks: bool = False,
        any_ramp: bool = False,
    ) -> None:
        """Checks all that can be checked without compiling.

        Args:
          is_grid: whether the jobs will be exactly the runs that `options` lay out.
          forks: whether to keep the states at which runs pause, for branches to start from.
          any_ramp: whether jobs may have any ramp over the sizes in `options`.
        """
        check_weights_fit(problem, options.memory)
        self._design = design = make_design(problem, options, any_ramp=any_ramp)
        diagnosis.check_data(design)
        self.options = design.options
        self.runs = design.runs
        self.optimizers = design.optimizers
        self.examples = problem.num_examples
        self._is_grid = is_grid
        self._forks = forks
        self.has_eval_params = design.task.optimizer_set.has_eval_params
        self._debugging = {"nans": jax.debug_nans.value, "infs": jax.debug_infs.value}
        self._places = {self._kind(*part[:2]): index for index, part in enumerate(design.parts)}
        self._jobs: list[Job] = []
        self._marks: dict[str, list[str]] = {}
        self._schedule_ends: dict[Any, int | None] = {}

    def describe(self, *, with_digests: bool) -> dict[str, Any]:
        return identity.describe_scan(self._design, with_digests=with_digests)

    def update_digest(self, run: Run, *, with_eval_params: bool = True) -> str | None:
        spec = identity.specs_by_name(self._design)[run.optimizer_name]
        return identity.update_digest(spec, self._design.params, run, with_eval_params)

    def accumulation(self, run: Run) -> int | None:
        return identity.specs_by_name(self._design)[run.optimizer_name].accumulation(
            self._design.params, run
        )

    def had_varying_digest(self) -> bool:
        # Format 1 took the members of a set in whichever order they came.
        fun, *shapes = identity.forward_pass(self._design)
        return "frozenset({'" in jaxpr_text(jax.make_jaxpr(fun)(*shapes))

    def can_branch(self, run: Run) -> bool:
        """Whether the run's state fits another size, which a schedule built for one does not."""
        return self._design.traced[self._design.specs[run.label]] == 3

    @contextlib.contextmanager
    def continuing(self, store: RunStore, watcher: Watcher) -> Iterator[None]:
        if not self.options.assume_unchanged:
            for rerun in store.reruns:
                self._retrain_and_compare(rerun, store, watcher)
        # An earlier command may have been stopped before it looked.
        self._note_schedule_ends(store, list(store.runs))
        yield

    def prepare(self, store: RunStore, stop: Stop, watcher: Watcher) -> dict[str, Any]:
        self._shared = Shared(self._design, store, stop, {})
        runs = [
            _part_of(store.runs[run.run_id] if self._is_grid else run, first, stage)
            for run, first, stage in self._design.parts
        ]
        partitioning = self._design.task.model.partitioning
        if partitioning and partitioning.split_axes and not self.options.dry_run:
            store.states.check_shared()
        with _own_settings():
            self._prepared = prepare(
                self._design,
                runs,
                watcher,
                self._wait_for,
                dry_run=self.options.dry_run,
                recorded=store.settings["plan"],
            )
        shapes = self._prepared.plan.shapes
        at_once = max((x.lanes * self._prepared.workers(x) for x in shapes), default=1)
        self._reader = self._prepared.planner.reader(at_once * jax.local_device_count())
        return self._prepared.description

    def submit(self, job: Job) -> None:
        self._jobs.append(job)

    def wait(self, on_tick: Callable[[], None]) -> list[tuple[Job, Run]]:
        jobs = self._jobs
        self._jobs = []
        states = self._shared.store.states
        for job in jobs:
            if not (job.parent and job.fork):
                continue
            mark = mark_name(job.parent, job.fork.step)
            # The pilot may have passed that step under an earlier command.
            if not states.has(mark):
                again = dataclasses.replace(job.parent, run_id=f"{mark}-again")
                self._train([Job(again, job.fork.step)], on_tick)
                states.copy(again.run_id, mark)
        unbounded = [
            x._replace(run=dataclasses.replace(x.run, max_steps=MAX_STEPS)) if x.fork else x
            for x in jobs
        ]
        runs = self._shared.store.runs
        results = self._shared.results
        left = [x._replace(step=int(runs.get(x.run.run_id, x.run).steps)) for x in unbounded]
        # A ramp takes a round for each stage. If its record is ahead of its state, the first round
        # trains nothing, and tells where the state is.
        while left:
            self._train(left, on_tick)
            states.save_paused(if_due=True)
            standing = ((job, results[job.run.run_id]) for job in left)
            left = [
                x._replace(step=int(run.steps))
                for x, run in standing
                if run.status == Status.RUNNING
            ]
        self._note_schedule_ends(self._shared.store, [job.run.run_id for job in jobs])
        return [(job, results.pop(job.run.run_id)) for job in jobs]

    def examples_to_repeat(self, run: Run) -> int:
        return 0

    def close(self) -> None:
        """Its workers end by themselves, once the study's stop is set."""

    def seconds_a_step(self, run: Run) -> float | None:
        return self._prepared.paces.get(self._places[self._kind(run, int(run.steps))])

    def explain_divergence(self) -> None:
        diagnosis.check_initial_loss(self._design)

    def _note_schedule_ends(self, store: RunStore, names: Sequence[str]) -> None:
        for run in (store.runs[name] for name in names if name in store.runs):
            is_short = run.status in (Status.EXHAUSTED, Status.STOPPED, Status.COMPLETED)
            is_unknown = run.schedule_end is None and run.label in self._design.specs
            end = self._schedule_end(run) if is_short and is_unknown else None
            if end:
                store.update([dataclasses.replace(run, schedule_end=end)], write=True)

    def _schedule_end(self, run: Run) -> int | None:
        """The step at which that run's rate had decayed for good, if it went on after that."""
        spec = self._design.specs[run.label]
        if spec.anneals or spec.kind or run.ramp or run.accumulation:
            return None
        # Its length does not depend on the rate, so one look serves every rate and seed.
        key = spec, run.batch_size, run.max_steps
        if key not in self._schedule_ends:
            optimizer = spec.build(*arguments_of(run))
            with _own_settings():
                end = schedule_end(optimizer, self._design.params, run.max_steps)
            self._schedule_ends[key] = end
        end = self._schedule_ends[key]
        return end if end is not None and end < run.steps else None

    def _retrain_and_compare(self, rerun: Rerun, store: RunStore, watcher: Watcher) -> None:
        """Raises unless the longest of those optimizers' runs comes out again."""
        runs = [x for x in store.runs.values() if x.optimizer_name in rerun.optimizers and x.steps]
        usable = [
            run
            for run in runs
            if run.label in self._design.specs and not (run.ramp or run.shortened_by)
        ]
        if not runs:
            return
        where = store.folder and store.folder.path
        if not usable:
            raise InputError(
                f"only training a run of {where} again can show that the loss is still the same; "
                f"add {runs[0].label} to this study. {if_unchanged()}"
            )
        run = max(usable, key=lambda x: (x.status != Status.DIVERGED, x.steps))
        watcher.say(f"training {run.label} at b = {run.batch_size} again, to compare the code")
        if not identity.repeats(run, self._design.problem, self.options, rerun.steps, _train_alone):
            raise InputError(
                f"{where} holds a different scan: trained again, {run.label} at b = "
                f"{run.batch_size} has another loss, so the model, loss or optimizer computes "
                f"something else; name another folder. {if_unchanged()}"
            )

    def _kind(self, run: Run, step: int) -> Any:
        """What ties a run, in the stage that has that step, to its place in the plan."""
        first, stage = self._design.stage(run, step)
        return (run.run_id, first) if self._is_grid else (run.label, stage.batch_size)

    def _seconds_alone(self, run: Run) -> dict[int, float] | None:
        """How long a step of each of a run's stages takes alone, by the stage's first step."""
        firsts = self._design.stages(run)
        alone = self._prepared.alone
        found = {x: alone.get(self._places[self._kind(run, x)]) for x in firsts}
        return None if None in found.values() else cast("dict[int, float]", found)

    def _wait_for(self, fun: Callable[[], T]) -> T:
        """Compiling cannot be interrupted, but has nothing to save, so a stop leaves it behind."""
        thread, outcome = in_thread(fun, COMPILER)
        while not futures.wait([outcome], POLL_SECONDS).done:
            # Several processes must stop together, which they can only do between slices.
            if self._shared.stop.is_set() and hosts.count() == 1:
                raise Stopped
        thread.join()
        return outcome.result()

    def _train(self, jobs: Sequence[Job], on_tick: Callable[[], None]) -> None:
        """Trains some jobs to their ends, one program after another."""
        stop = self._shared.stop
        results = self._shared.results

        def to_debug() -> list[Run]:
            runs = list(results.values()) if any(self._debugging.values()) else []
            return [run for run in runs if run.status == Status.DIVERGED]

        for shape, assignments in self._assign(jobs).items():
            with _own_settings():
                workers = self._start_workers(shape, assignments)
            try:
                busy = True
                while busy:
                    busy = bool(futures.wait(workers, POLL_SECONDS).not_done)
                    on_tick()
                    if to_debug():
                        stop.set()
            except Exception:
                stop.set()  # The workers save before the error is raised.
                futures.wait(workers)
                raise
            for worker in workers:
                worker.result()
            for run in to_debug():
                with unchecked():
                    diagnosis.raise_at_source(self._design, run, **self._debugging)
            self._keep_marks(jobs)
            if any(hosts.gather(stop.is_set())):
                raise Stopped

    def _keep_marks(self, jobs: Sequence[Job]) -> None:
        """Keeps the latest states at which runs have paused, for branches to start from."""
        if not self._forks:
            return
        store = self._shared.store
        for job in jobs:
            run = self._shared.results.get(job.run.run_id)
            if run and run.status == Status.STOPPED and run.run_id in store.runs:
                marks = self._marks.setdefault(run.run_id, [])
                mark = mark_name(run, int(run.steps))
                if mark not in marks:
                    store.states.copy(run.run_id, mark)
                    marks.append(mark)
                if len(marks) > KEPT_MARKS:
                    store.states.drop(marks.pop(0))

    def _assign(self, jobs: Sequence[Job]) -> dict[ProgramShape, list[Assignment]]:
        """The rows that each program has to train."""
        prepared = self._prepared
        placed = [(self._places[self._kind(job.run, job.step)], job) for job in jobs]
        rows: list[tuple[Any, Sequence[tuple[int, Job | None]]]]
        if self._is_grid:
            # A run keeps its lane when its neighbours have ended, and with it its rounding.
            by_place = dict(placed)
            rows = [(x, [(i, by_place.get(i)) for i in x.runs]) for x in prepared.plan.groups]
        else:
            homes = {i: x._replace(runs=()) for x in prepared.plan.groups for i in x.runs}
            alike: dict[Any, list[tuple[int, Job]]] = {}
            for place, job in placed:
                alike.setdefault(homes[place], []).append((place, job))
            rows = [
                (home, members[first : first + home.shape.lanes])
                for home, members in alike.items()
                for first in range(0, len(members), home.shape.lanes)
            ]
        assignments: dict[ProgramShape, list[Assignment]] = {}
        for group, members in rows:
            alone = [job and self._seconds_alone(job.run) for _, job in members]
            pace = prepared.paces.get(members[0][0])
            work = Assignment(group.width, [job for _, job in members], alone, pace)
            assignments.setdefault(group.shape, []).append(work)
        return assignments

    def _start_workers(
        self, shape: ProgramShape, assignments: Sequence[Assignment]
    ) -> list[futures.Future[None]]:
        program = self._prepared.planner.program(shape)
        data = self._prepared.planner.data(program)
        waiting: queue.SimpleQueue[Assignment] = queue.SimpleQueue()
        for assignment in assignments:
            waiting.put(assignment)

        def work() -> None:
            try:
                Worker(self._shared, program, data, self._reader, waiting).run()
            except BaseException as error:
                self._shared.stop.set()  # The other workers save, then the error is raised.
                if shape.split and isinstance(error, jax.errors.JaxRuntimeError):
                    hosts.gather(None)  # Says so if the cause is a lost host.
                raise

        return [in_thread(work)[1] for _ in range(self._prepared.workers(shape))]


def _train_alone(problem: Problem, options: Options, run: Run, limit: int) -> Run:
    """One run, apart from any study."""
    trainer = CompiledTrainer(problem, options, is_grid=False)
    watcher = Watcher()
    store = RunStore(None, trainer, watcher.warn)
    stop = Stop()
    try:
        trainer.prepare(store, stop, watcher)
        trainer.submit(Job(run, limit))
        ((_, trained),) = trainer.wait(lambda: None)
    finally:
        stop.set()  # No worker outlives a Ctrl-C.
    return trained


def _part_of(run: Run, first: int, stage: Run) -> Run:
    """A stage as a run of its own, which has come as far as `run` has in it."""
    later = (step for step in (run.ramp.by_step if run.ramp else ()) if step > first)
    end = min([run.max_steps, *later])
    steps = min(max(run.steps, first), end)
    return dataclasses.replace(stage, status=run.status, steps=steps, max_steps=end)


@contextlib.contextmanager
def _own_settings() -> Iterator[None]:
    """Keeps the caller's checks and mesh away from the engine's own arrays."""
    with unchecked(), jax.set_mesh(None):
        yield
