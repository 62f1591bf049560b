"""Data sets that tensorflow-datasets fetches. It is imported only when one is asked for.

Those in `URLS` are downloaded once and kept as arrays. tensorflow-datasets fetches the original
files and holds them to its own checksums. Its builders for these sets need TensorFlow and shuffle
the examples, so our readers take over from there.

`tfds:NAME` is any other classification data set in its catalogue, decoded into arrays.
"""

import contextlib
import difflib
import functools
import importlib.util
import io
import sys
import tempfile
import urllib.error
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cbs_jax.data import files, formats
from cbs_jax.data.dataset import RawData, Split
from cbs_jax.errors import InputError

_IDX_FILES = [
    f"{split}-{role}-ubyte.gz"
    for split in ("train", "t10k")
    for role in ("images-idx3", "labels-idx1")
]
URLS = {
    "mnist": [f"https://storage.googleapis.com/cvdf-datasets/mnist/{file}" for file in _IDX_FILES],
    "fashion_mnist": [
        f"http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/{file}" for file in _IDX_FILES
    ],
    "cifar10": ["https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"],
}

# How long a silent server is waited for.
_TIMEOUT_SECONDS = 15


def read_named(name: str, cache_dir: Path) -> RawData:
    """Reads one of `URLS` from the cache, which is filled first if it is empty or damaged."""
    cached = cache_dir / f"{name}.cbs_jax.npz"
    with contextlib.suppress(files.DamagedFileError), files.reading(cached):
        if cached.exists():
            return formats.read_npz(cached)

    with tfds_session(name, cache_dir) as tfds:
        cache_dir.mkdir(parents=True, exist_ok=True)
        # Work aside and rename, so that a killed or a concurrent run never sees half a file.
        with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=cache_dir) as folder:
            scratch = Path(folder)
            print(f"Downloading {name} to {cache_dir}", file=sys.stderr)
            manager = tfds.download.DownloadManager(
                download_dir=scratch / "downloads", force_checksums_validation=True
            )
            for url in URLS[name]:
                Path(manager.download(url)).rename(scratch / url.rpartition("/")[2])
            raw = formats.read_path(scratch)
            assert raw.test is not None, "every set in URLS has a test split"
            x, y = raw.train
            x_test, y_test = raw.test
            np.savez(scratch / cached.name, x=x, y=y, x_test=x_test, y_test=y_test)
            (scratch / cached.name).replace(cached)
    return formats.read_npz(cached)


def read_tfds(name: str, cache_dir: Path) -> RawData:
    """Prepares a data set if it is not in `cache_dir` yet, and reads it in its stored order."""
    source = f"tfds:{name}"
    with tfds_session(source, cache_dir) as tfds:
        try:
            builder = _prepare(tfds, name, cache_dir)
        except ImportError as error:
            raise _missing_package(source, _root_cause(error)) from error
        except InputError:
            raise
        except (AssertionError, TypeError, ValueError) as error:
            # How tfds reports an unknown config or version, and files to be fetched by hand.
            raise InputError(f"cannot prepare {source}: {_one_line(error)}") from error
        return _read_splits(tfds, source, builder)


def _prepare(tfds: Any, name: str, cache_dir: Path) -> Any:
    try:
        builder = tfds.builder(name, data_dir=cache_dir)
    except tfds.core.registered.DatasetNotFoundError as error:
        known = tfds.list_builders(with_community_datasets=False)
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"did you mean 'tfds:{nearest[0]}'?" if nearest else "see tfds.list_builders()"
        raise InputError(f"unknown data set 'tfds:{name}'; {hint}") from error
    _supervised_keys(tfds, f"tfds:{name}", builder.info)  # Refuse before a long download.
    if not builder.is_prepared():
        print(f"Preparing tfds:{name} in {cache_dir}", file=sys.stderr)
        # Parquet is the one format that is read without TensorFlow on every platform.
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(file_format="parquet", download_config=config)
    return builder


def _missing_package(source: str, error: BaseException) -> InputError:
    if isinstance(error, ImportError) and error.name == "tensorflow":
        return InputError(
            f"preparing {source} needs TensorFlow; install the extra: cbs-jax[tensorflow]"
        )
    return InputError(f"preparing {source} needs another package ({_one_line(error)}); install it")


