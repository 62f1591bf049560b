"""The runs that a queued study wants next: as text, and as a script for a job array."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbs_jax.text import counted, printable

SCRIPT = "next.sh"
Wanted = Sequence[Mapping[str, Any]]


def as_text(wanted: Wanted, folder: Path) -> str:
    script = shlex.quote(str(folder / SCRIPT))
    lines = [
        f"Start {counted(len(wanted), 'run')}, and repeat this command when all have ended:",
        "",
        *map(_line, wanted),
        "",
        f"On Slurm, that is: sbatch {script}",
    ]
    return "\n".join(map(printable, lines))


def as_script(wanted: Wanted, working_folder: Path) -> str:
    """Slurm copies a script as it is submitted, so a later round cannot change a waiting job."""
    lines = [
        "#!/bin/sh",
        f"#SBATCH --array=1-{len(wanted)}",
        "# Starts one of the runs that a study wants: that of its argument, or of Slurm's task.",
        f"cd {shlex.quote(str(working_folder))} || exit",
        "export PYTHONUNBUFFERED=1",
        'case "${1:-$SLURM_ARRAY_TASK_ID}" in',
        *(f"{number}) exec {_line(run)} ;;" for number, run in enumerate(wanted, 1)),
        f'*) echo "give a number from 1 to {len(wanted)}" >&2; exit 2 ;;',
        "esac",
    ]
    return "\n".join(lines) + "\n"


def _line(run: Mapping[str, Any]) -> str:
    return f"{shlex.join(run['command'])} >> {shlex.quote(run['log'])} 2>&1"
