"""The commands that read runs and train nothing: `plan`, `fit`, `extrapolate` and the others."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cbs_jax.cli import reading
from cbs_jax.cli.flags import FLAGS
from cbs_jax.cli.output import MAIN, AsJson, Details, render, say_where, to_json
from cbs_jax.errors import InputError
from cbs_jax.text import printable

_FURTHER = "Further options"


def _main(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel=MAIN)


_SOURCES = typer.Argument(
    metavar="FILE|DIR...",
    help="The folders of studies, a trainer's logs, or tables of steps or of final losses.",
)
Sources = Annotated[list[Path], _SOURCES]
Parameters = Annotated[float | None, _main(FLAGS["parameters"].help, "N")]
Tokens = Annotated[float | None, _main(FLAGS["tokens"].help, "N")]
Examples = Annotated[float | None, _main(FLAGS["examples"].help, "N")]
AssumeUnchanged = Annotated[
    bool,
    typer.Option(
        "--assume-unchanged",
        help="Take the studies for those of one trainer and data.",
        rich_help_panel=_FURTHER,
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
@reading.with_scales
def extrapolate(
    sources: Sources,
    parameters: Parameters = None,
    tokens: Tokens = None,
    examples: Examples = None,
    out: Annotated[Path | None, _main("Write the figure and the page there.", "DIR")] = None,
    target: TargetLoss = None,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    reference_batch: ReferenceBatch = 256,
    assume_unchanged: AssumeUnchanged = False,
    as_json: AsJson = False,
    details: Details = False,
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
        **reading.keywords(**flags),
    )
    typer.echo(render(found, as_json=as_json, details=details))
    if not as_json:
        say_where(found)


@reading.with_flags
@reading.with_scales
def plan(
    sources: Annotated[list[Path] | None, _SOURCES] = None,
    device_counts: Annotated[
        str | None, _main("The numbers of devices to plan for; by default those timed.", "N,...")
    ] = None,
    step_times: Annotated[
        list[Path] | None,
        _main(
            "A table of devices, microbatch_size and seconds_per_step, or the callbacks' logs. By "
            "default the runs' own times.",
            "FILE",
        ),
    ] = None,
    microbatch_size: Annotated[
        int | None, _main("The most examples that fit on a device; by default the most timed.", "N")
    ] = None,
    price: Annotated[float | None, _main("Of one device for one hour.", "X")] = None,
    deadline: Annotated[
        str | None, _main("Choose the cheapest set-up that ends within it, such as 72h.", "TIME")
    ] = None,
    ramp: Annotated[
        bool,
        typer.Option("--ramp", help="Also plan a batch size that grows.", rich_help_panel=MAIN),
    ] = False,
    export: Annotated[
        str | None,
        _main(
            "Print only the settings, for transformers, lightning, megatron, levanter, maxtext, "
            "olmo-core or optax.",
            "TRAINER",
        ),
    ] = None,
    parameters: Parameters = None,
    tokens: Tokens = None,
    examples: Examples = None,
    out: Annotated[Path | None, _main("Write the page there.", "DIR")] = None,
    target: TargetLoss = None,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    assume_unchanged: AssumeUnchanged = False,
    as_json: AsJson = False,
    details: Details = False,
    **flags: Any,
) -> None:
    """Say what to run on your devices, how long it takes and what it costs."""
    from cbs_jax import api

    found = api.plan(
        sources or None,
        parameters=parameters,
        tokens=tokens,
        examples=examples,
        device_counts=device_counts,
        step_times=step_times or None,
        microbatch_size=microbatch_size,
        price=price,
        deadline=deadline,
        ramp=ramp,
        target=target,
        overhead=overhead,
        multiple_of=multiple_of,
        out=out,
        assume_unchanged=assume_unchanged,
        **reading.keywords(**flags),
    )
    settings = None if export is None else found.export(export.lower())
    if as_json:
        typer.echo(to_json(found.to_dict() | ({"export": settings} if settings else {})))
        return
    page = printable(f"The page: {out / 'report.html'}") if out else ""
    parts = str(found), found.details() if details else "", page
    # With the settings alone on standard output, they can go straight into a file.
    typer.echo("\n\n".join(filter(None, parts)) + "\n" * bool(settings), err=bool(settings))
    if settings:
        typer.echo(settings)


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
