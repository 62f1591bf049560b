"""Plain text for a terminal."""

import codecs
import contextlib
import datetime
import math
import sys
from collections.abc import Container, Sequence
from typing import Any, TextIO

# As `errors=` of a stream, this spells out the notation that the stream's encoding lacks.
SPELL_OUT = "cbs_jax.spell_out"
_SPELLINGS = {"α": "alpha", "β": "beta", "γ": "gamma", "ε": "eps", "θ": "theta", "σ": "sigma"}
_SPELLINGS |= {"⋆": "*", "²": "^2", "‖": "|", "∇": "grad ", "√": "sqrt ", "≤": "<=", "≥": ">="}
_SPELLINGS |= {
    "−": "-",
    "–": "-",
    "×": "x",
    "·": "*",
    "…": "...",
    "\N{COMBINING CIRCUMFLEX ACCENT}": "^",
}


def _spell_out(error: Any) -> tuple[str, int]:
    lacking = error.object[error.start : error.end]
    return "".join(_SPELLINGS.get(c, ascii(c)[1:-1]) for c in lacking), error.end


codecs.register_error(SPELL_OUT, _spell_out)


def encodable(text: str) -> str:
    """`text` in a form that standard output can take, so that printing a result cannot fail."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, SPELL_OUT).decode(encoding)


class LossyStream:
    """A stream for progress. It drops what cannot be written, since that must not end a scan."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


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


def number(value: float | None) -> str:
    """Three significant digits or all the whole ones, and a dash for none."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def amount(count: float) -> str:
    """A large count to three digits, in a form that a flag accepts."""
    return f"{count:.0f}" if count < 1e5 else f"{count:.3g}".replace("e+0", "e").replace("+", "")


def in_bytes(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def in_time(seconds: float) -> str:
    return str(datetime.timedelta(seconds=math.ceil(min(seconds, 1e13))))


def with_rate(label: str, rate: float | str | None) -> str:
    """`label` with a learning rate among its settings, as in `adam (b1=0.8, lr=0.01)`."""
    if rate is None:
        return label
    setting = f"lr={rate}" if isinstance(rate, str) else f"lr={rate:.10g}"
    if label.endswith(")") and " (" in label:
        return f"{label[:-1]}, {setting})"
    return f"{label} ({setting})" if label else setting
