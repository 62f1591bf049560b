"""Checks the options of a study whose trainer is a user's own. Nothing here needs JAX."""

from collections.abc import Mapping
from typing import Any

import msgspec

from cbs_jax import redaction
from cbs_jax.core.option_types import SEEDS, as_list
from cbs_jax.core.options import MAX_STEPS, OWN_TRAINER_OPTIONS, REPORTED, Options
from cbs_jax.errors import InputError, check_number
from cbs_jax.study.options import make_options
from cbs_jax.study.rate_rules import rule_of_folder, with_rate_rule
from cbs_jax.trainers.external.command import Command, check_jobs
from cbs_jax.trainers.external.function import Function
from cbs_jax.trainers.external.interface import Trial, UserTrainer

# Where tuning starts, if no rate is given.
FIRST_RATE = 1e-3
_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Options)}


def is_external(problem: Any, command: Any) -> bool:
    """Whether a study is of a function or a command, and not of a `Problem`."""
    return command is not None or callable(problem)


def trainer_of(train: Any, command: Any) -> UserTrainer:
    if train is not None and command is not None:
        raise InputError("give a problem, a function or a command, and only one of them")
    return Function(train) if command is None else Command(command)


def checked_options(name: str, train: Any, given: dict[str, Any]) -> Options:
    """The options of the call `name`, for the function `train` or for their own command."""
    if name == "estimate":
        raise InputError("estimate needs the gradients of a Problem; for your own trainer, search")
    if given.get("optimizers") is not None:
        raise InputError(
            "your own trainer has its own optimizer, and takes settings as hyperparameters; to "
            "train a model with ours, wrap it in a cbs_jax.Problem"
        )
    if given.get("fixed_tokens") is not None:
        raise InputError(
            "the length of your trainer's sequences is unknown; in place of fixed_tokens give "
            "fixed_examples, the tokens divided by that length"
        )
    for key, value in given.items():
        is_default = isinstance(value, str | int | float) and value == _DEFAULTS[key]
        if not (key in OWN_TRAINER_OPTIONS or value is None or is_default):
            raise InputError(f"{key} is for a Problem, and not for your own trainer; drop it")
    trainer = trainer_of(train, given.get("command"))
    given = {key: value for key, value in given.items() if value is not None}
    grid = given.get("hyperparameters", {})
    if not isinstance(grid, Mapping) or not all(
        x not in Trial._fields and as_list(grid[x]) for x in grid
    ):
        raise InputError(
            f"hyperparameters must map names, other than {', '.join(Trial._fields)}, to values"
        )
    for key, values in grid.items():
        if redaction.credentials_in([f"{key}={value}" for value in as_list(values)]):
            raise InputError(
                f"the hyperparameter {key!r} looks like a secret, and would be written into the "
                "results; put it in the command or the environment"
            )
    # A function that is given no rate has one of its own.
    has_placeholder = isinstance(trainer, Command) and "learning_rate" in trainer.placeholders
    can_set_rate = has_placeholder or "learning_rates" in given
    given = with_rate_rule(name, given, rule_of_folder(given.get("out")), lambda: can_set_rate)
    given = {key: value for key, value in given.items() if value is not None}
    if isinstance(trainer, Command):
        given = _for_command(name, trainer.placeholders, given)
    if "target" in given and not given.keys() & {"max_steps", "max_examples", "fixed_examples"}:
        if trainer.knows_budget:
            raise InputError("give max_steps or max_examples, the most that a run may take")
        given["max_steps"] = MAX_STEPS
    options = make_options(None, **given | {"optimizers": None, "statistics": False})
    if options.ramps:
        raise InputError("your own trainer is given one batch size a run; drop the ramp")
    if isinstance(trainer, Command):
        check_jobs(trainer.words, trainer.named_paths, options.jobs)
    rates = [FIRST_RATE] if options.lr_scaling == "tuned" else []
    if "learning_rates" in given:
        rates = [
            check_number("a rate", x, above=0) for x in as_list(given["learning_rates"]) or [[]]
        ]
    if options.lr_scaling != "none" and not rates:
        raise InputError(f"the lr_scaling {options.lr_scaling} needs a learning rate to scale")
    checked = tuple(dict.fromkeys(rates)) or (None,)
    return msgspec.structs.replace(options, learning_rates=checked, stopping_rule=REPORTED)


def _for_command(name: str, placeholders: set[str], given: dict[str, Any]) -> dict[str, Any]:
    """Whatever varies between runs has to reach the command, or they would be one run."""
    seeds = SEEDS.check("seeds", given.get("seeds", 1))
    if name == "search" and "seed" not in placeholders:
        given, seeds = given | {"seeds": seeds[:1]}, seeds[:1]
    if "lr" in placeholders - set(given.get("hyperparameters", ())):
        raise InputError("the command has {lr}, which nothing fills in; write {learning_rate}")
    has_rate = "learning_rates" in given or given.get("lr_scaling", "none") != "none"
    needed = ["batch_size", *["learning_rate"] * has_rate, *["seed"] * (len(seeds) > 1)]
    for key in (*needed, *given.get("hyperparameters", ())):
        if key not in placeholders:
            raise InputError(f"the command has no {{{key}}}; put that where it takes the value")
    if has_rate or "learning_rate" not in placeholders:
        return given
    if "lr_scaling" in given:
        raise InputError("the command has {learning_rate}; give --lr, the rate to hold")
    return given | {"lr_scaling": "tuned"}
