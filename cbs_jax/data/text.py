"""A file of text or of token IDs as examples for a language model. The file is mapped, not read."""

import os
import re
import zlib
from pathlib import Path

import numpy as np

from cbs_jax.data.dataset import Array, Dataset
from cbs_jax.errors import InputError, check_choice, check_count, check_local, option

DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")
# The last tenth is held out, but no more tokens than this, since every run is scored on all of it.
HELD_OUT_TOKENS = 2**18
MAX_VOCABULARY = 2**21
_HEAD_BYTES = 2**16
_FEWEST_BYTES = 2**10
# How each kind of file begins.
_PACKED = {
    "gzip-compressed": rb"\x1f\x8b\x08",
    "bzip2-compressed": rb"BZh\d1AY&SY",
    "xz-compressed": rb"\xfd7zXZ\x00",
    "zstd-compressed": rb"\x28\xb5\x2f\xfd",
    "lz4-compressed": rb"\x04\x22\x4d\x18",
    "7z-compressed": rb"7z\xbc\xaf\x27\x1c",
    "zip-compressed": rb"PK\x03\x04",
    "tar": rb".{257}ustar[\x00 ]",
    "Parquet": rb"PAR1\x15",
    "Feather or Arrow": rb"ARROW1\x00\x00|\xff{4}..\x00\x00\x10\x00{3}",
    "PDF": rb"%PDF-\d",
}


def load_text(
    path: str | os.PathLike[str], *, context: int = 64, dtype: str | None = None
) -> Dataset:
    """Cuts a file into rows of tokens, each with the tokens that follow as its labels.

    Args:
      path: A `.npy` file with one axis of token IDs; a flat file of IDs, such as a `.bin`, with its
        `dtype`; or a plain text, whose bytes are the tokens. A compressed file is refused.
      context: The tokens in an example.
      dtype: The type of a flat file's IDs, such as "uint16".

    Returns:
      Views of the file. `test` is its end, and `num_classes` the size of the vocabulary.

    Examples:
      >>> import pydoc_data.topics
      >>> text = cbs.load_text(pydoc_data.topics.__file__, context=32)
      >>> text.train[0].shape[1], text.num_classes
      (32, 256)
    """
    file = check_local(path)
    context = check_count(option("context"), context)
    try:
        _check_unpacked(file, dtype)
        tokens = _map(file, dtype)
    except InputError:
        raise
    except (OSError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read tokens from {file}: {cause}") from None
    examples = (len(tokens) - 1) // context
    if examples < 2:
        raise InputError(
            f"{file} has {len(tokens):,} tokens, too few for two examples of {context:,}; "
            f"give a longer file or a shorter {option('context')}"
        )
    is_text = dtype is None and file.suffix.lower() != ".npy"
    vocabulary = 256 if is_text else _vocabulary(tokens, file)
    inputs, labels = (tokens[i : i + examples * context].reshape(-1, context) for i in (0, 1))
    kept = examples - max(min(examples // 10, HELD_OUT_TOKENS // context), 1)
    train = (inputs[:kept], labels[:kept])
    test = (inputs[kept:], labels[kept:])
    return Dataset(os.fspath(path), train, test, vocabulary)


def _check_unpacked(file: Path, dtype: str | None) -> None:
    """Raises for a file whose bytes are not its text or IDs."""
    with file.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    kinds = [kind for kind, mark in _PACKED.items() if re.match(mark, head, re.DOTALL)]
    is_text = dtype is None and file.suffix.lower() not in (".npy", ".bin")
    # Whatever the format, compressed bytes do not compress again, and every text does.
    if is_text and len(head) > _FEWEST_BYTES and len(zlib.compress(head)) > 0.97 * len(head):
        kinds.append("compressed")
    if kinds:
        raise InputError(
            f"{file} is a {kinds[0]} file, so its bytes are not its text; unpack the text into a "
            "plain file, and give that"
        )


def _map(file: Path, dtype: str | None) -> Array:
    suffix = file.suffix.lower()
    if suffix == ".npy":
        tokens = np.lib.format.open_memmap(file, mode="r")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not tokens.dtype.isnative:
            raise InputError(
                f"{file} holds {tokens.dtype} of shape {tokens.shape}; save one axis of integers"
            )
        if dtype not in (None, str(tokens.dtype)):
            raise InputError(f"{file} says that it holds {tokens.dtype}; leave the type out")
        return tokens
    if dtype is None and suffix == ".bin":
        raise InputError(
            f"name the type of the token IDs in {file} with {option('dtype')}, such as uint16"
        )
    check_choice("type of token", dtype or "uint8", DTYPES)
    return np.memmap(file, dtype or "uint8", mode="r")


def _vocabulary(tokens: Array, file: Path) -> int:
    least, largest = int(tokens.min()), int(tokens.max())
    if least < 0 or largest >= MAX_VOCABULARY:
        raise InputError(
            f"the IDs in {file} run from {least:,} to {largest:,}, and must be from 0 to "
            f"{MAX_VOCABULARY - 1:,}; check their type"
        )
    if largest and not tokens[1::2].any():
        raise InputError(
            f"every second ID in {file} is 0, so their type is wider than {tokens.dtype}"
        )
    return largest + 1
