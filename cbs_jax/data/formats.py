"""Reads a data set from local files. `read_path` tells which format they are in:

- NumPy's .npz archives, under the array names that people commonly use;
- IDX files, the format of MNIST and its relatives;
- the binary version of CIFAR-10: a batch file, a folder of them, or the official archive.
"""

import functools
import math
import re
import struct
import tarfile
import zipfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from cbs_jax.data import files
from cbs_jax.data.dataset import Array, RawData, Split
from cbs_jax.errors import InputError

_FORMATS = (
    "an .npz, IDX files named like train-images-idx3-ubyte, or CIFAR-10 binary batches or their tar"
)
# The suffixes of files that hold a whole data set.
_WHOLE_SETS = (".npz", ".tar", ".tgz")
# Deep enough for torchvision's MNIST/raw.
_SEARCH_DEPTH = 2

_NPZ_PAIRS = (("x", "y"), ("images", "labels"), ("features", "labels"), ("data", "labels"))
_NPZ_TRAIN = ("{}_train", "train_{}", "{}")
_NPZ_TEST = tuple(
    pattern
    for split in ("test", "val", "valid", "validation")
    for pattern in (f"{{}}_{split}", f"{split}_{{}}")
)

_IDX_NAME = re.compile(r"(?P<split>.*?)(?P<role>images|labels)([-._]idx\d.*|[-._](idx|ubyte))")
_IDX_TEST_SPLIT = re.compile("t10k|test")
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}

_CIFAR_TRAIN = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
_CIFAR_TEST = "test_batch.bin"
_CIFAR_FILES = (*_CIFAR_TRAIN, _CIFAR_TEST)
_CIFAR_CLASSES = 10
_CIFAR_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])


def read_path(path: Path) -> RawData:
    """Reads a file, or the one data set in or just below a folder."""
    if not path.is_dir():
        return _read_file(path)
    for depth in range(_SEARCH_DEPTH + 1):
        folders = path.glob("/".join(["[!.]*"] * depth)) if depth else [path]
        found = {p: read for folder in folders for p, read in _data_sets_in(folder).items()}
        if len(found) > 1:
            names = ", ".join(sorted(str(p.relative_to(path)) for p in found)[:5])
            raise InputError(f"{path} holds several data sets ({names}); give the path of one")
        if found:
            return found.popitem()[1]()
    raise InputError(f"found no data in {path}; give {_FORMATS}")


def _read_file(path: Path) -> RawData:
    name = files.plain_name(path)
    suffix = Path(name).suffix.lower()
    if suffix == ".npz":
        return read_npz(path)
    if suffix in (".tar", ".tgz"):
        return _read_cifar_archive(path)
    if _is_idx_name(name):
        return _read_idx(path)
    if suffix == ".bin" or _is_cifar_name(name):
        return _read_cifar_batch(path)
    raise InputError(f"cannot tell the format of {path}; give {_FORMATS}")


def _data_sets_in(folder: Path) -> dict[Path, Callable[[], RawData]]:
    """Unpacked files come first, as they usually lie beside the archive that they came from."""
    paths = files.list_files(folder)
    if any(map(_is_idx_name, paths)):
        return {folder: functools.partial(_read_idx, folder)}
    if any(map(_is_cifar_name, paths)):
        return {folder: functools.partial(_read_cifar_folder, folder)}
    return {
        path: functools.partial(_read_file, path)
        for name, path in paths.items()
        if Path(name).suffix.lower() in _WHOLE_SETS
    }


