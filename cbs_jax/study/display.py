"""Shows progress on standard error: live on a terminal, and otherwise as plain lines."""

import math
import sys
import time
from typing import Self, TextIO, cast

from rich.console import Console
from rich.live import Live
from rich.text import Text

from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Run, Status
from cbs_jax.text import LossyStream, counted, in_time, printable
from cbs_jax.trainers.protocol import Progress, Watcher

LINE_SECONDS = 10
SHOWN_RUNS = 8


class Display(Watcher):
    def __init__(self, target: float | None, metric: str) -> None:
        self._target, self._metric, self._last_line = target, metric, -math.inf
        self._line = ""
        self._console = Console(file=cast(TextIO, LossyStream(sys.stderr)), soft_wrap=True)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(Text(printable(text)))

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}".split("\n")[0])
        for line in text.split("\n")[1:]:
            self.say(f"  | {line}")

    def show(self, progress: Progress) -> None:
        left = [run for run in progress.runs if run.status == Status.RUNNING]
        headline = f"{len(progress.runs) - len(left)} of {counted(len(progress.runs), 'run')} done"
        if progress.open_ended:
            examples = sum(run.sfo for run in progress.runs)
            headline = f"{counted(len(progress.runs), 'run')} and {examples:,} examples so far"
        elif left and progress.seconds_left is not None:
            how = "about" if len(left) < len(progress.runs) else "up to"
            headline += f", {how} {in_time(progress.seconds_left)} left"
        active = [self._describe(run) for run in [run for run in left if run.steps][:SHOWN_RUNS]]
        if self._console.is_terminal:
            self._live.update(Text("\n  ".join([headline, *active])), refresh=True)
        elif not (left or progress.open_ended) or (
            active and time.monotonic() > self._last_line + LINE_SECONDS
        ):
            line = "; ".join([headline, *active[:1]])
            if line != self._line:
                self.say(line)
            self._line, self._last_line = line, time.monotonic()

    def _describe(self, run: Run) -> str:
        # Under the rules that wait for an epoch, the watched value is not always known.
        values = (
            x
            for name in ("value", "epoch_mean", "batch_loss")
            for x in run.curve.get(name, [])[-1:]
        )
        latest = next((f"{x:.4g}" for x in values if math.isfinite(x)), "unknown")
        step = f"step {run.steps:,} of {run.max_steps:,}"
        if self._target is not None:
            step = f"target {self._target:g}, step {run.steps:,}"
            step += f" of at most {run.max_steps:,}" * (run.max_steps < MAX_STEPS)
        size = f"ramp from b={run.batch_size}" if run.ramp else f"b={run.batch_size}"
        return printable(f"{run.label} {size} seed {run.seed}: {self._metric} {latest}, {step}")
