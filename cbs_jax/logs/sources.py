"""From a path or a Python value to one table."""

import collections
import contextlib
import os
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cbs_jax.errors import InputError
from cbs_jax.logs import names
from cbs_jax.logs.files import SETTINGS_FILE, check_size, parse_table, read_text, settings_beside
from cbs_jax.logs.formats import (
    Log,
    broken,
    each,
    huggingface,
    lightning,
    mlflow,
    mlperf,
    stacked,
    study,
    summaries,
    tensorboard,
    text,
)
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.records import JSON_START, from_values
from cbs_jax.logs.table import Table
from cbs_jax.text import counted


class Format(NamedTuple):
    """A tool's files are known by their names, and by one of the names `beside` them, if any."""

    tool: str
    read: Callable[[Sequence[Path]], Iterator[Log]]
    name: str
    beside: Sequence[str] = (".",)
    check: Callable[[Path], bool] = bool

    def has(self, file: Path) -> bool:
        is_named = re.fullmatch(self.name, file.name) is not None
        is_placed = is_named and any((file.parent / name).exists() for name in self.beside)
        return is_placed and self.check(file)


def _by_file(read: Callable[[Path], Log]) -> Callable[[Sequence[Path]], Iterator[Log]]:
    return lambda files: each(files, read)


# TensorBoard is last, since the others may write events too.
FORMATS = (
    Format("Hugging Face", huggingface.read, r"trainer_state\.json"),
    Format("Lightning", _by_file(lightning.read), r"metrics\.csv", ["hparams.yaml"]),
    Format(
        "Ultralytics", _by_file(summaries.read_yolo), r"results\.csv", ["args.yaml", "opt.yaml"]
    ),
    Format("timm", _by_file(summaries.read_timm), r"summary\.csv", ["args.yaml"]),
    Format("Ray Tune", summaries.read_ray, r"progress\.csv|result\.json", ["params.json"]),
    Format("MLflow", mlflow.read_databases, r".*\.(db|sqlite3?)", check=mlflow.is_database),
    Format("MLflow", mlflow.read_folders, r"meta\.yaml", ["metrics"]),
    Format("TensorBoard", tensorboard.read, r".*tfevents.*"),
)
# Of any other folder, the first of these kinds that it has is read.
_SUFFIXES = r"\.(csv|tsv|jsonl?|ndjson)", r"\.(log|out)", r"\.txt", r"\.(db|wandb|parquet|xlsx|gz)"


def load_table(source: Any, options: ReadingOptions, called: str = "the data") -> Table:
    """The source's rows. The table's first note says what the source is."""
    if isinstance(source, str | os.PathLike):
        try:
            table, origin = _from_path(Path(source).expanduser(), options)
        except OSError as error:
            place = error.filename or source
            raise InputError(f"cannot read {place}: {error.strerror}; check the path") from None
    else:
        table, origin = from_values(source, called), f"a {type(source).__name__}"
    if not len(table):
        raise table.error(f"there are no rows{' under the header' * bool(table.names)}; add runs")
    table.decimal, table.given = options.decimal, options.columns
    table.notes.insert(0, f"Source: {table.source}, {counted(len(table), 'row')}, from {origin}.")
    return study.read(table, options) if study.is_table(table) else table


def _from_path(path: Path, options: ReadingOptions) -> tuple[Table, str]:
    root, files = (path, files_in(path)) if path.is_dir() else (path.parent, [path])
    for tool in () if options.line_pattern else FORMATS:
        own = list(filter(tool.has, files))
        if size := sum(file.stat().st_size for file in own):
            check_size(size, path)
            found = list(tool.read(own))
            table = stacked(_with_sizes(found, root, options), root)
            table.is_of_curves = True
            if other := unread_log(set(files) - set(own), {log.path for log in found}):
                table.notes.append(f"Only {tool.tool}'s logs are read, and so not {other}.")
            return table, f"{tool.tool}'s logs"
    if not path.is_dir():
        return _from_file(path, options), "a file"
    own = _plain_files(path, files, options)
    check_size(sum(file.stat().st_size for file in own), path)
    return stacked(_same_tables(own, options), root), counted(len(own), "file")


def unread_log(files: Iterable[Path], read: set[Path]) -> Path | None:
    """A tool's log among the `files` that is in none of the folders which were `read`."""
    logs = (file for file in files if any(tool.has(file) for tool in FORMATS))
    return min((file for file in logs if read.isdisjoint(file.parents)), default=None)


