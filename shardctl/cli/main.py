"""The entry point: sets the process up, runs a command, and turns errors into messages."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from shardctl import __version__
from shardctl.cli import COULD_NOT_RUN, FINE, INTERRUPTED, invocation
from shardctl.core import secrets
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.io import inputs
from shardctl.io.reading import working_folder
from shardctl.report import streams, terminal

_JOBS = {
    "Before a launch": ["check", "plan", "trace"],
    "Look at a sharding": ["show", "explain", "list"],
    "Catch a change in CI": ["dump", "diff", "verify"],
}
COMMANDS = [name for names in _JOBS.values() for name in names]
# The options that are in none of these are the command's own, and come first.
_OPTION_GROUPS = {
    "The devices": "topology topologies slices mesh device_memory",
    "The run, to compare topologies by": "tokens days prices",
    "The model": "launch job serve rules optimizer accumulate maxtext mesh_selector",
    "Running your code": "live python step explicit processes remote timeout verbose",
}
_MOST_UNGROUPED = 12

_LONGEST_BUG_MESSAGE = 200
# Windows has no SIGHUP.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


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


class _OptionsInGroups(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        waiting = {each.name: each for each in self.get_params(ctx)}
        groups = {}
        for title, names in _OPTION_GROUPS.items() if len(waiting) > _MOST_UNGROUPED else ():
            groups[title] = [waiting.pop(name) for name in names.split() if name in waiting]
        arguments = [each for each in waiting.values() if each.param_type_name == "argument"]
        own = [each for each in waiting.values() if each not in arguments]
        for title, parameters in {"Arguments": arguments, "Options": own, **groups}.items():
            rows = list(filter(None, (each.get_help_record(ctx) for each in parameters)))
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)


def _import_command(name: str) -> Callable[..., None]:
    """Import one command alone, which keeps start-up short."""
    command: Callable[..., None]
    match name:
        case "check":
            from shardctl.cli.check import command
        case "plan":
            from shardctl.cli.plan import command
        case "trace":
            from shardctl.cli.trace import command
        case "show":
            from shardctl.cli.show import command
        case "explain":
            from shardctl.cli.explain import command
        case "list":
            from shardctl.cli.list import command
        case "dump":
            from shardctl.cli.dump import command
        case "diff":
            from shardctl.cli.diff import command
        case "verify":
            from shardctl.cli.verify import command
    return command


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
        command = _import_command(name)
        # Left to itself, Click cuts a long summary off in the list of commands.
        summary, _, _ = (command.__doc__ or "").partition("\n")
        app.command(name, cls=_OptionsInGroups, short_help=summary)(command)
    return app


def _system_error(error: OSError) -> ShardctlError:
    """Describe what the system refused, which is no bug of ours."""
    if working_folder() is None:
        return ShardctlError("the working folder has been deleted", help="change to another one")
    at = None
    if isinstance(error.filename, str | bytes):
        at = Origin(os.fsdecode(error.filename))
    reason = error.strerror or str(error)
    return ShardctlError(reason.lower(), at=at)


def _describe_error(error: Exception) -> ShardctlError:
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


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and gives its exit status."""
    invocation.remember(arguments)
    secrets.remember_arguments(arguments)
    secrets.remember_environment()
    with streams.guarded(), inputs.recording(), terminal.each_note_once():
        try:
            asked_for = [name for name in arguments[:1] if name in COMMANDS]
            app = application(asked_for or COMMANDS)
            app(args=invocation.rewrite_pasted_command(arguments), prog_name="shardctl")
        except SystemExit as stop:
            return int(stop.code or FINE)
        except Exception as error:
            terminal.show_error(_describe_error(error))
    return COULD_NOT_RUN


def main() -> None:
    _use_utf8_file_names()
    streams.allow_ascii_terminals()
    # A run is short and makes few cycles. Looking for them takes a third of a large dump's time.
    gc.disable()
    try:
        with _unwind_when_stopped():
            status = run(sys.argv[1:])
    except KeyboardInterrupt:
        status = INTERRUPTED
    gc.freeze()  # skips the collection at exit too
    sys.exit(status)


class _Stopped(BaseException):
    def __init__(self, number: int) -> None:
        self.number = number


def _unwind(number: int, _frame: object) -> NoReturn:
    # A second signal must not cut the clean-up short.
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    raise _Stopped(number)


@contextmanager
def _unwind_when_stopped() -> Iterator[None]:
    """SIGTERM unwinds the stack as Ctrl-C does, so that no temporary file or child is left."""
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores one, which stays so
            signal.signal(number, _unwind)
    try:
        yield
    except _Stopped as stop:
        # Whoever sent the signal expects to see the process die of it.
        signal.signal(stop.number, signal.SIG_DFL)
        signal.raise_signal(stop.number)


def _use_utf8_file_names() -> None:
    """Start again in UTF-8 mode under an ASCII locale, where Python cannot name `café`."""
    if sys.getfilesystemencoding() != "ascii" or sys.flags.utf8_mode:
        return
    os.environ.setdefault("PYTHONIOENCODING", "ascii")  # the terminal is still what it was
    os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
