"""A set-up as the settings of each trainer, in its own names and units.

Those of Megatron-LM, Levanter, MaxText and OLMo-core follow the sources of megatron-core 0.21,
marin-levanter 0.2, maxtext 0.2.7 and ai2-olmo-core 3.0.
"""

import re
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

from cbs_jax.core.hardware import Setup
from cbs_jax.core.ramp import Ramp, as_text
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError, check_choice, option
from cbs_jax.planning import trainer_ramps
from cbs_jax.planning.ramps import PlannedRamp
from cbs_jax.planning.recipe import ADAM, ASSUMED_WARMUP, PLAIN, Recipe, is_number, recipe_of
from cbs_jax.text import counted, printable

_OF_OURS = "sgd", "momentum", "adam", "amsgrad"
_IN_CONTRIB = re.compile(
    r"muon|sophia|prodigy|madgrad|galore|acprop|adopt|cocob|dow?g|dpsgd"
    r"|\w*ademamix|(momo|schedule_free|dadapt)\w*"
)


def export(
    trainer: str, setup: Setup, sweep: Sweep, *, fits: bool = True, ramp: PlannedRamp | None = None
) -> str:
    """The text to paste into `trainer`. `fits` says that its micro-batch is known to fit."""
    check_choice("trainer", trainer, TRAINERS)
    recipe = recipe_of(setup, sweep, ramp or PlannedRamp())
    doubt = [] if fits else ["# That micro-batch may not fit; give --microbatch-size."]
    return "\n".join([*_comments(trainer, recipe), *doubt, *TRAINERS[trainer](recipe)])


def _comments(trainer: str, recipe: Recipe) -> Iterator[str]:
    setup = recipe.setup
    devices = counted(setup.devices, "data-parallel device")
    batch = f"{setup.devices} x {setup.microbatch_size} x {setup.accumulation} = {setup.batch_size}"
    batch = "that grows" if recipe.ramp else f"of {batch}"
    yield f"# {printable(setup.label)}: {devices}, and a batch {batch}."
    if recipe.planned.is_quicker is False:
        yield "# By the timings, the constant set-up is as quick as this ramp, or quicker."
    if recipe.ramp and not recipe.schedule and trainer not in ("levanter", "maxtext"):
        yield "# Add your schedule. The ramp needs a warm-up, and a decay to the end of its data."
    if trainer == "optax" and _constructor(recipe):
        return
    written = {"warmup_examples", *ADAM, "clip"} if trainer not in ("optax", "lightning") else set()
    if written and recipe.schedule:
        written |= {"warmup", "decay"} if recipe.optimizer and recipe.examples else set()
    left = {
        name: value
        for name, value in recipe.settings.items()
        if not (name in written and is_number(value)) and (name, value) not in PLAIN.items()
    }
    if written and recipe.schedule:
        left.pop("schedule", None)
    if left:
        listed = ", ".join(f"{name}={value}" for name, value in left.items())
        yield f"# Set these yourself: {printable(listed)}."
    if written and recipe.optimizer and not recipe.is_known_to(trainer):
        yield f"# The rate is for {printable(recipe.optimizer)}. Set that; the default is AdamW."
    elif not (written and recipe.optimizer):
        yield "# Use the optimizer and the schedule that this plan rests on."


def _transformers(recipe: Recipe) -> Iterator[str]:
    setup = recipe.setup
    values = {
        "per_device_train_batch_size": setup.microbatch_size,
        "gradient_accumulation_steps": setup.accumulation,
        "dataloader_drop_last": True,
        "max_steps": setup.steps,
        "optim": recipe.sgd,
        "learning_rate": setup.learning_rate,
        "lr_scheduler_type": recipe.schedule,
        "warmup_steps": recipe.warmup_steps,
        **recipe.renamed(adam_beta1="b1", adam_beta2="b2", adam_epsilon="eps"),
        **recipe.renamed(weight_decay="weight_decay", max_grad_norm="clip"),
    }
    if recipe.schedule == "constant" and recipe.warmup_steps:
        values["lr_scheduler_type"] = "constant_with_warmup"
    if recipe.decay_steps:
        values["lr_scheduler_type"] = "warmup_stable_decay"
        decay = {"num_decay_steps": recipe.decay_steps, "decay_type": "linear"}
        values["lr_scheduler_kwargs"] = decay
    yield "from transformers import TrainingArguments\n"
    yield from _callback("transformers", recipe)
    yield _call("args = TrainingArguments", values)


