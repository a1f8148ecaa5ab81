"""Tells shardctl what the probe is doing."""

import os

from .protocol import STAGE_MARK

# A copy of standard output, since the user's code may redirect the original.
_OUTPUT = os.dup(1)


def stage(doing: str) -> None:
    os.write(_OUTPUT, f"{STAGE_MARK}{doing}\n".encode())
