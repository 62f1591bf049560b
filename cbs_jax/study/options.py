"""Checks a study's options against each other and against its problem. Nothing here needs JAX."""

import math
from typing import Any

from cbs_jax.core.options import DEFAULT_EPOCHS, DEFAULT_LR_BATCH, MAX_STEPS, OPTIONS, Options
from cbs_jax.core.ramp import Ramp
from cbs_jax.errors import InputError, check_count, option

_CAPS = {"max_epochs", "max_steps", "max_examples"}
# A batch's indices are 32-bit integers.
_LARGEST_BATCH = 2**31 - 1


def make_options(
    n: int | None,
    tokens_per_example: int | None = None,
    has_eval_data: bool = False,
    /,
    **given: Any,
) -> Options:
    """Checked options for a problem of `n` examples, or for a stream. None is the default."""
    values = {
        name: OPTIONS[name].type.check(option(name), value)
        for name, value in given.items()
        if value is not None or name in ("optimizers", "batch_sizes")
    }
    limit = (n, "the number of examples") if n else (_LARGEST_BATCH, "")
    ramps = values["ramps"] = tuple({x: 0 for x in values["batch_sizes"] if isinstance(x, Ramp)})
    constant = [size for size in values["batch_sizes"] if not isinstance(size, Ramp)]
    every = *constant, *(stage.batch_size for ramp in ramps for stage in ramp.stages)
    sizes = sorted({check_count("a batch size", size, *limit) for size in every})
    if ramps and values.get("sampling") == "epochs":
        raise InputError(
            f"short batches would move a ramp's stages; use another {option('sampling')}"
        )
    if not sizes:
        raise InputError("give at least one batch size")
    if "pilot_batch" in values:
        check_count(option("pilot_batch"), values["pilot_batch"], *limit)
    if values.get("max_examples", math.inf) < max(sizes):
        raise InputError(
            f"{option('max_examples')} must cover one step of the largest batch, {max(sizes)}"
        )
    values["batch_sizes"] = tuple(sorted(set(map(int, constant))))
    if len(values.keys() & {"target", "fixed_examples", "fixed_tokens"}) != 1:
        budgets = f"{option('fixed_examples')} and {option('fixed_tokens')}"
        raise InputError(f"give exactly one of a target, {budgets}")
    if n is None:
        _check_for_stream(values)
    if "target" not in values:
        values.setdefault("stopping_rule", "validation" if has_eval_data else "full")
        values["fixed_examples"] = _fixed_budgets(values, sizes, tokens_per_example)
    elif not values.keys() & _CAPS:
        values["max_epochs"] = float(DEFAULT_EPOCHS)
    return Options(**values | _scaling(values))


def _check_for_stream(values: dict[str, Any]) -> None:
    if "target" in values and not values.keys() & {"max_steps", "max_examples"}:
        caps = f"{option('max_steps')} or {option('max_examples')}"
        raise InputError(f"a stream has no epochs; give {caps} as a run's budget")
    if "max_epochs" in values:
        raise InputError(f"a stream has no epochs; drop {option('max_epochs')}")
    if values.get("stopping_rule") in ("epoch-mean", "both"):
        raise InputError("a stream has no epochs; use the stopping rule full or validation")
    if values.get("sampling", "shuffle") != "shuffle":
        raise InputError(
            f"a stream's examples are taken in its own order; drop {option('sampling')}"
        )


def _fixed_budgets(
    values: dict[str, Any], sizes: list[int], tokens_per_example: int | None
) -> tuple[int, ...]:
    """The budgets in examples, if the other options allow them."""
    if caps := values.keys() & _CAPS:
        raise InputError(f"every run trains to the end of a fixed budget; drop {option(min(caps))}")
    if values["stopping_rule"] not in ("full", "validation") or values.get("metric") == "accuracy":
        raise InputError("a fixed budget is judged by its final loss, under full or validation")
    if values.get("sampling") == "epochs":
        raise InputError(
            f"short batches would give the sizes unequal data; use another {option('sampling')}"
        )
    budgets = values.get("fixed_examples")
    if budgets is None:
        if tokens_per_example is None:
            raise InputError(f"{option('fixed_tokens')} needs a problem with tokens_per_example")
        budgets = sorted({tokens // tokens_per_example for tokens in values["fixed_tokens"]})
    if budgets[0] < sizes[-1]:
        raise InputError(
            f"a budget of {budgets[0]:,} examples is less than one batch of {sizes[-1]:,}; "
            "raise it, or give smaller batch sizes"
        )
    check_count(f"the steps of a run at b = {sizes[0]}", budgets[-1] // sizes[0], MAX_STEPS)
    return tuple(budgets)


def _scaling(values: dict[str, Any]) -> dict[str, Any]:
    """The rate's rule and its reference size, as the options imply them."""
    rates, others = values.get("lr_scaling", "none"), values.get("hyper_scaling", "none")
    if others == "sde" and rates == "linear":
        raise InputError(
            f"the rule sde scales the rate by a square root; drop {option('lr_scaling')}"
        )
    if others == "sde" and rates == "none":
        rates = "sqrt"
    if rates in ("linear", "sqrt") or others != "none":
        return {"lr_scaling": rates, "lr_batch": values.get("lr_batch", DEFAULT_LR_BATCH)}
    if "lr_batch" in values:
        raise InputError(
            f"{option('lr_batch')} belongs to the {option('lr_scaling')} linear or sqrt, or to a "
            f"{option('hyper_scaling')}; choose one as well"
        )
    return {}
