"""A set-up as the settings of each trainer, in its own names and units.

Those of Megatron-LM, Levanter, MaxText and OLMo-core follow the sources of megatron-core 0.21,
marin-levanter 0.2, maxtext 0.2.7 and ai2-olmo-core 3.0.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cbs_jax.core.hardware import Setup
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError, check_choice, option
from cbs_jax.text import counted, printable

_ADAM = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
# The optimizers of ours that every trainer has, with their defaults. A trainer's own differ.
_LIKE_ADAMW = {"adam": _ADAM, "optax:adam": _ADAM, "optax:adamw": _ADAM | {"weight_decay": 1e-4}}
_PLAIN = {"schedule": "constant", "warmup_examples": 0, "clip": 0.0}
_SCHEDULES = "constant", "cosine"
_ALIASES = {"beta1": "b1", "beta2": "b2", "epsilon": "eps", "wd": "weight_decay"}
_OF_OURS = "sgd", "momentum", "adam", "amsgrad"
_IN_CONTRIB = re.compile(
    r"muon|sophia|prodigy|madgrad|galore|acprop|adopt|cocob|dow?g|dpsgd"
    r"|\w*ademamix|(momo|schedule_free|dadapt)\w*"
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A set-up with all that is known of its optimizer.

    Attributes:
        settings: By our names: all that the runs had, or of a user's own trainer, those given.
        length: The tokens in an example.
    """

    setup: Setup
    settings: dict[str, Any]
    optimizer: str | None
    length: int | None

    @property
    def warmup_steps(self) -> int | None:
        examples = self.settings.get("warmup_examples")
        return None if examples is None else math.ceil(examples / self.setup.batch_size)

    @property
    def schedule(self) -> str | None:
        """Its name, if every trainer has it."""
        name = self.settings.get("schedule")
        return name if name in _SCHEDULES else None

    @property
    def sgd(self) -> str | None:
        """The name of plain SGD in the trainers that have it, if that is its optimizer."""
        return "sgd" if self.optimizer == "sgd" else None

    def is_known_to(self, trainer: str) -> bool:
        has_sgd = trainer in ("transformers", "megatron", "maxtext")
        return self.optimizer in _LIKE_ADAMW or bool(self.sgd and has_sgd)

    def renamed(self, **names: str) -> dict[str, Any]:
        """The known numbers among its settings, by a trainer's name for each."""
        values = {theirs: self.settings.get(ours) for theirs, ours in names.items()}
        return {name: value for name, value in values.items() if _is_number(value)}


def export(trainer: str, setup: Setup, sweep: Sweep, *, fits: bool = True) -> str:
    """The text to paste into `trainer`. `fits` says that its micro-batch is known to fit."""
    check_choice("trainer", trainer, TRAINERS)
    name, given = sweep.named_optimizer, setup.hyperparameters
    settings = {_usual_name(key): value for key, value in given.items()}
    if name:
        usual = {"weight_decay": 0.0} if name == "sgd" else _LIKE_ADAMW.get(name, {})
        settings = _PLAIN | usual | settings
    recipe = Recipe(setup, settings, name, sweep.tokens_per_example)
    doubt = [] if fits else ["# That micro-batch may not fit; give --microbatch-size."]
    return "\n".join([*_comments(trainer, recipe), *doubt, *TRAINERS[trainer](recipe)])


def _usual_name(name: str) -> str:
    plain = name.lower().replace("-", "_").removeprefix("adam_")
    return _ALIASES.get(plain, plain if plain in _ADAM else name)


