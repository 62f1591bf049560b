"""`cbs-jax report`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from cbs_jax.cli.fit import MultipleOf, Overhead
from cbs_jax.text import printable


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A scan's folder.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where to write (default: the same folder).")
    ] = None,
    target: Annotated[
        float | None, typer.Option(help="Answer for a looser target than the scan's.")
    ] = None,
    overhead: Overhead = None,
    multiple_of: MultipleOf = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Write a scan's figures, tables and HTML page."""
    from cbs_jax.store.folder import load

    result = load(folder)

    from cbs_jax.report.write import fit_for_report, write_files

    fit = fit_for_report(result, True, target, overhead, multiple_of)
    *files, page = write_files(result, fit, out or folder, complete=True)
    if as_json:
        document = {
            "page": str(page),
            "files": [str(file) for file in (*files, page)],
            "finished": result.finished,
            "notes": list(fit.notes),
        }
        print(json.dumps(document, indent=1))
        return
    lines = [
        f"Figures, as PNG and PDF: {page.with_name('figures')}",
        f"Tables, as CSV and LaTeX: {page.with_name('tables')}",
        f"The page: {page}",
    ]
    # An unfinished scan's missing runs may move any answer, so only its notes are printed.
    answer = fit if result.finished else dataclasses.replace(fit, groups=())
    print("\n".join([str(answer), "", *map(printable, lines)]))
