import gzip
import lzma
import struct

import numpy as np
import pytest

from cbs_jax.data import load_data

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


@pytest.mark.parametrize(
    ("pack", "rename"),
    [
        (bytes, str),
        (gzip.compress, "{}.gz".format),
        (lzma.compress, "{}.xz".format),
        pytest.param(bytes, "{}.gz".format, id="unpacked by a browser"),
        pytest.param(bytes, lambda name: name.replace("-idx", ".idx"), id="dotted"),
        pytest.param(bytes, lambda name: f"emnist-{name.replace('t10k', 'test')}", id="prefixed"),
    ],
)
def test_reads_a_folder(idx_set, pack, rename):
    for path in list(idx_set.folder.iterdir()):
        path.write_bytes(pack(path.read_bytes()))
        path.rename(path.with_name(rename(path.name)))
    data = load_data(idx_set.folder)
    np.testing.assert_equal((data.train, data.test), (idx_set.train, idx_set.test))
    assert (data.train[0].dtype, data.train[1].dtype, data.num_classes) == (np.uint8, np.int32, 10)


def test_a_file_selects_its_split(idx_set):
    data = load_data(idx_set.folder / LABELS)
    np.testing.assert_equal((data.train, data.test), (idx_set.train, idx_set.test))
    data = load_data(idx_set.folder / "t10k-images-idx3-ubyte")
    np.testing.assert_equal((data.train, data.test), (idx_set.test, None))


def test_wider_types_are_big_endian(idx_set):
    values = np.linspace(-1, 1, 60, dtype=np.float32).reshape(30, 2)
    header = struct.pack(">3i", 0x0D02, 30, 2)
    (idx_set.folder / IMAGES).write_bytes(header + values.astype(">f4").tobytes())
    for path in idx_set.folder.glob("t10k*"):
        path.unlink()
    np.testing.assert_array_equal(load_data(idx_set.folder).train[0], values, strict=True)


@pytest.mark.parametrize(
    ("name", "damage", "expected"),
    [
        (IMAGES, lambda b: b"", "ends inside the header"),
        (IMAGES, lambda b: b[:10], "ends inside the header"),
        (IMAGES, lambda b: b[:-1], "promises 900 bytes, found 899"),
        (IMAGES, lambda b: b + b"\0", "promises 900 bytes, found more"),
        (IMAGES, lambda b: gzip.compress(b)[:-20], "truncated or damaged"),
        (IMAGES, lambda b: gzip.compress(b)[:-8] + bytes(8), "CRC check failed"),
        (IMAGES, lambda b: lzma.compress(b)[:-20], "truncated or damaged"),
        (IMAGES, lambda b: b"<html>Not found</html>", "not an IDX file"),
        (IMAGES, lambda b: struct.pack(">4i", 2051, 10**9, 10**4, 10**4), "GB of memory"),
        (LABELS, lambda b: b[:-1] + b"\xff", "label 255 is out of range"),
        (LABELS, lambda b: struct.pack(">2i", 2049, 29) + b[8:-1], "30 examples but 29 labels"),
    ],
)
def test_damage(idx_set, refusal, name, damage, expected):
    path = idx_set.folder / name
    path.write_bytes(damage(path.read_bytes()))
    assert expected in refusal(idx_set.folder)


def test_swapped_files(idx_set, refusal):
    images, labels = idx_set.folder / IMAGES, idx_set.folder / LABELS
    pixels = images.read_bytes()
    labels.replace(images)
    labels.write_bytes(pixels)
    assert "swapped" in refusal(idx_set.folder)


def test_missing_partner(idx_set, refusal):
    (idx_set.folder / LABELS).unlink()
    assert f"{IMAGES} has no labels file" in refusal(idx_set.folder)


def test_two_training_sets_are_not_guessed_between(idx_set, refusal):
    for name in (IMAGES, LABELS):
        (idx_set.folder / f"other-{name}").write_bytes((idx_set.folder / name).read_bytes())
    assert "2 training sets" in refusal(idx_set.folder)
    assert load_data(idx_set.folder / f"other-{IMAGES}").test is None
