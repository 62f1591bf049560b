"""The binary version of CIFAR-10: a batch file, a folder of them, or the official archive."""

import re
import tarfile
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from cbs_jax.data import files
from cbs_jax.data.dataset import Array, RawData, Split
from cbs_jax.errors import InputError

_TRAIN_BATCHES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
_TEST_BATCH = "test_batch.bin"
_BATCHES = (*_TRAIN_BATCHES, _TEST_BATCH)
_NUM_CLASSES = 10
_RECORD = np.dtype([("label", np.uint8), ("planes", np.uint8, (3, 32, 32))])


def is_batch_name(name: str) -> bool:
    """Whether a plain file name is a batch's, in the binary version or the pickled one."""
    return re.fullmatch(r"(data_batch_[1-5]|test_batch)(\.bin)?", name) is not None


def read_batch(path: Path) -> RawData:
    """Reads one batch file as a training set."""
    _refuse_pickles(path, [files.plain_name(path)])
    return RawData(_join([_parse(path, files.read_unpacked(path))]), None, _NUM_CLASSES)


def read_folder(folder: Path) -> RawData:
    """Reads the five training batches, and the test batch if it is there."""
    paths = files.list_files(folder)
    _check_complete(folder, paths)
    batches = {
        name: _parse(path, files.read_unpacked(path))
        for name, path in paths.items()
        if name in _BATCHES
    }
    return _assemble(folder, batches)


def read_archive(path: Path) -> RawData:
    """Reads the batches out of a tar archive, without unpacking it to disk."""
    names, batches = [], {}
    with files.open_unpacked(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            names.append(name)
            if name in _BATCHES and member.isfile() and (file := archive.extractfile(member)):
                files.check_fits(path, member.size)
                batches[name] = _parse(f"{name} in {path}", file.read())
        # tarfile stops short of the end, which is where gzip and xz verify their checksums.
        while stream.read(tarfile.RECORDSIZE):
            pass
    _check_complete(path, batches or names)
    return _assemble(path, batches)


def _refuse_pickles(source: Path, names: Collection[str]) -> None:
    if any(is_batch_name(name) for name in names) and not any(name in _BATCHES for name in names):
        raise InputError(
            f"{source} is the pickled Python version of CIFAR-10, which is unsafe to load; "
            "use the binary version, or the name cifar10"
        )


def _check_complete(source: Path, names: Collection[str]) -> None:
    _refuse_pickles(source, names)
    if missing := [name for name in _TRAIN_BATCHES if name not in names]:
        raise InputError(
            f"{source} lacks the CIFAR-10 batch file {', '.join(missing)}; "
            "supply all five, or give the path of a single batch"
        )


def _parse(source: object, content: bytes | bytearray) -> Array:
    if not content or len(content) % _RECORD.itemsize:
        cause = f"{len(content):,} bytes, where a CIFAR-10 record has {_RECORD.itemsize:,}"
        raise files.damaged(source, cause)
    records = np.frombuffer(content, _RECORD)
    if (label := records["label"].max()) >= _NUM_CLASSES:
        raise files.damaged(source, f"label {label} is out of range for CIFAR-10")
    return records


def _assemble(source: Path, batches: Mapping[str, Array]) -> RawData:
    train = [batches[name] for name in _TRAIN_BATCHES]
    # With no header, a cut between two records shows only against the other batches.
    size = max(map(len, train))
    for name, batch in zip(_TRAIN_BATCHES, train, strict=True):
        if len(batch) < size:
            raise files.damaged(f"{name} in {source}", f"{len(batch):,} of {size:,} records")
    files.check_fits(source, sum(batch.nbytes for batch in batches.values()))
    test = _join([batches[_TEST_BATCH]]) if _TEST_BATCH in batches else None
    return RawData(_join(train), test, _NUM_CLASSES)


def _join(batches: list[Array]) -> Split:
    images = np.empty((sum(map(len, batches)), 32, 32, 3), np.uint8)
    np.concatenate([np.moveaxis(batch["planes"], 1, -1) for batch in batches], out=images)
    return images, np.concatenate([batch["label"] for batch in batches])
