"""The flags of the commands that train: a study's options, and the command's own."""

import inspect
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from cbs_jax.cli.output import MAIN
from cbs_jax.cli.study_file import read_study_file
from cbs_jax.core import option_types as types
from cbs_jax.core.options import OPTIONS, STUDIES, Option, Options, Role, declared
from cbs_jax.errors import InputError


class ProblemFlags(msgspec.Struct):
    """What to train, which a Python call gets as a `Problem`."""

    data: Annotated[
        str,
        Option(
            types.text("NAME|PATH"),
            "mnist5k, mnist, fashion_mnist, cifar10 or tfds:NAME; for a transformer, a file of "
            "text or token IDs.",
        ),
    ] = "mnist5k"
    cache_dir: Annotated[str | None, Option(types.text("DIR"), "Where downloads are kept.")] = None
    train_examples: Annotated[
        int | None, Option(types.count(), "Train on a fixed random subset.")
    ] = None
    model: Annotated[
        str,
        Option(
            types.text("NAME"),
            "mlp, cnn, resnet20 (any 6n+2), resnet20-paper, resnet18 or transformer.",
        ),
    ] = "mlp"
    hidden: Annotated[
        list[int] | None, Option(types.WIDTHS, "The dense widths of mlp and cnn; 64 by default.")
    ] = None
    norm: Annotated[
        str | None, Option(types.text("batch|ghost|group"), "A ResNet's norm; batch by default.")
    ] = None
    ghost_size: Annotated[
        int | None, Option(types.count(), "The examples in a ghost batch; 32 by default.")
    ] = None
    width: Annotated[int | None, Option(types.count(), "A transformer's; 64 by default.")] = None
    depth: Annotated[int | None, Option(types.count(), "Its blocks; 2 by default.")] = None
    context: Annotated[
        int | None, Option(types.count(), "The tokens in one of its examples; 64 by default.")
    ] = None
    token_dtype: Annotated[
        str | None,
        Option(types.text("TYPE"), "The type of the IDs in a flat file, such as uint16."),
    ] = None
    running_averages: Annotated[
        bool, Option(types.SWITCH, "Evaluate with BatchNorm's running averages.")
    ] = False
    problem: Annotated[
        str | None, Option(types.text("FILE.py:FUNCTION"), "Your own cbs_jax.Problem.")
    ] = None


class HyperparameterFlags(msgspec.Struct):
    """Short forms of `--hyper NAME=VALUE`."""

    schedule: Annotated[
        str | None,
        Option(
            types.text("NAME"),
            "constant, inverse-sqrt, step-decay, cosine, linear or wsd. By default constant, or "
            "under a fixed budget cosine.",
        ),
    ] = None
    warmup_examples: Annotated[
        int | None, Option(types.count(), "Raise the rate linearly over so many examples.")
    ] = None


class HostFlags(msgspec.Struct):
    """How to join the other processes of a scan."""

    distributed: Annotated[
        bool, Option(types.SWITCH, "Join the hosts that JAX detects.", Role.LOCAL)
    ] = False
    coordinator: Annotated[
        str | None,
        Option(types.text("HOST:PORT"), "Join hosts at process 0's address.", Role.LOCAL),
    ] = None
    processes: Annotated[
        int | None, Option(types.count(), "With --coordinator: how many there are.", Role.LOCAL)
    ] = None
    process_id: Annotated[
        int | None, Option(types.count(), "With --coordinator: this one, from 0.", Role.LOCAL)
    ] = None
    join_seconds: Annotated[
        float, Option(types.POSITIVE, "How long to wait for the other processes.", Role.LOCAL)
    ] = 300.0


def _of_a_ladder(kind: types.Type, help: str, role: Role = Role.OPERATIONAL) -> Option:
    return Option(kind, help, role)


class LadderFlags(msgspec.Struct):
    """The models of a ladder, and the run to predict for."""

    model_sizes: Annotated[
        list[int] | None,
        _of_a_ladder(
            types.WIDTHS,
            "The transformer's widths, the arguments for the function in --problem, or the values "
            "of {model_size} in --command.",
            Role.FREE,
        ),
    ] = None
    spend: Annotated[
        float | None,
        _of_a_ladder(
            types.POSITIVE,
            "The most that it may cost, as a share of the larger run; 0.05 without budgets.",
            Role.FREE,
        ),
    ] = None
    paired: Annotated[
        bool,
        _of_a_ladder(
            types.SWITCH, "Give each model one budget, in order of size, and not all.", Role.FREE
        ),
    ] = False
    parameters: Annotated[
        float | None, _of_a_ladder(types.POSITIVE, "The parameters of the run to predict for.")
    ] = None
    tokens: Annotated[
        float | None, _of_a_ladder(types.POSITIVE, "The tokens that it will train on.")
    ] = None
    examples: Annotated[
        float | None, _of_a_ladder(types.POSITIVE, "Its examples, in place of tokens.")
    ] = None


