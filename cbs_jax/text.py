"""Plain text for a terminal."""

import datetime
import math
from collections.abc import Container, Sequence


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out so that they cannot act."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def align(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Rows as aligned columns; those in `right` are flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[i]) if i in right else cell.ljust(widths[i])
            for i, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )


def counted(count: float, noun: str, ending: str = "s") -> str:
    return f"{count:,.12g} {noun}{ending * (count != 1)}"


def in_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def in_time(seconds: float) -> str:
    return str(datetime.timedelta(seconds=math.ceil(min(seconds, 1e13))))
