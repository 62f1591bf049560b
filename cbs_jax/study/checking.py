"""Checks a study's options against its trainer: a `Problem`, a function or a command."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from cbs_jax import hosts, redaction
from cbs_jax.core.option_types import SEEDS, as_list
from cbs_jax.core.options import MAX_STEPS, OPTIONS, OWN_TRAINER_OPTIONS, STUDIES, Options, Role
from cbs_jax.core.run import REPORTED
from cbs_jax.errors import InputError, check_number, option
from cbs_jax.store.folder import Folder
from cbs_jax.study.kind import Study
from cbs_jax.study.options import make_options
from cbs_jax.trainers.external.command import Command, check_jobs
from cbs_jax.trainers.external.function import Function
from cbs_jax.trainers.external.interface import Trial, UserTrainer

if TYPE_CHECKING:
    from cbs_jax.problem.problem import Problem

# Where tuning starts, if no rate is given.
FIRST_RATE = 1e-3
_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Options)}


def checked_options(study: type[Study], problem: Any, given: dict[str, Any]) -> Options:
    if is_external(problem, given.get("command")):
        return _of_a_user_trainer(study, problem, given)
    if given.get("optimizers") is None:
        raise InputError("give a problem and optimizers, or your own function or command")
    return _of_a_problem(study, problem, given)


def is_external(problem: Any, command: Any) -> bool:
    """Whether a study is of a function or a command, and not of a `Problem`."""
    return command is not None or callable(problem)


def user_trainer(train: Any, command: Any) -> UserTrainer:
    if train is not None and command is not None:
        raise InputError("give a problem, a function or a command, and only one of them")
    return Function(train) if command is None else Command(command)


def rule_of_folder(out: Any) -> dict[str, Any]:
    """The options that say which rule a folder began with; none if it has measured nothing."""
    if out is None:
        return {}
    folder = Folder(out)
    settings = folder.read_settings()
    if settings is None or folder.has_only_failures(settings):
        return {}
    options = settings["options"]
    return {"lr_scaling": options["lr_scaling"], "lr_batch": options["lr_batch"]}


def _with_rate_rule(
    study: type[Study], given: dict[str, Any], kept: dict[str, Any], can_tune: Callable[[], bool]
) -> dict[str, Any]:
    """The options, with the rule for the rate that their folder has `kept`, or else the usual."""
    if given.get("lr_scaling") is not None:
        return given
    if kept:
        return given | {name: value for name, value in kept.items() if given.get(name) is None}
    return given | {"lr_scaling": "tuned"} if study.tunes_rate and can_tune() else given


def _of_a_problem(study: type[Study], problem: "Problem", given: dict[str, Any]) -> Options:
    """Every process must have been given them alike."""
    from cbs_jax.engine.task import parameter_shapes
    from cbs_jax.problem.meshes import on_mesh, within_mesh
    from cbs_jax.problem.problem import model_of
    from cbs_jax.trainers.compiled.optimizers import can_tune

    def checked(values: dict[str, Any]) -> Options:
        has_eval_data = problem.eval_data is not None
        return make_options(
            problem.num_examples, problem.tokens_per_example, has_eval_data, **values
        )

    def is_tunable() -> bool:
        tuned = checked(given | {"lr_scaling": "tuned"})
        placed = on_mesh(problem, tuned.mesh, tuned.all_sizes[-1])
        with within_mesh(placed):
            return can_tune(tuned, parameter_shapes(placed)[0], problem.num_examples)

    kept = hosts.decide(lambda: rule_of_folder(given.get("out")))
    with hosts.failing_together():
        model_of(problem)
        options = checked(_with_rate_rule(study, given, kept, is_tunable))
        if options.jobs != 1:
            raise InputError(
                f"{option('jobs')} is for your own trainer; a Problem's runs share the machine"
            )
    # The store compares the rest, which may hold functions and arrays, by their digests.
    shared = {
        key: getattr(options, key)
        for key, declared in OPTIONS.items()
        if declared.role is not Role.LOCAL and declared.type.is_checked
    }
    hosts.check_same(shared | {"command": study.kind, "use of out": options.out is not None})
    return options


def _of_a_user_trainer(study: type[Study], train: Any, given: dict[str, Any]) -> Options:
    """The options for the function `train`, or for their own command."""
    if "command" in STUDIES[study.kind].lacks:
        raise InputError(f"{study.kind} needs a Problem; for your own trainer, use search")
    _refuse_what_needs_a_problem(given)
    trainer = user_trainer(train, given.get("command"))
    given = {key: value for key, value in given.items() if value is not None}
    _check_hyperparameters(given.get("hyperparameters", {}))
    # A function that is given no rate has one of its own.
    has_placeholder = isinstance(trainer, Command) and "learning_rate" in trainer.placeholders
    can_set_rate = has_placeholder or "learning_rates" in given
    given = _with_rate_rule(study, given, rule_of_folder(given.get("out")), lambda: can_set_rate)
    given = {key: value for key, value in given.items() if value is not None}
    if isinstance(trainer, Command):
        given = _for_command(study, trainer.placeholders, given)
    if "target" in given and not given.keys() & {"max_steps", "max_examples", "fixed_examples"}:
        if trainer.knows_budget:
            caps = f"{option('max_steps')} or {option('max_examples')}"
            raise InputError(f"give {caps}, the most that a run may take")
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
        raise InputError(
            f"the {option('lr_scaling')} {options.lr_scaling} needs a learning rate to scale"
        )
    checked = tuple(dict.fromkeys(rates)) or (None,)
    return msgspec.structs.replace(options, learning_rates=checked, stopping_rule=REPORTED)


def _refuse_what_needs_a_problem(given: dict[str, Any]) -> None:
    if given.get("optimizers") is not None:
        raise InputError(
            "your own trainer has its own optimizer, and takes settings as hyperparameters; to "
            "train a model with ours, wrap it in a cbs_jax.Problem"
        )
    if given.get("fixed_tokens") is not None:
        raise InputError(
            f"the length of your trainer's sequences is unknown; in place of "
            f"{option('fixed_tokens')} give {option('fixed_examples')}, the tokens divided by that "
            "length"
        )
    for key, value in given.items():
        is_default = isinstance(value, str | int | float) and value == _DEFAULTS[key]
        if not (key in OWN_TRAINER_OPTIONS or value is None or is_default):
            raise InputError(
                f"{option(key)} is for a Problem, and not for your own trainer; drop it"
            )


def _check_hyperparameters(grid: Any) -> None:
    if not isinstance(grid, Mapping) or not all(
        x not in Trial._fields and as_list(grid[x]) for x in grid
    ):
        raise InputError(
            f"{option('hyperparameters')} must map names, other than "
            f"{', '.join(Trial._fields)}, to values"
        )
    for key, values in grid.items():
        if redaction.credentials_in([f"{key}={value}" for value in as_list(values)]):
            raise InputError(
                f"the hyperparameter {key!r} looks like a secret, and would be written into the "
                "results; put it in the command or the environment"
            )


def _for_command(
    study: type[Study], placeholders: set[str], given: dict[str, Any]
) -> dict[str, Any]:
    """Whatever varies between runs has to reach the command, or they would be one run."""
    seeds = SEEDS.check("seeds", given.get("seeds", 1))
    # A study that chooses its runs takes the seeds as the most that it may use.
    if study.kind != "scan" and "seed" not in placeholders:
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
