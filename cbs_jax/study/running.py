"""Runs a study of any kind, with any trainer. Only a `Problem` makes it import JAX."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from cbs_jax import hosts
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.scaling import FIRST_CANDIDATES
from cbs_jax.report import queue
from cbs_jax.report.result import Result
from cbs_jax.store.folder import write_atomically
from cbs_jax.study import checking
from cbs_jax.study.display import Display
from cbs_jax.study.driver import Driver
from cbs_jax.study.kind import Study, own_question, result_of, study_of_kind
from cbs_jax.trainers.external.command import Command
from cbs_jax.trainers.external.queue import QueuedTrainer
from cbs_jax.trainers.external.trainer import DrivenTrainer
from cbs_jax.trainers.protocol import Trainer, Watcher

Show = Callable[[Result], None]


def run(kind: str, problem: Any, given: dict[str, Any], show: Show | None = None) -> Result:
    """Runs the study of that kind on a `Problem`, a function or a command, with `given` options.

    The first process calls `show` before it draws the page, which takes a second or two.
    """
    study = study_of_kind(kind)
    seeds = given.get("seeds")
    given = {"optimizers": None} | given | {"seeds": study.seeds if seeds is None else seeds}
    options = checking.checked_options(study, problem, given)
    if seeds is None:
        options = msgspec.structs.replace(options, seeds=study.usual_seeds(options))
    return run_study(study(options), problem, show)


def run_study(study: Study, problem: Any, show: Show | None = None) -> Result:
    options = study.options

    def result(evidence: Evidence) -> Result:
        return Result(evidence, own_question(evidence), study.analyse)

    kept: list[Result] = []
    progress = contextlib.ExitStack()

    def keep(evidence: Evidence) -> None:
        own, shown = result(evidence), result_of(evidence)
        kept.append(own)
        if evidence.folder:
            study.save(own)
            write_script(evidence)
        progress.close()
        try:
            if show:
                show(own)
        finally:
            # A result remembers its answers, so the page and the caller fit the runs once.
            write_page(own if own.analysis is shown.analysis else shown)

    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(_trainer(study, problem))
        stack.push(progress)
        watcher = Watcher()
        if options.progress:
            watcher = progress.enter_context(Display(options.target, options.metric))
        driver = Driver(trainer, watcher, study.record(), is_grid=study.demands().is_grid)
        if options.dry_run:
            return result(driver.plan())
        evidence = driver.run(study.strategy(driver), keep)
        return kept[0] if kept else result(evidence)


def write_script(evidence: Evidence) -> None:
    """Keeps the script that starts the runs which a queue wants. It goes once none is wanted."""
    if evidence.folder and evidence.wanted:
        text = queue.as_script(evidence.wanted, Path.cwd())
        write_atomically(evidence.folder / queue.SCRIPT, text)
    elif evidence.folder:
        (evidence.folder / queue.SCRIPT).unlink(missing_ok=True)


def write_page(result: Result) -> None:
    """Writes the page, with only its main figures, into the result's folder."""
    if result.folder and result.runs:
        from cbs_jax.report.page import write_report

        write_report(result, result.folder, complete=False)


@contextlib.contextmanager
def _trainer(study: Study, problem: Any) -> Iterator[Trainer]:
    options = study.options
    if checking.is_external(problem, options.command):
        with hosts.alone():
            if options.queue:
                yield QueuedTrainer(Command(options.command), options)
            else:
                yield DrivenTrainer(checking.user_trainer(problem, options.command), options)
        return

    import jax

    from cbs_jax.problem.meshes import on_mesh, within_mesh
    from cbs_jax.trainers.compiled.trainer import CompiledTrainer

    is_grid, tuned_seeds, forks, any_ramp = study.demands()
    if tuned_seeds:
        # Only a tuning's candidates have each other's company, which a CPU does not gain from.
        vmapped = jax.default_backend() != "cpu" or options.layout == "fused"
        lanes = FIRST_CANDIDATES * tuned_seeds if vmapped and options.lr_scaling == "tuned" else 1
        options = msgspec.structs.replace(options, lanes=options.lanes or lanes)
    with hosts.failing_together():
        problem = on_mesh(problem, options.mesh, options.all_sizes[-1])
    with within_mesh(problem):
        with hosts.failing_together():
            trainer = CompiledTrainer(
                problem, options, is_grid=is_grid, forks=forks, any_ramp=any_ramp
            )
        yield trainer
