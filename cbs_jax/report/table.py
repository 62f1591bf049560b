"""A table of numbers and text, as CSV, LaTeX and HTML. In all three, text stays text."""

import dataclasses
import re
from collections.abc import Sequence

from cbs_jax.core.run import plain
from cbs_jax.store.folder import to_csv
from cbs_jax.text import printable

Value = str | int | float | None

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
class Table:
    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Value]]
    digits: int = 3  # Significant, but for CSV, which keeps them all.

    def about(self, label: str) -> "Table":
        """The rows whose first column is `label`, without that column."""
        rows = [row[1:] for row in self.rows if row[0] == label]
        return dataclasses.replace(self, header=self.header[1:], rows=rows)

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
        columns = range(len(self.header))
        return [any(isinstance(row[i], str) for row in self.rows) for i in columns]

    def shown(self, value: Value) -> str:
        if (value := plain(value)) is None:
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
