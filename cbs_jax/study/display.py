"""Shows progress on standard error: live on a terminal, and otherwise as plain lines."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.live import Live
from rich.text import Text

from cbs_jax.study.progress import Progress
from cbs_jax.study.records import Run
from cbs_jax.text import printable

LINE_SECONDS = 10
SHOWN_RUNS = 8


@contextlib.contextmanager
def display(target: float, metric: str) -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True, soft_wrap=True)
    stage, last_line = "", -math.inf

    def describe(run: Run) -> str:
        values = run.curve.get("value", [])
        latest = f"{values[-1]:.4g}" if len(values) and math.isfinite(values[-1]) else "unknown"
        return printable(
            f"{run.label} b={run.batch_size} seed {run.seed}: step {run.steps:,} of at most "
            f"{run.max_steps:,}, {metric} {latest}, target {target:g}"
        )

    def show(progress: Progress) -> None:
        nonlocal stage, last_line
        if progress.stage and progress.stage != stage:
            stage = progress.stage
            console.print(Text(printable(stage)))
        if progress.stage:
            return
        headline = f"{len(progress.finished)} of {progress.total} runs done"
        done = len(progress.finished) == progress.total
        if progress.seconds_left is not None and not done:
            left = datetime.timedelta(seconds=math.ceil(progress.seconds_left))
            headline += f", about {left} left"
        lines = [headline, *map(describe, progress.active[:SHOWN_RUNS])]
        if console.is_terminal:
            live.update(Text("\n  ".join(lines)), refresh=True)
        elif done or (progress.active and time.monotonic() > last_line + LINE_SECONDS):
            last_line = time.monotonic()
            console.print(Text("; ".join(lines[:2])))

    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    with live if console.is_terminal else contextlib.nullcontext():
        yield show
