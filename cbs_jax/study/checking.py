"""Checks a study's options against its trainer: a `Problem`, a function or a command."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from cbs_jax import hosts, redaction
from cbs_jax.core.option_types import SEEDS, as_list
from cbs_jax.core.options import (
    DEFAULT_EPOCHS,
    DEFAULT_LR_BATCH,
    MAX_STEPS,
    OPTIONS,
    OWN_TRAINER_OPTIONS,
    STUDIES,
    Options,
    Role,
)
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import REPORTED
from cbs_jax.errors import InputError, check_count, check_number, option
from cbs_jax.store.folder import Folder
from cbs_jax.study.kind import Study
from cbs_jax.trainers.external.command import Command, check_jobs
from cbs_jax.trainers.external.function import Function
from cbs_jax.trainers.external.interface import Trial, UserTrainer

if TYPE_CHECKING:
    from cbs_jax.problem.problem import Problem

# Where tuning starts, if no rate is given.
FIRST_RATE = 1e-3
_DEFAULTS = {field.name: field.default for field in msgspec.structs.fields(Options)}
_CAPS = {"max_epochs", "max_steps", "max_examples"}
# A batch's indices are 32-bit integers.
_LARGEST_BATCH = 2**31 - 1


def checked_options(study: type[Study], problem: Any, given: dict[str, Any]) -> Options:
    if unknown := given.keys() - OPTIONS.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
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
        if options.queue:
            raise InputError(f"{option('queue')} prints commands, so it needs {option('command')}")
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
    if options.queue:
        _check_queue(trainer, options)
    if isinstance(trainer, Command):
        check_jobs(trainer.words, trainer.named_paths, options.jobs)
        options = _in_multiples(options, trainer.size_multiple)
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


def _in_multiples(options: Options, multiple: int) -> Options:
    """For a command that divides the batch size, which the size to use must then allow too."""
    if odd := [size for size in options.batch_sizes if size % multiple]:
        raise InputError(
            f"the command divides the batch size by {multiple}, so {odd[0]} cannot be run; give "
            f"{option('batch_sizes')} that are multiples of {multiple}"
        )
    if multiple == 1 or options.multiple_of:
        return options
    return msgspec.structs.replace(options, multiple_of=multiple)


def _check_queue(trainer: UserTrainer, options: Options) -> None:
    queue = option("queue")
    if not isinstance(trainer, Command):
        raise InputError(f"{queue} prints commands, so it needs {option('command')}")
    if options.out is None:
        raise InputError(f"{queue} needs {option('out')}, the folder for its logs")
    if options.jobs != 1 or options.budget:
        name = option("budget" if options.budget else "jobs")
        raise InputError(f"with {queue} your scheduler starts and ends the runs; drop {name}")
    if redaction.secrets_in(trainer.words):
        raise InputError(
            f"{queue} prints and saves each command, and {trainer.identity()['text']} seems to "
            "hold a secret; put that in the environment or in a script"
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
    seeds = SEEDS.check(option("seeds"), given.get("seeds", 1))
    # A study that chooses its runs takes the seeds as the most that it may use.
    if study.kind != "scan" and "seed" not in placeholders:
        given, seeds = given | {"seeds": seeds[:1]}, seeds[:1]
    if "model_size" in placeholders - set(given.get("hyperparameters", ())):
        raise InputError("only a ladder fills in {model_size}; write the size in its place")
    if "lr" in placeholders - set(given.get("hyperparameters", ())):
        raise InputError("the command has {lr}, which nothing fills in; write {learning_rate}")
    has_rate = "learning_rates" in given or given.get("lr_scaling", "none") != "none"
    varies = {"batch_size": True, "learning_rate": has_rate, "seed": len(seeds) > 1}
    varies |= dict.fromkeys(given.get("hyperparameters", ()), True)
    for key in varies:
        if varies[key] and key not in placeholders:
            raise InputError(f"the command has no {{{key}}}; put that where it takes the value")
    if has_rate or "learning_rate" not in placeholders:
        return given
    if "lr_scaling" in given:
        raise InputError("the command has {learning_rate}; give --lr, the rate to hold")
    return given | {"lr_scaling": "tuned"}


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
