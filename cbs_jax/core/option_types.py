"""The types of value that options take: how each is read from text, and how it is checked."""

import ast
import itertools
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cbs_jax.core import ramp
from cbs_jax.errors import InputError, check_choice, check_count, check_number, option

MAX_RUNS = 100_000
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def _as_given(_: str, value: Any) -> Any:
    return value


class Type(NamedTuple):
    """`parse` reads a flag or a study file's value. `check(name, value)` gives the value to use."""

    metavar: str
    expected: str
    parse: Callable[[Any], Any]
    check: Callable[[str, Any], Any] = _as_given

    @property
    def is_checked(self) -> bool:
        """Whether a checked value is plain data. If not, whoever uses it checks it."""
        return self.check is not _as_given

    def read(self, keyword: str, value: Any) -> Any:
        """The checked value of an option that may also be given as a flag's text."""
        try:
            parsed = self.parse(value) if isinstance(value, str) else value
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{option(keyword)} takes {self.expected}, not {value!r}") from None
        return self.check(option(keyword), parsed)


def as_list(values: Any) -> list[Any]:
    """`values` as a list of plain Python values; a single one becomes a list of one."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    values = list(itertools.islice(values, MAX_RUNS + 1))
    check_run_count(len(values), at_least=True)
    return [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]


def check_run_count(runs: int, *, at_least: bool = False) -> None:
    """Raises if a scan of so many runs is over the limit."""
    if runs > MAX_RUNS:
        raise InputError(
            f"that makes {'at least ' * at_least}{runs:,} runs, and the limit is {MAX_RUNS:,}; "
            "give fewer seeds, sizes, rates or hyperparameters"
        )


def split_list(text: str) -> list[str]:
    """Splits at the commas that stand outside parentheses."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts if part.strip()]


def parse_value(text: str) -> Any:
    """A number, a boolean, None or a list where `text` spells one, and otherwise the text."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def text(metavar: str) -> Type:
    return Type(metavar, "text", _text)


def choice(choices: Collection[str]) -> Type:
    def check(name: str, value: Any) -> Any:
        check_choice(name, value, choices)
        return value

    return Type("|".join(choices), "text", _text, check)


def count(most: int | None = None) -> Type:
    return Type("N", "a whole number", _whole, lambda name, value: check_count(name, value, most))


def _text(value: Any) -> str:
    if not isinstance(value, str | Path):
        raise TypeError
    return str(value)


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError
    return value


def _number(value: Any) -> float:
    if isinstance(value, bool):
        raise TypeError
    return float(value)


def _whole(value: Any) -> int:
    if not (number := _number(value)).is_integer():
        raise ValueError
    return int(number)


def _each(parse: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def parse_all(values: Any) -> list[Any]:
        if isinstance(values, str):
            values = [value for value in values.split(",") if value.strip()]
        return [parse(value) for value in (values if isinstance(values, list) else [values])]

    return parse_all


def _sizes(value: Any) -> Sequence[int | ramp.Ramp]:
    """A size, some doublings, or a ramp: as text, as a table of a study file, or in a file."""
    if isinstance(value, str) and value.strip().endswith(".json"):
        return [ramp.Ramp.load(value.strip())]
    return [ramp.Ramp(value)] if isinstance(value, dict) or ":" in str(value) else _doublings(value)


def _doublings(value: Any) -> list[int]:
    """`4..32` is 4, 8, 16, 32."""
    if not (span := re.fullmatch(r"\s*([1-9]\d*)\.\.(\d+)\s*", str(value))):
        return [_whole(value)]
    first, last = int(span[1]), int(span[2])
    if last < first:
        raise ValueError
    return [first << doubling for doubling in range((last // first).bit_length())]


def _seeds(value: Any) -> int | list[int]:
    return _each(_whole)(value) if isinstance(value, list) or "," in str(value) else _whole(value)


def _optimizers(value: Any) -> str:
    return ",".join(map(_text, value if isinstance(value, list) else [value]))


def _grid(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    pairs = (_text(item).split("=", 1) for item in ([value] if isinstance(value, str) else value))
    return {key.strip(): [parse_value(x) for x in split_list(values)] for key, values in pairs}


def _bytes(value: Any) -> int:
    if not (size := re.fullmatch(r"([\d.e+]+) *(?:([kmgt])(i?))?b?", str(value).lower())):
        raise ValueError
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))


def _seconds(value: Any) -> float:
    text = str(value).strip().lower()
    if named := re.fullmatch(
        r"(.+?) *([smhdw]|(?:sec|second|min|minute|hr|hour|day|week)s?)", text
    ):
        return float(named[1]) * _SECONDS_IN[named[2][0]]
    if text.count(":") not in (0, 2):  # 1:30 could be minutes or hours.
        raise ValueError
    return sum(float(part) * 60.0**power for power, part in enumerate(reversed(text.split(":"))))


def _check_positive(name: str, value: Any) -> float:
    return check_number(name, value, above=0)


def _check_seeds(name: str, seeds: Any) -> tuple[int, ...]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return tuple(range(check_count(name, seeds, MAX_RUNS, "the limit on a scan's runs")))
    listed = as_list(seeds)
    if not listed or not all(isinstance(seed, int) and 0 <= seed < 2**32 for seed in listed):
        raise InputError(f"seeds must be a count, or a list of whole numbers from 0, not {listed}")
    return tuple(dict.fromkeys(listed))


def _check_counts(name: str, values: Any) -> tuple[int, ...]:
    return tuple(sorted({check_count(name, value) for value in as_list(values) or [[]]}))


def _check_overhead(_: str, overhead: Any) -> float:
    if not (isinstance(overhead, numbers.Real) and 0 < float(overhead) < 5):
        raise InputError(
            f"the overhead must be a share between 0 and 5, not {overhead!r}; for 20%, give 0.2"
        )
    return float(overhead)


SWITCH = Type("", "true or false", _switch, lambda _, value: bool(value))
NUMBER = Type("X", "a number", _number, check_number)
POSITIVE = NUMBER._replace(check=_check_positive)
OVERHEAD = NUMBER._replace(check=_check_overhead)
BYTES = Type("SIZE", "a size such as 8GiB or 500MB", _bytes, check_count)
SECONDS = Type("TIME", "a time such as 90s, 30m, 2h or 1:30:00", _seconds, _check_positive)
SEEDS = Type("N", "a count, or a list such as 0,1,7", _seeds, _check_seeds)
SIZES = Type(
    "N,…",
    "whole numbers such as 16,64,256, doublings such as 4..1024, or ramps such as 0:8/20000:16",
    lambda value: [size for span in _each(_sizes)(value) for size in span],
    lambda _, value: as_list(value),
)
COUNTS = Type("N,…", "whole numbers such as 1e6,4e6", _each(_whole), _check_counts)
WIDTHS = Type("N,…", "widths such as 256,64", _each(_whole))
RATES = Type("RATE,…", "numbers such as 1e-3,3e-3", _each(_number))
OPTIMIZERS = Type("NAME,…", "names such as sgd,adam", _optimizers)
GRID = Type("NAME=VALUE,…", "NAME=VALUE[,VALUE…]", _grid)
COMMAND = Type(
    "TEXT", "text, or a list of arguments", lambda x: x if isinstance(x, list) else _text(x)
)
RAMPS = Type("", "ramps", str)
MESH = Type("", "a jax.sharding.Mesh", str)
