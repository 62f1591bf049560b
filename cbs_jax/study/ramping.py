"""A study that finds a ramp: its checks, its strategies, and what it makes of the runs."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from cbs_jax import hosts
from cbs_jax.analysis.ramps.comparing import Goal, RampComparison
from cbs_jax.analysis.ramps.shapes import early_growth
from cbs_jax.core.options import Options
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Run, Status, constant, digest, plain
from cbs_jax.core.scaling import scaled_rate
from cbs_jax.errors import InputError
from cbs_jax.results.found_ramps import GroupRamp, RampResult, recommend, wins
from cbs_jax.results.objections import objection_to
from cbs_jax.results.ramps import comparisons_of, try_key
from cbs_jax.results.scan import ScanResult, fit_of
from cbs_jax.results.summary import series_label, series_of
from cbs_jax.store.ramp_files import save_ramps
from cbs_jax.strategy.ramps import Evidence, RampSearch, Scope
from cbs_jax.strategy.searching import Search
from cbs_jax.strategy.trials import Strategy, together
from cbs_jax.study import studies
from cbs_jax.study.driver import Driver

# Fresh seeds count from here, and ramps are chosen on so many of the study's own.
FIRST_FRESH_SEED, CHOOSING_SEEDS = 1000, 2
_FEWEST_SIZES = 3
_ENDED_WELL = Status.REACHED, Status.COMPLETED


def find_ramp(problem: Any, options: Options, keep: studies.Keep) -> RampResult:
    """Finds and measures a ramp for each optimizer, and calls `keep` with the folder's runs."""
    studies.check_for_a_strategy(options)
    scope = _scope(options)
    with studies.driving(problem, options, any_ramp=True) as (driver, trainer):
        for run in trainer.runs:
            _check_optimizer(run, trainer.can_branch(run))
        has_rule = options.lr_scaling in ("linear", "sqrt")
        scope = scope._replace(has_factors=not (has_rule or trainer.has_eval_params))
        series = [_Series(driver, options, scope, x) for x in range(len(driver.trials.makers()))]
        result = driver.run(together([x.strategy() for x in series]), keep)
        groups = tuple(x.answer(result) for x in series if result.finished)
        if folder := result.folder:
            hosts.decide(lambda: save_ramps(groups, folder))
        return RampResult(**vars(result), groups=groups, examples_used=driver.budget.used)


def _scope(options: Options) -> Scope:
    stage_sizes = [x for x in options.batch_sizes if x % (options.multiple_of or 1) == 0]
    if len(stage_sizes) < _FEWEST_SIZES:
        kind = f" that are multiples of {options.multiple_of}" * bool(options.multiple_of)
        raise InputError(f"a ramp needs sizes to grow through; give at least three{kind}")
    if options.sampling == "epochs":
        raise InputError("short batches would move a ramp's stages; use another sampling")
    if len(options.seeds) < 2:
        raise InputError("one seed cannot show that a ramp wins; give at least two")
    seeds = options.seeds[:CHOOSING_SEEDS]
    fresh = (x for x in range(FIRST_FRESH_SEED, 2**32) if x not in seeds)
    fresh_seeds = [seed for seed, _ in zip(fresh, options.seeds, strict=False)]
    return Scope(options.batch_sizes, stage_sizes, seeds, fresh_seeds, has_factors=True)


def _check_optimizer(run: Run, is_traceable: bool) -> None:
    if run.accumulation:
        raise InputError("a ramp sets the whole batch; give it the optimizer without accumulation")
    if not is_traceable:
        raise InputError(
            f"{run.optimizer!r} fails on a traced batch_size or total_steps, so it cannot serve "
            "ramps that are not known beforehand; name it, as in 'optax:adamw(schedule=cosine, "
            "warmup_examples=1000)', or give your ramps to scan"
        )


