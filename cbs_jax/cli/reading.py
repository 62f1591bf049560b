"""The flags that say how to read other tools' files, which several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from cbs_jax.cli.output import MAIN

_COLUMNS = "Columns, where their names are not the usual ones"
_LOGS = "Reading logs"


def column(what: str) -> Any:
    return typer.Option(help=f"The column of {what}.", metavar="NAME", rich_help_panel=_COLUMNS)


def _reading(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel=_LOGS)


def keywords(
    last_loss: Annotated[
        bool,
        typer.Option(
            "--last-loss",
            help="Judge curves on equal data by their last loss.",
            rich_help_panel=MAIN,
        ),
    ] = False,
    by: Annotated[
        list[str] | None,
        _reading("Columns to group by, in place of optimizer, model and dataset.", "NAME,..."),
    ] = None,
    runs: Annotated[
        Path | None, _reading("A table with each run's name and batch size.", "FILE")
    ] = None,
    pattern: Annotated[
        str | None, _reading(r"Finds the batch size in a run's name, as 'bs(\d+)' does.", "REGEX")
    ] = None,
    line_pattern: Annotated[
        str | None,
        _reading(r"Reads a text log, as 'it (?P<step>\d+) ce (?P<loss>\S+)' does.", "REGEX"),
    ] = None,
    steps_unit: Annotated[
        str | None, _reading("What the steps count.", "updates|epochs|examples|tokens")
    ] = None,
    examples_per_epoch: Annotated[
        int | None, _reading("The size of the training set, for a log by epoch.", "N")
    ] = None,
    first_epoch: Annotated[
        int | None, _reading("The number that a log gives to its first epoch.", "0|1")
    ] = None,
    tokens_per_example: Annotated[
        int | None, _reading("The length of a sequence, for a log by token.", "N")
    ] = None,
    updates_per_step: Annotated[
        float | None, _reading("Optimizer updates in one logged step.", "N")
    ] = None,
    devices: Annotated[
        str | None,
        _reading(
            "The batch is per device: multiply by this number, or these columns.", "N|NAME,..."
        ),
    ] = None,
    smooth: Annotated[
        float | None,
        _reading("Below 1, TensorBoard's smoothing weight; from 1, values to average.", "X"),
    ] = None,
    higher_is_better: Annotated[
        bool | None,
        typer.Option(
            "--higher-is-better/--lower-is-better",
            help="Which way the metric improves. By default its curves tell.",
            rich_help_panel=_LOGS,
        ),
    ] = None,
    decimal: Annotated[
        str | None, _reading("The decimal mark, if the file leaves it in doubt.", ".|,")
    ] = None,
    batch_column: Annotated[str | None, column("batch sizes")] = None,
    steps_column: Annotated[list[str] | None, column("steps; repeat it for several")] = None,
    loss_column: Annotated[str | None, column("losses, or the metric or tag")] = None,
    run_column: Annotated[str | None, column("run names")] = None,
    lr_column: Annotated[str | None, column("learning rates")] = None,
    time_column: Annotated[str | None, column("seconds")] = None,
    **scales: str | None,
) -> dict[str, Any]:
    """The keywords for the flags that the user gave. A scan's folder takes none of them."""
    given = (
        locals()
        | scales
        | {
            "scales": None,
            "last_loss": last_loss or None,
            "by": by and [name.strip() for names in by for name in names.split(",")],
            "devices": int(devices) if devices and devices.isdecimal() else devices,
        }
    )
    return {name: value for name, value in given.items() if value not in (None, [])}


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the parameters of `keywords` in place of the command's `**flags`."""
    *own, _ = inspect.signature(command).parameters.values()
    *shared, _ = inspect.signature(keywords).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


def with_scales(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the columns that say which scale a run had, which `keywords` passes on."""
    *own, flags = inspect.signature(command).parameters.values()
    columns = [
        inspect.Parameter(
            f"{name}_column",
            inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=None,
            annotation=Annotated[str | None, column(f"each run's {name.replace('_', ' ')}")],
        )
        for name in ("parameters", "tokens", "examples", "final_loss")
    ]
    command.__signature__ = inspect.Signature([*own, *columns, flags])  # type: ignore[attr-defined]
    return command
