"""Optimizers by name, such as `adam` or `optax:adamw(weight_decay=0.1, warmup_examples=5000)`."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import optax

from cbs_jax.core.option_types import parse_value, split_list
from cbs_jax.errors import InputError, check_choice, option, unknown_name
from cbs_jax.optim import rules, schedules

Factory = Callable[..., optax.GradientTransformation]

SCHEDULES = ("constant", "inverse-sqrt", "step-decay", "cosine")
# Every named optimizer takes these beside its own hyperparameters.
RATE_OPTIONS = ("lr", "schedule", "stages", "gamma", "warmup_examples")


def _heavy_ball(learning_rate: Any, b1: float = 0.9) -> optax.GradientTransformation:
    """PyTorch's momentum sums the gradients that the paper's averages."""
    rules.Rule("momentum", b1=b1)  # Refuses a b1 of 1 before it divides.
    if callable(learning_rate):
        return rules.momentum(lambda count: learning_rate(count) / (1 - b1), b1=b1)
    return rules.momentum(learning_rate / (1 - b1), b1=b1)


BUILT_IN: dict[str, Factory] = {
    "sgd": rules.sgd,
    "momentum": rules.momentum,
    "heavy-ball": _heavy_ball,
    "adam": rules.adam,
    "adam-monotone": functools.partial(rules.adam, monotone=True),
    "amsgrad": rules.amsgrad,
}
_RATES = {"sgd": 0.1, "momentum": 0.1, "heavy-ball": 0.01, "optax:sgd": 0.01}
# Adadelta's steps already have the units of the weights.
_RATES["optax:adadelta"] = 1.0


def default_rate(name: str) -> float:
    """The learning rate of a named optimizer that is given none: its own default, if it has one."""
    own = next(iter(inspect.signature(_constructor(name)).parameters.values())).default
    return float(own) if isinstance(own, int | float) else _RATES.get(name, 1e-3)


def parse(spec: str) -> tuple[str, dict[str, Any]]:
    """`name(key=value, …)` as its name and hyperparameters."""
    match = re.fullmatch(r"\s*([^()\s]+)\s*(?:\((.*)\))?\s*", spec)
    pairs = [part.partition("=") for part in split_list(match[2] or "")] if match else []
    if not match or not all(value for _, _, value in pairs):
        raise InputError(f"cannot read the optimizer {spec!r}; write it like adam(b1=0.8, lr=1e-3)")
    given = {key.strip(): parse_value(value) for key, _, value in pairs}
    if "learning_rate" in given:
        given["lr"] = given.pop("learning_rate")
    for key in given:
        check_choice(f"hyperparameter of {match[1]}", key, hyperparameter_names(match[1]))
    return match[1], given


def hyperparameter_names(name: str) -> list[str]:
    """Everything that can be set on a named optimizer."""
    return [*list(inspect.signature(_constructor(name)).parameters)[1:], *RATE_OPTIONS]


def defaults(name: str) -> dict[str, Any]:
    """The default of each argument of a named optimizer."""
    return {x.name: x.default for x in inspect.signature(_constructor(name)).parameters.values()}


def named_factory(
    name: str,
    *,
    schedule: str = "constant",
    stages: int | None = None,
    gamma: float | None = None,
    warmup_examples: float = 0,
    **hyperparameters: Any,
) -> Factory:
    """A factory of the named optimizer, with its schedule."""
    check_choice("schedule", schedule, SCHEDULES)
    if schedule != "step-decay" and (stages, gamma) != (None, None):
        raise InputError("stages and gamma belong to the schedule step-decay; choose it as well")
    if stages is not None and not (isinstance(stages, int) and stages >= 1):
        raise InputError(f"stages must be a whole number from 1, not {stages!r}")
    if not (isinstance(warmup_examples, int | float) and 0 <= warmup_examples < float("inf")):
        raise InputError(
            f"{option('warmup_examples')} must be a number ≥ 0, not {warmup_examples!r}"
        )

    def scheduled(rate: Any, batch_size: Any, total_steps: Any) -> Any:
        if schedule == "inverse-sqrt":
            rate = schedules.inverse_sqrt_schedule(rate)
        elif schedule == "cosine":
            rate = schedules.cosine_schedule(rate, total_steps)
        elif schedule == "step-decay":
            rate = schedules.step_decay_schedule(
                rate,
                stage_steps=-(-total_steps // (stages or 4)),
                gamma=0.5 if gamma is None else gamma,
            )
        if warmup_examples:
            rate = rate if callable(rate) else optax.constant_schedule(rate)
            rate = schedules.with_warmup(rate, float(warmup_examples) / batch_size)
        return rate

    def factory(
        learning_rate: Any,
        batch_size: Any,
        total_steps: Any,
        stage: schedules.StagePosition | None = None,
        **changed: Any,
    ) -> Any:
        if stage is None:
            rate = scheduled(learning_rate, batch_size, total_steps)
        else:
            rate = scheduled(learning_rate, stage.first_size, stage.length)
            if callable(rate):
                rate = schedules.by_examples(rate, stage, batch_size)
        return _constructor(name)(rate, **hyperparameters | changed)

    return factory


def _constructor(name: str) -> Factory:
    known = BUILT_IN | _optax_optimizers()
    if name in known:
        return known[name]
    if f"optax:{name}" in known:
        raise InputError(f"unknown optimizer {name!r}; did you mean 'optax:{name}'?")
    choices = list(known) if name.startswith("optax") else [*BUILT_IN, "optax:NAME"]
    raise unknown_name("optimizer", name, choices)


@functools.cache
def _optax_optimizers() -> dict[str, Factory]:
    """optax's optimizers are the functions that take a learning rate first."""
    return {
        f"optax:{name}": function
        for module in (optax.contrib, optax)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if next(iter(inspect.signature(function).parameters), "").endswith("learning_rate")
        and not name.startswith("scale_by")
    }