def _plain_files(folder: Path, files: Sequence[Path], options: ReadingOptions) -> list[Path]:
    """The tables or text logs in a folder that is no tool's."""
    for file in files:
        if file.name == "runs.csv" and file.with_name("settings.json").exists():
            raise InputError(f"{folder} has scans deep inside it; name them, such as {file.parent}")
    runs = Path(options.runs).resolve() if isinstance(options.runs, str | os.PathLike) else None
    files = [x for x in files if not SETTINGS_FILE.fullmatch(x.name) and x.resolve() != runs]
    files = [x for x in files if x.name != "extrapolation.json"]
    kinds = ([x for x in files if re.fullmatch(kind, x.suffix.lower())] for kind in _SUFFIXES)
    # A run that failed at once leaves an empty file, which shows nothing of what the others are.
    tables, logs, *rest = (x if any(file.stat().st_size for file in x) else [] for x in kinds)
    if options.line_pattern:
        tables = []
    elif options.wants_curves and any(map(_is_log, logs)):
        tables = [x for x in tables if x.suffix != ".json"]  # Beside a log, it is only a summary.
    if own := next(filter(None, (tables, logs, *rest)), []):
        return own
    raise InputError(f"{folder} holds no scan, tables or logs that can be read; name a file")


def _with_sizes(logs: Sequence[Log], root: Path, options: ReadingOptions) -> Iterator[Log]:
    """Where a tool records the size, a run without one is broken, or of other work."""
    recorded = [names.having((f"config.{x}" for x in log.settings), "batch size") for log in logs]
    is_given = options.runs is not None or options.pattern or options.batch_column
    is_usual = sum(map(bool, recorded)) > 1 and not is_given
    for log, size in zip(logs, recorded, strict=True):
        is_named = names.states_a_size(os.path.relpath(log.path, root))
        if is_usual and len(log.table) and not (size or is_named or log.table.find("batch size")):
            yield broken(log.path, f"{log.path} records no batch size")
        else:
            yield log


def files_in(folder: Path) -> list[Path]:
    """Those that are not hidden, with a folder's own before those of the folders in it."""
    shown = (x for x in folder.rglob("*") if "/." not in f"/{x.relative_to(folder).as_posix()}")
    return sorted(filter(Path.is_file, shown), key=lambda file: (file.parent, file.name))


def _is_log(file: Path) -> bool:
    with contextlib.suppress(InputError):
        return text.seems_like_log(read_text(file))
    return False


def _from_file(file: Path, options: ReadingOptions, is_log: bool = False) -> Table:
    content = read_text(file)
    if options.line_pattern:
        return text.read(content, file, options.line_pattern)
    if ":::MLLOG" in content:
        return mlperf.read_log(content, file, has_target=options.target is not None)
    if (is_json := JSON_START.match(content)) and mlperf.POINTS.search(content[:10_000]):
        return mlperf.read_points(content, file)
    if not is_json and (is_log or text.seems_like_log(content)):
        return text.read(content, file, None)
    columns = options.batch_column, options.loss_column, options.run_column
    return parse_table(content, file, [*filter(None, columns), *options.steps_column, *options.by])


def _same_tables(files: Sequence[Path], options: ReadingOptions) -> Iterator[Log]:
    """Files of one run each, as Keras writes them and as TensorBoard downloads them."""
    # The text log of a run that crashed may have nothing to show that it is one.
    are_logs = not re.fullmatch(_SUFFIXES[0], files[0].suffix) and any(map(_is_log, files[:9]))
    neighbours = collections.Counter(file.parent for file in files)

    def read(file: Path) -> Log:
        table = _from_file(file, options, are_logs)
        settings = settings_beside(file.parent) if neighbours[file.parent] == 1 else {}
        return Log(file.with_suffix(""), table.whole() if options.wants_curves else table, settings)

    logs = list(each(files, read))
    plain = [x for x in logs if len(x.table) and not (x.table.is_of_curves or x.table.unit)]
    columns = {x.table.source: frozenset(map(str.casefold, x.table.names)) for x in plain}
    usual = statistics.mode(columns.values() or [frozenset[str]()])
    # A run that crashed before its first evaluation lacks a column or two.
    odd = [name for name, own in columns.items() if not (own <= usual or usual <= own)]
    if odd and 2 * len(odd) >= len(plain):
        raise InputError(
            f"{odd[0]} and the files beside it have different columns; "
            "name one file, or a folder that holds only the runs"
        )
    for log in logs:
        is_odd = log.table.source in odd
        yield broken(log.path, f"{log.table.source} has other columns") if is_odd else log
