"""Makes an optimizer's other settings follow the batch size, by one of three published rules."""

import dataclasses
import numbers
from typing import Any

from cbs_jax.core.options import Options
from cbs_jax.core.scaling import rescaled
from cbs_jax.errors import InputError
from cbs_jax.optim.schedules import StagePosition
from cbs_jax.trainers.compiled.optimizers import OptimizerSpec

_NEEDS = {"half-life": ("b2",), "sde": ("b1", "b2", "eps"), "timescale": ("weight_decay",)}


def following_size(spec: OptimizerSpec, options: Options) -> OptimizerSpec:
    """`spec`, whose given settings are then those at the size `lr_batch`."""
    rule, reference = options.hyper_scaling, options.lr_batch or 1
    given: dict[str, Any] = {name: spec.settings.get(name) for name in _NEEDS[rule]}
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
            "keep to smaller batch sizes, or give settings for a larger lr_batch"
        )
