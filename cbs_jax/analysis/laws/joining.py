"""Joins the parts of a sweep that came from several files or folders."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

from cbs_jax.analysis.budget_results import FinalLoss
from cbs_jax.analysis.final_loss import least_losses
from cbs_jax.analysis.laws.sweeps import Sweep
from cbs_jax.errors import InputError


def joined(sweeps: Iterable[Sweep]) -> list[Sweep]:
    """One sweep for each optimizer and scale. A run that is given twice counts once."""
    found: dict[Hashable, Sweep] = {}
    for number, sweep in enumerate(sweeps):
        scale = sweep.parameters, sweep.budget, sweep.target, sweep.unit, sweep.tokens_per_example
        key: Hashable = sweep.name, scale, sweep.has_final_losses, sweep.question.hyper_scaling
        if first := found.get(key):
            known = set(map(_with_result, first.runs))
            new = [run for run in sweep.runs if _with_result(run) not in known]
            if set(map(_setup, new)).isdisjoint(map(_setup, first.runs)):
                runs: Any = [*first.runs, *new]
                sweep = dataclasses.replace(first, runs=runs)
            elif sweep.budget:
                raise InputError(
                    f"two sources have different results for one run of "
                    f"{sweep.scale.describe(sweep.unit)}; give repeats their own seeds, or keep one"
                )
            else:  # One target can be another task's, which shows in the data that it takes.
                key = number
        found[key] = sweep
    return [_with_least(sweep, found.values()) for sweep in found.values()]


def _with_least(sweep: Sweep, others: Iterable[Sweep]) -> Sweep:
    """Tells a sweep of final losses the least loss of its model on every budget."""
    family = (x for x in others if (x.name, x.parameters) == (sweep.name, sweep.parameters))
    losses = [run for own in family for run in own.runs if isinstance(run, FinalLoss)]
    return dataclasses.replace(sweep, least=least_losses(losses))


def _setup(run: Any) -> Hashable:
    return run.batch_size, run.learning_rate, run.seed, getattr(run, "shortened_by", None)


def _with_result(run: Any) -> Hashable:
    return _setup(run), run.steps, getattr(run, "loss", None)
