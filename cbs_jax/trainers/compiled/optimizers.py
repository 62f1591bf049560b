"""From whatever a user gives as optimizers to a list of named factories, each with its rates.

The rates are those named, a ramp's own, or some to tune from. Other settings may follow the batch
size, by one of three published rules.
"""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from cbs_jax.core.option_types import as_list, check_run_count, split_list
from cbs_jax.core.options import SPANNING_SCHEDULES, Options
from cbs_jax.core.run import Run
from cbs_jax.core.scaling import rescaled
from cbs_jax.errors import InputError, blaming, check_number, option, unknown_name
from cbs_jax.optim import catalog
from cbs_jax.optim.eval_params import get_eval_params, has_eval_params
from cbs_jax.optim.inspection import gradients_per_update
from cbs_jax.optim.ramping import in_stage
from cbs_jax.optim.rules import Rule, RuleTransformation, as_transformation
from cbs_jax.optim.schedules import PositiveRate, StagePosition
from cbs_jax.optim.trees import has_schedule
from cbs_jax.problem.model import PyTree
from cbs_jax.stats.view import rule_numbers
from cbs_jax.store.fingerprints import code_digest
from cbs_jax.trainers.runs import OptimizerSettings, hidden_rate

Optimizer: TypeAlias = optax.GradientTransformation | catalog.Factory | str
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
_ARGUMENTS = ("learning_rate", "batch_size", "total_steps")

# The settings that each rule of `hyper_scaling` changes.
_SCALED_SETTINGS = {
    "half-life": ("b2",),
    "sde": ("b1", "b2", "eps"),
    "timescale": ("weight_decay",),
}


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
        """One update from a fresh state, and any weights to evaluate. It is only ever traced."""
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

    def check_can_follow_examples(self, params: PyTree, run: Run) -> None:
        """Raises if a factory uses the length of its run in a way that a ramp cannot move."""
        rate, size, steps = arguments_of(run)
        if self.kind or not self.anneals:
            return
        if has_schedule(jax.eval_shape(self.build(rate, size, steps).init, params)):
            return

        def digest(length: int) -> str:
            return code_digest(lambda params: self.first_step(params, rate, size, length), params)

        if digest(steps) != digest(2 * steps):
            raise InputError(
                f"{self.name!r} hides its schedule, which could then not follow a ramp's examples; "
                "chain optax.scale_by_schedule to it instead, or name it"
            )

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


def specs_for(options: Options, params: PyTree, n: int | None) -> list[OptimizerSpec]:
    """The optimizers of a study on `n` examples. `params` may be shapes alone."""
    specs = _specs(options)
    if options.lr_scaling == "tuned":
        specs = _with_holds(specs, options, params, n)
        if all(spec.holds_rate for spec in specs):
            raise _cannot_tune(specs[0], is_alone=len(specs) == 1)
    else:
        for spec in specs:
            _check_ramp_rates(spec, options)
    if options.hyper_scaling != "none":
        specs = [_following_size(spec, options) for spec in specs]
    return specs


def can_tune(options: Options, params: PyTree, n: int | None) -> bool:
    """Whether a study could set the rate of any of these optimizers."""
    return not all(spec.holds_rate for spec in _with_holds(_specs(options), options, params, n))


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
            f"a finished transformation hides its rate; to use {option('learning_rates')}, pass a "
            "factory such as {'adamw': optax.adamw}"
        )
    for label, optimizer in labelled:
        accepted = _accepted(optimizer, grid)
        known.update(accepted)
        keys = [key for key in grid if key in accepted]
        check_run_count(math.prod(len(grid[key]) for key in keys), at_least=True)
        takes_schedule = isinstance(optimizer, str) and "schedule_free" not in optimizer
        default = {"schedule": "cosine"} if anneal and takes_schedule else {}
        for values in itertools.product(*(grid[key] for key in keys)):
            chosen = default | dict(zip(keys, values, strict=True))
            specs.append(spec := _spec(label, optimizer, rates, chosen, usual_rate))
            if spec.kind and spec.settings.get("warmup") and not (anneal or spec.anneals):
                raise InputError(
                    "warmup is a share of the run, whose length to a target is not known; give "
                    "warmup_examples, or a fixed budget"
                )
    for key in grid.keys() - known:
        if not known:
            raise InputError(
                f"no optimizer takes the hyperparameter {key!r}; give a factory that does"
            )
        fault = unknown_name("hyperparameter", key, sorted(known))
        raise InputError(f"in {option('hyperparameters')}: {fault}")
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


