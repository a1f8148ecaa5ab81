"""The command line, which only parses, calls and writes.

Each command has a module of its name, with a function `command`.
"""

import typer

FINE = 0
FAILED = 1  # differences or findings
COULD_NOT_RUN = 2
INTERRUPTED = 130  # as a shell reports Ctrl-C


def exit_status(failed: bool) -> typer.Exit:
    return typer.Exit(FAILED if failed else FINE)
