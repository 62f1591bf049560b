"""Optimizers by name, such as `adam` or `optax:adamw(schedule=wsd, warmup=0.02, clip=1)`."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import optax

from cbs_jax.core.option_types import parse_value, split_list
from cbs_jax.core.options import DEFAULT_DECAY, SPANNING_SCHEDULES
from cbs_jax.errors import InputError, check_choice, check_number, option, unknown_name
from cbs_jax.optim import rules, schedules

Factory = Callable[..., optax.GradientTransformation]

SCHEDULES = ("constant", "inverse-sqrt", *SPANNING_SCHEDULES)
# Every named optimizer takes these beside its own hyperparameters.
RECIPE = ("lr", "schedule", "stages", "gamma", "decay", "warmup", "warmup_examples", "clip")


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
    return list(dict.fromkeys([*defaults(name), *RECIPE]))[1:]


def defaults(name: str) -> dict[str, Any]:
    """The default of each argument of a named optimizer."""
    return {x.name: x.default for x in inspect.signature(_constructor(name)).parameters.values()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Schedule:
    """A schedule by name. `warmup` and `decay` are shares of the run."""

    schedule: str = "constant"
    stages: int | None = None
    gamma: float | None = None
    decay: float | None = None
    warmup: float = 0
    warmup_examples: float = 0

    def __post_init__(self) -> None:
        check_choice("schedule", self.schedule, SCHEDULES)
        if self.schedule != "step-decay" and (self.stages, self.gamma) != (None, None):
            raise InputError(
                "stages and gamma belong to the schedule step-decay; choose it as well"
            )
        if self.stages is not None and not (isinstance(self.stages, int) and self.stages >= 1):
            raise InputError(f"stages must be a whole number from 1, not {self.stages!r}")
        if self.decay is not None and self.schedule != "wsd":
            raise InputError("decay belongs to the schedule wsd; choose it as well")
        if self.decay is not None and not 0 < check_number("decay", self.decay) <= 1:
            raise InputError(f"decay is a share of the run, such as 0.2, and not {self.decay!r}")
        if not 0 <= check_number("warmup", self.warmup) < 1:
            raise InputError(
                f"warmup is a share of the run, such as 0.02, and not {self.warmup!r}; for a "
                "count, give warmup_examples"
            )
        examples = self.warmup_examples
        if not (isinstance(examples, int | float) and 0 <= examples < float("inf")):
            raise InputError(f"{option('warmup_examples')} must be a number ≥ 0, not {examples!r}")
        if self.warmup and examples:
            raise InputError("give warmup or warmup_examples, and not both")
        if self.schedule == "wsd" and self.warmup + (self.decay or DEFAULT_DECAY) > 1:
            raise InputError("warmup and decay together are longer than the run; shorten one")

    def of(self, rate: Any, batch_size: Any, total_steps: Any) -> Any:
        """The schedule that peaks at `rate`, or that number itself if it is constant."""
        if self.schedule == "inverse-sqrt":
            rate = schedules.inverse_sqrt_schedule(rate)
        elif self.schedule == "cosine":
            rate = schedules.cosine_schedule(rate, total_steps)
        elif self.schedule in ("linear", "wsd"):
            after_warmup = 1 - self.warmup - float(self.warmup_examples) / batch_size / total_steps
            share = self.decay or DEFAULT_DECAY if self.schedule == "wsd" else after_warmup
            rate = schedules.linear_decay_schedule(rate, total_steps, share)
        elif self.schedule == "step-decay":
            rate = schedules.step_decay_schedule(
                rate,
                stage_steps=-(-total_steps // (self.stages or 4)),
                gamma=0.5 if self.gamma is None else self.gamma,
            )
        if not (self.warmup or self.warmup_examples):
            return rate
        rate = rate if callable(rate) else optax.constant_schedule(rate)
        if self.warmup:
            return schedules.with_warmup(rate, self.warmup * total_steps)
        return schedules.with_warmup(rate, float(self.warmup_examples) / batch_size)


def named_factory(name: str, *, clip: float = 0, **settings: Any) -> Factory:
    """A factory of the named optimizer, with its schedule and clipping."""
    own = {key: x for key, x in settings.items() if key in defaults(name)}
    if "decay" in own and settings.get("schedule") == "wsd":
        raise InputError(
            f"{name} has a decay of its own, so that could mean either; drop it, or pass a factory"
        )
    schedule = _Schedule(**{key: x for key, x in settings.items() if key not in own})
    if check_number("clip", clip) < 0:
        raise InputError(f"clip is the largest norm of a gradient, or 0 for none, not {clip!r}")

    def factory(
        learning_rate: Any,
        batch_size: Any,
        total_steps: Any,
        stage: schedules.StagePosition | None = None,
        **changed: Any,
    ) -> Any:
        if stage is None:
            rate = schedule.of(learning_rate, batch_size, total_steps)
        else:
            rate = schedule.of(learning_rate, stage.first_size, stage.length)
            if callable(rate):
                rate = schedules.by_examples(rate, stage, batch_size)
        optimizer = _constructor(name)(rate, **own | changed)
        return optax.chain(optax.clip_by_global_norm(clip), optimizer) if clip else optimizer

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
