"""Our own reports: the files of `BatchSizeCallback`, or such lines in a loop's saved output.

They say all that there is to know of a run, and `Judge` reads them as it does in a driven study.
"""

import dataclasses
import math
import os
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.core.evidence import Evidence, as_measured
from cbs_jax.core.objective import Target
from cbs_jax.core.run import NO_SEED, REPORTED, Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError
from cbs_jax.logs.files import check_size, read_text
from cbs_jax.logs.judging import Judge
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.reports import Failure, Report, checked, fields_in
from cbs_jax.logs.series import starts_late
from cbs_jax.logs.sources import files_in, unread_log
from cbs_jax.logs.sweeps import Ended, sweeps_on_equal_data
from cbs_jax.logs.table import Table
from cbs_jax.text import counted

_OURS = re.compile(r"cbs_jax-.*\.jsonl", re.IGNORECASE)
_OUTPUT = re.compile(r".*\.(log|out|txt)", re.IGNORECASE)
# Any other option is about columns or names, and so asks for the tool's own files.
_OPTIONS = "target", "overhead", "last_loss", "tokens_per_example"
_SETTINGS = "global_batch_size", "learning_rate", "seed", "parameters", "optimizer"
_NO_END = 2**52
_UNREPORTED = (
    "as at another size, so a setting that is not reported may differ; fit each kind from a folder "
    "of its own, or read the tool's own files with --loss-column"
)


class ReportFile(NamedTuple):
    """The reports of one start of a run, or of several that go on from one another."""

    file: Path
    reports: list[Report]

    @property
    def last(self) -> Report:
        """The latest report that has the batch size, which a very short run may leave out."""
        return next(report for report in reversed(self.reports) if report.global_batch_size)

    @property
    def settings(self) -> tuple[object, ...]:
        return tuple(getattr(self.last, name) for name in _SETTINGS)


def read(source: Any, options: ReadingOptions, *, across_scales: bool = False) -> Evidence | None:
    """The runs of a file or folder, if it has reports that give their batch size."""
    plain = ReadingOptions(**{name: getattr(options, name) for name in _OPTIONS})
    if not isinstance(source, str | os.PathLike) or options.runs is not None or options != plain:
        return None
    path = Path(source).expanduser()
    account = Table(str(path), pd.DataFrame())
    starts = starts_in(path, account)
    if not starts:
        return None
    if options.last_loss and options.target is not None:
        raise account.error("give --target or --last-loss, and not both")
    whole = _joined(starts, account)
    groups: dict[tuple[str | None, int | None], list[Ended]] = {}
    usual = options.tokens_per_example or _usual_length(whole)
    for start, run in _judged(whole, options.target, account):
        last = start.last
        ended = Ended(str(start.file), {}, run, usual or last.tokens_per_example)
        groups.setdefault((last.optimizer, last.parameters), []).append(ended)
    names_models = not across_scales and len({count for _, count in groups}) > 1
    sweeps = []
    for (optimizer, count), runs in groups.items():
        labels = {"optimizer": optimizer} if optimizer else {}
        model = f"{count} parameters" if names_models else None
        name = ", ".join(filter(None, [optimizer, model]))
        for sweep in _sweeps(runs, options, account):
            sweeps.append(dataclasses.replace(sweep, name=name, labels=labels, parameters=count))
    origin = f"Source: {path}, {counted(len(whole), 'run')}, from the trainer's own reports."
    return Evidence.of_sweeps(sweeps, list(dict.fromkeys([origin, *account.notes])))


def starts_in(path: Path, account: Table) -> list[ReportFile]:
    """Those in the callback's files at or under `path`, or else in any saved output there."""
    files = files_in(path) if path.is_dir() else [path] if path.is_file() else []
    ours = [file for file in files if _OURS.fullmatch(file.name)]
    starts = _starts(ours or [file for file in files if _OUTPUT.fullmatch(file.name)], account)
    if ours and (other := unread_log(files, {file.parent for file in ours})):
        account.notes.append(f"Only the runs that have reports are read, and so not {other}.")
    return starts


def _starts(files: Sequence[Path], account: Table) -> list[ReportFile]:
    """A file has several if its steps go back."""
    starts: list[ReportFile] = []
    for file in files:
        try:
            check_size(file.stat().st_size, file)
            # Most saved output is of other kinds, and bytes are quicker to search than to decode.
            is_ours = b"global_batch_size" in file.read_bytes().replace(b"\0", b"")
            lines = read_text(file).split("\n") if is_ours else []
            reports = list(map(checked, filter(None, map(fields_in, lines))))
        except (InputError, OSError, Failure):
            reports = []
        if not any(report.global_batch_size for report in reports):
            account.notes.append(f"Left out: {file} has no report that can be read.")
            continue
        for before, report in zip([None, *reports], reports, strict=False):
            if before is None or report.step < before.step:
                starts.append(ReportFile(file, []))
            starts[-1].reports.append(report)
    return [start for start in starts if any(x.global_batch_size for x in start.reports)]


