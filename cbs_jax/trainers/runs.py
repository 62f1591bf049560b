"""The runs that a study's options imply. Nothing here needs JAX."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from cbs_jax.core.option_types import check_run_count
from cbs_jax.core.options import Options
from cbs_jax.core.ramp import Ramp, first_size, steps_within
from cbs_jax.core.run import Run, plain, run_id
from cbs_jax.core.scaling import RateGrid, scaled_rate, shortening
from cbs_jax.errors import InputError, option

_FORMULAS = {"linear": "{:.10g}*b/{}", "sqrt": "{:.10g}*sqrt(b/{})", "tuned": "tuned"}


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerSettings:
    """An optimizer's name and hyperparameters, and the rates to try it at; None if it hides one."""

    name: str
    hyperparameters: dict[str, Any]
    rates: tuple[float | None, ...]
    # Whether it keeps its given rates in a study that tunes the others', since it cannot be tuned.
    holds_rate: bool = dataclasses.field(default=False, kw_only=True)

    def is_tuned(self, options: Options) -> bool:
        return options.lr_scaling == "tuned" and not self.holds_rate

    @property
    def rate_grid(self) -> RateGrid:
        return RateGrid(tuple(sorted(filter(None, self.rates))))

    def scaled(self, rate: float | None, batch_size: int, steps: int) -> dict[str, float] | None:
        """The hyperparameters that follow the batch size, as they are in such a run."""
        return None


T = TypeVar("T", bound=OptimizerSettings)


def rate_at(given: float | None, batch_size: int, options: Options) -> float | None:
    """The rate that a `given` one becomes at this size."""
    return given and scaled_rate(given, options.lr_scaling, batch_size, options.lr_batch or 1)


def make_run(
    optimizer: OptimizerSettings,
    given: float | None,
    size: int | Ramp,
    seed: int,
    options: Options,
    n: int | None,
    budget: int | None = None,
    shortened_by: float | None = None,
) -> Run:
    """A run on `n` examples that has not started, with the `given` rate scaled to its size."""
    batch_size, ramp = first_size(size), size if isinstance(size, Ramp) else None
    rate, hyperparameters = rate_at(given, batch_size, options), plain(optimizer.hyperparameters)
    name = run_id(optimizer.name, hyperparameters, rate, size, seed)
    steps = options.step_budget(size, n)
    if budget:
        name += f"-n{budget}" + (f"-by{shortened_by:.10g}" if shortened_by else "")
        steps = max(steps_within(size, int(budget / (shortened_by or 1))), 1)
    formula = None if optimizer.holds_rate else _FORMULAS.get(options.lr_scaling)
    return Run(
        run_id=name,
        optimizer=optimizer.name,
        learning_rate=rate,
        hyperparameters=hyperparameters,
        batch_size=batch_size,
        seed=seed,
        stopping_rule=options.stopping_rule,
        max_steps=steps,
        rate_rule=formula and formula.format(given, options.lr_batch),
        fixed_examples=budget,
        shortened_by=shortened_by,
        scaled_hyperparameters=optimizer.scaled(
            rate, batch_size, budget // batch_size if ramp and budget else steps
        ),
        ramp=ramp,
    )


def stages_of(run: Run, options: Options, n: int | None) -> dict[int, Run]:
    """The stages that a run's budget reaches, by first step, each as the run of its size."""
    if not run.ramp:
        return {0: run}

    def constant(size: int) -> Run:
        given, budget = run.learning_rate, run.fixed_examples
        return dataclasses.replace(
            run,
            batch_size=size,
            learning_rate=given and scaled_rate(given, options.lr_scaling, size, run.batch_size),
            max_steps=max(budget // size, 1) if budget else options.step_budget(size, n),
            ramp=None,
        )

    stages = run.ramp.by_step.items()
    return {step: constant(stage.batch_size) for step, stage in stages if step < run.max_steps}


def lay_out(optimizers: Sequence[T], options: Options, n: int | None) -> list[tuple[T, Run]]:
    """Every run of the scan, or the first candidates of a tuned one. Batch sizes vary fastest.

    Under a fixed budget there is also a shorter run at each size, since any may be the best.
    """
    budgets = options.fixed_examples or [None]
    series = len(budgets) * sum(len(optimizer.rates) for optimizer in optimizers)
    check_run_count(series * len(options.seeds) * len(options.batch_sizes + options.ramps))
    runs: dict[str, tuple[T, Run]] = {}
    for optimizer in optimizers:
        rates = optimizer.rates
        if options.lr_scaling in ("linear", "sqrt") and None in rates:
            raise hidden_rate(optimizer)
        if optimizer.is_tuned(options):
            grid = optimizer.rate_grid
            rates = tuple(grid[position] for position in grid.around(None))
        for rate, budget, (seed, size, by) in itertools.product(rates, budgets, _places(options)):
            run = make_run(optimizer, rate, size, seed, options, n, budget, by)
            if run.run_id in runs:
                raise InputError(
                    f"two optimizers are both {run.label!r}; drop one, or name them in a dict"
                )
            runs[run.run_id] = optimizer, run
    return list(runs.values())


def hidden_rate(optimizer: OptimizerSettings) -> InputError:
    return InputError(
        f"{optimizer.name!r} hides its rate, so {option('lr_scaling')} cannot change it; pass a "
        "factory such as {'adamw': optax.adamw}, with learning_rates="
    )


def _places(options: Options) -> list[tuple[int, int | Ramp, float | None]]:
    """The seed, batch size and shortening of each run of one optimizer, rate and budget."""
    sizes, seeds = options.batch_sizes, options.seeds
    # The worst case is that the smallest size is the best.
    shorter = (seeds, sizes[:1]) if options.dry_run else (seeds[:1], sizes)
    every: list[int | Ramp] = [*sizes, *options.ramps]
    factors = [shortening(options.overhead)] if options.fixed_examples else []
    return [*itertools.product(seeds, every, [None]), *itertools.product(*shorter, factors)]
