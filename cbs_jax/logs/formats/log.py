"""What every format yields, and how those become one table."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs import names
from cbs_jax.logs.table import Table

# Among the settings: the batches that an update accumulates, the devices that each have such a
# batch, and the updates in an epoch.
BATCHES, DEVICES, EPOCH_STEPS = "accumulated batches", "number of devices", "updates an epoch"
# The column that has each row's key to the settings.
LOG_NAME = "name of the log"


class Log(NamedTuple):
    """One run. It is named after its `path`."""

    path: Path
    table: Table
    settings: Mapping[str, Any] = {}


def stacked(logs: Iterable[Log], root: Path) -> Table:
    """The runs under `root` as one long table, with their settings beside it."""
    frames, settings = {}, {}
    logs = list(logs)
    filled = [log for log in logs if len(log.table)]
    for path, table, own in filled:
        name = path.relative_to(root).as_posix() if root in path.parents else path.resolve().name
        frame = table.frame.loc[:, ~table.frame.columns.duplicated()].assign(**{LOG_NAME: name})
        frames[table.source] = frame if table.find("run") else frame.assign(run=name)
        settings[name] = {x if " " in x else f"config.{x}": value for x, value in own.items()}
    if not frames:
        raise InputError(f"the logs in {root} hold no step with a loss")
    if len({log.table.unit for log in filled}) > 1:
        raise InputError(f"the runs in {root} count their steps in different units; name a part")
    about = pd.DataFrame(settings.values(), index=list(settings))
    for name in (name for name in about if names.rank(name, "learning rate") is not None):
        about[name] = pd.to_numeric(about[name], errors="coerce")
    about = about.dropna(axis=1, how="all")
    return Table(
        str(root),
        pd.concat(frames),
        table.place,
        table.delimiter,
        is_of_curves=table.is_of_curves,
        unit=table.unit,
        settings=about if about.size else None,
        notes=[note for log in logs for note in log.table.notes],
        used={LOG_NAME: ""},
    )
