"""TensorBoard's event files: their scalars, and their hparams."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from cbs_jax.errors import InputError
from cbs_jax.logs.files import settings_beside
from cbs_jax.logs.formats import Log, broken, lightning
from cbs_jax.logs.table import Table

# A record has its length and two checksums around it.
_FRAME_BYTES = 16
# Only the first value of a tag need name its plugin.
_SCALARS = "scalars", ""
_OF_LIGHTNING = "accumulate_grad_batches", "trainer.devices"
Row = tuple[str, int, float, float]


def read(files: Sequence[Path]) -> Iterator[Log]:
    """A folder is a run, but Keras splits one in two, and PyTorch gives hparams their own."""
    frames: dict[Path, list[pd.DataFrame]] = {}
    hparams: dict[Path, dict[str, Any]] = {}
    notes: list[str] = []
    for folder, own in itertools.groupby(files, lambda file: file.parent):
        try:
            frame, settings = _read_folder(list(own), notes)
        except InputError as error:
            yield broken(folder, error)
            continue
        is_summary = settings and not frame["tag"].duplicated().any() and folder.parent in frames
        if folder.name in ("train", "validation") and frame["tag"].str.match("epoch_").any():
            frame, folder = frame.assign(tag=f"{folder.name}/" + frame["tag"]), folder.parent
        hparams.setdefault(folder.parent if is_summary else folder, {}).update(settings)
        frames.setdefault(folder, []).extend([frame] * (len(frame) and not is_summary))
    for folder, parts in frames.items():
        if parts:
            # PyTorch's add_scalars makes a folder for each curve of a run.
            inherited = (shared := hparams.get(folder.parent)) and shared | {"curve": folder.name}
            settings = settings_beside(folder) | (hparams.get(folder) or inherited or {})
            table = Table(str(folder), pd.concat(parts, ignore_index=True), notes=notes)
            tags = set(table.frame["tag"].unique())
            has_arguments = any(name.endswith(_OF_LIGHTNING) for name in settings)
            if has_arguments or "hp_metric" in tags or (folder / "hparams.yaml").exists():
                table.frame = table.frame[table.frame["tag"] != "hp_metric"]
                yield lightning.as_log(folder, table, settings, "epoch" in tags)
            else:
                yield Log(folder, table, settings)


def _read_folder(files: Sequence[Path], notes: list[str]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """As in TensorBoard, a restart discards what was logged from its step on."""
    try:
        from tensorboard.plugins.hparams import metadata
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("for event files, pip install 'cbs-jax[tensorboard]'") from None
    rows: list[Row] = []
    settings, discarded = dict[str, Any](), 0
    for file in files:
        new, purged_from = list[Row](), math.inf
        for event in _events(file, notes):
            if event.session_log.status == event.session_log.START:
                new = [x for x in new if x[1] < event.step]
                purged_from = min(purged_from, event.step)
            for value in event.summary.value:
                plugin = value.metadata.plugin_data
                if value.HasField("simple_value"):
                    new.append((value.tag, event.step, value.simple_value, event.wall_time))
                elif value.tag == metadata.SESSION_START_INFO_TAG:
                    given = metadata.parse_session_start_info_plugin_data(plugin.content).hparams
                    settings |= {key: getattr(x, x.WhichOneof("kind")) for key, x in given.items()}
                elif value.HasField("tensor") and plugin.plugin_name in _SCALARS:
                    array = make_ndarray(value.tensor)  # As TensorFlow 2 writes a scalar.
                    if array.dtype.kind in "fiu" and not array.ndim:
                        new.append((value.tag, event.step, float(array), event.wall_time))
        starts = {tag: step for tag, step, _, _ in reversed(new)}
        kept = [x for x in rows if x[1] < min(starts.get(x[0], math.inf), purged_from)]
        rows, discarded = kept + new, discarded + len(rows) - len(kept)
    if discarded:
        notes.append(f"{files[0].parent} was restarted, which discards {discarded:,} values.")
    frame = pd.DataFrame(rows, columns=["tag", "step", "value", "wall time"])
    return frame.astype({"tag": str}), settings


def _events(file: Path, notes: list[str]) -> Iterator[Any]:
    """The events up to the first bad checksum, at which the loader stops in silence."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    position = 0
    for record in RawEventFileLoader(str(file.resolve())).Load():
        position += len(record) + _FRAME_BYTES
        yield Event.FromString(record)
    with file.open("rb") as stream:
        stream.seek(position)
        rest = stream.read()
    length = int.from_bytes(rest[:8], "little")
    if len(rest) >= length + _FRAME_BYTES or length >> 32:
        raise InputError(f"{file} is damaged at byte {position:,}; copy it again, or remove it")
    if rest:
        notes.append(f"{file} is cut short, and is read up to there.")
