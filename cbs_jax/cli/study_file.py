"""Reads a study file, whose keys are the names of flags."""

import tomllib
from pathlib import Path
from typing import Any

from cbs_jax.decoding import decoded
from cbs_jax.errors import InputError, check_local, unknown_name
from cbs_jax.text import in_bytes

MAX_STUDY_BYTES, MAX_STUDY_DEPTH = 2**20, 16
_ALIASES = {"optimizers": "optimizer", "learning_rates": "lr", "learning_rate": "lr"}
_PATHS = ("data", "problem", "out", "cache_dir", "reference")


def read_study_file(file: Path, names: list[str]) -> dict[str, Any]:
    """The file's values by flag, each one of `names`. Paths in it start from its own folder."""
    try:
        with check_local(file).open("rb") as stream:
            raw = stream.read(MAX_STUDY_BYTES + 1)
        if len(raw) > MAX_STUDY_BYTES:
            raise InputError(
                f"the study file {file} is over the limit of {in_bytes(MAX_STUDY_BYTES)}"
            )
        document = tomllib.loads(decoded(raw, file))
        if _depth(document) > MAX_STUDY_DEPTH:
            raise RecursionError
    except InputError:
        raise
    except RecursionError:
        raise InputError(
            f"the study file {file} nests values more than {MAX_STUDY_DEPTH} deep; flatten it"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read the study file {file}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"the study file {file} is not TOML: {error}") from None
    study = {}
    for key, value in document.items():
        name = _ALIASES.get(key.replace("-", "_"), key.replace("-", "_"))
        if name not in names:
            raise InputError(f"{file}: {unknown_name('key', key, names)}")
        if name in study:
            raise InputError(f"{file} sets {name} twice; keep one")
        if name in _PATHS and isinstance(value, str):
            beside = file.parent / check_local(value)
            may_be_a_name = name in ("data", "reference")
            value = value if may_be_a_name and not beside.exists() else str(beside)
        if name == "batch_sizes":
            sizes = value.split(",") if isinstance(value, str) else value
            value = [_beside(file, x) for x in sizes] if isinstance(sizes, list) else value
        study[name] = value
    return study


def _beside(file: Path, size: Any) -> Any:
    is_file = isinstance(size, str) and size.strip().endswith(".json")
    return str(file.parent / check_local(size.strip())) if is_file else size


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
