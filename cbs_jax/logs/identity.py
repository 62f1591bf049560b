"""Completes a table of runs from the user's own table, a tool's settings or the runs' names."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cbs_jax.logs import names
from cbs_jax.logs.formats.log import BATCHES, DEVICES, EPOCH_STEPS, LOG_NAME
from cbs_jax.logs.names import listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.sources import load_table
from cbs_jax.logs.table import Table

# The column of what remains of a run's name, once its settings are taken out.
REMAINDER = "rest of the name"
# What the columns of a pattern's own labels start with.
LABEL = "label "
_START = r"(?<![a-z])"
# Not bs1k, bs2^10 or bs1,024, whose first digits are not the size.
_WHOLE = r"(?![\dkm^]|[.,]\d)"
_USUAL = {
    "batch size": rf"{_START}(?:batch[-_ ]?size|batch|g?bsz?|b)[-_=: ]*(\d+){_WHOLE}|^(\d+)$",
    "learning rate": rf"{_START}(?:lr|learning[-_ ]?rate)[-_=: ]*(\d*\.?\d+(?:e-?\d+)?)",
    "seed": rf"{_START}(?:seed|s|trial|rep)[-_=: ]*(\d+)",
}
_COUNTERS = rf"{_START}(version|ga|accum)[-_=]?\d+"
_ROLES = *_USUAL, *names.GROUP_ROLES


def completed(runs: Table, options: ReadingOptions) -> Table:
    """`runs`, which has a row for each, with columns for their settings."""
    own = runs.own(options.batch_column) if options.batch_column else runs.find("batch size")
    if own:
        if options.runs is not None or options.pattern is not None:
            runs.notes.append(f"{quoted(own)} is used, and not --runs or --pattern.")
        return runs
    index, column = runs.frame.index, runs.find("run", runs.own(options.run_column))
    called = runs.labels(column, "run name").tolist() if column else [_name_of(runs)] * len(runs)
    recorded = pd.DataFrame(index=index)
    if runs.settings is not None:
        recorded = runs.settings.loc[runs.cells(LOG_NAME)].set_axis(index)
    # What a tool's size leaves out does not apply to a size from elsewhere.
    others = recorded[[x for x in recorded if not (x in (DEVICES, EPOCH_STEPS) or "accum" in x)]]
    if options.runs is not None:
        about = _looked_up(called, runs, options)
        return about.holding(_joined(about.frame, others, runs.frame))

    parsed = [_parse(name, options.pattern) for name in called]
    named, tool = pd.DataFrame(parsed, index), runs.holding(recorded)
    lacking = [
        name for name, parts in zip(called, parsed, strict=True) if "batch size" not in parts
    ]
    size = tool.find("batch size", tool.own(options.batch_column), "--batch-column")
    if size and not options.pattern and (lacking or not _says_more(named, tool, size, options)):
        return runs.holding(_joined(recorded, named, runs.frame))
    if options.batch_column:
        runs.named(options.batch_column)
    if lacking:
        raise runs.error(
            f"found no batch size for {quoted(lacking[0])}; name its column with --batch-column, "
            r"or give a table of runs with --runs, or a --pattern such as 'bs(\d+)' for the names"
        )
    example = ", ".join(f"{key} {value}" for key, value in parsed[0].items() if value)
    runs.notes.append(f"Settings come from the run names: {quoted(called[0])} has {example}.")
    return runs.holding(_joined(named, others, runs.frame))


def states_a_size(name: str) -> bool:
    """Whether a name holds a batch size in one of the usual spellings."""
    return re.search(_USUAL["batch size"], name, re.IGNORECASE) is not None


def _name_of(runs: Table) -> str:
    """A lone file's run is named after it, and if need be after its folder."""
    file = Path(runs.source).absolute()
    is_enough = states_a_size(file.stem) or not file.exists()
    return file.stem if is_enough else f"{file.parent.name}/{file.stem}"


