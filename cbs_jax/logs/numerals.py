"""Numbers as people write them: 1,234.5 or 1.234,5 or 1 234,5, and words for none."""

import math
import re
import unicodedata

MISSING = frozenset(
    {"", "nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none", "\\n", "-", "--", "–", "—"}
    | {"-nan", "inf", "-inf", "infinity", "-infinity", "∞", "dnf", "never", "not reached"}
)


def _grammar(decimal: str, thousands: str) -> re.Pattern[str]:
    # The pairs are India's lakhs and crores: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} '’_]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}"
    digits = rf"(?:{grouped}|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+"
    return re.compile(rf"[+-]?(?:{digits})(?:e[+-]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("", "", ", '’_"),
    ",": str.maketrans(",", ".", ". '’_"),
}
# 1.234 and 1,234 are numbers under either mark, and differ by a factor of 1000.
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def tidy(cell: str) -> str:
    """Folds the look-alike spaces, digits and minus signs that word processors put in."""
    if not cell.isascii():
        # Powers are not folded, or 2¹⁰ would become 210.
        cell = "".join(
            c if unicodedata.category(c) == "No" else unicodedata.normalize("NFKC", c) for c in cell
        )
    return cell.replace("−", "-").strip().lower()


def is_number(cell: str) -> bool:
    """Whether text is a number under either decimal mark."""
    return any(grammar.fullmatch(tidy(cell)) for grammar in _GRAMMARS.values())


def is_ambiguous(text: str) -> bool:
    """Whether the value of tidied text depends on the decimal mark."""
    return _AMBIGUOUS.fullmatch(text) is not None


def implied_mark(text: str) -> str | None:
    """The only decimal mark under which tidied text is a number, if just one will do."""
    marks = [mark for mark, grammar in _GRAMMARS.items() if grammar.fullmatch(text)]
    return marks[0] if len(marks) == 1 else None


def parse(text: str, mark: str) -> float | None:
    """The value of tidied text: NaN if it is missing, and None if it is no number."""
    if _GRAMMARS[mark].fullmatch(text):
        return float(text.translate(_TO_PLAIN[mark]))
    return math.nan if text in MISSING else None


def device_count(text: str) -> int | None:
    """A count from 1, or the length of a list of devices such as [0, 1]."""
    if re.fullmatch(r"\d+(\.0)?", text):
        return int(float(text)) or None
    return len(re.findall(r"\d+", text)) if re.fullmatch(r"\[?(\d+, ?)+\d*\]?", text) else None
