"""`-- COMMAND...` in place of MODEL."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardctl.core.errors import ShardctlError
from shardctl.maxtext import commands

_TAKE_A_COMMAND = ("show", "check", "plan", "explain", "dump", "trace")


@contextmanager
def in_place_of_a_model(arguments: Sequence[str]) -> Iterator[list[str]]:
    """The same arguments, with the command's config and settings. Its variables are set in here."""
    name, *own = arguments[: arguments.index("--")] or [""]
    words = arguments[arguments.index("--") + 1 :]
    if name not in _TAKE_A_COMMAND or not commands.is_a_command(words):
        yield list(arguments)
        return

    command = commands.parse(words)
    job = ["--job", command.job] if command.job else []
    if name == "explain":  # its pattern comes between the two
        rewritten = [name, command.model, *own, *command.settings, *job]
    else:  # so that a fix that is pasted before the -- has the last word
        rewritten = [name, command.model, *command.settings, *job, *own]
    if any(word.startswith("-") for word in command.settings):
        raise ShardctlError(
            "an option of shardctl stands after the --", help="move it before the --"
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
