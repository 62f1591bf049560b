"""A scan, a search and an estimate: the strategy of each, and what it makes of the runs."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from cbs_jax import hosts
from cbs_jax.analysis.forecast import Pilot
from cbs_jax.analysis.pilots import Unsupported
from cbs_jax.core.options import Options
from cbs_jax.core.run import Status
from cbs_jax.errors import InputError
from cbs_jax.results.notes import ANNEALED
from cbs_jax.results.prediction import GroupPrediction, Prediction
from cbs_jax.results.readings import question_of
from cbs_jax.results.scan import ScanResult, SearchResult
from cbs_jax.results.summary import series_of
from cbs_jax.store.folder import write_atomically
from cbs_jax.strategy.guesses import Guess
from cbs_jax.strategy.pilot import Pilots, branch_examples
from cbs_jax.strategy.searching import Search
from cbs_jax.strategy.trials import Trial, every_trial, middle, together
from cbs_jax.study import external
from cbs_jax.study.display import Display
from cbs_jax.study.driver import Driver
from cbs_jax.study.predicting import from_run, read_pilot, without_answers
from cbs_jax.trainers.external.trainer import ExternalTrainer
from cbs_jax.trainers.progress import Watcher
from cbs_jax.trainers.protocol import Trainer

# Called with a result, in the first process only, to write whatever else its folder should hold.
Keep = Callable[[ScanResult], None]
_PILOT_NOTE = "The latest runs are pilots of estimate, whose answer is in prediction.json."


def checked_options(name: str, problem: Any, given: dict[str, Any]) -> Options:
    """The options of the call `name`, for a `Problem`, a user's function or their command."""
    if external.is_external(problem, given.get("command")):
        return external.checked_options(name, problem, given)
    if given.get("optimizers") is None:
        raise InputError("give a problem and optimizers, or your own function or command")
    from cbs_jax.study import compiled

    return compiled.checked_options(name, problem, given)


def scan(problem: Any, options: Options, keep: Keep) -> ScanResult:
    is_tuned = options.lr_scaling == "tuned" and not options.dry_run
    is_grid = options.dry_run or not (is_tuned or options.fixed_examples)
    if options.fixed_examples or is_tuned or options.ramps:
        _refuse_twins(options)
    with driving(problem, options, is_grid, len(options.seeds) * is_tuned) as (driver, _):
        if options.dry_run:
            return driver.plan()
        if is_grid:
            return driver.run(every_trial(driver.trials.grid()), keep)
        ramps = [None] * bool(options.batch_sizes) + list(options.ramps)
        return driver.run(together([x for r in ramps for x in driver.trials.scans(r)]), keep)


def search(
    problem: Any, options: Options, keep: Keep, guesses: Mapping[str, Guess] | None = None
) -> SearchResult:
    """With `guesses`, it is a rung of a ladder, and starts from those that name its groups."""
    check_for_a_strategy(options)
    with driving(problem, options) as (driver, _):
        settings = options.batch_sizes, options.seeds, options.overhead
        searches = [Search(make, *settings).run() for make in driver.trials.makers()]
        if options.fixed_examples:
            budgets = driver.trials.fixed_budgets(guesses or {})
            searches = [x.search() if guesses is None else x.rung() for x in budgets]
        return SearchResult(
            **vars(driver.run(together(searches), keep, is_search=True)),
            overhead=options.overhead,
            examples_used=driver.budget.used,
            examples_checked=sum(run.examples_checked for run in driver.runs_asked()),
            out_of_budget=driver.budget.ran_out,
        )


