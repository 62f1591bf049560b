"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import contextlib
import errno
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated, TextIO, cast

import typer

from cbs_jax import redaction
from cbs_jax.cli import answers, train
from cbs_jax.cli.flags import SPELLINGS
from cbs_jax.cli.output import SectionedCommand
from cbs_jax.core.options import STUDIES
from cbs_jax.errors import InputError, naming_flags
from cbs_jax.text import SPELL_OUT, LossyStream, printable

app = typer.Typer(
    help="Find the batch size to train with, and see the evidence.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    *map(train.make_command, STUDIES),
    *(answers.plan, answers.fit, answers.report, answers.extrapolate, answers.theory),
):
    app.command(cls=SectionedCommand, short_help=command.__doc__)(command)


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
    if arguments is None:
        arguments = sys.argv[1:]
        # The process is ours, and at Python's own setting a seventh of tracing goes to collecting.
        gc.set_threshold(100_000)
        # Nor is it worth collecting as the process ends.
        atexit.register(gc.freeze)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=SPELL_OUT)
    with contextlib.redirect_stderr(cast(TextIO, LossyStream(sys.stderr))), naming_flags(SPELLINGS):
        try:
            code = app(arguments or ["--help"], prog_name="cbs-jax", standalone_mode=False) or 0
            sys.stdout.flush()
            return code
        except BrokenPipeError:
            return 1
        except Exception as error:
            message = redaction.hide(_message(error), redaction.secrets_in(arguments))
            print(f"error: {printable(message)}", file=sys.stderr)
            return 2
        finally:
            _abandon_broken_streams()


def _message(error: Exception) -> str:
    """The line for an error that the user can mend. Any other is raised again."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"cannot write {error.filename or 'the output'}: {error.strerror}"
    # Typer does not export the base class of its usage errors.
    if hasattr(error, "format_message"):
        return str(error.format_message())
    raise error


def _abandon_broken_streams() -> None:
    """Python flushes them again as it exits, and a failure there would change the exit code."""
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
