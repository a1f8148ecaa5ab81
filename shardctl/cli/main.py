"""The entry point, and the one place where errors become messages."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from shardctl import __version__
from shardctl.cli import invocation, process, status
from shardctl.core import secrets
from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.io import inputs
from shardctl.io.paths import working_folder
from shardctl.report import streams, terminal

_JOBS = {
    "Before a launch": ["check", "plan", "trace"],
    "Look at a sharding": ["show", "explain", "list"],
    "Catch a change in CI": ["dump", "diff", "verify"],
}
COMMANDS = [name for names in _JOBS.values() for name in names]

_LONGEST_BUG_MESSAGE = 200


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardctl {__version__}")
        raise typer.Exit


Version = Annotated[
    bool,
    typer.Option(
        "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
    ),
]


def _shardctl(version: Version = False) -> None:
    """See how a JAX model is sharded on any topology, with no accelerator.

    Exit status: 0 fine, 1 differences or findings, 2 could not run.

    \b
    Examples:
      shardctl show llama3.1-70b -t v5e-256
      shardctl check configs/base.yml model_name=qwen3-32b -t 8xH100
      shardctl diff "llama3.1-70b -t v5e-256" "llama3.1-70b -t v5p-256"
    """


class _CommandsByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        longest = max(map(len, COMMANDS))
        for job, names in _JOBS.items():
            rows = []
            for name in names:
                if name in self.commands:
                    rows.append((name.ljust(longest), self.commands[name].short_help))
            with formatter.section(job):
                formatter.write_dl(rows)


def application(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        name="shardctl",
        cls=_CommandsByJob,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_shardctl)
    for name in commands:
        command = import_module(f"shardctl.cli.{name}").command
        # Left to itself, Click cuts a long summary off in the list of commands.
        summary, _, _ = (command.__doc__ or "").partition("\n")
        app.command(name, short_help=summary)(command)
    return app


def _system_error(error: OSError) -> ShardctlError:
    """What the system refused is not a bug of ours."""
    if working_folder() is None:
        return ShardctlError("the working folder has been deleted", help="change to another one")
    at = None
    if isinstance(error.filename, str | bytes):
        at = Origin(os.fsdecode(error.filename))
    reason = error.strerror or str(error)
    return ShardctlError(reason.lower(), at=at)


def _as_message(error: Exception) -> ShardctlError:
    if isinstance(error, ShardctlError):
        return error
    if isinstance(error, MemoryError):
        return ShardctlError("out of memory", help="the input may be far larger than it should be")
    if isinstance(error, OSError):
        return _system_error(error)
    if os.environ.get("SHARDCTL_DEBUG"):
        import traceback

        traceback.print_exception(error)
    # Redacted first: a credential that is cut short would no longer be recognised.
    reason = secrets.redact(str(error))[:_LONGEST_BUG_MESSAGE]
    return ShardctlError(
        f"shardctl has a bug: {type(error).__name__}: {reason}",
        help="please report it, with the output of the same command under SHARDCTL_DEBUG=1",
    )


def _commands_to_load(arguments: Sequence[str]) -> Sequence[str]:
    """Loading only the command that was asked for keeps start-up short."""
    if arguments and arguments[0] in COMMANDS:
        return [arguments[0]]
    return COMMANDS


def _with_a_pasted_command(arguments: Sequence[str]) -> AbstractContextManager[list[str]]:
    if "--" not in arguments:
        return nullcontext(list(arguments))
    from shardctl.cli import pasted

    return pasted.in_place_of_a_model(arguments)


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and gives its exit status."""
    invocation.remember(arguments)
    secrets.remember_arguments(arguments)
    secrets.remember_environment()
    with streams.guarded(), inputs.recording(), terminal.each_note_once():
        try:
            app = application(_commands_to_load(arguments))
            with _with_a_pasted_command(arguments) as rewritten:
                app(args=rewritten, prog_name="shardctl")
        except SystemExit as stop:
            return int(stop.code or status.FINE)
        except Exception as error:
            terminal.show_error(_as_message(error))
    return status.COULD_NOT_RUN


def main() -> None:
    process.use_utf8_for_file_names()
    streams.allow_ascii_terminals()
    # A run is short and makes few cycles. Looking for them takes a third of a large dump's time.
    gc.disable()
    try:
        with process.cleaning_up_when_stopped():
            exit_status = run(sys.argv[1:])
    except KeyboardInterrupt:
        exit_status = status.INTERRUPTED
    gc.freeze()  # skips the collection at exit too
    sys.exit(exit_status)
