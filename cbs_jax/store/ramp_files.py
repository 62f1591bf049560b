"""The ramps that won, as the files `ramp.json`, `ramp.2.json` and so on in a results folder."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path

from cbs_jax.core.ramp import as_document
from cbs_jax.results.found_ramps import GroupRamp
from cbs_jax.store.folder import write_atomically, writing


def save_ramps(groups: Iterable[GroupRamp], folder: Path) -> None:
    """Replaces or removes each group's earlier file, and leaves all others as they are."""
    for group in groups:
        own = next((x for x in folder.glob("ramp*.json") if _label_in(x) == group.label), None)
        if group.ramp and group.wins:
            names = (f"ramp{f'.{number}' * (number > 1)}.json" for number in itertools.count(1))
            file = own or next(folder / x for x in names if not (folder / x).exists())
            about = {"label": group.label}
            write_atomically(file, json.dumps(about | as_document(group.ramp), indent=1))
        elif own:
            with writing(own):
                own.unlink()


def _label_in(file: Path) -> object:
    try:
        return json.loads(file.read_bytes())["label"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
