"""A scan's runs, as the fit and the theorem read them. Nothing here needs JAX."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from cbs_jax import theory
from cbs_jax.analysis.budget_results import FinalLoss, Setting
from cbs_jax.analysis.final_loss import fit_final_losses
from cbs_jax.analysis.fit import Fit
from cbs_jax.analysis.fitting import fit_observations
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.targets import at_target
from cbs_jax.core.options import REPORTED
from cbs_jax.core.run import Run, Status, describe, plain
from cbs_jax.errors import InputError, check_number
from cbs_jax.results.reported import refined
from cbs_jax.results.summary import observation_of, series_label, series_of


def question_of(
    settings: dict[str, Any], target: float | None, overhead: float, multiple_of: int | None
) -> Question:
    """What is asked of the study with these `settings`, whose own options fill any None."""
    options = settings["options"]
    target = options["target"] if target is None else check_number("target", target)
    return Question(
        overhead,
        options.get("multiple_of") if multiple_of is None else multiple_of,
        goal=goal_of(options, target or 0),
        hyper_scaling=options.get("hyper_scaling", "none"),
        largest_batch=settings["problem"]["examples"] or math.inf,
        is_rate_held=True,
    )


def goal_of(options: dict[str, Any], target: float) -> str:
    """The target in words."""
    return f"a {watched(options)} of {target:g}"


def watched(options: dict[str, Any]) -> str:
    """What the runs are judged by, in words."""
    rule = options.get("stopping_rule")
    return f"{rule if rule in ('validation', REPORTED) else 'training'} {options['metric']}"


def fit_runs(
    runs: Sequence[Run],
    options: dict[str, Any],
    question: Question,
    target: float | None,
    *,
    looser_targets: bool,
    searched: bool,
    **settings: Any,
) -> Fit:
    """The fit at the scan's own target, or from its curves at a looser one."""
    observations = [dataclasses.replace(observation_of(run), searched=searched) for run in runs]
    own, rising = options["target"], options["metric"] == "accuracy"
    observations = refined(observations, runs, own)
    if target is not None and target != own:
        if (target > own) == rising:
            raise InputError(
                f"the runs stopped at {own:g}, so they cannot tell about {target:g}; "
                "give a looser target, or scan again"
            )
        observations = at_target(observations, target, higher_is_better=rising)
    target = own if target is None else target
    given = target if looser_targets else None
    fit = fit_observations(
        observations, question, target=given, higher_is_better=rising, **settings
    )
    return dataclasses.replace(fit, target=float(target))


def final_loss_of(run: Run, tokens_per_example: int | None = None) -> FinalLoss:
    """A run of a fixed budget as the fit reads it. Under accumulation, its batch is an update's."""
    parts, budget = run.accumulation or 1, run.fixed_examples
    return FinalLoss(
        run.batch_size * parts,
        math.inf if run.final_loss is None else run.final_loss,
        run.learning_rate,
        run.seed,
        run.shortened_by,
        steps=run.max_steps // parts,
        # Several fixed rates make one group, which takes each size at its best.
        setting=Setting(
            describe(run.optimizer, run.hyperparameters, run.rate_rule),
            budget,
            budget and tokens_per_example and budget * tokens_per_example,
            tokens_per_example,
        ),
        hyperparameters=run.own_hyperparameters,
    )


def fit_fixed_runs(
    runs: Sequence[Run],
    tokens_per_example: int | None,
    target: float | None,
    question: Question,
    notes: Sequence[str],
) -> Fit:
    """The fit of those runs that have ended."""
    if target is not None:
        raise InputError(
            "these runs had a fixed budget, and are judged at their ends; drop the target"
        )
    ended = (run for run in runs if run.status.has_ended and run.status != Status.FAILED)
    return fit_final_losses([final_loss_of(x, tokens_per_example) for x in ended], question, notes)


def assess_runs(runs: Sequence[Run], epsilon: float | None) -> list[theory.Assessment]:
    if epsilon is not None:
        check_number("epsilon", epsilon, above=0)
    return [_assess(run, epsilon) for run in runs]


def _assess(run: Run, epsilon: float | None) -> theory.Assessment:
    if run.stopping_rule == REPORTED:
        reason = "Your own trainer reports no gradients, from which the theorem's constants come."
    elif run.ramp:
        reason = "The run has a ramp, and the theorem is about one batch size."
    elif run.status == Status.DIVERGED:
        reason = "The run diverged, so its iterates are not bounded as the theorem assumes."
    elif run.status in (Status.RUNNING, Status.STOPPED):
        reason = "The run has not ended, so it has no last iterate yet."
    elif run.statistics is None:
        reason = "The run was trained with statistics switched off."
    else:
        return theory.assess(run.statistics, epsilon=epsilon)
    return theory.Assessment(inputs=theory.Inputs(), notes=(reason,))


def theory_rows(
    runs: Sequence[Run], assessments: Sequence[theory.Assessment]
) -> list[dict[str, Any]]:
    """Each run beside its assessment and its optimizer's measured b⋆, as JSON data."""
    series = {each.label: each for each in series_of(runs)}
    named = (
        "run_id",
        "optimizer",
        "learning_rate",
        "hyperparameters",
        "batch_size",
        "ramp",
        "seed",
        "status",
        "steps",
    )
    rows = []
    for run, assessment in zip(runs, assessments, strict=True):
        best = series[series_label(run)].best
        row = {name: getattr(run, name) for name in named} | dataclasses.asdict(assessment)
        for name in "v_star_positive", "eps", "breach_share":
            row["inputs"][name] = getattr(run.statistics, name, None)
        row["b_star_measured"] = best and best.batch_size
        row["b_star_measured_at_edge"] = series[series_label(run)].at_edge
        row["statistics"] = run.statistics and {
            field.name: getattr(run.statistics, field.name)
            for field in dataclasses.fields(run.statistics)
            if field.repr
        }
        rows.append(plain(row))
    return rows
