"""Keeps credentials out of all that is printed.

A credential is known in two ways: by the key in front of it, and by its value, once that has been
seen in an argument, a config or the environment.
"""

import os
import re
from collections.abc import Iterable
from functools import lru_cache

HIDDEN = "***"

_SURE_KEY = r"(?:(?:access|auth|hf|hub|api)[_-]?token|api[_-]?key|access[_-]key|secret|password)"
# A key such as eos_token may hold no secret, so it is hidden only in `KEY=VALUE`.
_POSSIBLE_KEY = r"(?:access_token|_token\b|api_key|secret|password)\w*"
_CLOSING_QUOTE = r"""\\?['"]?"""  # if there is one; JSON inside a string escapes it
_KEY_TO_VALUE = r"""(?: *[=:] *|(?<=['"]), (?=['"]))"""  # = or :, or the comma of a tuple
_VALUE = r"""(?P<value>"[^"\n]+"|'[^'\n]+'|[^\s'"]+)"""
_SHELL_WORD = r"""(?:"[^"\n]*"\S*|'[^'\n]*'\S*|\S+)"""

# These are compiled when first used, since most runs print no message.
_ASSIGNMENT = rf"(?i)(?P<key>{_POSSIBLE_KEY}=){_SHELL_WORD}"
_PAIR = rf"(?i)(?P<key>{_SURE_KEY}{_CLOSING_QUOTE}{_KEY_TO_VALUE}\\?){_VALUE}"
_SEPARATE_WORDS = (
    r"(?i)(?:_token|-token|api[_-]key|password)[\s=:]+"
    r"""(?P<value>[^\s=:'"-][^\s='"]*)"""  # neither an option nor the next KEY=VALUE
    r"""(?=[\s'"]|$)"""
)
# A function's keyword argument is often named with one word. `key=0` is a seed, though, and
# `sort_key=length` a choice, so after "key" the value has to look like a credential too.
_BARE_KEY = r"(?:token|passwd|passphrase|credentials?|auth)"
_KEYWORD = (
    rf"(?i)(?P<key>{_BARE_KEY}=(?=\S{{6}})|(?:key|pass|pat)=(?=\S*\d)(?=\S*[a-z])(?=\S{{8}}))"
    rf"(?P<value>{_SHELL_WORD})"
)
_URL_PASSWORD = r"(?P<key>://[^\s/:@]*:)[^\s/@]+(?=@)"
_BEARER = r"(?P<key>\bBearer )[\w.~+/=-]{8,}"
_HUB_TOKEN = r"(?P<key>\bhf_)[A-Za-z0-9]{16,}"
# Each pattern above needs one of these.
_IN_EVERY_MATCH = (
    "token",
    "key",
    "secret",
    "pass",
    "credential",
    "auth",
    "pat=",
    "://",
    "bearer",
    "hf_",
)
_REST_OF_A_TOKEN = r"[\w+/.~-]*"

_SHORTEST = 6  # striking out a shorter value everywhere would hit ordinary words
_ENOUGH_TO_TELL = 16  # messages cut long values short, so these many characters count as the value
_HINTS = ("token", "key", "secret", "password")

_known: set[str] = set()


def is_secret_key(key: str) -> bool:
    key = key.lower()
    if not key.endswith(_HINTS):
        return False
    if key.endswith(("_token", "_secret_key")):
        return True
    return re.search(f"{_SURE_KEY}$", key) is not None


def remember(value: object) -> None:
    """From now on this value is struck out wherever it turns up."""
    if type(value) not in (str, int):
        return
    text = str(value).strip("'\" ")
    if len(text) >= _SHORTEST and not text.startswith(("$", "<")):  # a variable or a placeholder
        _known.add(text)


def remember_settings(settings: Iterable[tuple[str, object]]) -> None:
    for key, value in settings:
        if is_secret_key(key):
            remember(value)


def remember_arguments(words: Iterable[str]) -> None:
    """Finds credentials in arguments, however they were quoted or mistyped."""
    words = list(words)
    text = " ".join(words)
    if not any(hint in text.lower() for hint in (*_HINTS, "pass", "auth", "credential", "pat=")):
        return
    for word in words:
        key, _, value = word.partition("=")
        if is_secret_key(key):
            remember(value)
        for match in (*re.finditer(_PAIR, word), *re.finditer(_KEYWORD, word)):
            remember(match["value"])
    for match in re.finditer(_SEPARATE_WORDS, text):
        remember(match["value"])


def remember_environment() -> None:
    remember_settings(os.environ.items())


@lru_cache(maxsize=1)
def _pattern_of(values: frozenset[str]) -> re.Pattern[str]:
    alternatives = []
    # Longest first, since one value may start with another.
    for value in sorted(values, key=len, reverse=True):
        alternatives.append(re.escape(value))
        if len(value) > _ENOUGH_TO_TELL:
            alternatives.append(re.escape(value[:_ENOUGH_TO_TELL]) + _REST_OF_A_TOKEN)
    return re.compile("|".join(alternatives))


def without_known_values(text: str) -> str:
    """Safe on reports and on JSON, where an array may well be called `cls_token`."""
    if not _known:
        return text
    return _pattern_of(frozenset(_known)).sub(HIDDEN, text)


def without_keyed_values(text: str) -> str:
    """Goes by the text alone, so it gives the same result on every machine."""
    folded = text.casefold()
    if not any(word in folded for word in _IN_EVERY_MATCH):  # compiling them takes 4 ms
        return text
    for pattern in (_ASSIGNMENT, _KEYWORD, _PAIR, _URL_PASSWORD, _BEARER, _HUB_TOKEN):
        text = re.sub(pattern, rf"\g<key>{HIDDEN}", text)
    return text


def redact(text: str) -> str:
    """For messages, and for what other people's code prints."""
    if not text:
        return text
    return without_keyed_values(without_known_values(text))