def _says_more(named: pd.DataFrame, tool: Table, size: str, options: ReadingOptions) -> bool:
    """Whether the names have the whole batch, where the tool has only one device's, or none."""
    factors = named["batch size"].to_numpy(float) / tool.numbers(size)
    known = np.nanprod([tool.numbers(x) for x in (BATCHES, DEVICES) if x in tool.names], axis=0)
    is_larger = options.devices is None and (factors % 1 == 0).all() and (factors > known).any()
    # One number in every name may be a model's, as in vit-b32.
    is_larger &= named["batch size"].nunique() > 1
    return not options.batch_column and bool(is_larger or np.isnan(factors).any())


def _joined(*frames: pd.DataFrame) -> pd.DataFrame:
    """The frames side by side, where an earlier one's column displaces others for its role."""
    joined, *others = frames
    for frame in others:
        taken = [role for role in _ROLES if names.best(joined, role)]
        new = [x not in joined and all(names.rank(x, y) is None for y in taken) for x in frame]
        joined = pd.concat([joined, frame.loc[:, new].set_axis(joined.index)], axis=1)
    return joined


def _looked_up(called: Sequence[str], runs: Table, options: ReadingOptions) -> Table:
    """The row of the user's table for each run, by its name or ID, or by a folder of its path."""
    about = load_table(options.runs, dataclasses.replace(options, line_pattern=None), "--runs")
    given = about.own(options.run_column)
    columns = [given] if given else [x for x in about.names if names.rank(x, "run") is not None]
    if not (columns and about.find("batch size", options.batch_column)):
        raise about.error(
            f"the table of runs needs a name and a batch size, and has {listed(about.names)}; "
            "name them with --run-column and --batch-column"
        )
    rows: dict[str, set[int]] = {}
    for column in columns:
        for row, name in enumerate(about.labels(column, "run name")):
            rows.setdefault(name, set()).add(row)
    ids = [runs.text(x) for x in runs.names if names.rank(x, "run") == 1] or [called]
    found = []
    for name, own_id in zip(called, ids[0], strict=True):
        near = (rows[x] for x in rows if x.startswith(f"{name}/") or name.startswith(f"{x}/"))
        matches = rows.get(own_id) or rows.get(name) or set().union(*near)
        if len(matches) != 1:
            problem = "several rows" if matches else "no row"
            raise about.error(f"found {problem} for {quoted(name)}; give one for every run")
        found.append(min(matches))
    runs.notes += about.notes
    return dataclasses.replace(
        about, frame=about.frame.iloc[found], notes=runs.notes, used=runs.used
    )


def _parse(name: str, pattern: str | None) -> dict[str, str]:
    """What a run's name says. A named group that is no usual setting is a label."""
    parts, rest = {}, name
    if pattern is not None and (match := re.search(pattern, name)):
        for key, value in match.groupdict("").items():
            parts[next((x for x in _USUAL if names.rank(key, x) is not None), LABEL + key)] = value
        if unnamed := set(range(1, match.re.groups + 1)) - set(match.re.groupindex.values()):
            parts.setdefault("batch size", match[min(unnamed)])
        spans = [range(*match.span(group)) for group in range(1, match.re.groups + 1)]
        rest = "".join(c for i, c in enumerate(name) if not any(i in span for span in spans))
    for role, usual in _USUAL.items():
        matches = list(re.finditer(usual, rest, re.IGNORECASE))
        # "b1" may be Adam's, so a longer spelling wins. Two equal spellings settle nothing.
        matches = [m for m in matches if re.match(r"(?i)b[as]|g", m[0])] or matches
        if len(matches) == 1 and role not in parts and not (role == "batch size" and pattern):
            parts[role] = next(filter(None, matches[0].groups()))
            rest = rest[: matches[0].start()] + rest[matches[0].end() :]
    rest = re.sub(r"([-_/, ])[-_/, ]+", r"\1", re.sub(_COUNTERS, "", rest)).strip("-_/, ")
    has_labels = any(key not in _USUAL for key in parts)
    return {key: x for key, x in parts.items() if x} | ({} if has_labels else {REMAINDER: rest})
