"""A data frame from any source, and the account of how it is read."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from cbs_jax.core.run import Floats
from cbs_jax.errors import InputError
from cbs_jax.logs import names, numerals
from cbs_jax.logs.names import listed, quoted

T = TypeVar("T")
TEXT = "string[pyarrow]"
# The column that has each row's key to the `settings`.
LOG_NAME = "name of the log"


@dataclasses.dataclass(eq=False)
class Table:
    """Columns of text or of Python values.

    Attributes:
        source: What to call the table in messages.
        frame: Its index has each row's number, after its file if there are several.
        place: What those numbers count.
        decimal: The decimal mark, if the user stated it.
        given: The columns that the user named, by their roles.
        is_cut: Whether the file seems to end in the middle of its last row.
        is_of_curves: Whether its format has nothing else.
        unit: What its steps count, where its format tells.
        settings: A tool's record of each run's settings, indexed by the run's name.
        notes: What the reader has decided so far, in sentences.
        used: The columns read so far, with what each was read as.
    """

    source: str
    frame: pd.DataFrame
    place: str = "row"
    delimiter: str | None = None
    decimal: str | None = None
    given: dict[str, str] = dataclasses.field(default_factory=dict)
    is_cut: bool = False
    is_of_curves: bool = False
    unit: str | None = None
    settings: pd.DataFrame | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    used: dict[str, str] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.frame.columns))

    def holding(self, frame: pd.DataFrame) -> "Table":
        """Other rows or columns, whose reading adds to this table's account."""
        return dataclasses.replace(self, frame=frame, is_cut=False)

    def recorded(self) -> "Table":
        """For each row, the settings that a tool recorded for its run."""
        if self.settings is None:
            return self.holding(pd.DataFrame(index=self.frame.index))
        return self.holding(self.settings.loc[self.cells(LOG_NAME)].set_axis(self.frame.index))

    def or_recorded(self, role: str) -> "Table":
        """Where to look for a role: in its own columns, or else in the `recorded` settings."""
        is_here = self.own(self.given[role]) if role in self.given else self.find(role)
        return self if is_here or self.settings is None else self.recorded()

    def whole(self) -> "Table":
        """Without a last row that was cut short, as in a log that is still being written."""
        if self.is_cut:
            self.notes.append(f"The last line of {self.source} seems cut short, and is left out.")
        return self.holding(self.frame.iloc[: -1 if self.is_cut else None])

    def error(self, message: str, row: int | None = None) -> InputError:
        """An error that says where it is."""
        if row is None:
            return InputError(f"{self.source}: {message}")
        label = self.frame.index[row]
        source, number = label if isinstance(label, tuple) else (self.source, label)
        return InputError(f"{source}, {self.place} {number + 1}: {message}")

    def own(self, name: str | None) -> str | None:
        """The column that the user means by `name`, if this table has it."""
        found = names.meant(name, self.names) if name else []
        return found[0] if len(found) == 1 else None

    def named(self, name: str) -> str:
        """The column that the user means by `name`."""
        if found := self.own(name):
            return found
        raise self.error(f"no column is named {quoted(name)}; it has {listed(self.names)}")

    def find(self, role: str) -> str | None:
        """The column for a role: the one that the user named, or else the most telling."""
        return self.own(self.given.get(role)) or next(iter(names.best(self.names, role)), None)

    def choose(self, role: str, flag: str) -> str | None:
        """`find`, for a column that the answer rests on. If it is in doubt, `flag` is asked for."""
        if role in self.given:
            return self.named(self.given[role])
        best = names.best(self.names, role)
        if any(not self.text(name).equals(self.text(best[0])) for name in best[1:]):
            raise self.error(f"{listed(best)} could each be the {role}; name one with {flag}")
        return best[0] if best else None

    def run_columns(self) -> list[str]:
        """Those that tell one run from another: its name and its ID."""
        given = self.own(self.given.get("run"))
        return [given] if given else names.having(self.names, "run")

    def axis(self, *, logged: bool = False) -> str | None:
        """The column of steps, or else of data or of epochs. One that is `logged` is no setting."""
        own = [name for name in self.names if not (logged and names.SETTING.match(name))]
        table = self.holding(self.frame[own]) if logged else self
        steps = table.choose("steps", "--steps-column")
        return steps or table.find("data so far") or table.find("epochs")

    def cells(self, name: str) -> pd.Series:
        """A column as it is."""
        first, *others = (x for _, x in self.frame.loc[:, self.frame.columns == name].items())
        if not all(map(first.equals, others)):
            raise self.error(f"several columns are named {quoted(name)}; rename all but one")
        return first

    def text(self, name: str) -> pd.Series:
        """A column as text, empty where there is none."""
        cells = self.cells(name)
        text = cells.astype(TEXT).fillna("").str.strip()
        return text.str.removesuffix(".0") if cells.dtype.kind == "f" else text

    def labels(self, name: str, role: str) -> pd.Series:
        """`text` with single spaces, which is recorded as read."""
        self.used[name] = role
        return self.text(name).str.replace("[\\s\xa0]{2,}|[\t\n\xa0]", " ", regex=True)

    def numbers(self, name: str, role: str | None = None, *, counts: bool = False) -> Floats:
        """A column as numbers, NaN where there is none. `counts` are whole as a rule."""
        self.used |= {} if role is None else {name: role}
        cells = self.cells(name)
        if cells.dtype.kind not in "iuf":
            cells = self._parse(self.text(name), name, counts)
        values = cells.to_numpy(np.float64, na_value=np.nan)
        return np.where(np.isfinite(values), values, np.nan)

    def optional(self, name: str) -> Floats:
        """The numbers in a column that a format may have added, or else NaN."""
        return self.numbers(name, "") if name in self.names else np.full(len(self), np.nan)

    def is_numeric(self, name: str) -> np.ndarray:
        """Which rows have a number or a gap, under either decimal mark."""
        if self.cells(name).dtype.kind in "iuf":
            return np.full(len(self), True)
        text = self.text(name).str.lstrip(">≥=")
        odd = text[~text.str.fullmatch(r"-?\d*\.?\d*")].unique()
        none = numerals.MISSING
        words = [x for x in odd if not numerals.is_number(x) and numerals.tidy(x) not in none]
        return np.asarray(~text.isin(words), bool)

    def losses(self, name: str) -> Floats:
        """`numbers`, but infinite where the log has a NaN or an infinity, and not just a gap."""
        values, cells = self.numbers(name), self.cells(name)
        gaps = np.flatnonzero(np.isnan(values))
        words = cells.iloc[gaps].astype(TEXT).str.strip(" +-").str.lower()
        values[gaps[words.isin(["nan", "inf", "infinity"]).to_numpy(bool)]] = np.inf
        return values

    def counts(self, name: str, role: str) -> Floats:
        """A column of whole numbers from 1, with NaN where there is none."""
        values = self.numbers(name, role, counts=True)
        if role in ("parameters", "budget"):
            # An amount such as 20 tokens a parameter, or 10^4.5, is worked out and seldom whole.
            values = np.where(values > 1e3, np.round(values), values)
        whole = (values >= 1) & (values < 1e15) & (values == np.floor(values))
        self.require(whole | np.isnan(values), name, "give a whole number, 1 or more")
        return values

    def leave_out(self, causes: dict[int, str], runs: Sequence[T]) -> list[T]:
        """Notes why the runs at some places are left out, and returns the others."""
        if causes and len(causes) == len(runs):
            raise self.error(f"{next(iter(causes.values()))}, and no run is left; add others")
        self.notes += [f"Left out: {cause}." for cause in causes.values()]
        return [run for place, run in enumerate(runs) if place not in causes]

    def require(self, valid: Any, name: str, problem: str) -> None:
        """Raises at the first row that is not `valid`."""
        if not np.all(valid):
            row = int(np.argmin(valid))
            raise self.error(
                f"{quoted(name)} is {quoted(self.text(name).iloc[row])}; {problem}", row
            )

    def account(self) -> list[str]:
        """The notes, with the columns that were and were not read."""
        read = ", ".join(f"{quoted(name)} as {role}" for name, role in self.used.items() if role)
        unused = [name for name in self.names if name not in self.used]
        columns = f"Read {read}." + (f" Ignored {listed(unused)}." if unused else "")
        return list(dict.fromkeys([*self.notes[:1], columns, *self.notes[1:]]))

    def _parse(self, text: pd.Series, name: str, counts: bool) -> pd.Series:
        point_is_safe = not counts and "," not in (self.decimal, self._usual_mark)
        if point_is_safe or not text.str.contains(".", regex=False).any():
            with contextlib.suppress(ValueError):  # The slow way knows more, or finds the fault.
                return text.mask(text.isin(["", "NA", "null", "None"])).astype("float64[pyarrow]")
        codes, distinct = text.factorize()
        tidy = list(map(numerals.tidy, distinct.tolist()))
        mark = self.decimal or next(filter(None, map(numerals.implied_mark, tidy)), None)
        if doubtful := next(filter(numerals.is_ambiguous, tidy), None):
            mark = mark or self._likely_mark("," if "," in doubtful else ".", counts)
            if mark is None:
                raise self.error(
                    f"{quoted(doubtful)} in {quoted(name)} could have a decimal mark or a "
                    "thousands separator; name the decimal mark with --decimal . or --decimal ,",
                    int(np.argmax(codes == tidy.index(doubtful))),
                )
            value = numerals.parse(doubtful, mark)
            self.notes.append(f"In {quoted(name)}, {quoted(doubtful)} is read as {value:g}.")
        elif mark == ",":
            self.notes.append("Numbers have a decimal comma.")
        values = [numerals.parse(cell, mark or ".") for cell in tidy]
        under = f" with the decimal mark {mark!r}" if mark else ""
        problem = f"that is not a number{under}; correct it"
        self.require(np.array([x is not None for x in values])[codes], name, problem)
        return pd.Series(np.array(values, float)[codes])

    @functools.cached_property
    def _usual_mark(self) -> str | None:
        """The decimal mark that the first rows of all the columns agree on."""
        cells = {x for x in self.frame.iloc[:200, :100].to_numpy().flat if type(x) is str}
        marks = {numerals.implied_mark(numerals.tidy(cell)) for cell in cells} - {None}
        return marks.pop() if len(marks) == 1 else None

    def _likely_mark(self, separator: str, counts: bool) -> str | None:
        """Settles a column like 1.234, 5.678 from the rest of the file, where that is safe."""
        usual = self._usual_mark or ("," if self.delimiter == ";" else None)
        if not counts:
            return usual if separator == "," else self._usual_mark or "."
        # A count with exactly three decimals is too unlikely to accept unasked.
        if separator == ",":
            return "." if self._usual_mark != "," else None
        return "," if usual == "," else None
