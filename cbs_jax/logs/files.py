"""One file as text, as a table or as settings."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd
import yaml

from cbs_jax.decoding import decoded
from cbs_jax.errors import InputError
from cbs_jax.logs.delimited import read_delimited
from cbs_jax.logs.records import JSON_START, read_json
from cbs_jax.logs.table import Table

MAX_BYTES = 200_000_000
SETTINGS_FILE = re.compile(r"(hparams|args|opt|params|config)\.(json|ya?ml)")
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a spreadsheet, zip archive or checkpoint; give a CSV",
    (b"\x1f\x8b", b"\xfd7zXZ", b"BZh9", b"\x28\xb5\x2f\xfd"): "compressed; unpack it first",
    (b"PAR1", b"ARROW1"): "Parquet or Arrow; save it as CSV, or pass its data frame to cbs.fit",
    (b"SQLite format",): "a database, such as MLflow's; export the metric and the runs as CSV",
    (b":W&B",): "a run of Weights & Biases; export its chart as CSV",
    (b"\x80\x02", b"\x80\x04", b"\x80\x05", b"\x93NUMPY", b"\x89HDF"): "saved arrays or objects; "
    "load them, and pass the values to cbs.fit",
    (b"%PDF", b"\x89PNG", b"<!DOCTYPE", b"<!doctype", b"<html"): "a page or image; give its data",
}


def check_size(size: int, source: Path) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{source} is over the limit of {MAX_BYTES // 10**6} MB; "
            "export fewer columns, or every tenth step"
        )


def read_text(file: Path) -> str:
    """The file with plain line ends. One that is not text is refused as what it seems to be."""
    check_size(file.stat().st_size, file)
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    check_size(len(data), file)  # A pipe has no size until it is read.
    for signatures, kind in _OTHER_FORMATS.items():
        if data.startswith(signatures):
            raise InputError(f"{file} seems to be {kind}")
    # Files that were joined keep a byte-order mark each, and pasted text brings invisible spaces.
    text = decoded(data, file).replace("\ufeff", "").replace("\u200b", "")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_table(text: str, file: Path, given_names: Collection[str] = ()) -> Table:
    if not text.strip():
        raise InputError(f"{file} is empty; give a table of batch size and steps, or loss curves")
    if JSON_START.match(text):
        return read_json(text, str(file))
    return read_delimited(text, str(file), given_names)


def read_curve(file: Path) -> Table:
    """The table in a log that may still be growing."""
    return parse_table(read_text(file), file).whole()


def read_document(file: Path) -> dict[str, Any]:
    """A file of YAML or JSON as flat text values. Tags such as `!!python/object` have no effect."""
    try:
        document = yaml.load(read_text(file).expandtabs(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{file} is not YAML or JSON; mend it, or move it away") from None
    flat = pd.json_normalize([document] if type(document) is dict else [], max_level=3)
    values = {name: cells[0] for name, cells in flat.items()}
    lists = {k: x for k, x in values.items() if type(x) is list and {*map(type, x)} == {str}}
    texts = {name: value for name, value in values.items() if isinstance(value, str)}
    return texts | {name: ",".join(value) for name, value in lists.items()}


def settings_beside(folder: Path) -> dict[str, Any]:
    """What the usual files of settings in a run's folder hold."""
    files = sorted(file for file in folder.iterdir() if SETTINGS_FILE.fullmatch(file.name))
    return {name: value for file in files for name, value in read_document(file).items()}