def estimate(problem: Any, options: Options) -> Prediction:
    if (target := options.target) is None:
        raise InputError(
            "a pilot predicts the steps to a target, and cannot tell the final loss of an annealed "
            "run at another size; for a fixed budget, use search"
        )
    if options.hyper_scaling != "none":
        raise InputError("a pilot cannot tell what other settings would do; use search")
    if options.lr_scaling in ("linear", "sqrt"):
        raise InputError("a pilot cannot tell where a scaled rate turns unstable; use search")
    if not options.statistics:
        raise InputError("estimate reads its pilot's statistics; keep them on")
    if options.seeds[1:]:
        raise InputError("a pilot has one seed; to choose it, write --seeds '3,' or seeds=[3]")
    check_for_a_strategy(options)
    sizes, tuned = options.batch_sizes, options.lr_scaling == "tuned"
    size = options.pilot_batch or middle(sizes)
    offered = msgspec.structs.replace(options, batch_sizes=tuple(sorted({*sizes, size})))
    with driving(problem, offered, forks=not tuned) as (driver, trainer):
        if held := [x.name for x in trainer.optimizers if x.holds_rate]:
            raise InputError(f"the rate of {held[0]!r} cannot be tuned; estimate for it apart")
        if accumulating := [run.label for run in trainer.runs if run.accumulation]:
            raise InputError(
                f"{accumulating[0]} accumulates gradients, which a forecast does not allow for; "
                "estimate for the optimizer inside it, or use search"
            )

        def read(trial: Trial) -> Pilot | None:
            run = driver.store.runs[driver.trials.run(trial).run_id]
            with contextlib.suppress(Unsupported):
                # A branch would anneal over another number of steps, and so tell nothing.
                anneals = run.optimizer_name in driver.store.settings["annealed"]
                return read_pilot(run, target) if trainer.can_branch(run) and not anneals else None
            return None

        def predict(result: ScanResult) -> Prediction:
            groups = (
                _predict(driver, pilots, x.trial, options, target, trainer.examples)
                for x in candidates
            )
            return Prediction(tuple(groups), options.overhead, result.finished, result.folder)

        def keep(result: ScanResult) -> None:
            if result.folder:
                text = json.dumps(predict(result).to_dict(), indent=1)
                write_atomically(result.folder / "prediction.json", text)

        makers = driver.trials.makers()
        candidates = [make(size, options.seeds[0], None) for make in makers]
        pilots = Pilots(sizes, options.overhead, read, lambda: driver.budget.left)
        strategy = pilots.run(candidates)
        if tuned:
            strategy = together(list(map(pilots.run_tuned, candidates, makers)))
        return predict(driver.run(strategy, keep, [_PILOT_NOTE]))


def _predict(
    driver: Driver, pilots: Pilots, first: Trial, options: Options, target: float, n: int | None
) -> GroupPrediction:
    """The prediction for the series of the trial `first`, from the best of its candidates."""
    store, asked = driver.store, driver.runs_asked(first.series) or [driver.trials.run(first)]
    (series,) = series_of(asked)
    by_size = {cell.batch_size: cell.runs[0] for cell in series.cells}
    pilot, branches = by_size.pop(first.batch_size), pilots.branches.get(first.series, [])
    spent = (x for trial, x in driver.budget.spent.items() if trial.series == first.series)
    checked = [store.branch_checks(pilot, branch.batch_size) for branch in branches]
    checked += [run.examples_checked for run in asked]
    group = from_run(
        pilot,
        branches,
        [pilot, *by_size.values()],
        options.batch_sizes,
        question_of(store.settings, None, options.overhead, options.multiple_of),
        target,
        n,
        examples_used=sum(spent) + branch_examples(branches),
        examples_checked=None if None in checked else sum(filter(None, checked)),
    )
    if pilot.optimizer_name in store.settings["annealed"]:
        warning = ANNEALED.format(pilot.optimizer_name)
        group = dataclasses.replace(group, doubts=[*group.doubts, warning])
    is_final = first.series in pilots.decided or not driver.store.settings["unfinished"]
    is_final &= not (driver.budget.ran_out and options.lr_scaling == "tuned")
    return group if is_final or pilot.status != Status.REACHED else without_answers(group)


def check_for_a_strategy(options: Options) -> None:
    """Raises for the options that a study which chooses its own runs cannot have."""
    if options.dry_run:
        raise InputError("the runs are not known beforehand; use dry_run with scan for a bound")
    if options.ramps:
        raise InputError("this chooses among constant sizes; give ramps to scan")
    _refuse_twins(options)


def _refuse_twins(options: Options) -> None:
    if isinstance(options.reference, str) and options.reference == "twin":
        raise InputError(
            "a twin is only for a plain scan of constant sizes to a target; use one, or another "
            "reference"
        )


@contextlib.contextmanager
def driving(
    problem: Any, options: Options, is_grid: bool = False, tuned_seeds: int = 1, **abilities: bool
) -> Iterator[tuple[Driver, Any]]:
    """The driver and its trainer. The arguments after the options are a compiled trainer's."""
    with contextlib.ExitStack() as stack:
        trainer: Trainer
        if external.is_external(problem, options.command):
            stack.enter_context(hosts.alone())
            trainer = ExternalTrainer(external.trainer_of(problem, options.command), options)
        else:
            from cbs_jax.study.compiled import trainer_for

            trainer = stack.enter_context(
                trainer_for(problem, options, is_grid, tuned_seeds, **abilities)
            )
        watcher = Watcher()
        if options.progress:
            watcher = stack.enter_context(Display(options.target, options.metric))
        yield Driver(trainer, watcher, is_grid=is_grid), trainer
