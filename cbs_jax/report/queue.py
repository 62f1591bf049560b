"""The runs that a queued study wants next: as text, and as a script for a job array."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbs_jax.logs.reports import EXIT_MARK, START_MARK
from cbs_jax.text import counted, printable

SCRIPT = "next.sh"
Wanted = Sequence[Mapping[str, Any]]


def as_text(wanted: Wanted, kind: str, folder: Path) -> str:
    script = shlex.quote(str(folder / SCRIPT))
    lines = [
        *(f"{shlex.join(run['command'])} >> {shlex.quote(run['log'])} 2>&1" for run in wanted),
        "",
        f"The {kind} wants {counted(len(wanted), 'run')}. On Slurm: sbatch {script}",
        f"Once all have ended, repeat the {kind} command.",
    ]
    return "\n".join(map(printable, lines))


def as_script(wanted: Wanted, working_folder: Path) -> str:
    """Slurm copies a script as it is submitted, so a later round cannot change a waiting job."""
    runs = [shlex.join([run["log"], *run["command"]]) for run in wanted]
    lines = [
        "#!/bin/sh",
        f"#SBATCH --array=1-{len(wanted)}",
        "# Starts one of the runs that a study wants: that of its argument, or of Slurm's task.",
        f"cd {shlex.quote(str(working_folder))} || exit",
        "export PYTHONUNBUFFERED=1",
        "run() {",
        '  exec >> "$1" 2>&1',
        "  shift",
        f'  echo "{START_MARK}"',
        '  "$@"',
        "  code=$?",
        f'  echo "{EXIT_MARK} $code"',
        '  exit "$code"',
        "}",
        'case "${1:-$SLURM_ARRAY_TASK_ID}" in',
        *(f"{number}) run {arguments} ;;" for number, arguments in enumerate(runs, 1)),
        f'*) echo "give a number from 1 to {len(wanted)}" >&2; exit 2 ;;',
        "esac",
    ]
    return "\n".join(lines) + "\n"
