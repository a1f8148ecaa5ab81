"""The command line of this run: as it was typed, and with `-- COMMAND...` in place of MODEL."""

import re
from collections.abc import Sequence

from shardctl.core import secrets
from shardctl.core.request import Command
from shardctl.report import terminal

# A page is passed around, so this hides more than a message does.
_MAY_BE_SECRET = r"(?i)(^|[_.-])(token|key|secret|pass|passwd|password|credentials?|auth)$"
_IN_AN_ADDRESS = r"(?P<scheme>\w+://)(?P<user>[^\s/@]*@)?(?P<place>[^\s?]*)(?P<query>\?\S*)?"

_arguments: list[str] = []
_pasted: list[Command] = []
_launcher_words: list[str] = []
_TAKE_A_COMMAND = ("show", "check", "plan", "explain", "dump", "trace")
_SETTING = r"[\w.]+="


def remember(arguments: Sequence[str]) -> None:
    _arguments[:] = arguments
    _pasted.clear()
    _launcher_words.clear()


def pasted_command() -> Command | None:
    """Return the command after `--`, which has been rewritten as a MODEL and its settings."""
    return _pasted[0] if _pasted else None


def launcher_words() -> tuple[str, ...]:
    """Return the command after `--`, where a shell or a launcher stands before its Python."""
    return tuple(_launcher_words)


def typed_command() -> str:
    """Spell the command line again, with no credential in it."""
    import shlex

    from shardctl.maxtext import commands

    arguments = _arguments
    if "--" in arguments:
        start = arguments.index("--") + 1
        if _launcher_words:  # a credential may be anywhere in its quotes
            arguments = [*arguments[:start], *_launcher_words[:1], "…"]
            arguments = [word for word in arguments if not re.match(r"[A-Z_]+=", word)]
        elif commands.is_a_command(arguments[start:]):
            arguments = [*arguments[:start], *commands.what_counts(arguments[start:])]

    words = ["shardctl"]
    for word in arguments:
        key, equals, _ = word.partition("=")
        if equals and re.search(_MAY_BE_SECRET, key):
            words.append(f"{key}={secrets.HIDDEN}")
        else:
            words.append(shlex.quote(secrets.redact(re.sub(_IN_AN_ADDRESS, _hide_access, word))))
    return " ".join(words)


def _hide_access(address: re.Match[str]) -> str:
    user = f"{secrets.HIDDEN}@" if address["user"] else ""
    query = f"?{secrets.HIDDEN}" if address["query"] else ""
    return address["scheme"] + user + address["place"] + query


def rewrite_pasted_command(arguments: Sequence[str]) -> list[str]:
    """Return the arguments with a pasted command's config and settings in its place."""
    if "--" not in arguments:
        return list(arguments)
    from shardctl.maxtext import commands  # most runs have none

    name, *own = arguments[: arguments.index("--")] or [""]
    words = arguments[arguments.index("--") + 1 :]
    if name in _TAKE_A_COMMAND and commands.needs_shell(words):
        _launcher_words[:] = words
        return [name, "the command", *own]
    if name not in _TAKE_A_COMMAND or not commands.is_a_command(words):
        return list(arguments)

    command = commands.parse(words)
    terminal.show_notes(command.notes)
    _pasted.append(command.runs._replace(variables=command.variables))
    job = ["--job", command.job] if command.job else []
    # The user's own words come last, so that a fix that is pasted before the -- counts.
    if name == "explain":  # its pattern stands before all settings
        settings = [
            word for word in own if re.match(_SETTING, word) and not _is_mesh_value(word, own)
        ]
        others = [word for word in own if word not in settings]
        rewritten = [name, command.model, *job, *others, *command.settings, *settings]
    else:
        rewritten = [name, command.model, *command.settings, *job, *own]
    return rewritten


def _is_mesh_value(word: str, words: Sequence[str]) -> bool:
    """Whether a word that looks like a setting follows `--mesh`, as `fsdp=4` may."""
    position = words.index(word)
    return position > 0 and words[position - 1] == "--mesh"
