"""Finds the secrets in a command, so that no file or message repeats them.

A *secret* is any value that may be one, by its name or its form, and is hidden. A *credential* is
a secret that plainly is one, so renewing it does not make another study. The others could be
settings, such as a commit's hash, and still tell studies apart.
"""

import functools
import json
import re
import shlex
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

HIDDEN = "***"
# These match a name's words, in lower case and with spaces between.
_PASSWORD_NAME = re.compile(
    r"(password|passwd|passphrase|(db|pg)pass|secret|(api|access|secret) ?key)s?$"
)
_SECRET_NAME = re.compile(
    r"(token|\b(pass|passcode|pwd?|cred(ential)?s?|auth(orization)?|bearer|cookie|sig(nature)?"
    r"|pat|jwt|dsn|webhook( url)?|key id|(private|auth|app|account|licen[cs]e|wandb) ?key)|^key)$"
    r"|\b(password|passwd|secret|api key)\b(?!.*\b(file|path|dir|env|var|name|length)$)"
)
_SPECIAL_TOKEN = re.compile(r"\b(pad|eos|bos|eot|eod|unk|sep|cls|mask|stop|start|end|per) token$")
# Under one of these names, a value is a secret only if it looks random.
_HINTING_NAME = re.compile(r"(key|token|secret|login|pass|auth)s?\b")
# Settings have these names too, so only a value that looks random is a credential.
_DOUBTFUL_NAME = re.compile(r"^key$|\w pass$")

_KNOWN_FORM = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abpr]-|wandb_v1_|AIza|ya29\.|eyJ)"
    r"[\w.-]{0,99}[A-Za-z0-9]{16}[\w.-]*)"
)
_VALUE = r"""(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s"',;&]+)"""
# As in NAME=x, ?name=x, "name": "x" and Name: Bearer x. Matches may overlap.
_ASSIGNED = re.compile(
    rf"""(?<![\w.-])(?=(?P<name>[\w.-]{{1,80}})["']?[ \t]*[=:][ \t]*"""
    rf"(?:(?:Bearer|Basic|[Tt]oken) )?{_VALUE})"
)
_FLAGGED = re.compile(rf"(?<![\w-])(?=(?P<name>-[\w.-]{{1,80}}|Bearer|login)[ \t]+{_VALUE})")
_IN_URL = re.compile(r"://(?P<user>[^\s/:]*)(?::(?P<password>[^\s@]+(?:@[^\s/@]+)*))?@")
# A password with both @ and / looks like a path with a revision, so it is only hidden.
_UP_TO_LAST_AT = re.compile(r"(?:://|^)[\w.-]+:(?!//)([^\s:]{4,})@[\w.-]+")
_LOGIN = re.compile(r"(?:-u|--user(?:name)?|--login)[= ][\w.@-]+:([^\s/]{4,})")
# A signed URL is renewed together with its date.
_SIGNED_AT = re.compile(r"[?&](?:X-\w+-Date|Expires)=(\w{10,})")
# Digits between letters, in a value too short to look random.
_MIXED = re.compile(r"(?=.*[A-Za-z]\d+[A-Za-z]|.*\d-[A-Z])[\w-]{12,}")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{20,}")
# A secret of fewer characters would also match inside ordinary words.
_SHORT = 8


class _Secret(NamedTuple):
    value: str
    is_credential: bool


def secrets_in(words: Sequence[str]) -> frozenset[str]:
    """All that is to be hidden of a command's arguments."""
    named = (secret.value for secret in _in_arguments(words))
    random = (x for word in words if not _is_file(word) for x in _random_words(word))
    return frozenset([*named, *random])


def credentials_in(words: Sequence[str]) -> frozenset[str]:
    """What may change among a command's arguments without changing what it trains."""
    return frozenset(secret.value for secret in _in_arguments(words) if secret.is_credential)


def credentials_of(variables: Mapping[str, object]) -> frozenset[str]:
    """The credentials among some named values, such as an environment."""
    return credentials_in([f"{name}={value}" for name, value in variables.items()])


def lasting(words: Sequence[str]) -> list[str]:
    """A command without its credentials, which is the same after they have been renewed."""
    credentials = credentials_in(words)
    return [hide(word, credentials) for word in words]


def is_secret_name(name: str) -> bool:
    """Whether a variable, flag or file of that name holds a secret, as a rule."""
    phrase = _phrase(name)
    if _SPECIAL_TOKEN.search(phrase) or name in ("PWD", "OLDPWD"):
        return False
    return bool(_PASSWORD_NAME.search(phrase) or _SECRET_NAME.search(phrase))


def hide(text: str, secrets: frozenset[str]) -> str:
    """`text` without the `secrets`, in any of the ways in which a program prints a string."""
    return _pattern_of(secrets).sub(HIDDEN, text)


def shown(words: Sequence[str]) -> str:
    """A command as a shell would take it, without its secrets."""
    secrets = secrets_in(words)
    return shlex.join(hide(word, secrets) for word in words)


