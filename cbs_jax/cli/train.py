"""The commands that train: one for each kind of study."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cbs_jax import redaction
from cbs_jax.cli import hosts
from cbs_jax.cli.flags import (
    DEFAULTS,
    FLAGS,
    KEYWORDS,
    HostFlags,
    HyperparameterFlags,
    LadderFlags,
    ProblemFlags,
    parameters,
    resolve,
    take,
)
from cbs_jax.cli.output import AsJson, Details, describe_plan, render, say_where
from cbs_jax.cli.stopping import how_to_resume, leaving_promptly
from cbs_jax.core.options import STUDIES, Role
from cbs_jax.errors import InputError, check_local

if TYPE_CHECKING:
    from cbs_jax.report.result import Result

# On the default data and model, these rates put the least N inside the default grid.
DEMONSTRATION = "sgd(lr=0.3),momentum(lr=0.3),adam(lr=0.01)"
TRANSFORMER_SIZES, TRANSFORMER_RATE = [4, 8, 16, 32, 64, 128], 0.005


def make_command(name: str) -> Callable[..., None]:
    """The command that runs the study of that name, and prints its result."""

    def command(
        study: Annotated[
            Path | None,
            typer.Argument(help="A TOML file whose keys are these flags. Flags override it."),
        ] = None,
        *,
        quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
        as_json: AsJson = False,
        details: Details = False,
        **flags: Any,
    ) -> None:
        _train(name, resolve(study, flags), quiet, as_json, details)

    study, *output, _ = inspect.signature(command).parameters.values()
    command.__name__, command.__doc__, command.__annotations__ = name, STUDIES[name].summary, {}
    command.__signature__ = inspect.Signature([study, *parameters(name), *output])  # type: ignore[attr-defined]
    return command


def _train(command: str, values: dict[str, Any], quiet: bool, as_json: bool, details: bool) -> None:
    from cbs_jax import api
    from cbs_jax.hosts import failing_together
    from cbs_jax.study import running

    values.setdefault("out", default_folder(command, values))
    dry_run = bool(values.get("dry_run"))
    with leaving_promptly():
        leads = hosts.join(HostFlags(**take(values, HostFlags)))
        stdout = sys.stdout

        def show(result: "Result") -> None:
            print(render(result, as_json=as_json, details=details), file=stdout, flush=True)

        # What a user's own code prints must not spoil the result.
        with contextlib.redirect_stdout(sys.stderr):
            with failing_together():
                arguments = _of_a_ladder(values) if command == "ladder" else _arguments(values)
            arguments["progress"] = leads and not quiet
            if command == "ladder":
                result = api.ladder(**arguments)
            else:
                result = running.run(command, arguments.pop("problem", None), arguments, show)
        if not leads:
            return
        if command == "ladder" or (dry_run and as_json):
            show(result)
        elif dry_run:
            print(describe_plan(result))
        if not (dry_run or as_json):
            say_where(result)
        if not (result.finished or result.next or dry_run):
            earlier = "Runs from an earlier command are unfinished; repeat that command."
            print(how_to_resume() if "time_limit" in values else earlier, file=sys.stderr)


def _arguments(values: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the Python call that these flags stand for."""
    is_fixed = bool(values.keys() & {"fixed_examples", "fixed_tokens"})
    if "command" in values:
        return _of_a_command(values, is_fixed)
    from cbs_jax.cli import problems

    if values.get("metric") == "accuracy" and "target" not in values:
        raise InputError("--metric accuracy needs a --target, such as 0.95")
    check_local(values["out"])  # Before any download.
    rule = values.get("stopping_rule", "validation" if is_fixed else "full")
    problem = problems.make_problem(take(values, ProblemFlags), rule == "validation")
    return {"problem": problem} | _options(values, is_fixed, problem.num_examples)


