"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from cbs_jax.cli import fit, report, scan, search, theory
from cbs_jax.errors import InputError
from cbs_jax.text import printable

app = typer.Typer(
    help="Find the batch size to train with, and see the evidence.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in scan.scan, search.search, search.estimate, fit.fit, theory.theory, report.report:
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"cbs-jax {version('cbs-jax')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code: 2 for bad input."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(arguments or ["--help"], prog_name="cbs-jax", standalone_mode=False) or 0
    except InputError as error:
        message = str(error)
    except Exception as error:
        # Typer does not export the base class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
    print(f"error: {printable(message)}", file=sys.stderr)
    return 2
