"""`tfds:NAME`: any classification data set of tensorflow-datasets, decoded into arrays."""

import difflib
import sys
from pathlib import Path
from typing import Any

import numpy as np

from cbs_jax.data import files
from cbs_jax.data.dataset import RawData, Split
from cbs_jax.data.tfds_session import one_line, root_cause, tfds_session
from cbs_jax.errors import InputError


def read_tfds(name: str, cache_dir: Path) -> RawData:
    """Prepares a data set if it is not in `cache_dir` yet, and reads it in its stored order."""
    source = f"tfds:{name}"
    with tfds_session(source, cache_dir) as tfds:
        try:
            builder = _prepare(tfds, name, cache_dir)
        except ImportError as error:
            raise _missing_package(source, root_cause(error)) from error
        except InputError:
            raise
        except (AssertionError, TypeError, ValueError) as error:
            # How tfds reports an unknown config or version, and files to be fetched by hand.
            raise InputError(f"cannot prepare {source}: {one_line(error)}") from error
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
    return InputError(f"preparing {source} needs another package ({one_line(error)}); install it")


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
            f"cannot read {source} from {builder.data_dir} ({one_line(error)}); "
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
        features[index], labels[index] = example[inputs], example[label]
    return features, labels
