"""A ramp for a planned run, from the evidence's limit alone, and what it saves on some devices."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cbs_jax.analysis.laws.predicting import LEAN, LawFit
from cbs_jax.analysis.ramp_shape import REACH, TYPICAL, ramp_for
from cbs_jax.analysis.ramps import FoundRamp
from cbs_jax.core.answer import Answer, NoAnswer
from cbs_jax.core.hardware import Setup
from cbs_jax.core.objective import FixedData
from cbs_jax.core.ramp import Ramp, stage_steps
from cbs_jax.core.sweep import Sweep
from cbs_jax.planning.needs import Needs, budget_of
from cbs_jax.planning.setups import Planner

# The share of the steps that a ramp is counted on to save. `experiments/ramps` has the evidence.
EXPECTED_SAVING = 0.3
# The record has runs of about so many steps or more, whose first size is at most half the typical.
_FEWEST_STEPS, _LEAST_ROOM = 100, 2
_IN_THE_RECORD = re.compile(r"(optax:)?(adam_?w?|muon)", re.IGNORECASE)
# A trainer or a factory may have any name, so only these words are taken for an optimizer's.
_OPTIMIZERS = re.compile(
    r"(?<![a-z])(adam_?w?|muon|ada(factor|grad|delta|belief|max|n)|[nr]adamw?|amsgrad|sgd"
    r"|momentum|heavy.?ball|lion|lamb|lars|rmsprop|shampoo|soap|sophia|prodigy|yogi|novograd"
    r"|kron|psgd|scion)(?![a-z=])",
    re.IGNORECASE,
)
_NEVER_DECAYS = re.compile(r"constant|none|inverse", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlannedRamp:
    """Part of an answer's basis in a plan with a ramp. Without a `ramp`, a warning says why.

    Attributes:
        learning_rate, hyperparameters: Those of `limit`, the size whose rate the factors multiply.
        steps_saved: What is expected, beside the constant size with the same loss on that data.
        hours: With each stage in micro-batches as large as fit; None without timings.
        hours_saved: The share of that constant size's hours.
        microbatch_size, hours_accumulating: The one micro-batch that serves every stage, as most
            trainers want, and the hours with that.
        is_quicker: Whether it then reaches the loss of the plan's set-up sooner than that does.
        constant_size: The size that it is expected to match.
        memory: The most examples that fit on a device, if that is known.
    """

    ramp: Ramp | None = None
    learning_rate: float | None = None
    hyperparameters: dict[str, Any] | None = None
    limit: float | None = dataclasses.field(default=None, repr=False)
    devices: int | None = None
    microbatch_size: int | None = None
    steps: int | None = None
    examples: int | None = None
    steps_saved: float | None = None
    constant_size: int | None = None
    hours: float | None = None
    hours_saved: float | None = None
    hours_accumulating: float | None = None
    is_quicker: bool | None = None
    memory: int | None = dataclasses.field(default=None, repr=False)


def plan_ramp(needs: Needs, planner: Planner, devices: int, setup: Setup | None) -> PlannedRamp:
    """`setup` is the constant one on those devices. Raises `NoAnswer` if none is known to pay."""
    answer = needs.answer
    _check_kind(answer)
    limit = answer.recommended.leaning(LEAN if answer.basis_of(LawFit) else 0)
    use = answer.setting(round(limit)) if limit else None
    examples = round(budget_of(answer) or 0)
    if not (limit and use and examples):
        raise NoAnswer("ramp needs a limit")
    unit, typical = math.lcm(devices, answer.question.multiple_of or 1), TYPICAL * limit
    if _LEAST_ROOM * unit > typical:
        raise NoAnswer("ramp has no room", limit=limit, unit=unit)
    if examples < _FEWEST_STEPS * typical:
        raise NoAnswer("ramp has few steps", steps=_FEWEST_STEPS)
    doublings = range(int(REACH * typical / unit).bit_length())
    shape = ramp_for(limit, examples, [unit << doubling for doubling in doublings])
    length = answer.sweep.tokens_per_example
    ramp = Ramp(shape.stages, tokens_per_example=length, learning_rate=use["learning_rate"])
    planned = PlannedRamp(
        ramp=ramp,
        learning_rate=use["learning_rate"],
        hyperparameters=use["hyperparameters"],
        limit=limit,
        devices=devices,
        microbatch_size=planner.microbatch_of(ramp.stages[0].batch_size // devices),
        steps=ramp.steps_within(examples),
        examples=examples,
        steps_saved=EXPECTED_SAVING,
        constant_size=round((1 - EXPECTED_SAVING) * examples / ramp.steps_within(examples)),
        memory=planner.memory,
    )
    return _with_hours(planned, needs, planner, setup) if setup and setup.hours else planned


def _check_kind(answer: Answer) -> None:
    """Raises unless a ramp was measured to pay, on this run or on its kind."""
    sweep, found = answer.sweep, answer.basis_of(FoundRamp)
    if found and found.ramp and not found.wins:
        raise NoAnswer("ramp was measured")
    if found and found.wins and isinstance(sweep.objective, FixedData):
        return
    settings = {**sweep.labels, **(answer.use["hyperparameters"] if answer.use else {})}
    schedules = (str(x) for name, x in settings.items() if re.search("schedul", name, re.I))
    optimizer = optimizer_of(sweep, settings)
    is_free = re.search("schedule.?free", sweep.name, re.IGNORECASE)
    has_budget = answer.basis_of(LawFit) or isinstance(sweep.objective, FixedData)
    if not has_budget or any(map(_NEVER_DECAYS.search, schedules)) or is_free:
        raise NoAnswer("ramp needs a budget")
    if (sweep.tokens_per_example or 1) == 1:
        raise NoAnswer("ramp needs text")
    if optimizer and not _IN_THE_RECORD.fullmatch(optimizer):
        raise NoAnswer("ramp needs adam")


def optimizer_of(sweep: Sweep, settings: Mapping[str, Any]) -> str | None:
    """Its name, if the runs give one. Most language models that name none use AdamW."""
    stated = (str(x) for name, x in settings.items() if re.search(r"(\b|_)opt", name, re.I))
    found = _OPTIMIZERS.search(" ".join([*stated, sweep.labels.get("optimizer", sweep.name)]))
    return sweep.named_optimizer or (found[0] if found else None)


def _with_hours(planned: PlannedRamp, needs: Needs, planner: Planner, setup: Setup) -> PlannedRamp:
    assert planned.ramp
    assert planned.steps
    assert planned.examples
    stages = stage_steps(planned.ramp, planned.steps)

    def hours_of(steps_by_size: Mapping[Any, float], microbatch: int | None = None) -> float:
        return sum(
            steps * planner.seconds_a_step(setup.devices, size, microbatch) / 3600
            for size, steps in steps_by_size.items()
        )

    own = {stage.batch_size: steps for stage, steps in stages.items()}
    size = max((1 - EXPECTED_SAVING) * planned.examples / planned.steps, setup.devices)
    hours, stretch = hours_of(own), float(np.exp(needs.central([size])[0])) / planned.examples
    accumulating = hours_of(own, planned.microbatch_size)
    # A smaller constant size does as well too, and may fill the devices better.
    full = setup.devices * (planner.memory or 1)
    rivals = {size, size // full * full or size}
    constant = min(hours_of({rival: planned.examples / rival}) for rival in rivals)
    return dataclasses.replace(
        planned,
        hours=hours,
        hours_saved=1 - hours / constant,
        hours_accumulating=accumulating,
        is_quicker=accumulating * stretch < 0.98 * (setup.hours or 0),
    )
