"""How each run was set up: its size, rate, seed and group.

These come from the log's own columns, the user's table of runs, a tool's record or the run's name.
"""

import dataclasses
import functools
import math
import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from cbs_jax.analysis.forms import FEWEST_SIZES
from cbs_jax.core.run import NO_SEED, Floats, Run
from cbs_jax.logs import names
from cbs_jax.logs.formats import BATCHES, DEVICES, study
from cbs_jax.logs.names import GROUP_ROLES, listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.sizes import placements, whole_sizes
from cbs_jax.logs.sources import load_table
from cbs_jax.logs.table import LOG_NAME, Table

# The column of what remains of a run's name, once its settings are taken out.
REMAINDER = "rest of the name"
# What the columns of a pattern's own labels start with.
LABEL = "label "
_COUNTERS = r"(?<![a-z])((version|part)[-_=]?\d+|(resumed?|restart(ed)?)\d*)"
_ROLES = *names.IN_A_NAME, *GROUP_ROLES
_FACTORS = "devices", "nodes", "accumulation"
# Settings that say where and how long a run trains, or that follow from its size.
_INCIDENTAL = re.compile(
    r"(?i)seed|accum|batch.?size|max.?(steps|iters)|(run|exp|config).?name|(?<![a-z])(fold|batch|devices?"
    r"|gpus?|workers|dir|id|time|date|log|logging|save|resume|ckpt|port|host|version|project|output"
    r"|eval|epochs|checkpoint|(?<!lora.)rank|world|nodes|strategy|distributed)(?![a-z])"
)


class RunSettings(NamedTuple):
    """One value a run in each. `table` has a row for each, with all that is known of it."""

    table: Table
    batch_sizes: Floats
    groups: list[dict[str, str]]
    rates: list[float | None]
    seeds: list[int]
    devices: Floats
    microbatches: Floats

    def run(self, row: int, **outcome: Any) -> Run:
        """The run in a row, with what became of it."""
        setup: dict[str, Any] = {"learning_rate": self.rates[row], "seed": self.seeds[row]}
        if self.devices[row] >= 1:
            setup["devices"] = int(self.devices[row])
            setup["microbatch_size"] = int(self.microbatches[row])
        return Run(batch_size=int(self.batch_sizes[row]), **setup | outcome)


def read_settings(runs: Table, options: ReadingOptions) -> RunSettings:
    """The settings of the runs in a table that has a row for each."""
    table = _completed(runs, options)
    sizes = whole_sizes(table, options)
    rates: list[float | None] = [None] * len(table)
    seeds = [NO_SEED] * len(table)
    if name := table.choose("learning rate", "--lr-column"):
        rates = list(map(functools.cache(_as_rate), table.numbers(name, "learning rate").tolist()))
        if 0 < (blank := rates.count(None)) < len(table):
            table.notes.append(f"There is no learning rate for {blank:,} of the runs.")
    if name := table.find("seed"):
        seeds = list(map(functools.cache(as_seed), table.labels(name, "seed").tolist()))
    labels = pd.DataFrame(_read_labels(table, options, sizes), table.frame.index).assign(_="")
    codes = labels.groupby(list(labels), sort=False).ngroup().to_numpy()
    distinct = labels.drop_duplicates().to_dict("records")
    groups = [{name: label for name, label in row.items() if label} for row in distinct]
    by_row = [groups[code] for code in codes.tolist()]
    return RunSettings(table, sizes, by_row, rates, seeds, *placements(table, options, sizes))


def read_lengths(table: Table, options: ReadingOptions) -> Floats:
    """The tokens in an example of each row, from a column or else the option; NaN if unknown."""
    table = table.or_recorded("tokens an example")
    given = np.full(len(table), options.tokens_per_example or np.nan)
    if not (name := table.find("tokens an example")):
        return given
    if names.SETTING.match(name):
        # A tool records whatever it was handed, such as "auto" or -1.
        are_counts = table.text(name).str.fullmatch(r"[1-9][\d.,_]*").all()
        if options.tokens_per_example or not are_counts:
            return given
    lengths = table.counts(name, "tokens an example")
    table.require(~(np.abs(lengths - given) > 0), name, "drop --tokens-per-example, which differs")
    return np.where(np.isnan(lengths), given, lengths)


def run_numbers(table: Table, options: ReadingOptions, *others: str | None) -> np.ndarray:
    """For each row a number, which those share that agree in their settings and `others`."""
    batch = table.find("batch size")
    roles = *GROUP_ROLES, "hyperparameters", "stopping_rule"
    labels = map(table.own, options.by) if options.by else map(table.find, roles)
    keys = [*table.run_columns(), table.own(LOG_NAME), *map(table.find, ("seed", *_FACTORS))]
    keys += [*labels, *others]
    columns = {name: table.text(name).array for name in filter(None, keys)}
    sizes = table.numbers(batch, counts=True) if batch else np.zeros(len(table))
    frame = pd.DataFrame(columns | {"": sizes})
    return np.asarray(frame.groupby(list(frame), sort=False, dropna=False).ngroup())


