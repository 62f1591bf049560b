"""Labelled data sets as NumPy arrays, by name or from a path."""

import os
from pathlib import Path

from cbs_jax.data import downloads, files, formats
from cbs_jax.data.dataset import Dataset, RawData, make_dataset
from cbs_jax.data.text import load_text
from cbs_jax.errors import InputError, check_local, unknown_name

__all__ = ["Dataset", "load_data", "load_text", "user_cache"]

_EMBEDDED = "mnist5k"


def load_data(
    source: str | os.PathLike[str] = _EMBEDDED, *, cache_dir: str | os.PathLike[str] | None = None
) -> Dataset:
    """Loads a classification data set into host memory.

    Args:
        source: `mnist5k` (5,000 MNIST images that come with the package); `mnist`,
            `fashion_mnist` or `cifar10` (downloaded once); `tfds:NAME` (any other set of
            tensorflow-datasets); or a path to IDX files, CIFAR-10 binary batches or an .npz.
            A name wins over a folder of that name, which `./mnist` or a `Path` selects.
        cache_dir: Where downloads are kept. By default `$TFDS_DATA_DIR`, or else `cbs_jax` in
            the user's cache folder.

    Returns:
        Its splits, as NumPy arrays.

    Raises:
        InputError: If the source is unknown, unreachable, malformed or too large for memory.

    Examples:
        >>> images, labels = cbs.load_data("mnist5k").train
        >>> images.shape, labels.shape
        ((5000, 28, 28, 1), (5000,))
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"the data source has type {type(source).__name__}; "
            "give a name or a path, or put arrays straight into a Problem"
        )
    return make_dataset(os.fspath(source), _read(source, cache_dir))


def _read(source: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None) -> RawData:
    if source == _EMBEDDED:
        return formats.read_npz(Path(__file__).with_name(f"{_EMBEDDED}.npz"))
    if isinstance(source, str):
        name = source.removeprefix("tfds:")
        if name in downloads.URLS:
            return downloads.read_named(name, _cache_folder(cache_dir))
        if name != source:
            return downloads.read_tfds(name, _cache_folder(cache_dir))

    path = check_local(source)
    with files.reading(path):
        if source and path.exists():
            return formats.read_path(path)
    if isinstance(source, str) and source == path.stem:
        raise unknown_name("data set", source, [_EMBEDDED, *downloads.URLS, "tfds:NAME", "a path"])
    raise InputError(f"no file or folder at {path.absolute()}; check the path to the data")


def user_cache() -> Path:
    """The folder for what can be fetched or computed again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cbs_jax").expanduser()


def _cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    return check_local(cache_dir or os.environ.get("TFDS_DATA_DIR") or user_cache())
