"""Joins a problem, optimizers and settings into a task and its runs, and reads lanes back."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbs_jax.engine.bank import Choice
from cbs_jax.engine.lane import Lane, Task
from cbs_jax.engine.problem import Problem
from cbs_jax.engine.stopping import GRID, Status, StoppingRule
from cbs_jax.engine.task import make_task, parameter_shapes
from cbs_jax.optim.catalog import Factory
from cbs_jax.study.optimizers import Recipe
from cbs_jax.study.records import Run, plain
from cbs_jax.study.settings import Settings, lay_out


@dataclasses.dataclass(frozen=True)
class Design:
    problem: Problem
    settings: Settings
    recipes: tuple[Recipe, ...]
    task: Task
    runs: tuple[Run, ...]
    # For each run, the index of its factory in the task's bank.
    factories: tuple[int, ...]

    def arguments(self, index: int) -> tuple[int, Choice]:
        """The seed and the choice that start a run."""
        run = self.runs[index]
        values: Any = self.factories[index], run.learning_rate or 0.0, run.batch_size, run.max_steps
        return run.seed, Choice(*values)

    def record(self, index: int, lane: Lane, step_seconds: float | None) -> Run:
        """The record of a run, from its lane on the host."""
        now, checks = lane.training, lane.checks
        steps, status = int(now.step), Status(int(now.status))
        value, error, batch_loss = np.asarray(checks.curve[: int(checks.done)], float).T
        measured = {
            "final_loss": self.task.rule.final_loss(now.tally, checks),
            "train_loss": checks.train.loss,
            "train_accuracy": checks.train.accuracy,
            "validation_accuracy": checks.validation.accuracy,
        }
        # Only a run's last check is a complete pass.
        known = status in (Status.REACHED, Status.EXHAUSTED)
        return dataclasses.replace(
            self.runs[index],
            status=status.name.lower(),
            steps=steps,
            sfo=int(now.cursor.epoch) * self.problem.num_examples + int(now.cursor.offset),
            seconds=step_seconds and step_seconds * steps,
            epoch_mean_steps=int(now.tally.epoch_mean_steps) or None,
            examples_checked=int(checks.examples),
            curve={
                "steps": np.minimum(GRID[: len(value)], steps),
                "value": value,
                "error": error,
                "batch_loss": batch_loss,
            },
            **{name: plain(float(x)) if known else None for name, x in measured.items()},
        )


def make_design(problem: Problem, recipes: Sequence[Recipe], settings: Settings) -> Design:
    """Checks everything that can be checked without compiling."""
    params, _ = parameter_shapes(problem)
    laid_out = lay_out(recipes, settings, problem.num_examples)
    traceable: dict[Recipe, bool] = {}
    bank: dict[Any, Factory] = {}
    keys = []
    for recipe, run in laid_out:
        values = run.learning_rate, run.batch_size, run.max_steps
        if recipe not in traceable:
            traceable[recipe] = recipe.accepts_tracers(params, values)
        # A factory that refuses tracers, as most of optax's schedules do, is built for each run.
        key = recipe if traceable[recipe] else (recipe, values)
        bank[key] = recipe.build if traceable[recipe] else functools.partial(_fixed, recipe, values)
        keys.append(key)
    rule = StoppingRule(
        settings.stopping_rule, settings.target, settings.metric, settings.eval_examples
    )
    task = make_task(
        problem, list(bank.values()), rule, settings.sampling, settings.batch_sizes[-1]
    )
    index = {key: position for position, key in enumerate(bank)}
    runs = tuple(run for _, run in laid_out)
    return Design(problem, settings, tuple(recipes), task, runs, tuple(index[key] for key in keys))


def _fixed(recipe: Recipe, values: tuple[Any, ...], *_: Any) -> Any:
    return recipe.build(*values)
