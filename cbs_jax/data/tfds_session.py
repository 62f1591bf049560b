"""Runs tensorflow-datasets quietly, fails fast, and words its failures as one line."""

import contextlib
import functools
import importlib.util
import io
import sys
import urllib.error
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cbs_jax.errors import InputError

_TIMEOUT_SECONDS = 15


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
            f"cannot download {name} ({one_line(root_cause(error))}); check the network, "
            "give the path of a local copy, or use the embedded mnist5k"
        ) from error
    except OSError as error:
        raise InputError(
            f"cannot keep {name} in {cache_dir} ({one_line(error)}); choose another cache folder"
        ) from error


def one_line(error: BaseException) -> str:
    """An exception's message without its line breaks."""
    return " ".join(str(error).split()) or type(error).__name__


def root_cause(error: BaseException) -> BaseException:
    """The first exception of a chain. Both tfds and requests wrap theirs several times."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error
