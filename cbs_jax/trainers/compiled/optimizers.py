"""From whatever a user gives as optimizers to a list of named factories."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from cbs_jax.core.option_types import as_list, check_run_count, split_list
from cbs_jax.core.options import SPANNING_SCHEDULES
from cbs_jax.core.run import Run
from cbs_jax.errors import InputError, blaming, check_number, unknown_name
from cbs_jax.optim import catalog
from cbs_jax.optim.accumulation import gradients_per_update
from cbs_jax.optim.alias import RuleTransformation, as_transformation
from cbs_jax.optim.eval_params import get_eval_params, has_eval_params
from cbs_jax.optim.positive_rate import PositiveRate
from cbs_jax.problem.model import PyTree
from cbs_jax.stats.view import rule_numbers
from cbs_jax.trainers.runs import OptimizerSettings

Optimizer: TypeAlias = optax.GradientTransformation | catalog.Factory | str
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
_ARGUMENTS = ("learning_rate", "batch_size", "total_steps")


@dataclasses.dataclass(frozen=True, eq=False)
class OptimizerSpec(OptimizerSettings):
    """An optimizer's settings, with the function that builds it for a run."""

    # (learning_rate, batch_size, total_steps, stage=None, **changed settings) -> transformation
    build: catalog.Factory
    kind: str | None = None  # Its name in the catalogue, if it came from there.
    # Whether it is told the length of its run, as a rate that anneals must be.
    anneals: bool = False
    # Each hyperparameter that `build` can change, with its value.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # (learning_rate, batch_size, total_steps) -> the hyperparameters that follow the batch size
    scale: Callable[..., dict[str, Any]] | None = None

    def scaled(self, rate: float | None, batch_size: int, steps: int) -> dict[str, float] | None:
        return self.scale(rate, batch_size, steps) if self.scale else None

    def first_step(self, params: PyTree, *arguments: Any, with_eval_params: bool = True) -> Any:
        """One update from a fresh state, and any weights to check. It is only ever traced."""
        optimizer = self.build(*arguments)
        if not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(f"the factory {self.name!r} must return an optax transformation")
        update = optax.with_extra_args_support(optimizer).update
        try:
            updates, state = update(params, optimizer.init(params), params, value=jnp.zeros(()))
        except TypeError as error:
            if "value_fn" not in str(error):
                raise
            raise InputError(
                f"{self.name!r} needs a line search, which a scan cannot give it; choose another"
            ) from error
        is_wanted = with_eval_params and has_eval_params(state)
        return updates, state, get_eval_params(state, params) if is_wanted else None

    def accumulation(self, params: PyTree, run: Run) -> int | None:
        """How many gradients this gathers for an update of that run, if several."""
        if self.kind:  # No optimizer of the catalogue does.
            return None
        with blaming(f"the optimizer {self.name!r}"):
            gradients = gradients_per_update(self.build(*arguments_of(run)), params, run.max_steps)
        return gradients if gradients > 1 else None

    def rule(self, run: tuple[float | None, int, int]) -> list[Any]:
        """Which of the paper's rules this is in `run`, as `rule_numbers` gives it."""
        return rule_numbers(self.build(*run))

    def traceable(self, params: PyTree, run: tuple[float | None, int, int]) -> int:
        """How many of the factory's arguments may be tracers: all three, the rate, or none."""
        with blaming(f"the optimizer {self.name!r}"):
            jax.eval_shape(lambda params: self.first_step(params, *run), params)
        for count in 3, 1:
            with contextlib.suppress(TypeError, ValueError, AssertionError):
                jax.eval_shape(
                    lambda *traced, rest=run[count:]: self.first_step(*traced, *rest),
                    params,
                    *(0.0, *run[1:count]),
                )
                return count
        return 0


def arguments_of(run: Run) -> tuple[float | None, int, int]:
    """What an optimizer's factory gets for that run."""
    return run.learning_rate, run.batch_size, run.max_steps


def make_specs(
    optimizers: Optimizers,
    learning_rates: float | Iterable[float] | None,
    hyperparameters: Mapping[str, Any] | None,
    *,
    anneal: bool = False,
    usual_rate: float | None = None,
) -> list[OptimizerSpec]:
    """Each optimizer, at each combination of those of `hyperparameters` that it takes.

    With `anneal`, a named one that has a use for a schedule and is given none gets a cosine.
    One that takes a rate and is given none gets `usual_rate`, or else its own default.
    """
    rates = None if learning_rates is None else _rates(learning_rates)
    grid = {key: as_list(values) for key, values in (hyperparameters or {}).items()}
    if empty := [key for key, values in grid.items() if not values]:
        raise InputError(f"the hyperparameter {empty[0]!r} has no values")
    if grid.keys() & {"lr", *_ARGUMENTS}:
        raise InputError("rates, batch sizes and budgets have options of their own")
    specs: list[OptimizerSpec] = []
    known: set[str] = set()
    labelled = _labelled(optimizers)
    if rates and all(isinstance(x, optax.GradientTransformation) for _, x in labelled):
        raise InputError(
            "a finished transformation hides its rate; to use learning_rates=, pass a factory "
            "such as {'adamw': optax.adamw}"
        )
    for label, optimizer in labelled:
        accepted = _accepted(optimizer)
        known.update(accepted)
        keys = [key for key in grid if key in accepted]
        check_run_count(math.prod(len(grid[key]) for key in keys), at_least=True)
        takes_schedule = isinstance(optimizer, str) and "schedule_free" not in optimizer
        default = {"schedule": "cosine"} if anneal and takes_schedule else {}
        for values in itertools.product(*(grid[key] for key in keys)):
            chosen = default | dict(zip(keys, values, strict=True))
            specs.append(_spec(label, optimizer, rates, chosen, usual_rate))
    for key in grid.keys() - known:
        if not known:
            raise InputError(
                f"no optimizer takes the hyperparameter {key!r}; give a factory that does"
            )
        raise InputError(f"in hyper: {unknown_name('hyperparameter', key, sorted(known))}")
    return specs