def _accepted(optimizer: Optimizer, grid: Mapping[str, list[Any]]) -> list[str]:
    if isinstance(optimizer, str):
        name, given = catalog.parse(optimizer)
        schedules = [given["schedule"]] if "schedule" in given else grid.get("schedule", [])
        # Some optimizers have a decay of their own, which is not meant for the others' schedules.
        has_decay = "wsd" in schedules or "decay" in catalog.defaults(name)
        left_out = {*given} if has_decay else {*given, "decay"}
        return [key for key in catalog.hyperparameter_names(name) if key not in left_out]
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
        factory = catalog.named_factory(name, **chosen)
        settings = catalog.defaults(name) | chosen
        return OptimizerSpec(label or name, chosen, rates, factory, name, anneals, settings)
    if isinstance(optimizer, optax.GradientTransformation):
        return _finished(label, optimizer)
    if isinstance(optimizer, Rule):
        label = label or optimizer.name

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
    if rates and "learning_rate" not in names:
        raise InputError(
            f"the factory {label!r} takes no learning_rate; add it, or drop "
            f"{option('learning_rates')}"
        )
    if not rates and "learning_rate" in names:
        raise InputError(
            f"the factory {label!r} takes a learning rate, so give {option('learning_rates')}"
        )

    def build(*values: Any, stage: Any = None, **changed: Any) -> optax.GradientTransformation:
        if stage is not None and "total_steps" in names:
            return in_stage(build(*values, **changed), stage, batch_size=values[1])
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
    usual = Rule("adam")
    changed = {
        name: float(getattr(rule, name))
        for name in ("b1", "b2", "eps")
        if getattr(rule, name) != getattr(usual, name)
    }
    if callable(rate):
        return OptimizerSpec(label or rule.name, changed, (None,), build)
    if rule.preconditioner:
        return _spec(label, rule, (float(rate),), {})
    return _spec(label, rule.name, (float(rate),), changed)


def _constant(
    optimizer: optax.GradientTransformation, *_: Any, **__: Any
) -> optax.GradientTransformation:
    return optimizer


def _specs(options: Options) -> list[OptimizerSpec]:
    return make_specs(
        options.optimizers,
        options.learning_rates,
        options.hyperparameters,
        anneal=options.target is None,
        usual_rate=next((x.learning_rate for x in options.ramps if x.learning_rate), None),
    )


def _with_holds(
    specs: list[OptimizerSpec], options: Options, params: PyTree, n: int | None
) -> list[OptimizerSpec]:
    """Marks those whose rates a study that tunes has to leave as they are."""
    size = options.all_sizes[0]
    budgets = options.fixed_examples
    steps = budgets[0] // size if budgets else options.step_budget(size, n)
    names = [(spec.name, spec.hyperparameters) for spec in specs]

    def holds_rate(spec: OptimizerSpec) -> bool:
        # To name one optimizer twice, with two rates, is to ask about those rates.
        if None in spec.rates or names.count((spec.name, spec.hyperparameters)) > 1:
            return True
        # Tuning chooses rates as it goes, so the compiled program has to take any.
        return not spec.traceable(params, (spec.rates[0], size, steps))

    return [dataclasses.replace(spec, holds_rate=holds_rate(spec)) for spec in specs]


def _cannot_tune(spec: OptimizerSpec, is_alone: bool) -> InputError:
    if None in spec.rates:
        return hidden_rate(spec)
    if not is_alone:
        return InputError("no rate here can be tuned; name each optimizer once, with one lr")
    return InputError(
        f"{spec.name!r} fails on a traced learning_rate, so its rate cannot be tuned; "
        "use the rate as a JAX number, as in optax.chain(..., optax.scale(learning_rate))"
    )


def _check_ramp_rates(spec: OptimizerSpec, options: Options) -> None:
    """A ramp's factors were found with one rate, and mean nothing at another."""
    for rate in (ramp.learning_rate for ramp in options.ramps if ramp.learning_rate):
        if options.lr_scaling != "none":
            raise InputError(
                f"the ramp's factors already scale its rate; drop {option('lr_scaling')}"
            )
        if not any(own is None or math.isclose(own, rate) for own in spec.rates):
            raise InputError(
                f"the ramp goes with the learning rate {rate:g}, but {spec.name!r} has "
                f"{spec.rates[0]:g}; drop that rate, or give {option('learning_rates')} {rate:g}"
            )


def _following_size(spec: OptimizerSpec, options: Options) -> OptimizerSpec:
    """`spec`, whose given settings are then those at the size `lr_batch`."""
    rule = options.hyper_scaling
    reference = options.lr_batch or 1
    given: dict[str, Any] = {name: spec.settings.get(name) for name in _SCALED_SETTINGS[rule]}
    for name, value in given.items():
        if not isinstance(value, numbers.Real) or (name == "weight_decay" and not value):
            raise InputError(
                f"the rule {rule} scales {name}, which {spec.name!r} lacks, hides or has at 0; "
                "give a named optimizer or a factory that takes it"
            )
    if rule == "sde":
        _check_sde(given, options.all_sizes[-1], reference)

    def scale(rate: Any, batch_size: Any, total_steps: Any) -> dict[str, Any]:
        ratio = batch_size / reference
        # Under timescale, b / (α λ D) keeps its value at the first rate and the smallest budget.
        if rule == "timescale" and options.fixed_examples:
            ratio = options.fixed_examples[0] / reference / total_steps
        slower = spec.rates[0] / rate if rule == "timescale" and spec.rates[0] else 1
        return rescaled(rule, given, ratio, slower)

    def build(rate: Any, size: Any, total_steps: Any, stage: StagePosition | None = None) -> Any:
        # A stage has the settings of a run that keeps its size for the whole budget.
        steps = total_steps if stage is None else stage.length * (stage.first_size / size)
        return spec.build(rate, size, total_steps, stage=stage, **scale(rate, size, steps))

    return dataclasses.replace(spec, build=build, scale=scale)


def _check_sde(given: dict[str, Any], largest: int, reference: int) -> None:
    name = min("b1", "b2", key=given.__getitem__)
    if largest / reference * (1 - given[name]) >= 1 - 1e-9:
        raise InputError(
            f"under the rule sde, {name} falls to 0 at b = {reference / (1 - given[name]):.0f}; "
            f"keep to smaller batch sizes, or give settings for a larger {option('lr_batch')}"
        )