def _of_a_command(values: dict[str, Any], is_fixed: bool) -> dict[str, Any]:
    if clash := [name.replace("_", "-") for name in values if name not in KEYWORDS]:
        raise InputError(f"--command brings its own model and data; drop --{clash[0]}")
    values = _defaults(values, is_fixed, None) | values
    return {KEYWORDS[name]: value for name, value in values.items()}


def _of_a_ladder(values: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `ladder` that these flags stand for."""
    if not values.keys() & {"model_sizes", "command"}:
        raise InputError("give a ladder --model-sizes, or a --command")
    own = take(values, LadderFlags)
    sizes = {"batch_sizes": values.get("batch_sizes")}  # It has defaults of its own.
    if "command" in values:
        rest = {name: x for name, x in values.items() if name not in own}
        return own | _of_a_command(rest, is_fixed=True) | sizes
    from cbs_jax.cli import problems

    values = values if "problem" in values else {"model": "transformer"} | values
    needs_validation = values.get("stopping_rule", "validation") == "validation"
    family = problems.make_family(take(values, ProblemFlags), needs_validation)
    return {"family": family} | own | _options(values, True, None) | sizes


def _options(values: dict[str, Any], is_fixed: bool, n: int | None) -> dict[str, Any]:
    """The keywords of a study of a `Problem` with `n` examples."""
    from cbs_jax.cli import problems

    hyperparameters = take(values, HyperparameterFlags) | values.get("hyper", {})
    values = _defaults(values, is_fixed, n) | values | {"hyper": hyperparameters}
    if values.get("reference", "").endswith(".npz"):
        values["reference"] = problems.read_reference(values["reference"])
    return {KEYWORDS[name]: x for name, x in values.items() if name in KEYWORDS}


def _defaults(values: dict[str, Any], is_fixed: bool, n: int | None) -> dict[str, Any]:
    """What the command fills in where Python has no default."""
    defaults = resolve(None, DEFAULTS)
    has_rate = any(getattr(size, "learning_rate", None) for size in values.get("batch_sizes", ()))
    if "command" in values:
        if not (is_fixed or "target" in values):
            raise InputError("give a command a --target for its loss, or --fixed-examples")
        del defaults["optimizer"]
    elif values.get("model") == "transformer":
        if not (is_fixed or "target" in values):
            raise InputError(
                "give a transformer a budget such as --fixed-tokens 1e6, or a --target"
            )
        defaults |= {"optimizer": "adam", "batch_sizes": TRANSFORMER_SIZES}
        defaults |= {} if "optimizer" in values or has_rate else {"lr": [TRANSFORMER_RATE]}
    elif not (has_rate or values.keys() & {"optimizer", "lr", "problem", "model", "data"}):
        defaults["optimizer"] = DEMONSTRATION
    if is_fixed:
        del defaults["target"]
    return defaults | {"batch_sizes": [x for x in defaults["batch_sizes"] if x <= (n or x)] or [n]}


def _without_credentials(command: Any) -> Any:
    """A renewed credential must lead to the same folder."""
    from cbs_jax.trainers.external.command import split

    words = split(command)
    return redaction.lasting(words) if redaction.credentials_in(words) else command


def default_folder(command: str, values: dict[str, Any]) -> Path:
    """The same command always gets the same folder, and another command another."""
    from cbs_jax.core.run import digest

    study = {name: x for name, x in values.items() if FLAGS[name].role in (Role.FIXED, Role.FREE)}
    if "command" in study:
        study["command"] = _without_credentials(study["command"])
    flags = ProblemFlags(**take(values, ProblemFlags))
    parts = [flags.problem] if flags.problem else [flags.data, flags.model]
    parts = parts[:1] if command == "ladder" else parts
    parts = ["command"] if "command" in values else parts
    stems = [Path(part).stem for part in parts]
    name = "-".join(stems if command == "scan" else [command, *stems])
    return Path("cbs-results", f"{re.sub(r'[^A-Za-z0-9]+', '-', name)}-{digest(study)}")
