"""Stands between the program and its two output streams.

All text passes through here, whoever writes it: our reports, Typer's usage errors, Rich's spinner
and Python's tracebacks. So this is the one place that hides credentials and deals with a failed
write.
"""

import codecs
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from shardctl.core import secrets
from shardctl.core.diagnostics import ShardctlError

_SYMBOLS = "×·→–…█▓▒░│─┌┬┐├┼┤└┴┘⋮✓✗↳▏▎▍▌▋▊▉¹²³⁴⁵⁶⁷⁸⁹"
_STAND_INS = "x->-~#%=:|-+++++++++:+x>...::##123456789"
_ASCII = dict(zip(_SYMBOLS, _STAND_INS, strict=True))


def _substitute(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    replacement = ""
    for character in error.object[error.start : error.end]:
        escaped = character.encode("ascii", "backslashreplace").decode()
        replacement += _ASCII.get(character, escaped)
    return replacement, error.end


def allow_ascii_terminals() -> None:
    """Each symbol that a terminal lacks becomes one ASCII character, so columns stay aligned."""
    codecs.register_error("shardctl", _substitute)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="shardctl")


class Guard(io.TextIOBase):
    """A text stream that passes everything through `hide`. It has no `buffer` to slip past it."""

    def __init__(self, stream: TextIO | None, hide: Callable[[str], str], is_output: bool) -> None:
        self._stream = stream  # None if the shell closed it
        self._hide = hide
        self._is_output = is_output

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding if self._stream else "utf-8"

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def fileno(self) -> int:
        if self._stream is None:
            raise io.UnsupportedOperation("fileno")
        return self._stream.fileno()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # Click writes bytes to learn what kind of stream this is
            raise TypeError("this stream takes text")
        self._send(self._hide(text))
        return len(text)

    def write_utf8(self, text: str) -> None:
        """Write JSON, Markdown or HTML in UTF-8, whatever the terminal's encoding is."""
        self._send(self._hide(text).encode(errors="replace"))

    def write_dump(self, data: bytes) -> None:
        """Write a dump's bytes as they are in a file. It holds no setting's value to hide."""
        self._send(data)

    def _send(self, data: str | bytes) -> None:
        if self._stream is None or not data:  # Click writes nothing first, and ignores a failure
            return
        try:
            if isinstance(data, bytes):
                self._stream.buffer.write(data)
            else:
                self._stream.write(data)
            self._stream.flush()
        except OSError as error:
            _discard_unwritten(self._stream)
            # A reader that has left, as `head` does, is no error.
            if self._is_output and not isinstance(error, BrokenPipeError):
                reason = (error.strerror or "").lower()
                raise ShardctlError(f"cannot write the output: {reason}") from None


def _discard_unwritten(stream: TextIO) -> None:
    """Point a failed stream nowhere, or Python would fail to flush it again at exit."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, stream.fileno())


@contextmanager
def guarded() -> Iterator[None]:
    stdout = sys.stdout
    stderr = sys.stderr
    sys.stdout = Guard(stdout, secrets.without_known_values, is_output=True)
    sys.stderr = Guard(stderr, secrets.redact, is_output=False)
    try:
        yield
    finally:
        sys.stdout = stdout
        sys.stderr = stderr


def output() -> Guard:
    assert isinstance(sys.stdout, Guard), "commands run inside guarded()"
    return sys.stdout