def _joined(starts: Sequence[ReportFile], account: Table) -> list[ReportFile]:
    """One for each run, however often it was resumed or started again."""
    runs: dict[tuple[Any, ...], list[ReportFile]] = {}
    doubled: set[int | None] = set()
    for start in sorted(starts, key=lambda x: (x.reports[0].step, x.reports[-1].step)):
        same, first = runs.setdefault(start.settings, []), start.reports[0].step
        alike = [run for run in same if run.last.max_steps == start.last.max_steps]
        twins = [run for run in alike if _repeats(start, run)]
        earlier = [run for run in alike if run.reports[0].step < first]
        earlier = earlier or [run for run in same if _extends(start, run)]
        # Of several that it could resume, it is the one that stopped nearest to its start.
        earlier.sort(key=lambda run: abs(run.reports[-1].step - first))
        if not (twins or earlier):
            if alike:
                clash = f"{start.file} has the settings of {alike[0].file} and other losses"
                account.notes.append(f"{clash}, so it is another run.")
                if start.last.seed is not None and start.last.step == alike[-1].last.step:
                    doubled.add(start.last.global_batch_size)
                if len(doubled) > 1:
                    raise account.error(f"{clash}, {_UNREPORTED}")
            same.append(start)
            continue
        reports = (twins or earlier)[0].reports
        if start.reports[-1].step >= reports[-1].step:
            reports[:] = [report for report in reports if report.step < first] + start.reports
    return [run for same in runs.values() for run in same]


def _extends(start: ReportFile, run: ReportFile) -> bool:
    """Whether it goes on from a run that was meant to end elsewhere, as with more epochs."""
    steps, end = np.array([report.step for report in start.reports]), run.reports[-1].step
    return starts_late(steps) and max(run.reports[0].step, end / 2) < steps[0]


def _repeats(start: ReportFile, run: ReportFile) -> bool:
    """Whether they share steps, and have the same losses there."""
    known, own = ({x.step: x.loss for x in each.reports[::-1]} for each in (run, start))
    pairs = [(loss, known[step]) for step, loss in own.items() if step in known]
    same = (math.isclose(x, y, rel_tol=1e-5) or str(x) == str(y) for x, y in pairs)
    return bool(pairs) and all(same)


def _usual_length(starts: Sequence[ReportFile]) -> int | None:
    """The mean tokens in an example, if all runs agree on it, though examples may differ."""
    counts = [(start.last.tokens, start.last.examples) for start in starts]
    lengths = [tokens / examples for tokens, examples in counts if tokens and examples]
    is_shared = lengths and max(lengths) < 1.2 * min(lengths)
    return round(statistics.median(lengths)) if is_shared else None


def _judged(
    starts: Sequence[ReportFile], target: float | None, account: Table
) -> list[tuple[ReportFile, Run]]:
    runs, causes = [], {}
    for place, start in enumerate(starts):
        last, (file, reports) = start.last, start
        sizes = {report.global_batch_size for report in reports} - {None}
        run = Run(
            batch_size=last.global_batch_size or 0,
            learning_rate=last.learning_rate,
            seed=NO_SEED if last.seed is None else last.seed,
            max_steps=last.max_steps or (reports[-1].step if target is None else _NO_END),
            stopping_rule=REPORTED,
        )
        try:
            runs.append((start, _outcome(run, reports, target)))
        except Failure as failure:
            cause = str(failure).split(";")[0]
            cause = "changes its batch size on the way" if len(sizes) > 1 else cause
            causes[place] = f"the run in {file} {cause}"
    if target is None and len(causes) == len(starts):
        raise account.error(f"{causes[0]}, and no run has a final loss; give --target")
    account.leave_out(causes, starts)
    return runs


def _outcome(run: Run, reports: Sequence[Report], target: float | None) -> Run:
    judge = Judge(run, target)
    for report in reports:
        if not judge.status.has_ended:
            judge.add(report._asdict())
    if judge.status.has_ended:
        return judge.record()
    judge.finish()
    run = judge.record()
    if run.status == Status.EXHAUSTED:  # Its reports end before it was meant to.
        return dataclasses.replace(run, status=Status.STOPPED)
    return run


def _sweeps(ended: Sequence[Ended], options: ReadingOptions, account: Table) -> list[Sweep]:
    """Those of one group. Where rates differ, each size is taken at its best, as in a search."""
    target, lengths = options.target, {x.length for x in ended}
    length = lengths.pop() if len(lengths) == 1 else None
    is_tuned = len({x.run.learning_rate for x in ended}) > 1
    runs = [dataclasses.replace(x.run, rate_rule="tuned" if is_tuned else None) for x in ended]
    runs = as_measured(runs, target or 0)
    if target is None:
        ended = [x._replace(run=run, length=length) for x, run in zip(ended, runs, strict=True)]
        sweeps = sweeps_on_equal_data(ended, account, options.overhead)
    else:
        sweeps = [Sweep(Target(target, f"{REPORTED} loss"), runs, tokens_per_example=length)]
    is_sparse = is_tuned or any(run.status == Status.STOPPED for run in runs)
    traits: dict[str, Any] = {"rate_varies": is_tuned, "rate_is_held": True, "is_sparse": is_sparse}
    return [dataclasses.replace(sweep, **traits) for sweep in sweeps]