def read_npz(path: Path) -> RawData:
    """Reads the training arrays, and the test or validation arrays if there are any."""
    with files.reading(path), zipfile.ZipFile(path) as archive:
        members = {re.sub(r"\.npy$", "", name).lower(): name for name in archive.namelist()}
        train = _find_npz_pair(members, _NPZ_TRAIN)
        if not train:
            raise InputError(
                f"{path} holds the arrays {list(members)}; "
                "name them x and y, x_train and y_train, or images and labels"
            )
        test = _find_npz_pair(members, _NPZ_TEST)
        lone = None if test else _find_npz_test_array(members)
        if lone:
            raise InputError(f"{path} holds {lone} without its partner; add that, or remove it")

        try:
            files.check_fits(path, sum(_npz_bytes_needed(archive, name) for name in train + test))
            arrays = [_read_npz_array(archive, name) for name in train + test]
        except InputError:
            raise
        except ValueError as error:
            raise files.damaged(path, str(error).splitlines()[0]) from error
    return RawData((arrays[0], arrays[1]), (arrays[2], arrays[3]) if test else None)


def _find_npz_pair(members: dict[str, str], patterns: tuple[str, ...]) -> list[str]:
    for pattern in patterns:
        for pair in _NPZ_PAIRS:
            keys = [pattern.format(word) for word in pair]
            if all(key in members for key in keys):
                return [members[key] for key in keys]
    return []


def _find_npz_test_array(members: dict[str, str]) -> str | None:
    keys = (pattern.format(word) for pattern in _NPZ_TEST for pair in _NPZ_PAIRS for word in pair)
    return next((key for key in keys if key in members), None)


def _npz_bytes_needed(archive: zipfile.ZipFile, name: str) -> int:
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


def _read_npz_array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _is_idx_name(name: str) -> bool:
    """Whether a plain file name is like `train-images-idx3-ubyte`."""
    return _IDX_NAME.fullmatch(name) is not None


def _read_idx(path: Path) -> RawData:
    """Reads a folder of IDX files, or the split that one file belongs to, and its test split."""
    folder = path if path.is_dir() else path.parent
    splits: dict[str, dict[str, Path]] = {}
    for name, file in files.list_files(folder).items():
        if match := _IDX_NAME.fullmatch(name):
            splits.setdefault(match["split"], {})[match["role"]] = file

    named = _IDX_NAME.fullmatch(files.plain_name(path)) if path.is_file() else None
    train = named["split"] if named else _only_idx_training_split(folder, list(splits))
    tests = [s for s in splits if s != train and _IDX_TEST_SPLIT.sub("train", s) == train]
    return RawData(
        train=_read_idx_pair(splits[train]),
        test=_read_idx_pair(splits[tests[0]]) if tests else None,
    )


def _read_idx_array(path: Path) -> Array:
    """Reads one file: two zero bytes, a type code, the rank, big-endian sizes, then the values."""
    with files.open_unpacked(path) as stream:
        magic = stream.read(4)
        if len(magic) < 4:
            raise files.damaged(path, "it ends inside the header")
        zeros, type_code, rank = struct.unpack(">HBB", magic)
        if zeros or type_code not in _IDX_DTYPES or not 1 <= rank <= 8:
            raise InputError(
                f"{path} is not an IDX file (its magic number is 0x{magic.hex()}); fetch it again"
            )
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise files.damaged(path, "it ends inside the header")

        shape = struct.unpack(f">{rank}I", sizes)
        dtype = np.dtype(_IDX_DTYPES[type_code])
        expected = math.prod(shape) * dtype.itemsize
        files.check_fits(path, expected)
        content = np.empty(expected, np.uint8)
        found = stream.readinto(content.data)
        # Reading on to the end also makes gzip and xz verify their checksums.
        if found < expected or stream.read(1):
            amount = f"{found:,}" if found < expected else "more"
            raise files.damaged(path, f"the header promises {expected:,} bytes, found {amount}")
    return content.view(dtype).reshape(shape)


def _only_idx_training_split(folder: Path, splits: list[str]) -> str:
    candidates = [s for s in splits if "train" in s] or [
        s for s in splits if not _IDX_TEST_SPLIT.search(s)
    ]
    if len(candidates) != 1:
        raise InputError(
            f"{folder} holds {len(candidates)} training sets in IDX files; "
            "give the path of the images file to train on"
        )
    return candidates[0]


def _read_idx_pair(paths: dict[str, Path]) -> Split:
    for role in ("images", "labels"):
        if role not in paths:
            (partner,) = paths.values()
            raise InputError(f"{partner} has no {role} file beside it; put that in the same folder")
    return _read_idx_array(paths["images"]), _read_idx_array(paths["labels"])


