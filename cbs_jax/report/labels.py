"""Users' labels as text that matplotlib draws as it stands."""

import functools
import textwrap

import matplotlib
from matplotlib import font_manager

from cbs_jax.text import printable

_WIDTH, _MOST_CHARACTERS = 40, 110
# For scripts that matplotlib's own font lacks: the usual fonts of Linux, macOS and Windows.
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans Devanagari",
    "Noto Sans Thai",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
    "Nirmala UI",
)


def literal(label: str) -> str:
    """`label` on a few short lines, safe from mathtext and from the legend's filter."""
    fonts = tuple(matplotlib.rcParams["font.family"])
    text = "".join(
        # Empty boxes would make two labels look alike; their escapes do not.
        c if c.isascii() or _has_glyph(c, fonts) else c.encode("unicode_escape").decode()
        for c in printable(label)
    )
    if len(text) > _MOST_CHARACTERS:
        half = _MOST_CHARACTERS // 2  # The end stays, because the rate is there.
        text = f"{text[:half]}…{text[-half:]}"
    text = textwrap.fill(text, _WIDTH).replace("$", r"\$")
    # A legend leaves out whatever starts with an underscore.
    return f"\N{ZERO WIDTH SPACE}{text}" if text.startswith("_") else text


def font_families() -> list[str]:
    """matplotlib's own font, then the installed ones that fill its gaps."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]


@functools.cache
def _has_glyph(character: str, families: tuple[str, ...]) -> bool:
    files = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in families)
    return any(font_manager.get_font(file).get_char_index(ord(character)) for file in files)
