"""`-- COMMAND...` in place of MODEL."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardctl.cli import invocation
from shardctl.core.errors import ShardctlError
from shardctl.maxtext import commands
from shardctl.report import terminal

_TAKE_A_COMMAND = ("show", "check", "plan", "explain", "dump", "trace")
_SETTING = re.compile(r"[\w.]+=")


@contextmanager
def in_place_of_a_model(arguments: Sequence[str]) -> Iterator[list[str]]:
    """The same arguments, with the command's config and settings. Its variables are set in here."""
    name, *own = arguments[: arguments.index("--")] or [""]
    words = arguments[arguments.index("--") + 1 :]
    is_a_command = commands.is_a_command(words)
    if name in _TAKE_A_COMMAND and not is_a_command and commands.quotes_a_command(words):
        advice = "paste the command itself after the --, with no quotes around it"
        raise ShardctlError("the launch stands in quotes, which only a shell can read", help=advice)
    if name not in _TAKE_A_COMMAND or not is_a_command:
        yield list(arguments)
        return

    command = commands.parse(words)
    terminal.show_notes(command.notes)
    invocation.remember_pasted(command.runs)
    job = ["--job", command.job]
    # The user's own words come last, so that a fix that is pasted before the -- counts.
    if name == "explain":  # its pattern stands before all settings
        settings = [word for word in own if _SETTING.match(word) and not _is_a_value(word, own)]
        others = [word for word in own if word not in settings]
        rewritten = [name, command.model, *job, *others, *command.settings, *settings]
    else:
        rewritten = [name, command.model, *command.settings, *job, *own]
    for word in command.settings:
        if word.startswith("-"):
            raise ShardctlError(
                f"MaxText has no option {word.partition('=')[0]}",
                help="a setting is KEY=VALUE, with no dashes; shardctl's options go before the --",
            )

    before = {key: os.environ.get(key) for key in command.variables}
    os.environ.update(command.variables)
    try:
        yield rewritten
    finally:
        for key, value in before.items():
            if value is None:
                del os.environ[key]
            else:
                os.environ[key] = value


def _is_a_value(word: str, words: Sequence[str]) -> bool:
    """That of the option before it, as in `--mesh fsdp=4`."""
    position = words.index(word)
    return position > 0 and words[position - 1] == "--mesh"
