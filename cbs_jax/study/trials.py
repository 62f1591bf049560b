"""Turns a strategy's trials into jobs, and runs back into what the strategy is told."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.ramp import Ramp, first_size
from cbs_jax.core.run import Run, Status
from cbs_jax.core.scaling import RateGrid
from cbs_jax.results.readings import final_loss_of
from cbs_jax.results.reported import is_untimed
from cbs_jax.strategy.fixed_budget import FixedBudget
from cbs_jax.strategy.guesses import Guess
from cbs_jax.strategy.rates import MakeCandidates, RateCandidates, every_size
from cbs_jax.strategy.rates_in_turn import RatesInTurn
from cbs_jax.strategy.trials import Outcome, Strategy, Trial
from cbs_jax.trainers.protocol import Job, Trainer
from cbs_jax.trainers.runs import make_run, rate_at


class Trials:
    """The trials of one trainer. A series is an optimizer, a given or tuned rate, and a budget."""

    def __init__(self, trainer: Trainer) -> None:
        self._options, self._examples = trainer.options, trainer.examples
        self._can_pause = trainer.can_pause
        self._series = [
            (optimizer, rate, budget)
            for optimizer in trainer.optimizers
            for rate in optimizer.rates[: 1 if optimizer.is_tuned(trainer.options) else None]
            for budget in trainer.options.fixed_examples or [None]
        ]
        self._accumulation = {(x.label, x.batch_size): x.accumulation for x in trainer.runs}
        self.run = functools.cache(self._run)

    def makers(self, ramp: Ramp | None = None) -> list[MakeCandidates]:
        """For each series, the function that gives its candidate rates at a size and seed."""

        def make(series: int, size: int, seed: int, near: RateCandidates | None) -> RateCandidates:
            kind = RateCandidates if self._can_pause else RatesInTurn
            return kind(self.untuned(series, size, seed, ramp), self._rate_grid(series), near)

        return [functools.partial(make, series) for series in range(len(self._series))]

    def fixed_budgets(
        self, guesses: Mapping[str, Guess], ramp: Ramp | None = None
    ) -> list[FixedBudget]:
        """For each series, its strategies under a fixed budget. `guesses` go by name."""
        sizes, seeds = self._sizes(ramp), self._options.seeds

        def strategies(series: int) -> FixedBudget:
            trial_at = functools.partial(self.untuned, series, ramp=ramp)
            guess = guesses.get(final_loss_of(self.run(trial_at(sizes[0], seeds[0]))).setting.name)
            grid = self._rate_grid(series)
            return FixedBudget(trial_at, grid, sizes, seeds, self._options.overhead, guess)

        return list(map(strategies, range(len(self._series))))

    def scans(self, ramp: Ramp | None = None) -> list[Strategy[None]]:
        """For each series, the strategy that trains every constant size, or else that ramp."""
        if self._options.fixed_examples:
            return [x.scan() for x in self.fixed_budgets({}, ramp)]
        seeds = list(self._options.seeds)
        return [every_size(make, self._sizes(ramp), seeds) for make in self.makers(ramp)]

    def grid(self) -> Iterator[Trial]:
        """Every trial of a plain scan."""
        for series, seed in itertools.product(range(len(self._series)), self._options.seeds):
            for ramp in None, *self._options.ramps:
                yield from (self.untuned(series, size, seed, ramp) for size in self._sizes(ramp))

    def job(self, trial: Trial, limit: int) -> Job:
        if not (fork := trial.fork):
            return Job(self.run(trial), limit)
        parent = self.run(trial._replace(batch_size=fork.batch_size, fork=None))
        name = f"{parent.run_id}-at-{fork.step}-b{trial.batch_size}"
        return Job(dataclasses.replace(self.run(trial), run_id=name), limit, parent, fork)

    def outcome(self, run: Run, limit: int) -> Outcome:
        """A run up to `limit`. A strategy must not see how much further a resumed one went."""
        if run.status == Status.FAILED or is_untimed(run):
            return Outcome(Status.FAILED, run.steps)
        options, checked, values = self._options, run.curve["steps"], run.curve["value"]
        # A user's own trainer reports when it likes, so its first check may lie beyond the limit.
        limit = limit if self._can_pause else int(checked[checked >= limit].min(initial=MAX_STEPS))
        # A noisy arrival is known only some steps after it.
        has_ended = run.status.has_ended and checked.max(initial=run.steps) <= limit
        steps = run.steps if has_ended else min(int(checked.max(initial=run.steps)), limit)
        if options.target is None:
            return Outcome(run.status, steps, final_loss=final_loss_of(run).loss)
        # An epoch's mean is unknown in the first epoch, and lags after it.
        if options.stopping_rule in ("epoch-mean", "both"):
            values = run.curve["batch_loss"]
        if options.metric == "accuracy":
            gaps = options.target - values
        elif options.target > 0:
            gaps = np.log(np.maximum(values / options.target, 1e-9))
        else:
            gaps = values - options.target
        status = run.status if has_ended else Status.STOPPED
        return Outcome(status, steps, checked[checked <= steps], gaps[checked <= steps])

    def untuned(self, series: int, size: int, seed: int, ramp: Ramp | None = None) -> Trial:
        """The trial of a series at the rate that was given, as any rule scales it to that size."""
        rate = rate_at(self._series[series][1], size, self._options)
        return Trial(series, rate, size, seed, ramp=ramp)

    def _sizes(self, ramp: Ramp | None) -> list[int]:
        return [first_size(ramp)] if ramp else list(self._options.batch_sizes)

    def _rate_grid(self, series: int) -> RateGrid | None:
        optimizer = self._series[series][0]
        return optimizer.rate_grid if optimizer.is_tuned(self._options) else None

    def _run(self, trial: Trial) -> Run:
        optimizer, given, budget = self._series[trial.series]
        rate = trial.learning_rate if optimizer.is_tuned(self._options) else given
        place = trial.ramp or trial.batch_size, trial.seed, self._options, self._examples
        run = make_run(optimizer, rate, *place, budget, trial.shortened_by)
        return dataclasses.replace(run, accumulation=self._accumulation[run.label, run.batch_size])