def _lightning(recipe: Recipe) -> Iterator[str]:
    setup = recipe.setup
    if setup.devices > 1:
        yield "# Lightning's devices are those of one node. With num_nodes, divide them by that."
    yield from _callback("lightning", recipe)
    trainer = {
        "devices": setup.devices,
        "accumulate_grad_batches": setup.accumulation,
        "max_steps": setup.steps,
        "callbacks": _Code("callbacks") if recipe.ramp else None,
    }
    yield _call("trainer_settings = dict", trainer)
    yield _call("loader_settings = dict", {"batch_size": setup.microbatch_size, "drop_last": True})
    if setup.learning_rate:
        yield f"learning_rate = {setup.learning_rate!r}"
    yield "# Trainer(**trainer_settings).fit(module, DataLoader(data, **loader_settings))"


def _callback(framework: str, recipe: Recipe) -> Iterator[str]:
    if recipe.ramp:
        yield f"from cbs_jax.integrations.{framework} import BatchSizeCallback\n"
        yield "# Give these to Trainer. The steps below, and your schedule's, count micro-batches."
        yield f"callbacks = [BatchSizeCallback(ramp={as_text(recipe.ramp)!r})]"


def _megatron(recipe: Recipe) -> Iterator[str]:
    setup, ramp = recipe.setup, recipe.ramp
    batch: dict[str, Any] = {
        "global-batch-size": setup.batch_size,
        "train-iters": setup.steps,
        "lr-warmup-iters": recipe.warmup_steps,
        "lr-wsd-decay-iters": recipe.decay_steps,
    }
    if ramp:
        length, stages = _length(recipe, "Megatron-LM counts a ramp"), ramp.by_step.values()
        sizes = " ".join(f"{x.examples * length}:{x.batch_size}" for x in stages)
        factors = ",".join(f"{x.examples}:{x.rate_factor:g}" for x in stages)
        batch = {
            "step-batch-size-schedule": f'"{sizes}"',
            "step-lr-rescale-schedule": factors,
            "train-samples": recipe.examples,
            "lr-warmup-samples": recipe.warmup_examples,
            "lr-wsd-decay-samples": recipe.decay and round(recipe.decay * recipe.examples),
        }
        yield "# Give no --global-batch-size, and count any schedule of your own in samples."
        yield "# With --save, Megatron-LM saves and exits where the size changes. Start it again."
    flags = {
        "micro-batch-size": setup.microbatch_size,
        "seq-length": recipe.length,
        **batch,
        "optimizer": recipe.sgd,
        "sgd-momentum": 0.0 if recipe.sgd else None,
        "lr": setup.learning_rate,
        "lr-decay-style": "WSD" if recipe.decay else recipe.schedule,
        "lr-wsd-decay-style": recipe.decay and "linear",
        **recipe.renamed(adam_beta1="b1", adam_beta2="b2", adam_eps="eps"),
        **recipe.renamed(weight_decay="weight_decay", clip_grad="clip"),
    }
    words = (f"--{name.replace('_', '-')} {value}" for name, value in _known(flags).items())
    yield " \\\n".join(words)


def _levanter(recipe: Recipe) -> Iterator[str]:
    setup, ramp = recipe.setup, recipe.ramp
    trainer: dict[str, Any] = {
        "train_batch_size": setup.batch_size,
        "per_device_parallelism": setup.microbatch_size,
        "num_train_steps": setup.steps,
    }
    rate, warmup, decay = setup.learning_rate, recipe.warmup_steps, recipe.decay_steps
    style = "linear" if decay else recipe.schedule
    if ramp:
        stages = [{"start": step, "value": x.batch_size} for step, x in ramp.by_step.items()]
        trainer |= {"train_batch_size": stages, "num_train_steps": recipe.planned.steps}
        peak, warmup, decay, style = trainer_ramps.by_steps(ramp, recipe.examples, recipe.rate_at)
        rate = yield from _scaled_rate(recipe, peak)
        yield from _about_step_schedules(recipe)
    optimizer = {
        "learning_rate": rate,
        "lr_schedule": style,
        "min_lr_ratio": 0.0 if style in ("cosine", "linear") else None,
        # It takes 1 for a share: the whole run.
        "warmup": 2 if warmup == 1 else warmup,
        "decay": 2 if decay == 1 else decay,
        **recipe.renamed(beta1="b1", beta2="b2", epsilon="eps"),
        **recipe.renamed(weight_decay="weight_decay", max_grad_norm="clip"),
    }
    yield _yaml({"train_seq_len": recipe.length, "trainer": trainer, "optimizer": optimizer})