def _is_cifar_name(name: str) -> bool:
    """Whether a plain file name is a batch's, in the binary version or the pickled one."""
    return re.fullmatch(r"(data_batch_[1-5]|test_batch)(\.bin)?", name) is not None


def _read_cifar_batch(path: Path) -> RawData:
    """Reads one batch file as a training set."""
    _refuse_pickles(path, [files.plain_name(path)])
    return RawData(
        _join_cifar([_parse_cifar(path, files.read_unpacked(path))]), None, _CIFAR_CLASSES
    )


def _read_cifar_folder(folder: Path) -> RawData:
    """Reads the five training batches, and the test batch if it is there."""
    paths = files.list_files(folder)
    _check_cifar_is_complete(folder, paths)
    batches = {
        name: _parse_cifar(path, files.read_unpacked(path))
        for name, path in paths.items()
        if name in _CIFAR_FILES
    }
    return _assemble_cifar(folder, batches)


def _read_cifar_archive(path: Path) -> RawData:
    """Reads the batches out of a tar archive, without unpacking it to disk."""
    names, batches = [], {}
    with files.open_unpacked(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            names.append(name)
            is_batch = name in _CIFAR_FILES and member.isfile()
            file = archive.extractfile(member) if is_batch else None
            if file:
                files.check_fits(path, member.size)
                batches[name] = _parse_cifar(f"{name} in {path}", file.read())
        # tarfile stops short of the end, which is where gzip and xz verify their checksums.
        while stream.read(tarfile.RECORDSIZE):
            pass
    _check_cifar_is_complete(path, batches or names)
    return _assemble_cifar(path, batches)


def _refuse_pickles(source: Path, names: Collection[str]) -> None:
    if any(_is_cifar_name(name) for name in names) and not any(
        name in _CIFAR_FILES for name in names
    ):
        raise InputError(
            f"{source} is the pickled Python version of CIFAR-10, which is unsafe to load; "
            "use the binary version, or the name cifar10"
        )


def _check_cifar_is_complete(source: Path, names: Collection[str]) -> None:
    _refuse_pickles(source, names)
    if missing := [name for name in _CIFAR_TRAIN if name not in names]:
        raise InputError(
            f"{source} lacks the CIFAR-10 batch file {', '.join(missing)}; "
            "supply all five, or give the path of a single batch"
        )


def _parse_cifar(source: object, content: bytes | bytearray) -> Array:
    if not content or len(content) % _CIFAR_RECORD.itemsize:
        cause = f"{len(content):,} bytes, where a CIFAR-10 record has {_CIFAR_RECORD.itemsize:,}"
        raise files.damaged(source, cause)
    records = np.frombuffer(content, _CIFAR_RECORD)
    label = records["label"].max()
    if label >= _CIFAR_CLASSES:
        raise files.damaged(source, f"label {label} is out of range for CIFAR-10")
    return records


def _assemble_cifar(source: Path, batches: Mapping[str, Array]) -> RawData:
    train = [batches[name] for name in _CIFAR_TRAIN]
    # With no header, a cut between two records shows only against the other batches.
    size = max(map(len, train))
    for name, batch in zip(_CIFAR_TRAIN, train, strict=True):
        if len(batch) < size:
            raise files.damaged(f"{name} in {source}", f"{len(batch):,} of {size:,} records")
    files.check_fits(source, sum(batch.nbytes for batch in batches.values()))
    test = _join_cifar([batches[_CIFAR_TEST]]) if _CIFAR_TEST in batches else None
    return RawData(_join_cifar(train), test, _CIFAR_CLASSES)


def _join_cifar(batches: list[Array]) -> Split:
    images = np.empty((sum(map(len, batches)), 32, 32, 3), np.uint8)
    np.concatenate([np.moveaxis(batch["planes"], 1, -1) for batch in batches], out=images)
    return images, np.concatenate([batch["label"] for batch in batches])
