"""From whatever a user has, scans or tables, to the prediction for a larger run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cbs_jax.analysis.laws.extrapolation import Extrapolation, Wanted, extrapolate_sweeps
from cbs_jax.analysis.question import Question
from cbs_jax.core.options import DEFAULT_OVERHEAD
from cbs_jax.errors import InputError, check_local
from cbs_jax.results.scan import ScanResult, notes_on
from cbs_jax.results.sweeps import check_comparable, sweeps_of
from cbs_jax.store.folder import Folder, load

# An empty file in the folder of a ladder that has rungs to go.
UNFINISHED = ".unfinished"
_PATH = str, os.PathLike


def extrapolate(
    source: Any,
    wanted: Wanted,
    overhead: float | None,
    multiple_of: int | None,
    reference_batch: int,
    reading: dict[str, Any],
    assume_unchanged: bool,
) -> Extrapolation:
    """Predicts for the `wanted` run, reading any tables with the keywords in `reading`."""
    sources = list(_opened(source))
    scans = [x for x in sources if isinstance(x, ScanResult)]
    if reading and len(scans) == len(sources):
        raise InputError(f"{min(reading)} is for reading tables, and these are scans; drop it")
    check_comparable(scans, assume_unchanged)
    overhead = _shared(scans, "overhead") or DEFAULT_OVERHEAD if overhead is None else overhead
    question = Question(
        overhead, _shared(scans, "multiple_of") if multiple_of is None else multiple_of
    )
    sweeps = [sweep for scan in scans for sweep in sweeps_of(scan, question)]
    notes = [note for scan in scans for note in notes_on(scan)]
    for table in (x for x in sources if not isinstance(x, ScanResult)):
        from cbs_jax.logs.scales import read_sweeps  # Only tables need pandas.

        own, account = read_sweeps(table, question, **reading)
        sweeps, notes = sweeps + own, notes + account
    return extrapolate_sweeps(sweeps, wanted, question, reference_batch, dict.fromkeys(notes))


def _shared(scans: Sequence[ScanResult], option: str) -> Any:
    """The value of an option, if all the scans have the same."""
    values = {scan.settings["options"].get(option) for scan in scans}
    return values.pop() if len(values) == 1 else None


def checked_folder(out: str | os.PathLike[str]) -> Path:
    """The folder for a prediction's files, unless they would replace anyone else's page."""
    folder = check_local(out)
    is_own = (folder / "extrapolation.json").exists()
    if Folder(folder).holds_a_scan() or ((folder / "report.html").exists() and not is_own):
        raise InputError(
            f"{folder} holds other work, whose page would be lost; name another folder"
        )
    return folder


def _opened(source: Any) -> Iterator[Any]:
    """Each scan or table once. A folder of scans, such as a ladder's, stands for them all."""
    source = list(source) if isinstance(source, Iterator) else source
    is_list = isinstance(source, Sequence) and not isinstance(source, str)
    if is_list and not source:
        raise InputError("give scans, their folders, or a table of runs")
    # A list of rows is one table, and a list of columns by name is several.
    is_several = is_list and all(map(_is_source, source))
    seen = set()
    for each in source if is_several else [source]:
        for found in _folders_or_file(each) if isinstance(each, _PATH) else [each]:
            place = found.folder if isinstance(found, ScanResult) else found
            key = place.resolve() if isinstance(place, Path) else id(found)
            if key not in seen:
                seen.add(key)
                yield (
                    load(found)
                    if isinstance(found, Path) and Folder(found).holds_a_scan()
                    else found
                )


def _folders_or_file(name: str | os.PathLike[str]) -> list[Path]:
    path = check_local(name)
    if (path / UNFINISHED).exists():
        raise InputError(
            f"the ladder in {path} is unfinished; repeat its command, or name its finished rungs"
        )
    inside = [x.parent for x in sorted(path.glob("*/settings.json"))]
    scans = [folder for folder in inside if Folder(folder).holds_a_scan()]
    return [path] if Folder(path).holds_a_scan() else scans or [path]


def _is_source(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(hasattr(x, "__len__") and not isinstance(x, str) for x in value.values())
    return isinstance(value, (*_PATH, ScanResult)) or hasattr(value, "columns")
