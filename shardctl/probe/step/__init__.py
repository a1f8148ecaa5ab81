"""Traces, lowers and compiles a train step: the user's own, or a framework's."""

import os

from ..protocol import STAGE_MARK

# A copy of standard output, since the user's code may redirect the original.
_OUTPUT = os.dup(1)


def report_stage(doing: str) -> None:
    """Tells shardctl what the probe is doing now."""
    os.write(_OUTPUT, f"{STAGE_MARK}{doing}\n".encode())
