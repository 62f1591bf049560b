"""Ray Tune, timm and Ultralytics, which each keep a run's table beside a file of its settings."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from cbs_jax.logs.files import read_curve, settings_beside
from cbs_jax.logs.formats import BATCHES, DEVICES, NOMINAL, SEVERAL, UNRECORDED, Log, each
from cbs_jax.logs.numerals import device_count


def read_ray(files: Sequence[Path]) -> Iterator[Log]:
    """A trial has the same results twice. The JSON also shows settings that change on the way."""
    return each({file.parent: file for file in files}.values(), _ray)


def _ray(file: Path) -> Log:
    table = read_curve(file)
    if not table.axis(logged=True):
        table.frame = table.frame.assign(step=table.frame.get("training_iteration"))
        table.unit = "reports"
    return Log(file.parent, table, settings_beside(file.parent))


def read_timm(file: Path) -> Log:
    """Its batch is one device's. Only some versions of its script record how many there are."""
    settings = settings_beside(file.parent)
    unknown = SEVERAL if settings.get("distributed", "").lower() == "true" else UNRECORDED
    settings[DEVICES] = device_count(settings.get("world_size", "")) or unknown
    settings |= {BATCHES: settings.get("grad_accum_steps"), "drop_last": True}
    return Log(file.parent, read_curve(file), settings)


def read_yolo(file: Path) -> Log:
    """Its batch is that of all devices, and it accumulates until it has about `nbs` examples."""
    table, settings = read_curve(file), settings_beside(file.parent)
    size, nominal = settings.get("batch") or settings.get("batch_size"), settings.pop("nbs", "64")
    if size and (size + nominal).isdecimal() and int(size):
        batches = max(round(int(nominal) / int(size)), 1)
        settings |= {BATCHES: batches, DEVICES: 1, NOMINAL: int(nominal)}
        if batches > 1:
            whole = batches * int(size)
            table.notes.append(f"Batch {size} was accumulated to {whole}, for nbs = {nominal}.")
    # The optimizer "auto" chooses a rate of its own.
    rate = settings.pop("lr0", None)
    settings["lr"] = None if settings.get("optimizer") == "auto" else rate
    return Log(file.parent, table, settings)
