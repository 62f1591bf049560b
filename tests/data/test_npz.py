import zipfile

import numpy as np
import pytest

from cbs_jax.data import load_data

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 6, 5, 3), np.uint8)
FLOATS = IMAGES.astype(np.float32)
LABELS = np.arange(12, dtype=np.int32) % 4


@pytest.fixture
def saved(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


def with_last(array, value):
    array = array.astype(type(value))
    array.flat[-1] = value
    return array


@pytest.mark.parametrize(
    "names",
    [
        "x y x_test y_test",
        "X_train Y_train X_test Y_test",
        "images labels test_images test_labels",
        "train_images train_labels val_images val_labels",
    ],
)
def test_array_names(saved, names):
    arrays = IMAGES, LABELS, IMAGES[:5], LABELS[:5]
    data = load_data(saved(**dict(zip(names.split(), arrays, strict=True)), notes=np.array([{}])))
    np.testing.assert_equal((*data.train, *data.test), arrays)
    assert data.num_classes == 4


FEATURES = {
    "grey": (IMAGES[..., 0], IMAGES[..., :1]),
    "int64 pixels": (IMAGES.astype(np.int64), IMAGES),
    "channels first": (IMAGES.transpose(0, 3, 1, 2), IMAGES),
    "float channels first": (FLOATS.transpose(0, 3, 1, 2), FLOATS),
    "fortran order": (np.asfortranarray(IMAGES), IMAGES),
    "flat pixels": (IMAGES.reshape(12, -1), IMAGES.reshape(12, -1)),
    "float64 is not rescaled": (IMAGES.astype(np.float64), FLOATS),
    "big-endian": (IMAGES.astype(">f4"), FLOATS),
    "float sequences": (FLOATS[..., 0], FLOATS[..., 0]),
    "one feature": (FLOATS[:, 0, 0, 0], FLOATS[:, 0, 0, 0]),
    "integers that are not pixels": (IMAGES.astype(np.int16) - 128, FLOATS - 128),
    "booleans": (IMAGES > 127, (IMAGES > 127).astype(np.float32)),
}


@pytest.mark.parametrize(("given", "expected"), FEATURES.values(), ids=FEATURES)
def test_features(saved, given, expected):
    features, _ = load_data(saved(x=given, y=LABELS)).train
    np.testing.assert_array_equal(features, expected, strict=True)


@pytest.mark.parametrize(
    ("given", "num_classes"),
    [
        (LABELS[:, None], 4),
        (LABELS.astype(float), 4),
        (np.eye(4)[LABELS], 4),
        (np.eye(7)[LABELS], 7),
    ],
)
def test_labels(saved, given, num_classes):
    data = load_data(saved(x=IMAGES, y=given))
    np.testing.assert_array_equal(data.train[1], LABELS, strict=True)
    assert data.num_classes == num_classes


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"y": LABELS[:-1]}, "12 examples but 11 labels"),
        ({"x": LABELS, "y": IMAGES}, "swapped"),
        ({"x": np.eye(4)[LABELS], "y": IMAGES}, "swapped"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "empty"),
        ({"y": 3}, "scalar"),
        ({"x": with_last(IMAGES, np.nan)}, "example 11 holds NaN"),
        ({"x": with_last(IMAGES, 1e300)}, "infinite in float32"),
        ({"x": IMAGES * 1j}, "dtype complex128"),
        ({"x": IMAGES.astype(object)}, "pickled"),
        ({"y": with_last(LABELS, -1)}, "example 11 has label -1"),
        ({"y": with_last(LABELS, 0.5)}, "example 11 has label 0.5"),
        ({"y": with_last(LABELS, np.nan)}, "example 11 has label nan"),
        ({"y": with_last(LABELS, 2**32)}, "example 11 has label 4.29"),
        ({"y": with_last(LABELS, 255)}, "label 255 is out of range"),
        ({"y": LABELS * 0}, "at least two classes"),
        ({"y": LABELS.astype(str)}, "np.unique"),
        ({"y": np.full((12, 4), 0.25)}, "not one-hot"),
        ({"x_test": IMAGES}, "x_test without its partner"),
        ({"x_test": IMAGES[:, :3], "y_test": LABELS}, "test examples are uint8 of shape (3, 5, 3)"),
        ({"x_test": FLOATS, "y_test": LABELS}, "test examples are float32"),
        ({"y": np.eye(4)[LABELS], "x_test": IMAGES, "y_test": LABELS + 1}, "range for 4 classes"),
    ],
)
def test_bad_arrays(saved, refusal, changes, expected):
    assert expected in refusal(saved(**{"x": IMAGES, "y": LABELS} | changes))


def test_unknown_array_names_are_listed(saved, refusal):
    assert "['pictures', 'y']; name them x and y" in refusal(saved(pictures=IMAGES, y=LABELS))


@pytest.mark.parametrize("damage", [lambda b: b[:-30], lambda b: b[:500] + bytes(8) + b[508:]])
def test_damaged_archive(saved, refusal, damage):
    path = saved(x=IMAGES, y=LABELS)
    path.write_bytes(damage(path.read_bytes()))
    assert "truncated or damaged" in refusal(path)


@pytest.mark.parametrize(("rows", "expected"), [(10**15, "GB of memory"), (12, "truncated")])
def test_a_header_without_its_data(saved, refusal, rows, expected):
    path = saved(y=LABELS)
    with zipfile.ZipFile(path, "a") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, 784)}
        np.lib.format.write_array_header_1_0(file, header)
    assert expected in refusal(path)
