"""Small files in each format, and a loopback server to download them from."""

import functools
import http.server
import io
import socket
import struct
import tarfile
import threading
import types

import numpy as np
import psutil
import pytest

from cbs_jax.data import load_data
from cbs_jax.errors import InputError


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """Fails a test that looks up another host, and keeps the user's cache out of reach."""
    resolve, strangers = socket.getaddrinfo, []

    def resolve_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            strangers.append(host)
            raise socket.gaierror(f"tests may not reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.delenv("TFDS_DATA_DIR", raising=False)
    yield
    assert not strangers


@pytest.fixture
def refusal():
    """Loads a source that must be refused with one line, and returns that line."""

    def message(source, **options):
        with pytest.raises(InputError) as caught:
            load_data(source, **options)
        (line,) = str(caught.value).splitlines()
        return line

    return message


@pytest.fixture
def free_memory(monkeypatch):
    def set_to(num_bytes):
        memory = types.SimpleNamespace(available=num_bytes)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return set_to


def random_split(count, shape):
    rng = np.random.default_rng(count)
    return rng.integers(0, 256, (count, *shape), np.uint8), rng.permutation(count) % 10


@pytest.fixture
def idx_set(tmp_path):
    """A folder of plain IDX files, and the arrays in them."""
    folder = tmp_path / "idx"
    folder.mkdir()
    train, test = random_split(30, (6, 5, 1)), random_split(10, (6, 5, 1))
    for prefix, (images, labels) in {"train": train, "t10k": test}.items():
        (folder / f"{prefix}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, *images.shape[:3]) + images.tobytes()
        )
        (folder / f"{prefix}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2i", 2049, len(labels)) + bytes(labels.tolist())
        )
    return types.SimpleNamespace(folder=folder, train=train, test=test)


@pytest.fixture
def cifar_set(tmp_path):
    """A folder of plain CIFAR-10 batches, the arrays in them, and a way to archive it."""
    folder = tmp_path / "cifar" / "cifar-10-batches-bin"
    folder.mkdir(parents=True)
    train, test = random_split(20, (32, 32, 3)), random_split(4, (32, 32, 3))
    records = [
        bytes([label]) + b"".join(image[..., channel].tobytes() for channel in range(3))
        for images, labels in (train, test)
        for image, label in zip(images, labels, strict=True)
    ]
    names = [f"data_batch_{number}.bin" for number in range(1, 6)] + ["test_batch.bin"]
    for index, name in enumerate(names):
        (folder / name).write_bytes(b"".join(records[4 * index : 4 * index + 4]))
    (folder / "batches.meta.txt").write_text("airplane\n")

    def archive(mode="w:gz"):
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode=mode) as tar:
            tar.add(folder, folder.name)
        return buffer.getvalue()

    return types.SimpleNamespace(folder=folder, train=train, test=test, archive=archive)


@pytest.fixture
def server(tmp_path):
    """Serves `folder` at `url`, and lists the paths asked for in `requests`."""
    folder, requests = tmp_path / "served", []
    folder.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        thread = threading.Thread(target=httpd.serve_forever, args=(0.01,))
        thread.start()
        url = f"http://127.0.0.1:{httpd.server_port}"
        yield types.SimpleNamespace(folder=folder, url=url, requests=requests)
        httpd.shutdown()
        thread.join()
