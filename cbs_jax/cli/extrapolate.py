"""`cbs-jax extrapolate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cbs_jax.cli import reading
from cbs_jax.cli.fit import AsJson, Details, MultipleOf, Overhead, ReferenceBatch
from cbs_jax.cli.flags import FLAGS


def _wanted(name: str) -> Any:
    return typer.Option(help=FLAGS[name].help, metavar="N")


@reading.with_flags
def extrapolate(
    sources: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE|DIR...",
            help="Scans, a ladder's folder, or tables with columns of parameters and of data.",
        ),
    ],
    parameters: Annotated[float | None, _wanted("parameters")] = None,
    tokens: Annotated[float | None, _wanted("tokens")] = None,
    examples: Annotated[float | None, _wanted("examples")] = None,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    reference_batch: ReferenceBatch = 256,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the figure and the page there.")
    ] = None,
    assume_unchanged: Annotated[
        bool,
        typer.Option(
            "--assume-unchanged", help="Take the scans for those of one trainer and data."
        ),
    ] = False,
    as_json: AsJson = False,
    details: Details = False,
    target: Annotated[
        float | None, typer.Option(help="For a table of curves, the loss that runs have to reach.")
    ] = None,
    parameters_column: Annotated[str | None, reading.column("parameters")] = None,
    tokens_column: Annotated[str | None, reading.column("each run's tokens")] = None,
    examples_column: Annotated[str | None, reading.column("each run's examples")] = None,
    final_loss_column: Annotated[str | None, reading.column("each run's final loss")] = None,
    **flags: Any,
) -> None:
    """Predict the batch size for a run too large to sweep, from sweeps at smaller scales."""
    from cbs_jax import api
    from cbs_jax.cli.outcome import render

    found = api.extrapolate(
        sources,
        parameters=parameters,
        tokens=tokens,
        examples=examples,
        overhead=overhead,
        reference_batch=reference_batch,
        multiple_of=multiple_of,
        out=out,
        assume_unchanged=assume_unchanged,
        target=target,
        parameters_column=parameters_column,
        tokens_column=tokens_column,
        examples_column=examples_column,
        final_loss_column=final_loss_column,
        **reading.keywords(**flags),
    )
    typer.echo(render(found, as_json=as_json, details=details, dry_run=False))