def _comments(trainer: str, recipe: Recipe) -> Iterator[str]:
    setup = recipe.setup
    devices = counted(setup.devices, "data-parallel device")
    factors = f"{setup.devices} x {setup.microbatch_size} x {setup.accumulation}"
    yield f"# {printable(setup.label)}: {devices}, and a batch of {factors} = {setup.batch_size}."
    if trainer == "optax" and _constructor(recipe):
        return
    written = {"warmup_examples", *_ADAM, "clip"} if trainer not in ("optax", "lightning") else ()
    left = {
        name: value
        for name, value in recipe.settings.items()
        if not (name in written and _is_number(value)) and (name, value) not in _PLAIN.items()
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
    yield "from transformers import TrainingArguments\n"
    yield _call("args = TrainingArguments", values)


def _lightning(recipe: Recipe) -> Iterator[str]:
    setup = recipe.setup
    if setup.devices > 1:
        yield "# Lightning's devices are those of one node. With num_nodes, divide them by that."
    trainer = {"devices": setup.devices, "accumulate_grad_batches": setup.accumulation}
    yield _call("trainer_settings = dict", trainer | {"max_steps": setup.steps})
    yield _call("loader_settings = dict", {"batch_size": setup.microbatch_size, "drop_last": True})
    if setup.learning_rate:
        yield f"learning_rate = {setup.learning_rate!r}"
    yield "# Trainer(**trainer_settings).fit(module, DataLoader(data, **loader_settings))"


def _megatron(recipe: Recipe) -> Iterator[str]:
    setup = recipe.setup
    flags = {
        "micro-batch-size": setup.microbatch_size,
        "global-batch-size": setup.batch_size,
        "seq-length": recipe.length,
        "train-iters": setup.steps,
        "optimizer": recipe.sgd,
        "sgd-momentum": 0.0 if recipe.sgd else None,
        "lr": setup.learning_rate,
        "lr-decay-style": recipe.schedule,
        "lr-warmup-iters": recipe.warmup_steps,
        **recipe.renamed(adam_beta1="b1", adam_beta2="b2", adam_eps="eps"),
        **recipe.renamed(weight_decay="weight_decay", clip_grad="clip"),
    }
    words = (f"--{name.replace('_', '-')} {value}" for name, value in _known(flags).items())
    yield " \\\n".join(words)


def _levanter(recipe: Recipe) -> Iterator[str]:
    setup, warmup = recipe.setup, recipe.warmup_steps
    trainer = {
        "train_batch_size": setup.batch_size,
        "per_device_parallelism": setup.microbatch_size,
        "num_train_steps": setup.steps,
    }
    optimizer = {
        "learning_rate": setup.learning_rate,
        "lr_schedule": recipe.schedule,
        "min_lr_ratio": 0.0 if recipe.schedule == "cosine" else None,
        "warmup": 2 if warmup == 1 else warmup,  # It takes 1 for a share: the whole run.
        **recipe.renamed(beta1="b1", beta2="b2", epsilon="eps"),
        **recipe.renamed(weight_decay="weight_decay", max_grad_norm="clip"),
    }
    return _yaml({"train_seq_len": recipe.length, "trainer": trainer, "optimizer": optimizer})


def _maxtext(recipe: Recipe) -> Iterator[str]:
    setup, warmup = recipe.setup, recipe.warmup_steps
    has_warmup = warmup is not None and setup.steps
    values = {
        "per_device_batch_size": setup.microbatch_size,
        "gradient_accumulation_steps": setup.accumulation,
        "max_target_length": recipe.length,
        "steps": setup.steps,
        "opt_type": recipe.sgd,
        "learning_rate": setup.learning_rate,
        # A cosine that ends where it begins is its constant schedule.
        "lr_schedule_type": recipe.schedule and "cosine",
        "learning_rate_final_fraction": {"cosine": 0.0, "constant": 1.0}.get(recipe.schedule or ""),
        "warmup_steps_fraction": _share(warmup, setup.steps) if has_warmup else None,
        **recipe.renamed(adam_b1="b1", adam_b2="b2", adam_eps="eps"),
        **recipe.renamed(adam_weight_decay="weight_decay", gradient_clipping_threshold="clip"),
    }
    return _yaml(values)


def _share(steps: Any, total: Any) -> float:
    """The share of `total` that gives so many `steps` when it is rounded down."""
    return float(f"{min((steps + 0.5) / total, 1):.9f}") if steps else 0.0


def _olmo_core(recipe: Recipe) -> Iterator[str]:
    setup, length, settings = recipe.setup, recipe.length, recipe.settings
    if not length:
        raise InputError(f"OLMo-core counts a batch in tokens; give {option('tokens_per_example')}")
    yield "# Its batch sizes count tokens."
    yield "from olmo_core import optim\nfrom olmo_core.train import Duration\n"
    yield _call("data_loader_settings = dict", {"global_batch_size": setup.batch_size * length})
    betas = recipe.renamed(b1="b1", b2="b2")
    optimizer = {
        "lr": setup.learning_rate,
        "betas": (betas.get("b1", 0.9), betas.get("b2", 0.999)) if betas else None,
        **recipe.renamed(eps="eps", weight_decay="weight_decay"),
    }
    schedules = {
        "cosine": _Code(f"optim.CosWithWarmup(warmup={recipe.warmup_steps or 0}, alpha_f=0.0)"),
        "constant": _Code(f"optim.ConstantWithWarmup(warmup={recipe.warmup_steps or 0})"),
    }
    module = {
        "rank_microbatch_size": setup.microbatch_size * length,
        "max_sequence_length": length,
        "scheduler": schedules.get(recipe.schedule or ""),
        "max_grad_norm": settings.get("clip") or None,  # At 0 it would zero the gradients.
    }
    yield _call("train_module_settings = dict", module)
    yield _call("optim_settings = dict", optimizer)
    if setup.steps:
        yield f"trainer_settings = dict(max_duration=Duration.steps({setup.steps}))"


def _optax(recipe: Recipe) -> Iterator[str]:
    setup, constructor = recipe.setup, _constructor(recipe)
    yield "import optax\n"
    if constructor and constructor.startswith("cbs_jax"):
        yield "import cbs_jax\n"
    values = {
        "batch_size": setup.batch_size,
        "microbatch_size": setup.microbatch_size,
        "total_steps": setup.steps,
        "learning_rate": setup.learning_rate,
    }
    yield from (f"{name} = {value!r}" for name, value in _known(values).items())
    yield (
        f"\n\ndef accumulating(optimizer):\n"
        f'    """Each call of its update takes the mean gradient of '
        f'{setup.devices * setup.microbatch_size} examples."""\n'
        f"    return optax.MultiSteps(optimizer, every_k_schedule={setup.accumulation})"
    )
    if not constructor:
        return
    rate = "learning_rate"
    if recipe.schedule == "cosine":
        rate = "optax.cosine_decay_schedule(learning_rate, total_steps)(step)"
    examples = recipe.settings["warmup_examples"]
    if examples:
        rate += f" * optax.linear_schedule(0.0, 1.0, {examples} / batch_size)(step + 1)"
    yield f"\n\ndef schedule(step):\n    return {rate}\n\n"
    own = {name: x for name, x in setup.hyperparameters.items() if name not in _PLAIN}
    arguments = "".join(f", {name}={value!r}" for name, value in own.items())
    yield f"optimizer = accumulating({constructor}(schedule{arguments}))"


def _constructor(recipe: Recipe) -> str | None:
    """The function that makes its optimizer, if the whole of that can be written out."""
    name, setup = recipe.optimizer or "", recipe.setup
    is_plain = all(
        key.isidentifier() and (_is_number(value) or isinstance(value, bool | str | None))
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


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _call(function: str, arguments: Mapping[str, Any]) -> str:
    lines = (f"    {name}={value!r},\n" for name, value in _known(arguments).items())
    return f"{function}(\n{''.join(lines)})"


def _yaml(values: Mapping[str, Any]) -> Iterator[str]:
    import yaml  # Only these two trainers need it.

    nested = {name: _known(x) or None if isinstance(x, dict) else x for name, x in values.items()}
    yield yaml.safe_dump(_known(nested), sort_keys=False).rstrip()
