"""`cbs-jax fit`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cbs_jax.config import OPTIONS

_COLUMNS = "Columns, where their names are not the usual ones"
_LOGS = "Reading logs"

# Other commands have these flags too.
Details = Annotated[
    bool, typer.Option("--details", help="Also print the evidence, and every other definition.")
]
MultipleOf = Annotated[int | None, typer.Option(help=OPTIONS["multiple_of"].help, metavar="N")]


def _column(what: str) -> Any:
    return typer.Option(help=f"The column of {what}.", metavar="NAME", rich_help_panel=_COLUMNS)


def _reading(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel=_LOGS)


def fit(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="FILE|DIR",
            help="A scan's folder, a trainer's logs, or a table of steps or of final losses.",
        ),
    ],
    target: Annotated[float | None, typer.Option(help="The loss that a run has to reach.")] = None,
    overhead: Annotated[float, typer.Option(help="The share of extra examples to accept.")] = 0.2,
    multiple_of: MultipleOf = None,
    reference_batch: Annotated[int, typer.Option(help="B_ref in b_overhead.")] = 256,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    details: Details = False,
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
        _reading("The batch is per device: multiply by this number or column.", "N|NAME"),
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
    batch_column: Annotated[str | None, _column("batch sizes")] = None,
    steps_column: Annotated[list[str] | None, _column("steps; repeat it for several")] = None,
    loss_column: Annotated[str | None, _column("losses, or the metric or tag")] = None,
    run_column: Annotated[str | None, _column("run names")] = None,
    lr_column: Annotated[str | None, _column("learning rates")] = None,
    time_column: Annotated[str | None, _column("seconds")] = None,
) -> None:
    """Say which batch size to train with, from a scan or from your own logs."""
    from cbs_jax import api

    reading: dict[str, Any] = {
        "by": [name.strip() for names in by for name in names.split(",")] if by else None,
        "runs": runs,
        "pattern": pattern,
        "line_pattern": line_pattern,
        "steps_unit": steps_unit,
        "examples_per_epoch": examples_per_epoch,
        "first_epoch": first_epoch,
        "tokens_per_example": tokens_per_example,
        "updates_per_step": updates_per_step,
        "devices": int(devices) if devices and devices.isdecimal() else devices,
        "smooth": smooth,
        "higher_is_better": higher_is_better,
        "decimal": decimal,
        "batch_column": batch_column,
        "steps_column": steps_column or None,
        "loss_column": loss_column,
        "run_column": run_column,
        "lr_column": lr_column,
        "time_column": time_column,
    }
    # Only what the user gave is passed on, since a scan's folder takes none of these.
    given = {name: value for name, value in reading.items() if value is not None}
    given |= {"overhead": overhead, "reference_batch": reference_batch, "multiple_of": multiple_of}
    result = api.fit(source, target=target, **given)
    if as_json:
        typer.echo(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        typer.echo(f"{result}\n\n{result.details()}" if details else str(result))
