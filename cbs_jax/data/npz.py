"""NumPy's .npz archives, under the array names that people commonly use."""

import math
import re
import zipfile
from pathlib import Path

import numpy as np

from cbs_jax.data import files
from cbs_jax.data.dataset import Array, RawData
from cbs_jax.errors import InputError

_PAIRS = (("x", "y"), ("images", "labels"), ("features", "labels"), ("data", "labels"))
_TRAIN_PATTERNS = ("{}_train", "train_{}", "{}")
_TEST_PATTERNS = tuple(
    pattern
    for split in ("test", "val", "valid", "validation")
    for pattern in (f"{{}}_{split}", f"{split}_{{}}")
)


def read_npz(path: Path) -> RawData:
    """Reads the training arrays, and the test or validation arrays if there are any."""
    with files.reading(path), zipfile.ZipFile(path) as archive:
        members = {re.sub(r"\.npy$", "", name).lower(): name for name in archive.namelist()}
        train = _find_pair(members, _TRAIN_PATTERNS)
        if not train:
            raise InputError(
                f"{path} holds the arrays {list(members)}; "
                "name them x and y, x_train and y_train, or images and labels"
            )
        test = _find_pair(members, _TEST_PATTERNS)
        if not test and (lone := _find_test_array(members)):
            raise InputError(f"{path} holds {lone} without its partner; add that, or remove it")

        try:
            files.check_fits(path, sum(_bytes_needed(archive, name) for name in train + test))
            arrays = [_read_array(archive, name) for name in train + test]
        except InputError:
            raise
        except ValueError as error:
            raise files.damaged(path, str(error).splitlines()[0]) from error
    return RawData((arrays[0], arrays[1]), (arrays[2], arrays[3]) if test else None)


def _find_pair(members: dict[str, str], patterns: tuple[str, ...]) -> list[str]:
    for pattern in patterns:
        for pair in _PAIRS:
            keys = [pattern.format(word) for word in pair]
            if all(key in members for key in keys):
                return [members[key] for key in keys]
    return []


def _find_test_array(members: dict[str, str]) -> str | None:
    keys = (pattern.format(word) for pattern in _TEST_PATTERNS for pair in _PAIRS for word in pair)
    return next((key for key in keys if key in members), None)


def _bytes_needed(archive: zipfile.ZipFile, name: str) -> int:
    """The memory for an array and its converted copy, from the header alone."""
    with archive.open(name) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise InputError(
            f"{name} in {archive.filename} holds pickled objects, which are unsafe to load; "
            "save numeric arrays whose examples have one shape"
        )
    copy_itemsize = 0 if dtype in (np.uint8, np.float32) else 4
    return math.prod(shape) * (dtype.itemsize + copy_itemsize)


def _read_array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as file:
        return np.lib.format.read_array(file, allow_pickle=False)
