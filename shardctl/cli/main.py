"""The entry point, and the one place where errors become messages."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from shardctl import __version__
from shardctl.core.errors import ShardctlError
from shardctl.render import terminal

COMMANDS = ["show", "check", "plan", "explain", "dump", "diff", "verify", "trace", "list"]


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.write(f"shardctl {__version__}\n")
        raise typer.Exit


def _shardctl(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """See how a JAX model is sharded on any topology, with no accelerator.

    Exit status: 0 fine, 1 differences or findings, 2 could not run.

    \b
    Examples:
      shardctl show llama3.1-70b -t v5e-256
      shardctl check configs/base.yml model_name=qwen3-32b -t 8xH100
      shardctl diff "llama3.1-70b -t v5e-256" "llama3.1-70b -t v5p-256"
    """


def application(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        name="shardctl",
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_shardctl)
    for name in commands:
        app.command(name)(import_module(f"shardctl.cli.{name}").command)
    return app


def run(arguments: Sequence[str]) -> int:
    # Loading only the command that was asked for keeps start-up short.
    app = application(arguments[:1] if arguments[:1] and arguments[0] in COMMANDS else COMMANDS)
    try:
        app(args=list(arguments), prog_name="shardctl")
    except SystemExit as stop:
        return int(stop.code or 0)
    except ShardctlError as error:
        terminal.show_error(error)
    except MemoryError:
        terminal.show_error(ShardctlError("out of memory", help="the input may be far larger than it should be"))
    except Exception as error:
        if os.environ.get("SHARDCTL_DEBUG"):
            raise
        advice = "please report it, with the output of the same command under SHARDCTL_DEBUG=1"
        terminal.show_error(
            ShardctlError(f"shardctl has a bug: {type(error).__name__}: {str(error)[:200]}", help=advice)
        )
    return 2


def main() -> None:
    terminal.prepare_streams()
    gc.disable()  # a run is short and makes next to no cycles; looking for them costs a third of a large dump's time
    try:
        status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = 130
    gc.freeze()  # nor at exit
    sys.exit(status)
