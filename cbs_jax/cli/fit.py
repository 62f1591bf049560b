"""`cbs-jax fit`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from cbs_jax.cli import reading
from cbs_jax.core.options import OPTIONS

# Other commands have these flags too.
Details = Annotated[
    bool, typer.Option("--details", help="Also print the evidence, and every other definition.")
]
MultipleOf = Annotated[int | None, typer.Option(help=OPTIONS["multiple_of"].help, metavar="N")]
Overhead = Annotated[
    float | None,
    typer.Option(help="The share of extra examples to accept; by default a study's own, or 0.2."),
]
ReferenceBatch = Annotated[int, typer.Option(help="B_ref in b_overhead.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


@reading.with_flags
def fit(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="FILE|DIR",
            help="A scan's folder, a trainer's logs, or a table of steps or of final losses.",
        ),
    ],
    target: Annotated[float | None, typer.Option(help="The loss that a run has to reach.")] = None,
    last_loss: Annotated[
        bool, typer.Option("--last-loss", help="Judge curves on equal data by their last loss.")
    ] = False,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    reference_batch: ReferenceBatch = 256,
    as_json: AsJson = False,
    details: Details = False,
    **flags: Any,
) -> None:
    """Say which batch size to train with, from a scan or from your own logs."""
    from cbs_jax import api

    given = reading.keywords(**flags) | ({"last_loss": True} if last_loss else {})
    given |= {"overhead": overhead, "reference_batch": reference_batch, "multiple_of": multiple_of}
    result = api.fit(source, target=target, **given)
    if as_json:
        typer.echo(json.dumps(result.to_dict(), indent=2, allow_nan=False))
    else:
        typer.echo(f"{result}\n\n{result.details()}" if details else str(result))
