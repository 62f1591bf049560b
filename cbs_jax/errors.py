"""The errors, and the checks of input that several parts share."""

import contextlib
import difflib
import math
import os
import re
import sysconfig
import traceback
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

_PACKAGE = str(Path(__file__).parent)
# While a command runs: the flags that are not spelt as their keywords are.
_FLAGS: dict[str, str] = {}


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the cure.

    Examples:
      >>> cbs.make_model("resnet21")
      Traceback (most recent call last):
      cbs_jax.errors.InputError: there is no resnet21; ...
    """


class SourceError(InputError):
    """A data set or a stream failed to give its examples."""


class HostLost(RuntimeError):
    """Another process of a scan has died."""


def option(keyword: str) -> str:
    """An option as the user writes it: a keyword in Python, and a flag at the command line."""
    return _FLAGS.get(keyword, f"--{keyword.replace('_', '-')}") if _FLAGS else keyword


@contextlib.contextmanager
def naming_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Makes `option` give flags, in every thread. `flags` has the irregular ones."""
    _FLAGS.update(flags)
    try:
        yield
    finally:
        _FLAGS.clear()


def unknown_name(kind: str, name: object, choices: Collection[str]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hints = [f"did you mean {nearest[0]!r}?"] if nearest else []
    if not nearest or len(choices) <= 8:
        hints.append(f"{'Choose' if nearest else 'choose'} from: {', '.join(choices)}")
    return InputError(f"unknown {kind} {name!r}; {' '.join(hints)}")


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Raises unless `name` is one of `choices`."""
    if not isinstance(name, str) or name not in choices:
        raise unknown_name(kind, name, choices)


def check_count(name: str, value: Any, most: int | None = None, limit: str = "") -> int:
    """`value` as an int, if it is a whole number from 1 to `most`; `limit` says what `most` is."""
    try:
        count = int(value)
        whole = count == value and not isinstance(value, bool)
    except (TypeError, ValueError, OverflowError):
        count, whole = 0, False
    if not whole or count < 1 or (most is not None and count > most):
        span = "from 1" if most is None else f"from 1 to {most}" + (limit and f" ({limit})")
        raise InputError(f"{name} must be a whole number {span}, not {value!r}")
    return count


def check_number(name: str, value: Any, *, above: float = -math.inf) -> float:
    """`value` as a float, if it is a finite number greater than `above`."""
    try:
        number = math.nan if isinstance(value, str | bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not above < number < math.inf:
        limit = f" above {above:g}" if math.isfinite(above) else ""
        raise InputError(f"{name} must be a finite number{limit}, not {value!r}")
    return number


def check_local(path: str | os.PathLike[str]) -> Path:
    """`path` with its `~` expanded, unless it is a URL."""
    # `Path` has already turned the two slashes of a URL into one.
    if scheme := re.match(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]", os.fspath(path)):
        raise InputError(
            f"{path} is a URL, but only local paths can be used; mount the {scheme[1]} storage, "
            "or work in a local folder and copy it"
        )
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown ~user)
    # Through a folder that is not there yet, `new/../old` would seem not to exist.
    return Path(os.path.normpath(path)) if ".." in path.parts and not path.exists() else path


@contextlib.contextmanager
def blaming(what: str, kind: type[InputError] = InputError) -> Iterator[None]:
    """Turns an error in a user's code into one line that says where it arose."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), _PACKAGE, "<")
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        cause = next(iter(str(error).strip().splitlines()), "")
        raise kind(f"{what} failed{place} with {type(error).__name__}: {cause}") from error
