"""A module for each tool, which knows its files. Its `read` yields a `Log` for each run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs import names
from cbs_jax.logs.table import LOG_NAME, Table

# Among the settings: the batches that an update accumulates, the devices that each have such a
# batch, and the size up to which the tool accumulates by itself.
BATCHES, DEVICES, NOMINAL = "accumulated batches", "data-parallel devices", "nominal batch"
# In place of a number of devices: the tool's record is silent, or says only that there are several.
UNRECORDED, SEVERAL = 0, -1
# Among the columns: the step at which the run was meant to end.
PLANNED = "planned end"


class Log(NamedTuple):
    """One run, or the `fault` that keeps it from being read. It is named after its `path`."""

    path: Path
    table: Table
    settings: Mapping[str, Any] = {}
    fault: str = ""


def broken(path: Path, fault: object) -> Log:
    return Log(path, Table(str(path), pd.DataFrame()), fault=str(fault))


def each(paths: Iterable[Path], read: Callable[[Path], Log]) -> Iterator[Log]:
    """Reads a run from each path. One that fails does not stop the others."""
    for path in paths:
        try:
            log = read(path)
            # Text in place of a number would otherwise only show once the runs are one table.
            for name in filter(None, map(log.table.find, ("steps", "loss"))):
                cure = "correct that line, or if this is a text log, give --line-pattern"
                log.table.require(log.table.is_numeric(name), name, cure)
            yield log
        except (InputError, OSError) as error:
            yield broken(path, error)


def without_second_evaluations(frame: pd.DataFrame, step: str, loss: str) -> pd.DataFrame:
    """Drops the rows that have `loss` again for the step at which it was last logged."""
    if not {step, loss} <= {*frame}:
        return frame
    steps = frame[step][frame[loss].notna()].dropna()
    return frame.drop(steps.index[steps == steps.shift()])


def stacked(logs: Iterable[Log], root: Path) -> Table:
    """The runs under `root` as one long table, with their settings beside it."""
    frames, settings, spellings = {}, {}, dict[str, str]()
    logs = list(logs)
    filled = [log for log in logs if len(log.table)]
    if not filled:
        faults = (log.fault for log in logs if log.fault)
        raise InputError(next(faults, f"the logs in {root} hold no step with a loss"))
    if len({log.table.unit for log in filled}) > 1:
        raise InputError(f"the runs in {root} count their steps in different units; name a part")
    for path, table, own, _ in filled:
        name = path.relative_to(root).as_posix() if root in path.parents else path.resolve().name
        frame = table.frame.rename(columns=lambda x: spellings.setdefault(x.casefold(), x))
        frame = frame.loc[:, ~frame.columns.duplicated()].assign(**{LOG_NAME: name})
        frames[table.source] = frame if table.find("run") else frame.assign(run=name)
        settings[name] = {x if " " in x else f"config.{x}": value for x, value in own.items()}
    about = pd.DataFrame(settings.values(), index=list(settings))
    for name in names.having(about, "learning rate"):
        about[name] = pd.to_numeric(about[name], errors="coerce")
    about = about.dropna(axis=1, how="all")
    causes = (x.fault or f"{x.table.source} has no step" for x in logs if not len(x.table))
    notes = [f"Left out: {cause.rsplit('; ', 1)[0]}." for cause in causes]
    return Table(
        str(root),
        pd.concat(frames),
        table.place,
        table.delimiter,
        is_of_curves=table.is_of_curves,
        unit=table.unit,
        settings=about if about.size else None,
        notes=notes + [note for log in filled for note in log.table.notes],
        used={LOG_NAME: "", PLANNED: ""},
    )
