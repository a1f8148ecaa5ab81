"""Says what a long command is doing, and for how long it has run."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardctl.report import terminal
from shardctl.report.spans import dim, line


@contextmanager
def stages(title: str, verbose: bool, is_logged: bool) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. Elsewhere a line for each stage, if `is_logged`."""
    start = time.monotonic()
    # With --verbose the code's own output is on the terminal, and a spinner would garble it.
    if terminal.stderr_is_a_terminal() and not verbose:
        with terminal.spinner(title, shows_time=True) as show:
            yield lambda stage: show(f"{title}: {stage}")
        return

    def log(stage: str) -> None:
        if is_logged or verbose:
            elapsed = dim(f"[{time.monotonic() - start:3.0f} s] ")
            terminal.show([line(elapsed, stage)], sys.stderr)

    yield log
