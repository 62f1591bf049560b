"""The real download path of tensorflow-datasets, pointed at a loopback server."""

import gzip
import socket
import sys

import numpy as np
import pytest
from tensorflow_datasets.core.download import checksums

from cbs_jax.data import downloads, load_data

OFFICIAL_URLS = dict(downloads.URLS)


@pytest.fixture
def mirror(server, idx_set, cifar_set, monkeypatch):
    """Moves every named set to the server, as small files with checksums of their own."""
    for path in idx_set.folder.iterdir():
        (server.folder / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    (server.folder / "cifar-10-binary.tar.gz").write_bytes(cifar_set.archive())

    def move(base_url):
        for path in server.folder.iterdir():
            info = checksums.compute_url_info(path)
            monkeypatch.setitem(checksums.get_all_url_infos(), f"{base_url}/{path.name}", info)
        for name, urls in OFFICIAL_URLS.items():
            moved = [f"{base_url}/{url.rpartition('/')[2]}" for url in urls]
            monkeypatch.setitem(downloads.URLS, name, moved)

    move(server.url)
    return move


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def test_tfds_knows_the_checksum_of_every_official_url():
    urls = {url for urls in OFFICIAL_URLS.values() for url in urls}
    assert len(urls) == 9
    assert urls <= checksums.get_all_url_infos().keys()


@pytest.mark.parametrize("name", OFFICIAL_URLS)
def test_downloads_once_in_the_original_order(
    name, mirror, server, idx_set, cifar_set, cache, capfd, monkeypatch
):
    expected = cifar_set if name == "cifar10" else idx_set
    first = load_data(name, cache_dir=cache)
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    for data in (
        first,
        load_data(name, cache_dir=cache),
        load_data(f"tfds:{name}", cache_dir=cache),
    ):
        np.testing.assert_equal((data.train, data.test), (expected.train, expected.test))
        assert data.num_classes == 10
    assert len(server.requests) == len(OFFICIAL_URLS[name])
    assert capfd.readouterr() == ("", f"Downloading {name} to {cache}\n")


def test_a_damaged_cache_is_replaced(mirror, idx_set, cache):
    load_data("mnist", cache_dir=cache)
    (cached,) = cache.iterdir()
    cached.write_bytes(cached.read_bytes()[:-100])
    np.testing.assert_equal(load_data("mnist", cache_dir=cache).train, idx_set.train)


def test_default_cache_folders(mirror, tmp_path, monkeypatch):
    load_data("mnist")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    load_data("mnist")
    folders = {path.parent for path in tmp_path.rglob("*.npz")}
    assert folders == {tmp_path / "user-cache" / "cbs_jax", tmp_path / "tfds"}


def test_a_wrong_checksum_leaves_nothing_behind(mirror, server, cache, refusal):
    path = server.folder / "t10k-labels-idx1-ubyte.gz"
    path.write_bytes(path.read_bytes()[::-1])
    assert "wrong checksum" in refusal("mnist", cache_dir=cache)
    assert not list(cache.iterdir())


def test_a_missing_file(mirror, server, refusal):
    (server.folder / "cifar-10-binary.tar.gz").unlink()
    assert "HTTP code: 404" in refusal("cifar10")


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "timed out")])
def test_no_network(mirror, refusal, monkeypatch, caplog, listens, cause):
    monkeypatch.setattr(downloads, "_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if listens:
            dead.listen()
        mirror(f"http://127.0.0.1:{dead.getsockname()[1]}")
        message = refusal("mnist")
    assert cause in message
    assert "check the network" in message
    assert not caplog.records


def test_an_unusable_cache_folder(mirror, cache, refusal):
    cache.write_text("a file")
    assert "choose another cache folder" in refusal("mnist", cache_dir=cache)


def test_without_tensorflow_datasets(mirror, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert "give the path of a local copy" in refusal("mnist")
