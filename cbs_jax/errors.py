"""The one error that bad input raises, and the wording that its messages share."""

import difflib
from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The message is one line that names the cause and the cure."""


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