def without_credentials(text: str) -> str:
    """A file's text without its random-looking credentials. Its code and settings all stay."""
    found = (secret.value for secret in _in_text(text) if secret.is_credential)
    return hide(text, frozenset(filter(looks_random, found)))


def looks_random(value: str) -> bool:
    """Whether it has a long random word, or is one apart from its dashes and slashes."""
    is_uuid = re.fullmatch(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", value)
    has_both_cases = value not in (value.lower(), value.upper())
    joined = re.sub(r"[-_/+]", "", value) if has_both_cases else value
    return bool(is_uuid or _random_words(value) or _random_words(joined))


def _in_arguments(words: Sequence[str]) -> Iterator[_Secret]:
    """Each argument may itself be a line of shell, a URL or JSON."""
    for before, word in zip(["", *words], words, strict=False):
        name, _, value = word.partition("=")
        # An argument's value is all of it, whatever characters it has.
        is_setting = re.fullmatch(r"[A-Z0-9_]+|\w+(\.\w+)+", before) and is_secret_name(before)
        if is_setting or (before.startswith("-") and "=" not in before):
            yield from _named(before, word)
        if re.fullmatch(r"[\w.+-]+", name) and (is_secret_name(name) or " " not in value):
            yield from _named(name, value)
        if login := _LOGIN.fullmatch(word) or _LOGIN.fullmatch(f"{before} {word}"):
            yield _Secret(login[1], True)
        yield from _in_text(word)


def _in_text(text: str) -> Iterator[_Secret]:
    yield from (_Secret(value, True) for value in _KNOWN_FORM.findall(text))
    yield from (_Secret(value, True) for value in _SIGNED_AT.findall(text))
    yield from (_Secret(value, False) for value in _UP_TO_LAST_AT.findall(text))
    for pattern in _ASSIGNED, _FLAGGED:
        for match in pattern.finditer(text):
            yield from _named(match["name"], match["value"].strip("\"'"))
    for match in _IN_URL.finditer(text):
        # A lone user name may be a token, unless it is as short as a person's.
        if match["password"] or len(match["user"]) > 2 * _SHORT:
            yield _Secret(match["password"] or match["user"], True)


def _named(name: str, value: str) -> Iterator[_Secret]:
    """The value, if it is a secret under that name."""
    phrase = _phrase(name)
    is_hinted = _HINTING_NAME.search(phrase)
    if not (is_secret_name(name) or (is_hinted and looks_random(value))):
        if is_hinted and _MIXED.fullmatch(value) and not _is_file(value):
            yield _Secret(value, False)
        return
    is_switch = value.lower() in ("", "0", "1", "true", "false", "yes", "no", "none", "null")
    is_placeholder_or_flag = re.fullmatch(r"\{[\w.-]+\}|\$\{?\w+\}?|--[a-z][\w-]*(=.*)?", value)
    if is_switch or is_placeholder_or_flag or _is_file(value):
        return
    is_number = re.fullmatch(r"\d{1,7}|[\d.]+e-?\d+|-?\d*\.\d+", value)
    if _PASSWORD_NAME.search(phrase):
        yield _Secret(value, len(value) > 3)
    elif is_number:
        return
    elif _DOUBTFUL_NAME.search(phrase):
        yield _Secret(value, looks_random(value))
    elif name.isupper():
        yield _Secret(value, len(value) > 3)
    else:
        has_digit = any(map(str.isdigit, value))
        yield _Secret(value, len(value) >= (_SHORT if has_digit else 2 * _SHORT))


def _phrase(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z0-9]+(?![a-z])", name)).lower()


def _random_words(text: str) -> list[str]:
    """The long words that change between digits, capitals and small letters as no name does."""

    def is_random(word: str) -> bool:
        return len(re.findall(r"\d+|[A-Z]+|[a-z]+", word)) >= min(len(word) / 4, 7)

    return [*_KNOWN_FORM.findall(text), *filter(is_random, _LONG_WORD.findall(text))]


@functools.lru_cache(maxsize=16)
def _pattern_of(secrets: frozenset[str]) -> re.Pattern[str]:
    spellings = {spelling for secret in secrets for spelling in _spellings(secret) if spelling}
    alternatives = [
        re.escape(x) if len(x) >= _SHORT else rf"(?<![\w.]){re.escape(x)}(?!\w|\.\d)"
        for x in sorted(spellings, key=len, reverse=True)
    ]
    return re.compile("|".join([*alternatives, _KNOWN_FORM.pattern]))


def _spellings(secret: str) -> Iterable[str]:
    in_json = (json.dumps(secret, ensure_ascii=plain)[1:-1] for plain in (True, False))
    in_shell = secret.replace("'", "'\"'\"'")
    in_url = urllib.parse.quote(secret, safe="", errors="replace"), urllib.parse.unquote(secret)
    return secret, *secret.splitlines(), repr(secret)[1:-1], *in_json, in_shell, *in_url


def _is_file(text: str) -> bool:
    try:
        return Path(text).expanduser().is_file()
    except (OSError, ValueError, RuntimeError):
        return False
