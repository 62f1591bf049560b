"""What the readers share: decompression, read errors and the memory limit."""

import contextlib
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

from cbs_jax.errors import InputError

_CHUNK_BYTES = 1 << 24
_DAMAGE = (
    EOFError,
    gzip.BadGzipFile,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class DamagedFileError(InputError):
    """A file is not what its format promises, so a fresh copy may help."""


def plain_name(path: Path) -> str:
    """The file's name without a compression suffix."""
    return path.stem if path.suffix.lower() in (".gz", ".xz") else path.name


def list_files(folder: Path) -> dict[str, Path]:
    """Visible files by plain name. Of `x` and `x.gz`, which torchvision both keeps, `x` wins."""
    paths = sorted(folder.glob("[!.]*"), reverse=True)
    return {plain_name(path): path for path in paths if path.is_file()}


def damaged(path: object, cause: object) -> DamagedFileError:
    """The error for a file that breaks its format, with the cure."""
    return DamagedFileError(f"{path} is truncated or damaged ({cause}); fetch or save it again")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns a failure to read `path` into an `InputError`."""
    try:
        yield
    except _DAMAGE as error:
        raise damaged(path, error) from error
    except OSError as error:
        raise InputError(
            f"cannot read {path} ({error.strerror or error}); check the path and its permissions"
        ) from error


@contextlib.contextmanager
def open_unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """Opens a plain, gzip or xz file. The content decides, as browsers unpack without renaming."""
    with reading(path), path.open("rb") as file:
        magic = file.peek()
        if magic.startswith(b"\x1f\x8b"):
            with gzip.GzipFile(fileobj=file) as gzip_stream:
                yield gzip_stream
        elif magic.startswith(b"\xfd7zXZ"):
            with lzma.LZMAFile(file) as xz_stream:
                yield xz_stream
        else:
            yield file


def read_unpacked(path: Path) -> bytearray:
    """All of a file that does not state its unpacked size, given up once it outgrows memory."""
    content = bytearray()
    with open_unpacked(path) as stream:
        check_fits(path, path.stat().st_size)
        while chunk := stream.read(_CHUNK_BYTES):
            content += chunk
            check_fits(path, len(content))
    return content


def check_fits(source: object, num_bytes: int) -> None:
    """Raises unless `num_bytes` more fit in memory."""
    available = psutil.virtual_memory().available
    if num_bytes > available:
        raise InputError(
            f"{source} needs at least {num_bytes / 1e9:,.2f} GB of memory but "
            f"{available / 1e9:,.2f} GB is free; save a subset as an .npz or use a larger machine"
        )
