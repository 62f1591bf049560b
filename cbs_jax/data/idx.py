"""IDX files, the format of MNIST and its relatives."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from cbs_jax.data import files
from cbs_jax.data.dataset import Array, RawData, Split
from cbs_jax.errors import InputError

_FILE_NAME = re.compile(r"(?P<split>.*?)(?P<role>images|labels)([-._]idx\d.*|[-._](idx|ubyte))")
_TEST_SPLIT = re.compile("t10k|test")
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx_name(name: str) -> bool:
    """Whether a plain file name is like `train-images-idx3-ubyte`."""
    return _FILE_NAME.fullmatch(name) is not None


def read_idx(path: Path) -> RawData:
    """Reads a folder of IDX files, or the split that one file belongs to, and its test split."""
    folder = path if path.is_dir() else path.parent
    splits: dict[str, dict[str, Path]] = {}
    for name, file in files.list_files(folder).items():
        if match := _FILE_NAME.fullmatch(name):
            splits.setdefault(match["split"], {})[match["role"]] = file

    named = _FILE_NAME.fullmatch(files.plain_name(path)) if path.is_file() else None
    train = named["split"] if named else _only_training_split(folder, list(splits))
    tests = [s for s in splits if s != train and _TEST_SPLIT.sub("train", s) == train]
    return RawData(
        train=_read_pair(splits[train]),
        test=_read_pair(splits[tests[0]]) if tests else None,
    )


def read_array(path: Path) -> Array:
    """Reads one file: two zero bytes, a type code, the rank, big-endian sizes, then the values."""
    with files.open_unpacked(path) as stream:
        magic = stream.read(4)
        if len(magic) < 4:
            raise files.damaged(path, "it ends inside the header")
        zeros, type_code, rank = struct.unpack(">HBB", magic)
        if zeros or type_code not in _DTYPES or not 1 <= rank <= 8:
            raise InputError(
                f"{path} is not an IDX file (its magic number is 0x{magic.hex()}); fetch it again"
            )
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise files.damaged(path, "it ends inside the header")

        shape, dtype = struct.unpack(f">{rank}I", sizes), np.dtype(_DTYPES[type_code])
        expected = math.prod(shape) * dtype.itemsize
        files.check_fits(path, expected)
        content = np.empty(expected, np.uint8)
        found = stream.readinto(content.data)
        # Reading on to the end also makes gzip and xz verify their checksums.
        if found < expected or stream.read(1):
            amount = f"{found:,}" if found < expected else "more"
            raise files.damaged(path, f"the header promises {expected:,} bytes, found {amount}")
    return content.view(dtype).reshape(shape)


def _only_training_split(folder: Path, splits: list[str]) -> str:
    candidates = [s for s in splits if "train" in s] or [
        s for s in splits if not _TEST_SPLIT.search(s)
    ]
    if len(candidates) != 1:
        raise InputError(
            f"{folder} holds {len(candidates)} training sets in IDX files; "
            "give the path of the images file to train on"
        )
    return candidates[0]


def _read_pair(paths: dict[str, Path]) -> Split:
    for role in ("images", "labels"):
        if role not in paths:
            (partner,) = paths.values()
            raise InputError(f"{partner} has no {role} file beside it; put that in the same folder")
    return read_array(paths["images"]), read_array(paths["labels"])