def _as_rate(value: float) -> float | None:
    """A rate without the noise of float32, so that equal rates compare equal."""
    return None if math.isnan(value) else float(f"{value:.6g}")


def as_seed(text: str) -> int:
    """A seed only tells repeats apart, so any text can stand for one."""
    if match := re.fullmatch(r"(\d{1,39})(\.0)?", text):
        return int(match[1])
    return zlib.crc32(text.encode()) if text else NO_SEED


def _completed(runs: Table, options: ReadingOptions) -> Table:
    """`runs`, which has a row for each, with columns for their settings."""
    own = runs.own(options.batch_column) if options.batch_column else runs.find("batch size")
    if own:
        if options.runs is not None or options.pattern is not None:
            runs.notes.append(f"{quoted(own)} is used, and not --runs or --pattern.")
        return _with_named_factors(runs, own)
    column, tool = runs.find("run"), runs.recorded()
    called = runs.labels(column, "run name").tolist() if column else [_name_of(runs)] * len(runs)
    # What a tool's size leaves out does not apply to a size from elsewhere.
    factors = [x for role in _FACTORS for x in names.having(tool.names, role)]
    others = tool.frame.drop(columns=[DEVICES, BATCHES, *factors], errors="ignore")
    if options.runs is not None:
        about = _looked_up(called, runs, options)
        return about.holding(_joined(about.frame, others, runs.frame))

    parsed = [_parse(name, options.pattern) for name in called]
    named = pd.DataFrame(parsed, runs.frame.index).fillna(dict.fromkeys(_FACTORS, "1"))
    lacking = [name for name, own in zip(called, parsed, strict=True) if "batch size" not in own]
    if options.batch_column and not tool.own(options.batch_column):
        runs.named(options.batch_column)  # It raises, and lists the columns.
    size = tool.choose("batch size", "--batch-column")
    if size and not options.pattern and (lacking or not _says_more(named, tool, size, options)):
        return runs.holding(_joined(tool.frame, named, runs.frame))
    if lacking:
        raise runs.error(
            f"found no batch size for {quoted(lacking[0])}; name its column with --batch-column, "
            r"or give a table of runs with --runs, or a --pattern such as 'bs(\d+)' for the names"
        )
    if size and not options.pattern:  # The names have the whole batch.
        named = named.drop(columns=list(_FACTORS), errors="ignore")
    example = ", ".join(f"{key} {value}" for key, value in parsed[0].items() if value)
    runs.notes.append(f"Settings come from the run names: {quoted(called[0])} has {example}.")
    return runs.holding(_joined(named, others, runs.frame))


def _with_named_factors(runs: Table, size: str) -> Table:
    """A column of sizes that only repeats the 8 of bs8_ga4 may leave the 4 out."""
    called = runs.text(column) if (column := runs.find("run")) else pd.Series()
    if not (len(called) and names.states_a_size(called.iloc[0])):
        return runs
    named = pd.DataFrame([_parse(name, None) for name in called])
    if list(named.get("batch size", ())) != list(runs.text(size)):
        return runs
    return runs.holding(_joined(runs.frame, named.filter(_FACTORS).fillna("1")))


def _name_of(runs: Table) -> str:
    """A lone file's run is named after it, and if need be after its folder."""
    file = Path(runs.source).absolute()
    is_enough = names.states_a_size(file.stem) or not file.exists()
    return file.stem if is_enough else f"{file.parent.name}/{file.stem}"


def _says_more(named: pd.DataFrame, tool: Table, size: str, options: ReadingOptions) -> bool:
    """Whether the names have the whole batch, where the tool has only one device's, or none."""
    factors = named["batch size"].to_numpy(float) / tool.numbers(size)
    recorded = [np.fmax(tool.numbers(x), 1) for x in (BATCHES, DEVICES) if x in tool.names]
    known = np.prod(recorded, axis=0)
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
    columns = about.run_columns()
    if not (columns and about.find("batch size")):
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
            roles = (role for role in names.IN_A_NAME if names.rank(key, role) is not None)
            parts[next(roles, LABEL + key)] = value
        if unnamed := set(range(1, match.re.groups + 1)) - set(match.re.groupindex.values()):
            parts.setdefault("batch size", match[min(unnamed)])
        spans = [range(*match.span(group)) for group in range(1, match.re.groups + 1)]
        rest = "".join(c for i, c in enumerate(name) if not any(i in span for span in spans))
    rest = re.sub(rf"(?i)({names.IN_A_NAME['batch size']})x(?=\d)", r"\1-devices", rest)  # bs8x4
    for role, usual in names.IN_A_NAME.items():
        matches = list(re.finditer(usual, rest, re.IGNORECASE))
        # "b1" may be Adam's, so a longer spelling wins. Two equal spellings settle nothing.
        matches = [m for m in matches if re.match(r"(?i)b[as]|g", m[0])] or matches
        if len(matches) == 1 and role not in parts and not (role == "batch size" and pattern):
            parts[role] = next(filter(None, matches[0].groups()))
            rest = rest[: matches[0].start()] + rest[matches[0].end() :]
    rest = re.sub(r"([-_/, ])[-_/, ]+", r"\1", re.sub(_COUNTERS, "", rest)).strip("-_/, ")
    has_labels = any(key not in names.IN_A_NAME for key in parts)
    return {key: x for key, x in parts.items() if x} | ({} if has_labels else {REMAINDER: rest})


