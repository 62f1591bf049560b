import gzip
import lzma

import numpy as np
import pytest

from cbs_jax.data import load_data


@pytest.mark.parametrize(
    ("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".xz", lzma.compress)]
)
def test_reads_a_folder(cifar_set, suffix, pack):
    for path in list(cifar_set.folder.glob("*.bin")):
        path.write_bytes(pack(path.read_bytes()))
        path.rename(f"{path}{suffix}")
    data = load_data(cifar_set.folder)
    np.testing.assert_equal((data.train, data.test), (cifar_set.train, cifar_set.test))
    assert (data.train[0].dtype, data.train[1].dtype, data.num_classes) == (np.uint8, np.int32, 10)


@pytest.mark.parametrize(
    ("suffix", "mode"), [("tar", "w"), ("tar.gz", "w:gz"), ("tgz", "w:gz"), ("tar.xz", "w:xz")]
)
def test_reads_an_archive(cifar_set, tmp_path, suffix, mode):
    path = tmp_path / f"cifar-10-binary.{suffix}"
    path.write_bytes(cifar_set.archive(mode))
    data = load_data(path)
    np.testing.assert_equal((data.train, data.test), (cifar_set.train, cifar_set.test))


def test_reads_a_single_batch(cifar_set):
    data = load_data(cifar_set.folder / "data_batch_2.bin")
    np.testing.assert_equal(data.train, tuple(array[4:8] for array in cifar_set.train))
    assert (data.test, data.num_classes) == (None, 10)


def test_the_test_batch_is_optional(cifar_set):
    (cifar_set.folder / "test_batch.bin").unlink()
    assert load_data(cifar_set.folder).test is None


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda b: b"", "0 bytes"),
        (lambda b: b[:-1], "a CIFAR-10 record has 3,073"),
        (lambda b: b[:-3073], "3 of 4 records"),
        (lambda b: b"\x0a" + b[1:], "label 10 is out of range"),
        (lambda b: lzma.compress(b)[:-50], "truncated or damaged"),
    ],
)
def test_damage_names_the_batch(cifar_set, refusal, damage, expected):
    path = cifar_set.folder / "data_batch_3.bin"
    path.write_bytes(damage(path.read_bytes()))
    message = refusal(cifar_set.folder)
    assert expected in message
    assert "data_batch_3.bin" in message


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-8] + bytes(8), lambda b: b"<html>"]
)
def test_damaged_archive(cifar_set, tmp_path, refusal, damage):
    (tmp_path / "cifar.tar.gz").write_bytes(damage(cifar_set.archive()))
    assert "truncated or damaged" in refusal(tmp_path / "cifar.tar.gz")


def test_missing_batch(cifar_set, tmp_path, refusal):
    (cifar_set.folder / "data_batch_4.bin").unlink()
    (tmp_path / "cifar.tgz").write_bytes(cifar_set.archive())
    for source in (cifar_set.folder, tmp_path / "cifar.tgz"):
        assert "lacks the CIFAR-10 batch file data_batch_4.bin;" in refusal(source)


def test_the_pickled_version_is_recognised(cifar_set, tmp_path, refusal):
    for path in list(cifar_set.folder.glob("*.bin")):
        path.rename(path.with_suffix(""))
    (tmp_path / "cifar.tgz").write_bytes(cifar_set.archive())
    for source in (cifar_set.folder, cifar_set.folder / "data_batch_1", tmp_path / "cifar.tgz"):
        assert "use the binary version" in refusal(source)


def test_too_large_for_memory(cifar_set, refusal, free_memory):
    free_memory(10_000)
    assert "GB of memory" in refusal(cifar_set.folder)