def _rates(values: Any) -> tuple[float, ...]:
    rates = (check_number("a learning rate", rate, above=0) for rate in as_list(values) or [[]])
    return tuple(dict.fromkeys(rates))


def _labelled(optimizers: Optimizers) -> list[tuple[str | None, Optimizer]]:
    labelled: list[tuple[str | None, Optimizer]]
    if isinstance(optimizers, str):
        labelled = [(None, spec) for spec in split_list(optimizers)]
    elif isinstance(optimizers, Mapping):
        labelled = [(str(name), optimizer) for name, optimizer in optimizers.items()]
    elif isinstance(optimizers, optax.GradientTransformation) or not isinstance(
        optimizers, Sequence
    ):
        labelled = [(None, optimizers)]
    else:
        labelled = [(None, optimizer) for optimizer in optimizers]
    if not labelled:
        raise InputError("give at least one optimizer")
    labelled = [(label, as_transformation(optimizer)) for label, optimizer in labelled]
    for _, optimizer in labelled:
        if not (isinstance(optimizer, str | optax.GradientTransformation) or callable(optimizer)):
            raise InputError(
                f"an optimizer is a name, an optax transformation or a factory, not {optimizer!r}"
            )
    return labelled


def _accepted(optimizer: Optimizer) -> list[str]:
    if isinstance(optimizer, str):
        name, given = catalog.parse(optimizer)
        return [key for key in catalog.hyperparameter_names(name) if key not in given]
    if isinstance(optimizer, optax.GradientTransformation):
        return []
    return list(inspect.signature(optimizer).parameters)


def _spec(
    label: str | None,
    optimizer: Optimizer,
    rates: tuple[float, ...] | None,
    chosen: dict[str, Any],
    usual_rate: float | None = None,
) -> OptimizerSpec:
    if isinstance(optimizer, str):
        name, given = catalog.parse(optimizer)
        rates = _rates(given.pop("lr")) if "lr" in given else rates
        rates = rates or (usual_rate or catalog.default_rate(name),)
        chosen |= given
        anneals = chosen.get("schedule") in SPANNING_SCHEDULES
        factory, settings = catalog.named_factory(name, **chosen), catalog.defaults(name) | chosen
        return OptimizerSpec(label or name, chosen, rates, factory, name, anneals, settings)
    if isinstance(optimizer, optax.GradientTransformation):
        return _finished(label, optimizer)

    label = label or getattr(getattr(optimizer, "func", optimizer), "__name__", "optimizer")
    parameters = inspect.signature(optimizer).parameters.values()
    names = {parameter.name: parameter.name for parameter in parameters}
    first = next(iter(parameters), None)
    if first and first.kind is first.VAR_KEYWORD:
        names = {name: name for name in _ARGUMENTS}
    elif first and "learning_rate" not in names and first.name not in (*_ARGUMENTS, *chosen):
        names["learning_rate"] = first.name
    if "learning_rate" in names and usual_rate:
        rates = rates or (usual_rate,)
    if ("learning_rate" in names) != (rates is not None):
        raise InputError(
            f"the factory {label!r} takes no learning_rate; add it, or drop learning_rates="
            if rates
            else f"the factory {label!r} takes a learning rate, so give learning_rates="
        )

    def build(*values: Any, stage: Any = None, **changed: Any) -> optax.GradientTransformation:
        given = {names[key]: v for key, v in zip(_ARGUMENTS, values, strict=True) if key in names}
        try:
            return as_transformation(optimizer(**given, **chosen | changed))
        except jax.errors.TracerBoolConversionError:
            if "learning_rate" not in names:
                raise
        given[names["learning_rate"]] = PositiveRate(values[0])
        return as_transformation(optimizer(**given, **chosen | changed))

    return OptimizerSpec(
        str(label).replace("<lambda>", "optimizer"),
        chosen,
        rates or (None,),
        build,
        anneals="total_steps" in names,
        settings={x.name: x.default for x in parameters} | chosen,
    )


def _finished(label: str | None, optimizer: optax.GradientTransformation) -> OptimizerSpec:
    build = functools.partial(_constant, optimizer)
    if not isinstance(optimizer, RuleTransformation):
        return OptimizerSpec(label or "optimizer", {}, (None,), build)
    rule, rate = optimizer.rule, optimizer.learning_rate
    changed = {
        field.name: float(getattr(rule, field.name))
        for field in dataclasses.fields(rule)[1:]
        if getattr(rule, field.name) != field.default
    }
    if callable(rate):
        return OptimizerSpec(label or rule.name, changed, (None,), build)
    return _spec(label, rule.name, (float(rate),), changed)


def _constant(
    optimizer: optax.GradientTransformation, *_: Any, **__: Any
) -> optax.GradientTransformation:
    return optimizer
