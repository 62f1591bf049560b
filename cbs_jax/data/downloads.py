"""The data sets that are known by name: downloaded once, then kept as arrays.

tensorflow-datasets fetches the original files and holds them to its own checksums. Its builders
for these sets need TensorFlow and shuffle the examples, so our readers take over from there.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np

from cbs_jax.data import files, npz, paths
from cbs_jax.data.dataset import RawData
from cbs_jax.data.tfds_session import tfds_session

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


def read_named(name: str, cache_dir: Path) -> RawData:
    """Reads one of `URLS` from the cache, which is filled first if it is empty or damaged."""
    cached = cache_dir / f"{name}.cbs_jax.npz"
    with contextlib.suppress(files.DamagedFileError), files.reading(cached):
        if cached.exists():
            return npz.read_npz(cached)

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
            raw = paths.read_path(scratch)
            assert raw.test is not None, "every set in URLS has a test split"
            (x, y), (x_test, y_test) = raw.train, raw.test
            np.savez(scratch / cached.name, x=x, y=y, x_test=x_test, y_test=y_test)
            (scratch / cached.name).replace(cached)
    return npz.read_npz(cached)