def _maxtext(recipe: Recipe) -> Iterator[str]:
    setup = recipe.setup
    batch: dict[str, Any] = {
        "per_device_batch_size": setup.microbatch_size,
        "gradient_accumulation_steps": setup.accumulation,
    }
    steps, rate, warmup = setup.steps, setup.learning_rate, recipe.warmup_steps
    decay, style = recipe.decay_steps, "linear"
    if recipe.schedule == "linear" and steps:
        decay = steps - (warmup or 0) - 1
    if recipe.ramp:
        ramp = _linear_ramp(recipe)
        first, *_, last = (stage.batch_size // setup.devices for stage in ramp.stages)
        count, steps = len(ramp.stages), ramp.steps_within(recipe.examples)
        batch |= {
            "per_device_batch_size": last,
            "enable_rampup_batch_size": True,
            "per_device_batch_size_start": first,
            "per_device_batch_size_increment": first,
            "global_rampup_samples": recipe.examples // count * (count - 1),
        }
        peak, warmup, decay, style = trainer_ramps.by_steps(ramp, recipe.examples, recipe.rate_at)
        rate = yield from _scaled_rate(recipe, peak)
        yield "# MaxText's ramp can only be linear, so its stages are not those of the plan."
        yield from _about_step_schedules(recipe)
    # A cosine that ends where it begins is its constant schedule.
    final = 0.0 if decay else {"cosine": 0.0, "constant": 1.0}.get(recipe.schedule or "")
    values = {
        **batch,
        "max_target_length": recipe.length,
        "steps": steps,
        "opt_type": recipe.sgd,
        "learning_rate": rate,
        "lr_schedule_type": None if final is None else "wsd" if decay else "cosine",
        "learning_rate_final_fraction": final,
        "warmup_steps_fraction": _share(warmup, steps),
        "wsd_decay_steps_fraction": _share(decay, steps),
        "wsd_decay_style": decay and style,
        **recipe.renamed(adam_b1="b1", adam_b2="b2", adam_eps="eps"),
        **recipe.renamed(adam_weight_decay="weight_decay", gradient_clipping_threshold="clip"),
    }
    yield _yaml(values)


def _linear_ramp(recipe: Recipe) -> Ramp:
    planned, devices = recipe.planned, recipe.setup.devices
    assert planned.limit
    largest = devices * (planned.memory or recipe.examples)
    if ramp := trainer_ramps.linear(planned.limit, recipe.examples, devices, largest):
        return ramp
    unbounded = trainer_ramps.linear(planned.limit, recipe.examples, devices, recipe.examples)
    if unbounded is None:
        raise InputError(
            f"MaxText's ramp grows in equal steps, and none that divides over {devices} devices "
            "is near the plan's; use fewer devices, or a constant size"
        )
    raise InputError(
        f"MaxText cannot accumulate along a ramp, whose last stage has "
        f"{unbounded.stages[-1].batch_size // devices} examples on each device; if they fit, give "
        f"that {option('microbatch_size')}, or else use more devices or a constant size"
    )


def _scaled_rate(recipe: Recipe, factor: float) -> Generator[str, None, float | None]:
    """Returns that multiple of the rate, or if the rate is unknown, yields a comment on it."""
    if rate := recipe.setup.learning_rate:
        return float(f"{factor * rate:.4g}")
    yield f"# Set the rate to {factor:.3g} times that for a batch of {recipe.planned.limit:.0f}."
    return None


def _about_step_schedules(recipe: Recipe) -> Iterator[str]:
    yield "# It has no factors, and counts steps. This is its schedule that is nearest the ramp's."
    if not recipe.schedule:
        yield f"# That assumes a cosine, after a warm-up of {ASSUMED_WARMUP:.0%} of the data."


def _share(steps: int | None, total: int | None) -> float | None:
    """The share of `total` that gives so many `steps` when it is rounded down."""
    if steps is None or not total:
        return None
    return float(f"{min((steps + 0.25) / total, 1):.12g}") if steps else 0.0


def _length(recipe: Recipe, who_counts: str) -> int:
    if not recipe.length:
        raise InputError(f"{who_counts} in tokens; give {option('tokens_per_example')}")
    return recipe.length


def _olmo_core(recipe: Recipe) -> Iterator[str]:
    setup, length = recipe.setup, _length(recipe, "OLMo-core counts a batch")
    size, rate = setup.batch_size, setup.learning_rate
    trainer: dict[str, Any] = {
        "max_duration": setup.steps and _Code(f"Duration.steps({setup.steps})")
    }
    warmup = f"warmup={recipe.warmup_steps or 0}"
    yield "# Its batch sizes count tokens."
    yield "from olmo_core import optim\nfrom olmo_core.train import Duration, callbacks\n"
    if recipe.ramp:
        if not re.fullmatch(r"(optax:)?adam_?w?", recipe.any_optimizer or "adam", re.IGNORECASE):
            raise InputError(
                "OLMo-core follows a ramp only with Adam or AdamW; use a constant size"
            )
        stages = trainer_ramps.with_root_rule(recipe.ramp, recipe.examples).stages
        size = stages[0].batch_size
        rate = yield from _scaled_rate(recipe, stages[0].rate_factor)
        starts = ", ".join(f"Duration.tokens({x.examples * length})" for x in stages)
        sizes = [stage.batch_size * length for stage in stages]
        yield "# It raises the rate by the root of each ratio. Any scheduler must count tokens."
        yield _call(
            "ramp = callbacks.BatchSizeSchedulerCallback",
            {"batch_sizes": sizes, "schedule": _Code(f"[{starts}]")},
        )
        trainer = {
            "max_duration": _Code(f"Duration.tokens({recipe.examples * length})"),
            "callbacks": {"ramp": _Code("ramp")},
        }
        warmup = f"warmup={(recipe.warmup_examples or 0) * length}"
        warmup += ", units=optim.SchedulerUnits.tokens"
    yield _call("data_loader_settings = dict", {"global_batch_size": size * length})
    betas = recipe.renamed(b1="b1", b2="b2")
    optimizer = {
        "lr": rate,
        "betas": (betas.get("b1", 0.9), betas.get("b2", 0.999)) if betas else None,
        **recipe.renamed(eps="eps", weight_decay="weight_decay"),
    }
    schedules = {
        "constant": f"optim.ConstantWithWarmup({warmup})",
        "cosine": f"optim.CosWithWarmup({warmup}, alpha_f=0.0)",
        "linear": f"optim.LinearWithWarmup({warmup}, alpha_f=0.0)",
        "wsd": f"optim.WSD({warmup}, decay_fraction={recipe.decay})",
    }
    module = {
        "rank_microbatch_size": setup.microbatch_size * length,
        "max_sequence_length": length,
        "scheduler": recipe.schedule and _Code(schedules[recipe.schedule]),
        "max_grad_norm": recipe.settings.get("clip") or None,  # At 0 it would zero the gradients.
    }
    yield _call("train_module_settings = dict", module)
    yield _call("optim_settings = dict", optimizer)
    if setup.steps:
        yield _call("trainer_settings = dict", trainer)


def _optax(recipe: Recipe) -> Iterator[str]:
    setup, ramp, constructor = recipe.setup, recipe.ramp, _constructor(recipe)
    has_schedule = constructor and (recipe.schedule != "constant" or recipe.warmup_examples)
    yield "import jax.numpy as jnp\nimport optax\n" if has_schedule else "import optax\n"
    if ramp or (constructor and constructor.startswith("cbs_jax")):
        yield "import cbs_jax\n"
    values = {
        "ramp": _Code(f"cbs_jax.{ramp!r}") if ramp else None,
        "batch_size": None if ramp else setup.batch_size,
        "microbatch_size": setup.microbatch_size,
        "total_steps": recipe.planned.steps or setup.steps,
        "calls_of_update": setup.steps and setup.steps * setup.accumulation,
        "total_examples": setup.examples,
        "learning_rate": setup.learning_rate,
    }
    yield from (f"{name} = {value!r}" for name, value in _known(values).items())
    each = setup.devices * setup.microbatch_size
    wrapped = f"optax.MultiSteps(optimizer, every_k_schedule={setup.accumulation})"
    if ramp:
        wrapped = f"cbs_jax.follow_ramp(optimizer, ramp, microbatch_size={each})"
    if ramp and not constructor:
        yield "# Give your schedule ramp.examples_at(step), so that it follows the examples."
    yield (
        f"\n\ndef accumulating(optimizer):\n"
        f'    """Each call of its update takes the mean gradient of {each} examples."""\n'
        f"    return {wrapped}"
    )
    if not constructor:
        return
    yield from _optax_schedule(recipe) if has_schedule else ["\n"]
    of_the_recipe = {*PLAIN, "warmup"} | ({"decay"} if recipe.decay else set())
    own = {name: x for name, x in setup.hyperparameters.items() if name not in of_the_recipe}
    arguments = "".join(f", {name}={value!r}" for name, value in own.items())
    made = f"{constructor}({'schedule' if has_schedule else 'learning_rate'}{arguments})"
    if clip := recipe.settings["clip"]:
        made = f"optax.chain(optax.clip_by_global_norm({clip}), {made})"
    yield f"optimizer = accumulating({made})"


def _optax_schedule(recipe: Recipe) -> Iterator[str]:
    seen = "ramp.examples_at(step)" if recipe.ramp else "float(batch_size) * step"
    decays = {
        "constant": "",
        "cosine": " * jnp.cos(jnp.pi / 2 * share) ** 2",
    } | dict.fromkeys(("linear", "wsd"), f" * jnp.clip((1 - share) / {recipe.falling:.6g}, 0, 1)")
    yield f"\n\ndef schedule(step):\n    seen = {seen}"
    if recipe.schedule != "constant":
        yield "    share = seen / float(total_examples)"
    yield f"    rate = learning_rate{decays[recipe.schedule or '']}"
    if warmup := recipe.warmup_examples:
        first = recipe.ramp.stages[0].batch_size if recipe.ramp else "batch_size"
        yield f"    rate *= jnp.minimum((seen + {first}) / {float(warmup)}, 1)"
    yield "    return rate\n\n"


def _constructor(recipe: Recipe) -> str | None:
    """The function that makes its optimizer, if the whole of that can be written out."""
    name, setup = recipe.optimizer or "", recipe.setup
    is_plain = all(
        key.isidentifier() and (is_number(value) or isinstance(value, bool | str | None))
        for key, value in setup.hyperparameters.items()
    )
    if not (is_plain and recipe.schedule and setup.steps and setup.learning_rate):
        return None
    if name in _OF_OURS:
        is_usual = name == "adam" and "monotone" not in setup.hyperparameters
        return "optax.adam" if is_usual else f"cbs_jax.{name}"
    function = re.fullmatch(r"optax:(\w+)", name)
    if function is None:
        return None
    module = "optax.contrib" if _IN_CONTRIB.fullmatch(function[1]) else "optax"
    return f"{module}.{function[1]}"


TRAINERS: dict[str, Callable[[Recipe], Iterator[str]]] = {
    "transformers": _transformers,
    "lightning": _lightning,
    "megatron": _megatron,
    "levanter": _levanter,
    "maxtext": _maxtext,
    "olmo-core": _olmo_core,
    "optax": _optax,
}


class _Code(str):
    """Text that is written as it stands."""

    def __repr__(self) -> str:
        return str(self)


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _call(function: str, arguments: Mapping[str, Any]) -> str:
    lines = (f"    {name}={value!r},\n" for name, value in _known(arguments).items())
    return f"{function}(\n{''.join(lines)})"


def _yaml(values: Mapping[str, Any]) -> str:
    import yaml  # Only these two trainers need it.

    nested = {name: _known(x) or None if isinstance(x, dict) else x for name, x in values.items()}
    return str(yaml.safe_dump(_known(nested), sort_keys=False)).rstrip()