class _Series:
    """The search for the ramp of one optimizer, rate and budget, joined to the study's store."""

    def __init__(self, driver: Driver, options: Options, scope: Scope, number: int) -> None:
        self._driver, self._options, self._scope, self._number = driver, options, scope, number
        trial_at = functools.partial(driver.trials.untuned, number)
        self._first = driver.trials.run(trial_at(scope.sizes[0], scope.seeds[0]))
        self._search = RampSearch(trial_at, scope, Goal(self._first.fixed_examples, options.target))

    def strategy(self) -> Strategy[None]:
        """The evidence is kept in the settings, since later runs would change it on a resume."""
        settings, scope = self._driver.store.settings, self._scope
        settings["fresh_seeds"] = sorted({*settings.get("fresh_seeds", ()), *scope.fresh_seeds})
        choices = scope.sizes, scope.stage_sizes, scope.seeds
        key = digest([series_label(self._first), choices, self._options.overhead])
        known = settings.setdefault("ramp_evidence", {}).get(key)
        ended = {run.batch_size for run in self._earlier_runs() if run.status.has_ended}
        has_scan = ended >= set(scope.sizes) and not settings.get("unfinished")
        if searches := known["searched"] if known else not has_scan:
            yield from self._constant_search()
        if not (known := known or self._evidence()):
            return
        settings["ramp_evidence"][key] = self._known = plain(known | {"searched": searches})
        rates = {int(size): rate for size, rate in known["rates"].items()}
        evidence = Evidence(known["limit"], known["examples"], known["growth"], rates)
        yield from self._search.run(evidence, self._note_tried)
        # The page and a later fit give the same advice.
        group, advice = (
            self.answer(self._driver.store.result()),
            settings.setdefault("ramp_advice", {}),
        )
        advice.pop(group.label, None)
        if group.wins:
            advice[group.label] = plain(
                {"recommendation": group.recommendation, "ramp": group.ramp}
            )

    def _constant_search(self) -> Strategy[None]:
        trials, scope = self._driver.trials, self._scope
        if self._first.fixed_examples:
            return trials.fixed_budgets({})[self._number].search()
        make = trials.makers()[self._number]
        return Search(make, scope.sizes, scope.seeds, self._options.overhead).run()

    def _note_tried(self, ramp: Ramp) -> None:
        settings = self._driver.store.settings
        runs = (dataclasses.replace(self._first, ramp=ramp, seed=x) for x in self._scope.seeds)
        settings["tried_ramps"] = sorted({*settings.get("tried_ramps", ()), *map(try_key, runs)})

    def answer(self, result: ScanResult) -> GroupRamp:
        """The group of a study that has ended."""
        spent = {k: x for k, x in self._driver.budget.spent.items() if k.series == self._number}
        label, used, trial = series_label(self._first), sum(spent.values()), self._search.found
        if trial is None or trial.ramp is None:
            objection = objection_to(self._earlier_runs(), self._options.overhead)
            cause = objection or "under two sizes ended well; check them with fit."
            reason = f"No ramp was tried, since {cause}"
            return GroupRamp(label=label, recommendation=reason, examples_used=used)
        fresh = [x for x in spent if x.seed in self._scope.fresh_seeds]
        runs = [self._driver.store.runs[self._driver.trials.run(x).run_id] for x in fresh]
        (found,) = comparisons_of(runs, result.settings)
        run = self._driver.trials.run(trial)
        found = dataclasses.replace(found, ramp=self._to_paste(run, result))
        best = self._fit(self._constant_runs())
        return GroupRamp(
            label=label,
            recommendation=recommend(found, run.learning_rate, best.use, run.rate_rule is None),
            examples_used=used,
            examples_to_measure=sum(map(spent.__getitem__, fresh)),
            learning_rate=run.learning_rate,
            hyperparameters=run.own_hyperparameters,
            wins=wins(found),
            use=best.use,
            caveats=(*self._caveats(found), *([] if wins(found) else best.doubts)),
            **{x: getattr(found, x) for x in ("ramp", "steps", "loss", "examples", "constant")},
            steps_saved=found.steps_saved,
        )

    def _constant_runs(self) -> list[Run]:
        """Those in the store that are of this series, whoever made them."""
        store, first = self._driver.store, self._first
        return [
            run
            for run in constant(store.runs.values())
            if (run.label, run.fixed_examples) == (first.label, first.fixed_examples)
            and run.status != Status.RUNNING
        ]

    def _earlier_runs(self) -> list[Run]:
        fresh = self._driver.store.settings["fresh_seeds"]
        return [run for run in self._constant_runs() if run.seed not in fresh]

    def _fit(self, runs: list[Run]) -> Any:
        result = ScanResult(runs, self._driver.store.settings)
        fit = fit_of(result, overhead=self._options.overhead, looser_targets=False)
        return next(group for group in fit.groups if group.is_headline)

    def _evidence(self) -> dict[str, Any] | None:
        """The fields of `Evidence`."""
        first, runs = self._first, self._earlier_runs()
        (series,) = series_of(run for run in runs if not run.shortened_by)
        cells = [x for x in series.cells if all(run.status in _ENDED_WELL for run in x.runs)]
        if len(cells) < 2 or objection_to(runs, self._options.overhead):
            return None
        options, group = self._options, self._fit(runs)
        least = min(cell.mean("sfo") or 0 for cell in cells)
        examples = first.fixed_examples or (1 + options.overhead) * least
        limit = group.recommended.value or group.b_star_measured.value or cells[0].batch_size
        curves = {x.batch_size: x.runs[0].curve for x in cells}
        growth = early_growth(
            {b: (x["steps"], x["batch_loss"]) for b, x in curves.items()}, examples
        )
        rates = {
            cell.batch_size: statistics.median_low(run.learning_rate or 0 for run in cell.runs)
            for cell in cells
            if first.rate_rule == "tuned"
        }
        return Evidence(limit, examples, growth, rates)._asdict()

    def _to_paste(self, run: Run, result: ScanResult) -> Ramp:
        """The run's ramp with its tokens, and with any rule for the rate among its factors."""
        assert run.ramp
        stages = {
            start: (
                size,
                float(f"{scaled_rate(x, self._options.lr_scaling, size, run.batch_size):.6g}"),
            )
            for start, size, x in run.ramp.stages
        }
        length = result.settings["problem"]["tokens_per_example"]
        return Ramp(stages, tokens_per_example=length, learning_rate=run.learning_rate)

    def _caveats(self, found: RampComparison) -> Iterator[str]:
        options, ramp, limit = self._options, found.ramp, self._known["limit"]
        if wins(found) and found.constant and found.constant.batch_size > limit:
            yield (
                f"That constant size is above the limit, {limit:.0f}, so the ramp may cost more "
                f"than {options.overhead:.0%} more data. A smaller overhead gives a gentler one."
            )
        if found.steps_saved.interval and (found.steps_saved.value or 0) > 0 and not wins(found):
            yield "More seeds would narrow the interval, and keep these runs."
        if found.needs_larger or 2 * limit > self._scope.stage_sizes[-1]:
            yield "The limit is near the largest size, which leaves little room; give larger sizes."
        if self._first.rate_rule is None and np.ptp([x.rate_factor for x in ramp.stages]):
            yield "Every constant size had the one rate. With lr_scaling tuned, each has its best."
        if options.lr_scaling in ("linear", "sqrt"):
            yield f"The factors include the rule {options.lr_scaling}; do not apply it again."
        if options.hyper_scaling != "none":
            yield f"Each stage also had its own settings, by the rule {options.hyper_scaling}."
