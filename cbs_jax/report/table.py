"""A table of numbers and text, for the terminal, CSV, LaTeX and HTML. In each, text stays text."""

import dataclasses
import re
from collections.abc import Sequence

from cbs_jax.core.run import plain
from cbs_jax.store.folder import to_csv
from cbs_jax.text import align, printable

Value = str | int | float | None
Row = dict[str, Value]
_FIGURE = re.compile(r"[>-]?\d[\d.,e+-]*%?")

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    # At the start of a row, the previous row's \\ would take these for its arguments.
    | {c: f"{{{c}}}" for c in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "⋆": r"$^\star$",
        "²": "$^2$",
        "α": r"$\alpha$",
        "β": r"$\beta$",
        "ε": r"$\epsilon$",
        "σ": r"$\sigma$",
    }
)


@dataclasses.dataclass(frozen=True)
class ReportTable:
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Value]]
    digits: int = 3  # Significant, but for CSV, which keeps them all.

    @classmethod
    def of(cls, name: str, caption: str, rows: Sequence[Row], digits: int = 3) -> "ReportTable":
        """From rows that map each column to its value. A row may lack some columns."""
        header = list(dict.fromkeys(column for row in rows for column in row))
        return cls(name, caption, header, [list(map(row.get, header)) for row in rows], digits)

    def about(self, label: str) -> "ReportTable":
        """The rows whose first column is `label`, without that column."""
        rows = [row[1:] for row in self.rows if row[0] == label]
        return dataclasses.replace(self, header=self.header[1:], rows=rows)

    def text(self) -> str:
        """Aligned columns, without those that are empty; nothing if there are no rows."""
        places = range(len(self.header))
        kept = [i for i in places if any(row[i] not in (None, "") for row in self.rows)]
        lines = [[self.shown(row[i]) for i in kept] for row in (self.header, *self.rows)]
        is_text = self.text_columns()
        right = [place for place, i in enumerate(kept) if not is_text[i]]
        return align(lines, right) if self.rows else ""

    def csv(self) -> str:
        rows = plain([self.header, *self.rows])
        return to_csv([printable(x) if isinstance(x, str) else x for x in row] for row in rows)

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        header, *rows = (
            " & ".join(map(self._latex_cell, row)) + r" \\" for row in (self.header, *self.rows)
        )
        columns = "".join("l" if is_text else "r" for is_text in self.text_columns())
        lines = [f"% {self.caption}", rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header]
        return "\n".join([*lines, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])

    def text_columns(self) -> list[bool]:
        """For each column, whether it has words, and so is flush left."""

        def is_text(value: Value) -> bool:
            return isinstance(value, str) and not _FIGURE.fullmatch(value)

        return [any(is_text(row[i]) for row in self.rows) for i in range(len(self.header))]

    def shown(self, value: Value) -> str:
        value = plain(value)
        if value is None:
            return "–"
        if isinstance(value, str):
            return printable(value)
        if isinstance(value, int):
            return f"{value:,}"
        whole = 10 ** (self.digits - 1) <= abs(value) < 1e7
        return f"{value:,.0f}" if whole else f"{value:.{self.digits}g}"

    def _latex_cell(self, value: Value) -> str:
        text = self.shown(value)
        if isinstance(value, str):
            return text.translate(_LATEX).replace("--", "-{}-{}")
        if text == "–":
            return "--"
        text = re.sub(r"e\+?(-?)0*(\d+)", r" \\times 10^{\1\2}", text)
        return f"${text.replace(',', '{,}')}$"