def _supervised_keys(tfds: Any, source: str, info: Any) -> tuple[str, str]:
    """The names of the input feature and of the class label."""
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    match info.supervised_keys or ("image", "label"):
        case (str(inputs), str(label)) if (
            isinstance(features.get(inputs), tfds.features.Image | tfds.features.Tensor)
            and np.dtype(features[inputs].np_dtype).kind in "biuf"
            and isinstance(features.get(label), tfds.features.ClassLabel)
        ):
            return inputs, label
    raise InputError(
        f"{source} does not pair an image or a numeric tensor with a class label (its features "
        f"are {', '.join(features)}); load it yourself and pass the arrays to a Problem"
    )


def _read_splits(tfds: Any, source: str, builder: Any) -> RawData:
    info = builder.info
    if not info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise InputError(
            f"{source} in {builder.data_dir} is stored as TFRecord, which only TensorFlow reads; "
            "choose another cache folder to prepare it afresh"
        )
    if "train" not in info.splits:
        raise InputError(
            f"{source} has no train split (only {', '.join(info.splits)}); "
            "save the split that you want as an .npz"
        )

    keys = _supervised_keys(tfds, source, info)
    train = _read_split(source, builder, "train", keys)
    held_out = (
        _read_split(source, builder, split, keys)
        for split in ("test", "validation")
        if split in info.splits
    )
    # A benchmark that keeps its test labels secret stores them as -1.
    test = next((split for split in held_out if (split[1] >= 0).any()), None)
    return RawData(train, test, info.features[keys[1]].num_classes)


def _read_split(source: str, builder: Any, split: str, keys: tuple[str, str]) -> Split:
    inputs, label = keys
    files.check_fits(source, builder.info.splits[split].num_bytes)
    try:
        examples = builder.as_data_source(split)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot read {source} from {builder.data_dir} ({_one_line(error)}); "
            "delete that folder to prepare it afresh"
        ) from error
    first = np.asarray(examples[0][inputs])
    files.check_fits(source, len(examples) * first.nbytes)

    features = np.empty((len(examples), *first.shape), first.dtype)
    labels = np.empty(len(examples), np.int64)
    for index in range(len(examples)):
        example = examples[index]
        if np.shape(example[inputs]) != first.shape:
            raise InputError(
                f"{source} has examples of shapes {first.shape} and {np.shape(example[inputs])}; "
                "resize them to one shape and save them as an .npz"
            )
        features[index] = example[inputs]
        labels[index] = example[label]
    return features, labels


@contextlib.contextmanager
def tfds_session(name: str, cache_dir: Path) -> Iterator[Any]:
    """Yields the `tensorflow_datasets` module, and restores its settings afterwards."""
    if not importlib.util.find_spec("tensorflow_datasets"):
        raise InputError(
            f"downloading {name} needs tensorflow-datasets; install it, under Python 3.14 or "
            "older, or give the path of a local copy"
        )
    import requests
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import download_manager, downloader
    from tensorflow_datasets.core.utils import gcs_utils, temporary_assignment, tqdm_utils

    # tfds has no options for these. Left alone it may probe Google Cloud for metadata, retries a
    # dead network for minutes, waits for ever on a silent one, and draws bars into log files.
    open_url = functools.partial(downloader._open_url, timeout=_TIMEOUT_SECONDS)
    try:
        with (
            temporary_assignment(gcs_utils, "_is_gcs_disabled", True),
            temporary_assignment(downloader, "MAX_RETRIES", 0),
            temporary_assignment(downloader, "_open_url", open_url),
            temporary_assignment(tqdm_utils, "_active", tqdm_utils._active and sys.stderr.isatty()),
            contextlib.redirect_stdout(io.StringIO()),  # It prints notices and banners.
        ):
            yield tfds
    except download_manager.NonMatchingChecksumError as error:
        raise InputError(
            f"the download of {name} has the wrong checksum and was not used; "
            "try again, check for a proxy or login page, or give the path of a local copy"
        ) from error
    except (requests.RequestException, urllib.error.URLError, tfds.download.DownloadError) as error:
        raise InputError(
            f"cannot download {name} ({_one_line(_root_cause(error))}); check the network, "
            "give the path of a local copy, or use the embedded mnist5k"
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot keep {name} in {cache_dir} ({_one_line(error)}); choose another cache folder"
        ) from error


def _one_line(error: BaseException) -> str:
    """An exception's message without its line breaks."""
    return " ".join(str(error).split()) or type(error).__name__


def _root_cause(error: BaseException) -> BaseException:
    """The first exception of a chain. Both tfds and requests wrap theirs several times."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
