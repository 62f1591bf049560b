"""The `Dataset` record, and the checks and conversions that every source goes through."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cbs_jax.errors import InputError

Array: TypeAlias = NDArray[Any]
Split: TypeAlias = tuple[Array, Array]


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A classification data set in host memory.

    Attributes:
        name: The name or path that it was loaded from.
        train: Features and labels. Pixels are uint8, and images NHWC. Other features are
            float32. Labels are int32, from 0. From `load_text`, both are rows of token IDs.
        test: The same for the test split, or None if the source has none.
        num_classes: One more than the largest possible label.

    Examples:
        >>> cbs.load_data("mnist5k").num_classes
        10
    """

    name: str
    train: Split = dataclasses.field(repr=False)
    test: Split | None = dataclasses.field(repr=False)
    num_classes: int


class RawData(NamedTuple):
    """What a reader found, unchecked. Only some formats state their number of classes."""

    train: Split
    test: Split | None = None
    num_classes: int | None = None


def make_dataset(name: str, raw: RawData) -> Dataset:
    """Checks a reader's arrays and brings them to the layout that `Dataset` promises."""
    train = _as_split(f"{name} (train)", *raw.train)
    test = None if raw.test is None else _as_split(f"{name} (test)", *raw.test)
    if test is not None and _describe(test[0]) != _describe(train[0]):
        raise InputError(
            f"{name}: training examples are {_describe(train[0])} but test examples are "
            f"{_describe(test[0])}; save both splits in the same way"
        )

    labels = train[1] if test is None else np.concatenate([train[1], test[1]])
    one_hot_width = raw.train[1].shape[1] if _is_one_hot(raw.train[1]) else None
    num_classes = raw.num_classes or one_hot_width or _count_classes(name, labels)
    if labels.max() >= num_classes:
        raise InputError(
            f"{name}: label {labels.max()} is out of range for {num_classes} classes; "
            "correct the labels or fetch the data again"
        )
    return Dataset(name, train, test, num_classes)


def _as_split(where: str, features: Array, labels: Array) -> Split:
    if features.ndim == 0 or labels.ndim == 0:
        raise InputError(f"{where}: found a scalar; save arrays with one row for each example")
    if len(features) != len(labels):
        raise InputError(
            f"{where}: {len(features):,} examples but {len(labels):,} labels; "
            "give one label for each example, along the first axis"
        )
    if features.size == 0:
        raise InputError(f"{where}: the data is empty; give at least one example")
    has_labels_as_features = features.size == len(features) or _is_one_hot(features)
    if has_labels_as_features and labels.size > len(labels) and not _is_one_hot(labels):
        raise InputError(
            f"{where}: the examples have shape {features.shape} and the labels {labels.shape}, "
            "so they look swapped; exchange them"
        )
    return _as_features(where, features), _as_labels(where, labels)


def _as_features(where: str, features: Array) -> Array:
    if features.dtype.kind not in "biuf":
        raise InputError(f"{where}: the examples have dtype {features.dtype}; save real numbers")

    if features.dtype.kind in "iu" and features.min() >= 0 and features.max() <= 255:
        features = features.astype(np.uint8, copy=False)
        if features.ndim == 3:
            features = features[..., None]
    else:
        with np.errstate(over="ignore"):
            features = features.astype(np.float32, copy=False)
        finite = np.isfinite(features).all(axis=tuple(range(1, features.ndim)))
        if not finite.all():
            raise InputError(
                f"{where}: example {np.argmin(finite)} holds NaN or a value that is infinite in "
                "float32; remove or fill in such values"
            )

    if features.ndim == 4 and features.shape[1] in (1, 3) and features.shape[3] > 4:
        features = np.moveaxis(features, 1, -1)
    return np.ascontiguousarray(features)


def _as_labels(where: str, labels: Array) -> Array:
    if labels.dtype.kind not in "biuf":
        raise InputError(
            f"{where}: the labels have dtype {labels.dtype}; "
            "number them with np.unique(labels, return_inverse=True)[1]"
        )
    if _is_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.size != len(labels):
        raise InputError(
            f"{where}: labels of shape {labels.shape} are not one-hot; "
            "give one class for each example"
        )

    values = labels.reshape(-1).astype(np.float64)
    valid = (values >= 0) & (values <= np.iinfo(np.int32).max) & (values == np.floor(values))
    if not valid.all():
        first = np.argmin(valid)
        raise InputError(
            f"{where}: example {first} has label {values[first]:g}; number the classes "
            "0, 1, 2, ..., or write a Problem with your own loss for other targets"
        )
    return values.astype(np.int32)


def _count_classes(name: str, labels: Array) -> int:
    count = int(labels.max()) + 1
    used = len(np.unique(labels))
    if used == 1:
        raise InputError(f"{name}: every label is {count - 1}; give at least two classes")
    # A stray 255 or a column of ids would otherwise size the model's last layer.
    if count > max(2 * used, 10):
        raise InputError(
            f"{name}: label {count - 1} is out of range for the {used} distinct labels found; "
            "correct it, or number the classes from 0 without gaps"
        )
    return count


def _is_one_hot(labels: Array) -> bool:
    if labels.ndim != 2 or labels.shape[1] < 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(np.count_nonzero(labels) == len(labels) and (labels.max(axis=1) == 1).all())


def _describe(features: Array) -> str:
    return f"{features.dtype} of shape {features.shape[1:]}"
