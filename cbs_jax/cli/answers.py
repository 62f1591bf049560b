"""The commands that read runs and train nothing: `fit`, `report`, `extrapolate` and `theory`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cbs_jax.cli import reading
from cbs_jax.cli.flags import FLAGS
from cbs_jax.cli.output import MAIN, AsJson, Details, render, to_json
from cbs_jax.errors import InputError
from cbs_jax.text import printable

_FURTHER = "Further options"


def _main(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel=MAIN)


Sources = Annotated[
    list[Path],
    typer.Argument(
        metavar="FILE|DIR...",
        help="The folders of studies, a trainer's logs, or tables of steps or of final losses.",
    ),
]
TargetLoss = Annotated[
    float | None, _main("The loss that a run has to reach. For a study, a looser one.", "X")
]
Overhead = Annotated[
    float | None, _main("The share of extra examples to accept; a study's own, or 0.2.", "X")
]
MultipleOf = Annotated[int | None, _main(FLAGS["multiple_of"].help, "N")]
ReferenceBatch = Annotated[
    int, typer.Option(help="B_ref in b_overhead.", metavar="N", rich_help_panel=_FURTHER)
]


@reading.with_flags
def fit(
    sources: Sources,
    target: TargetLoss = None,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    reference_batch: ReferenceBatch = 256,
    as_json: AsJson = False,
    details: Details = False,
    **flags: Any,
) -> None:
    """Say which batch size to train with, from a study or from your own logs."""
    from cbs_jax import api

    result = api.fit(
        sources,
        target=target,
        overhead=overhead,
        reference_batch=reference_batch,
        multiple_of=multiple_of,
        **reading.keywords(**flags),
    )
    typer.echo(render(result, as_json=as_json, details=details))


@reading.with_flags
def report(
    sources: Sources,
    out: Annotated[
        Path | None, _main("Where to write; by default a study's folder.", "DIR")
    ] = None,
    target: TargetLoss = None,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    reference_batch: ReferenceBatch = 256,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Write the figures, tables and HTML page of whatever fit reads."""
    from cbs_jax.report.page import notes_with_fonts, write_files
    from cbs_jax.study.sources import opened

    asked = {"target": target, "overhead": overhead, "multiple_of": multiple_of}
    result = opened(sources, reading.keywords(**flags), reference_batch=reference_batch, **asked)
    # Runs that cannot be fitted are still worth a page, unless the question is at fault.
    if result.folder is None or any(value is not None for value in asked.values()):
        result = result.fit()
    folder = out or result.folder
    if folder is None:
        raise InputError("give --out DIR, the folder for the page")
    *files, page = write_files(result, folder, complete=True)
    notes = notes_with_fonts(result)
    if as_json:
        written = {"page": str(page), "files": [str(file) for file in (*files, page)]}
        typer.echo(to_json(result.to_dict() | written | {"notes": notes}))
        return
    lines = [
        *(note for note in notes if note not in result.notes),
        f"Figures, as PNG and PDF: {page.with_name('figures')}",
        f"Tables, as CSV and LaTeX: {page.with_name('tables')}",
        f"The page: {page}",
    ]
    typer.echo("\n".join([str(result), "", *map(printable, lines)]))


@reading.with_flags
def extrapolate(
    sources: Sources,
    parameters: Annotated[float | None, _main(FLAGS["parameters"].help, "N")] = None,
    tokens: Annotated[float | None, _main(FLAGS["tokens"].help, "N")] = None,
    examples: Annotated[float | None, _main(FLAGS["examples"].help, "N")] = None,
    out: Annotated[Path | None, _main("Write the figure and the page there.", "DIR")] = None,
    target: TargetLoss = None,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    reference_batch: ReferenceBatch = 256,
    assume_unchanged: Annotated[
        bool,
        typer.Option(
            "--assume-unchanged",
            help="Take the studies for those of one trainer and data.",
            rich_help_panel=_FURTHER,
        ),
    ] = False,
    as_json: AsJson = False,
    details: Details = False,
    parameters_column: Annotated[str | None, reading.column("parameters")] = None,
    tokens_column: Annotated[str | None, reading.column("each run's tokens")] = None,
    examples_column: Annotated[str | None, reading.column("each run's examples")] = None,
    final_loss_column: Annotated[str | None, reading.column("each run's final loss")] = None,
    **flags: Any,
) -> None:
    """Predict the batch size for a run too large to sweep, from sweeps at smaller scales."""
    from cbs_jax import api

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
    typer.echo(render(found, as_json=as_json, details=details, has_files=True))


def theory(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A study's folder.")],
    epsilon: Annotated[
        float | None, _main("The precision ε; by default the measured VI.", "X")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set Theorem 3.1, with measured constants, beside what each run did."""
    from cbs_jax import api
    from cbs_jax.report.notes import notes_on

    result = api.load(folder)
    assessments, notes = result.theory(epsilon=epsilon), notes_on(result.evidence)
    if as_json:
        document = {"finished": result.finished, "notes": notes, "runs": assessments.to_rows()}
        typer.echo(to_json(document))
    else:
        typer.echo("\n\n".join([*map(printable, notes), str(assessments)]))