_GROUPS = LadderFlags, ProblemFlags, Options, HyperparameterFlags, HostFlags
FLAGS = {x.flag or name: x for group in _GROUPS for name, x in declared(group).items()}
# By flag, the keyword of the Python call.
KEYWORDS = {option.flag or name: name for name, option in OPTIONS.items()}
# The command's defaults for what Python requires.
DEFAULTS: dict[str, Any] = {
    "optimizer": "sgd,momentum,adam",
    "batch_sizes": "8..1024",
    "target": 0.1,
}


# By keyword, the flags of another name.
SPELLINGS = {name: f"--{x.flag.replace('_', '-')}" for name, x in OPTIONS.items() if x.flag}
SPELLINGS |= {"dtype": "--token-dtype"}
# The help lists the flags in this order. Any others come last, as those of the machine.
SECTIONS = {
    MAIN: [
        *("model_sizes", "parameters", "tokens", "command", "problem", "model", "data"),
        *("optimizer", "lr", "batch_sizes", "target", "fixed_examples", "fixed_tokens", "out"),
    ],
    "The answer": ["examples", "overhead", "multiple_of"],
    "Which runs": [
        *("spend", "paired", "seeds", "pilot_batch", "budget"),
        *("max_epochs", "max_steps", "max_examples"),
    ],
    "The optimizer's settings": [
        *("lr_scaling", "lr_batch", "hyper", "hyper_scaling", *declared(HyperparameterFlags)),
    ],
    "Built-in models and data": list(declared(ProblemFlags)),
    "Your own trainer": ["queue", "jobs", "silence_limit"],
    "How runs are measured": [
        *("stopping_rule", "metric", "eval_examples", "eval_chunk", "sampling", "timing"),
        *("statistics", "reference"),
    ],
    "Stopping and resuming": ["time_limit", "checkpoint_seconds", "assume_unchanged", "dry_run"],
    "Several hosts": list(declared(HostFlags)),
    "Memory and speed": list(FLAGS),
}


def parameters(command: str) -> list[inspect.Parameter]:
    """The command's flags as Typer reads them. Each is None unless given, and is parsed later."""
    defaults = {x.name: x.default for group in _GROUPS for x in msgspec.structs.fields(group)}
    defaults |= DEFAULTS | ({"batch_sizes": None} if command == "ladder" else {})
    del defaults["lr_scaling"]  # Its help says what each command does.
    lacks = STUDIES[command].lacks | set(() if command == "ladder" else declared(LadderFlags))
    found: dict[str, inspect.Parameter] = {}
    for section, names in SECTIONS.items():
        for name in names:
            if FLAGS[name].is_flag and name not in lacks and name not in found:
                found[name] = _parameter(name, defaults.get(name), section)
    return list(found.values())


def _parameter(name: str, default: Any, section: str) -> inspect.Parameter:
    option = FLAGS[name]
    text = option.help
    if default is True or type(default) in (str, float):
        text += f" Default: {'on' if default is True else default}."
    flag = typer.Option(
        metavar=option.type.metavar, help=text, show_default=False, rich_help_panel=section
    )
    kind = {types.SWITCH: bool, types.GRID: list[str]}.get(option.type, str)
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def resolve(study: Path | None, flags: dict[str, Any]) -> dict[str, Any]:
    """The values that are set, parsed, by flag. A flag overrides the study file."""
    given = read_study_file(study, list(flags)) if study else {}
    given |= {name: value for name, value in flags.items() if value not in (None, [], ())}
    values = {}
    for name, value in given.items():
        try:
            values[name] = FLAGS[name].type.parse(value)
        except InputError:
            raise
        except (TypeError, ValueError, OverflowError):
            expected = FLAGS[name].type.expected
            given_text = "" if name == "command" else f", not {value!r}"  # It may hold a secret.
            raise InputError(f"--{name.replace('_', '-')} takes {expected}{given_text}") from None
    return values


def take(values: dict[str, Any], group: type) -> dict[str, Any]:
    """Those of `values` that belong to one class of flags."""
    return {name: value for name, value in values.items() if name in group.__annotations__}
