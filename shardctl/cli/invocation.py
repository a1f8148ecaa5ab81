"""The command line of this run, for a page that says what made it."""

from collections.abc import Sequence

from shardctl.core import secrets

_arguments: list[str] = []


def remember(arguments: Sequence[str]) -> None:
    _arguments[:] = arguments


def as_typed() -> str:
    """With no credential in it."""
    import shlex

    words = ["shardctl"]
    for word in _arguments:
        key, equals, _ = word.partition("=")
        if equals and secrets.is_secret_key(key):
            words.append(f"{key}={secrets.HIDDEN}")
        else:
            words.append(shlex.quote(secrets.redact(word)))
    return " ".join(words)
