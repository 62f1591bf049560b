"""Chooses the reader for a file or folder."""

import functools
from collections.abc import Callable
from pathlib import Path

from cbs_jax.data import cifar, files, idx, npz
from cbs_jax.data.dataset import RawData
from cbs_jax.errors import InputError

_FORMATS = (
    "an .npz, IDX files named like train-images-idx3-ubyte, or CIFAR-10 binary batches or their tar"
)
_WHOLE_SET_READERS = {".npz": npz.read_npz, ".tar": cifar.read_archive, ".tgz": cifar.read_archive}
# Deep enough for torchvision's MNIST/raw.
_SEARCH_DEPTH = 2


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
    if suffix in _WHOLE_SET_READERS:
        return _WHOLE_SET_READERS[suffix](path)
    if idx.is_idx_name(name):
        return idx.read_idx(path)
    if suffix == ".bin" or cifar.is_batch_name(name):
        return cifar.read_batch(path)
    raise InputError(f"cannot tell the format of {path}; give {_FORMATS}")


def _data_sets_in(folder: Path) -> dict[Path, Callable[[], RawData]]:
    """Unpacked files come first, as they usually lie beside the archive that they came from."""
    paths = files.list_files(folder)
    if any(map(idx.is_idx_name, paths)):
        return {folder: functools.partial(idx.read_idx, folder)}
    if any(map(cifar.is_batch_name, paths)):
        return {folder: functools.partial(cifar.read_folder, folder)}
    return {
        path: functools.partial(_read_file, path)
        for name, path in paths.items()
        if Path(name).suffix.lower() in _WHOLE_SET_READERS
    }
