"""Users' files as text."""

from pathlib import Path

from cbs_jax.errors import InputError

# Among all the encodings there are, a short file is too often taken for the wrong one.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def decoded(data: bytes, file: Path) -> str:
    from charset_normalizer import from_bytes  # Slow to import.

    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    text = None if match is None else str(match)
    if text is None or "\0" in text:
        raise InputError(f"{file} is not text, or has NUL bytes in it; save it in UTF-8")
    return text
