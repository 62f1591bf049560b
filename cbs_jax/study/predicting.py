"""From a pilot's runs, or from a user's own loop, to a prediction. Nothing here needs JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbs_jax.analysis.critical import overhead_rule
from cbs_jax.analysis.forecast import Branch, BranchForecast, Forecast, Pilot, TunedForecast
from cbs_jax.analysis.headline import recommend
from cbs_jax.analysis.limits import size_within
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.pilots import Unsupported, pilot_of, slope_of
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.use import Tried, Use, round_size, setting_at
from cbs_jax.core.run import Run, Status
from cbs_jax.core.statistics import Statistics
from cbs_jax.errors import InputError
from cbs_jax.results.prediction import REFERENCE_BATCH, GroupPrediction, references
from cbs_jax.results.summary import observation_of
from cbs_jax.strategy.rates import POWER_BELOW

_SHORT = "The pilot took under 100 steps, so the start of training may have bent the prediction."
_GO_ON = "repeat the command to go on, with a larger budget if it has one."
_ENDINGS = {
    Status.DIVERGED: "The pilot diverged; lower the rate, or try a larger pilot_batch.",
    Status.EXHAUSTED: (
        "The pilot ran out of epochs or steps short of the target; allow it more, loosen the "
        "target or try another pilot_batch."
    ),
    Status.STOPPED: f"The pilot was stopped short of the target; {_GO_ON}",
    Status.RUNNING: f"The pilot has not ended; {_GO_ON}",
}


def read_pilot(run: Run, target: float) -> Pilot:
    statistics, curve = _statistics(run), run.curve
    if run.stopping_rule == "full":
        slope = slope_of(curve["steps"], curve["value"], target)
    else:
        slope = slope_of(curve["steps"], curve["batch_loss"])
    return pilot_of(statistics, slope, run.learning_rate)


def from_run(
    run: Run,
    branches: Sequence[Branch],
    tuned: Sequence[Run],
    sizes: Sequence[int],
    question: Question,
    target: float,
    n: int | None,
    **cost: Any,
) -> GroupPrediction:
    """The prediction from the pilot `run`, and its `branches` or the `tuned` runs beside it."""
    found: dict[str, Any] = cost | {
        "label": run.label,
        "pilot_batch": run.batch_size,
        "pilot_steps": run.steps,
        "branches": tuple(branches),
    }
    try:
        found["references"] = references(_statistics(run), n)
        if run.rate_rule == "tuned":
            runs = list(map(observation_of, tuned))
            suited = [x for x in runs if x.reached]
            if not suited[1:] and sizes[1:]:
                raise Unsupported(
                    "No second size reached the target to compare it with; use search."
                )
            found |= _answers(TunedForecast(runs), sizes, question, suited, guesses_rate=True)
        else:
            forecast = BranchForecast(read_pilot(run, target), branches)
            found |= _answers(forecast, sizes, question, [observation_of(run)])
        found["doubts"] += [_SHORT] * (run.steps < 100 and run.rate_rule != "tuned")
    except Unsupported as reason:
        found["recommendation"] = f"No prediction. {reason}"
    return GroupPrediction(**found)


def without_answers(group: GroupPrediction) -> GroupPrediction:
    """For a pilot whose branches were cut short: those still to come may move every answer."""
    return GroupPrediction(
        label=group.label,
        recommendation="No prediction yet. Its runs have not ended; repeat the command.",
        examples_used=group.examples_used,
        examples_checked=group.examples_checked,
        pilot_batch=group.pilot_batch,
        pilot_steps=group.pilot_steps,
        branches=group.branches,
    )


def from_loop(
    statistics: Statistics, losses: Any, sizes: Sequence[int], question: Question
) -> GroupPrediction:
    """For the loss that the loop has reached. `losses` has the mini-batch loss of each step."""
    found: dict[str, Any] = {
        "label": statistics.rule or "your loop",
        "examples_used": statistics.steps * (statistics.batch_size or 0),
        "pilot_batch": statistics.batch_size,
        "pilot_steps": statistics.steps,
        "references": references(statistics, None),
    }
    try:
        if losses is None:
            raise Unsupported("It needs the mini-batch loss of each step; pass them as losses=.")
        curve = _as_losses(losses, statistics.steps + statistics.skipped)
        pilot = pilot_of(statistics, slope_of(np.arange(1.0, len(curve) + 1), curve))
        if not statistics.rule:
            raise Unsupported(
                "The optimizer hides its rate; track one of cbs_jax's with "
                "track_statistics(inner=...), or give estimate a Problem."
            )
        own = Observation(
            pilot.batch_size, pilot.steps, True, learning_rate=statistics.learning_rate
        )
        found |= _answers(BranchForecast(pilot), sizes, question, [own])
    except Unsupported as reason:
        found["recommendation"] = f"No prediction. {reason}"
    return GroupPrediction(**found)


def _as_losses(losses: Any, steps: int) -> np.ndarray:
    try:
        values = np.asarray(losses, float)
    except (TypeError, ValueError):
        raise InputError("losses must be numbers, one for each step") from None
    if values.shape != (steps,):
        raise InputError(
            f"losses must hold one value for each of {steps} steps, not {values.shape}"
        )
    return values


def _statistics(run: Run) -> Statistics:
    if run.status != Status.REACHED or run.statistics is None:
        raise Unsupported(_ENDINGS.get(run.status, "The pilot has no statistics."))
    return run.statistics


def _answers(
    forecast: Forecast,
    sizes: Sequence[int],
    question: Question,
    runs: Sequence[Tried],
    *,
    guesses_rate: bool = False,
) -> dict[str, Any]:
    """The fields of a prediction that `forecast` decides, with the settings of `runs`."""
    if len(sizes) < 2:
        raise Unsupported("One batch size leaves nothing to choose; give a range of them.")
    b_star, limit = forecast.answers(sizes, question.overhead)
    tradeoff, use, doubts = forecast.tradeoff(sizes), None, []
    if size := size_within(limit, b_star, tradeoff, sizes, question):
        use = setting_at(size, runs, "none")
    if use and guesses_rate and all(run.batch_size != size for run in runs):
        use = _with_guessed_rate(use, runs)
        doubts.append("The rate is a guess from those of other sizes; tune it at this one.")
    held = dataclasses.replace(question, is_rate_held=not guesses_rate)
    if limit.edge:
        side = "smallest" if limit.edge == "lower" else "largest"
        doubts.append(f"The limit is the {side} size on offer, so it may lie beyond.")
    elif b_star.edge == "lower" and min(sizes) > 1:
        doubts.append("N is least at the smallest size on offer; a smaller may lower the limit.")
    return {
        "use": use,
        "doublings": tradeoff.doublings(size or round_size(int(limit.value or 0))),
        "doubts": doubts,
        "b_star": b_star,
        "b_crit": (b_crit := forecast.critical(sizes)),
        "b_overhead": overhead_rule(b_crit, question.overhead, REFERENCE_BATCH),
        "recommended": limit,
        "steps": forecast.steps(sizes),
        "recommendation": recommend(use, limit, b_star, tradeoff, held),
    }


def _with_guessed_rate(use: Use, runs: Sequence[Tried]) -> Use:
    """Below the sizes that were tuned, their rate would be too large for the noise."""
    share = min(use["batch_size"] / min(run.batch_size for run in runs), 1)
    rate = (use["learning_rate"] or 0) * share**POWER_BELOW
    return use | {"learning_rate": float(f"{rate:.3g}")}
