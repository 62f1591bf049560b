"""Gives each optimizer of a study its rates: those named, a ramp's own, or some to tune from."""

import dataclasses
import math

from cbs_jax.core.options import Options
from cbs_jax.errors import InputError
from cbs_jax.problem.model import PyTree
from cbs_jax.trainers.compiled.hyper_scaling import following_size
from cbs_jax.trainers.compiled.optimizers import OptimizerSpec, make_specs
from cbs_jax.trainers.runs import hidden_rate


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
        specs = [following_size(spec, options) for spec in specs]
    return specs


def can_tune(options: Options, params: PyTree, n: int | None) -> bool:
    """Whether a study could set the rate of any of these optimizers."""
    return not all(spec.holds_rate for spec in _with_holds(_specs(options), options, params, n))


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
    size, budgets = options.all_sizes[0], options.fixed_examples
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
            raise InputError("the ramp's factors already scale its rate; drop lr_scaling")
        if not any(own is None or math.isclose(own, rate) for own in spec.rates):
            raise InputError(
                f"the ramp goes with the learning rate {rate:g}, but {spec.name!r} has "
                f"{spec.rates[0]:g}; drop that rate, or give --lr {rate:g}"
            )
