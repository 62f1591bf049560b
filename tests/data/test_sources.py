import hashlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from cbs_jax.data import load_data


def test_the_default_is_the_embedded_mnist_subset():
    data = load_data()
    images, labels = data.train
    assert (data.name, data.test, data.num_classes) == ("mnist5k", None, 10)
    assert (images.shape, images.dtype, labels.dtype) == ((5000, 28, 28, 1), np.uint8, np.int32)
    np.testing.assert_array_equal(labels, np.repeat(np.arange(10), 500))
    assert hashlib.sha256(images.tobytes()).hexdigest().startswith("2913c6b6527114b7")


def test_loading_imports_no_heavy_library():
    # The package's own __init__ is stubbed out, as it may import JAX.
    code = f"""
import sys, types
sys.modules["cbs_jax"] = package = types.ModuleType("cbs_jax")
package.__path__ = {list(sys.modules["cbs_jax"].__path__)!r}
from cbs_jax.data import load_data
load_data()
print(sorted(set(sys.modules) & {{"jax", "tensorflow_datasets", "matplotlib"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("cifar-10", "did you mean 'cifar10'?"),
        ("MNIST", "did you mean 'mnist'?"),
        ("imagenet", "tfds:NAME"),
        ("", "unknown data set"),
        ("absent.npz", "no file or folder"),
        ("absent/folder", "no file or folder"),
        ("~nobody-by-this-name/data", "no file or folder"),
        (Path("mnist5k"), "no file or folder"),
        (np.zeros(3), "has type ndarray"),
    ],
)
def test_unknown_sources(source, expected, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert expected in refusal(source)


def test_a_name_wins_over_a_folder(idx_set, monkeypatch):
    monkeypatch.chdir(idx_set.folder.parent)
    idx_set.folder.rename("mnist5k")
    assert len(load_data("mnist5k").train[1]) == 5000
    assert len(load_data("./mnist5k").train[1]) == 30


def test_a_folder_is_searched_two_levels_down(idx_set, tmp_path):
    (tmp_path / "MNIST").mkdir()
    idx_set.folder.rename(tmp_path / "MNIST" / "raw")
    np.testing.assert_equal(load_data(tmp_path).train, idx_set.train)


def test_a_folder_must_hold_exactly_one_data_set(tmp_path, refusal):
    assert "found no data" in refusal(tmp_path)
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=[0, 1])
    assert load_data(tmp_path).num_classes == 2
    np.savez(tmp_path / "b.npz", x=np.eye(2), y=[0, 1])
    assert "several data sets (a.npz, b.npz)" in refusal(tmp_path)


def test_another_format_is_told_the_known_ones(tmp_path, refusal):
    (tmp_path / "table.csv").write_text("1,2\n")
    assert "give an .npz, IDX files" in refusal(tmp_path / "table.csv")
