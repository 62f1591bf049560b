"""Users' labels as text that matplotlib draws as it stands."""

import contextlib
import functools
import itertools
import textwrap
from collections.abc import Sequence

import matplotlib
from fontTools.unicodedata import script, script_name
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from cbs_jax.text import printable

_WIDTH, _MOST_CHARACTERS = 40, 110
_OWN_FONT = "DejaVu Sans"
# The scripts that Noto has no font of the same name for.
_NOTO = dict.fromkeys(("Han", "Hiragana", "Katakana", "Hangul", "Bopomofo"), "Noto Sans CJK")
_NOTO |= dict.fromkeys(("Common", "Inherited", "Unknown"), "Noto Sans Symbols 2 or Noto Emoji")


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


def font_families(text: str) -> tuple[str, ...]:
    """matplotlib's own font, then the installed ones that have the characters which it lacks."""
    families = [_OWN_FONT]
    for character in _lacking(text, families):
        if not _has_glyph(character, tuple(families)):
            having = (name for name in _installed() if _has_glyph(character, (name,)))
            families += itertools.islice(having, 1)
    return tuple(families)


def missing_fonts(text: str) -> list[str]:
    """A sentence that names the fonts to install, if no installed one has some of `text`."""
    scripts = {script_name(script(x)) for x in _lacking(text, font_families(text))}
    fonts = " and ".join(sorted({_NOTO.get(name, f"Noto Sans {name}") for name in scripts}))
    note = f"Figures show some characters of the labels as escapes; to draw them, install {fonts}."
    return [note] if fonts else []


def _lacking(text: str, families: Sequence[str]) -> list[str]:
    characters = sorted(set(printable(text)))
    return [x for x in characters if not x.isascii() and not _has_glyph(x, tuple(families))]


@functools.cache
def _installed() -> list[str]:
    """The families of fonts, sans-serif first, with any that are newer than matplotlib's list."""
    manager = font_manager.fontManager
    for file in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with contextlib.suppress(OSError, RuntimeError):  # It is damaged, or has no outlines.
            manager.addfont(file)
    # matplotlib's other fonts are for mathematics, or draw a box for every character.
    own = matplotlib.get_data_path()
    names = {font.name for font in manager.ttflist if not font.fname.startswith(own)}
    return sorted(names, key=lambda name: ("Sans" not in name, name))


@functools.cache
def _has_glyph(character: str, families: tuple[str, ...]) -> bool:
    return any(_font(name).get_char_index(ord(character)) for name in families)


def _font(family: str) -> FT2Font:
    # Asking for a weight that the family lacks makes matplotlib log a warning.
    weights = {font.weight for font in font_manager.fontManager.ttflist if font.name == family}
    weight = "normal" if weights & {400, "normal"} else next(iter(weights), "normal")
    wanted = font_manager.FontProperties(family=[family], weight=weight)
    return font_manager.get_font(font_manager.findfont(wanted))