def _read_labels(table: Table, options: ReadingOptions, sizes: Floats) -> dict[str, pd.Series]:
    """The columns that the user names, or else the usual ones and the settings of a sweep."""
    columns = {x.removeprefix(LABEL): x for x in table.names if x.startswith(LABEL)}
    if options.by:
        own = columns | {"name": REMAINDER} if REMAINDER in table.names else columns
        named = (name if name in own else table.named(name) for name in options.by)
        rate = table.find("learning rate")
        return {name: _read(table, own.get(name, name)) for name in named if name != rate}
    for role in (*GROUP_ROLES, "parameters", "target", "benchmark"):
        if (name := table.find(role)) and (role in GROUP_ROLES or _recurs(table.text(name), sizes)):
            columns[role] = name
    if (name := table.find("devices")) and name not in table.used and _is_swept(table, name, sizes):
        columns[name] = name
    labels = {label: _read(table, name) for label, name in columns.items()}
    return _with_swept(labels, table, sizes, options) | study.labels(table, labels.get("optimizer"))


def _with_swept(
    labels: dict[str, pd.Series], table: Table, sizes: Floats, options: ReadingOptions
) -> dict[str, pd.Series]:
    """Adds each setting that was tried at several sizes, beside another value of its own."""
    unread = []
    for name in (x for x in table.names if x not in table.used and not _INCIDENTAL.search(x)):
        is_recorded = bool(names.SETTING.match(name))
        is_setting = is_recorded or name == REMAINDER or names.rank(name, "tuned setting") == 0
        is_from_runs = options.runs is not None and not names.is_known(name)
        is_setting = is_setting or _is_unknown_setting(table, name, sizes, options)
        if not (is_setting or is_from_runs):
            continue
        cells = table.text(name)
        recurs = _recurs(cells, sizes)
        has_rival = recurs and cells.groupby([sizes, *labels.values()]).nunique().max() > 1
        # Where nothing else is known of the runs, names that recur are enough.
        is_only_sign = recurs and name == REMAINDER and not labels and table.settings is None
        if is_setting and (has_rival or is_only_sign):
            labels["name" if name == REMAINDER else name.split(".", 1)[-1]] = _read(table, name)
        elif has_rival or (is_recorded and cells.nunique() > 1):
            unread.append(name)
    if unread:
        table.notes.append(f"The runs also differ in {listed(unread)}; --by would tell them apart.")
    return labels


def _is_unknown_setting(table: Table, name: str, sizes: Floats, options: ReadingOptions) -> bool:
    """Whether a column that is no result was swept, and not along with the rate or the seed."""
    is_result = names.is_loss(name) or names.is_score(name)
    is_named = name in map(table.own, (options.loss_column, *options.steps_column))
    is_doubled = list(table.frame).count(name) > 1
    if is_result or is_named or is_doubled or names.is_known(name):
        return False
    others = map(table.text, filter(None, map(table.find, ("learning rate", "seed"))))
    keys = [cells for cells in others if _recurs(cells, sizes)]
    has_rival = table.text(name).groupby([sizes, *keys]).nunique().max() > 1
    return bool(has_rival) and _is_swept(table, name, sizes)


def _is_swept(table: Table, name: str, sizes: Floats) -> bool:
    """Whether sizes were run again with each of its values, which then are no seeds."""
    pairs = pd.DataFrame({"value": table.text(name).to_numpy(), "size": sizes}).drop_duplicates()
    has_curve = pairs["value"].value_counts() >= FEWEST_SIZES
    return bool(has_curve.sum() > 1 and pairs["size"].duplicated().sum() > 1)


def _recurs(cells: pd.Series, sizes: Floats) -> bool:
    """A label ("adam") differs between runs and recurs at other sizes. An ID does not recur."""
    counts = pd.Series(sizes).groupby(cells.to_numpy()).nunique()
    return len(counts) > 1 and bool(counts.max() > 1)


def _read(table: Table, name: str) -> pd.Series:
    """A column of labels, in which `adam` and `Adam` are one."""
    cells, first = table.labels(name, "group"), dict[str, str]()
    for cell in cells.unique():
        kept = first.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        if cell != kept:
            table.notes.append(f"The label {quoted(cell)} is taken to be {quoted(kept)}.")
            cells = cells.replace(cell, kept)
    return cells
