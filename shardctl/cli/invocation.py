"""The command line of this run, for what has to know more of it than the options say."""

import re
from collections.abc import Sequence

from shardctl.core import secrets
from shardctl.core.request import Command

# A page is passed around, so this hides more than a message does.
_MAY_BE_SECRET = r"(?i)(^|[_.-])(token|key|secret|pass|passwd|password|credentials?|auth)$"
_IN_AN_ADDRESS = r"(?P<scheme>\w+://)(?P<user>[^\s/@]*@)?(?P<place>[^\s?]*)(?P<query>\?\S*)?"

_arguments: list[str] = []
_pasted: list[Command] = []


def remember(arguments: Sequence[str]) -> None:
    _arguments[:] = arguments
    _pasted.clear()


def remember_pasted(command: Command) -> None:
    _pasted[:] = [command]


def pasted_command() -> Command | None:
    """The one after `--`, which has been rewritten as a MODEL and its settings."""
    return _pasted[0] if _pasted else None


def as_typed() -> str:
    """With no credential in it."""
    import shlex

    from shardctl.maxtext import commands

    arguments = _arguments
    if "--" in arguments:
        start = arguments.index("--") + 1
        if commands.is_a_command(arguments[start:]):
            arguments = [*arguments[:start], *commands.what_counts(arguments[start:])]

    words = ["shardctl"]
    for word in arguments:
        key, equals, _ = word.partition("=")
        if equals and re.search(_MAY_BE_SECRET, key):
            words.append(f"{key}={secrets.HIDDEN}")
        else:
            words.append(shlex.quote(secrets.redact(re.sub(_IN_AN_ADDRESS, _without_access, word))))
    return " ".join(words)


def _without_access(address: re.Match[str]) -> str:
    user = f"{secrets.HIDDEN}@" if address["user"] else ""
    query = f"?{secrets.HIDDEN}" if address["query"] else ""
    return address["scheme"] + user + address["place"] + query
