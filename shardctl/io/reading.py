"""From a path to text, however the file was saved. Every reader starts here."""

import codecs
import io
import re
import sys
from typing import BinaryIO

from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.units import size
from shardctl.core.wording import did_you_mean
from shardctl.io import inputs
from shardctl.io.limits import FILE_BYTES

STDIN = "-"

_CHUNK_BYTES = 2**20
_MOST_SIBLINGS = 5000  # that are searched for a similar name
_NOT_FOR_CHECKPOINTS = "for a checkpoint, name its folder or its .safetensors file"

_GZIP_START = b"\x1f\x8b"
_DOS_END_OF_FILE = "\x1a"
_UTF8 = "utf-8-sig"  # with or without a byte-order mark
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # first, since it starts with the mark of UTF-16
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}

_OUTSIDE_A_COMMENT = r"(?m)^[^#\n]*"
_UNDECODED_BYTE = _OUTSIDE_A_COMMENT + r"\ufffd"
_NO_BREAK_SPACE = _OUTSIDE_A_COMMENT + r"\u00a0"
_CODE_FENCE = r"(?m)^```"
_JAVASCRIPT_COMMENT = r"(?m)^ *(//|/\*)"
_CONFLICT_MARKER = r"(?m)^<{7}( |$)"
_OTHER_LINE_ENDING = r"\r+\n?"

_ADVICE_FOR_SLIPS = {
    _CODE_FENCE: "remove the ``` lines around it",
    _NO_BREAK_SPACE: "replace the no-break space on line {line} with a plain one",
    _JAVASCRIPT_COMMENT: "remove the comment on line {line}",
}


def label(path: str) -> str:
    if path == STDIN:
        return "standard input"
    return path


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def read_text(path: str) -> str:
    at = Origin(label(path))
    try:
        return to_text(_read_bytes(path, at), at)
    except FileNotFoundError:
        raise no_such_file(path) from None
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).lower()
        raise ShardctlError(f"cannot read: {reason}", at=at) from None


def no_such_file(path: str) -> ShardctlError:
    from pathlib import Path

    try:
        siblings = [str(sibling) for sibling in Path(path).parent.iterdir()]
    except (OSError, ValueError):
        siblings = []
    advice = did_you_mean(path, siblings[:_MOST_SIBLINGS], "check the path")
    return ShardctlError("no such file", at=Origin(path), help=advice)


def _read_bytes(path: str, at: Origin) -> bytes:
    if path != STDIN:
        inputs.remember(path)
        with open(path, "rb") as file:
            return _read_within_limit(file, at)
    if sys.stdin is None or sys.stdin.isatty():
        advice = "pipe a dump in, or name a file"
        raise ShardctlError("nothing is piped to standard input", help=advice)
    inputs.remember("/dev/stdin")  # the file behind it, if the shell opened one
    return _read_within_limit(sys.stdin.buffer, at)


def _read_within_limit(file: BinaryIO | io.BufferedIOBase, at: Origin) -> bytes:
    """In chunks, since neither a pipe nor a gzip file tells its size beforehand."""
    chunks = []
    total = 0
    while chunk := file.read(_CHUNK_BYTES):
        chunks.append(chunk)
        total += len(chunk)
        if total > FILE_BYTES:
            message = f"the file is over the limit of {size(FILE_BYTES)}"
            raise ShardctlError(message, at=at, help=_NOT_FOR_CHECKPOINTS)
    return b"".join(chunks)


def to_text(data: bytes, at: Origin) -> str:
    if data.startswith(_GZIP_START):
        data = _gunzip(data, at)
    text = _decode(data, at)
    if "\r" in text:
        text = re.sub(_OTHER_LINE_ENDING, "\n", text)
    text = text.rstrip(_DOS_END_OF_FILE)
    _refuse_unusable(text, at)
    return text


def _gunzip(data: bytes, at: Origin) -> bytes:
    import gzip
    import zlib

    try:
        return _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(data)), at)
    except (OSError, EOFError, zlib.error):
        advice = "write or download it again"
        raise ShardctlError("the gzip file is cut off or damaged", at=at, help=advice) from None


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the first two characters: in ASCII each has one zero byte.
    start = data[:4]
    if len(start) < 4 or start.count(0) != 2:
        return _UTF8
    if start[0] == 0:
        return "utf-16-be"
    return "utf-16-le"


def _decode(data: bytes, at: Origin) -> str:
    try:
        return data.decode(_encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    # A legacy code page is harmless in comments; anywhere else its meaning would be a guess.
    text = data.decode(_UTF8, "replace")
    if re.search(_UNDECODED_BYTE, text):
        at = Origin(at.file, line)
        raise ShardctlError("this is not UTF-8 text", at=at, help="save it as UTF-8")
    return text


def _refuse_unusable(text: str, at: Origin) -> None:
    """Names the causes that a parser would report as some obscure syntax error."""
    if "\0" in text:
        raise ShardctlError("this is a binary file", at=at, help=_NOT_FOR_CHECKPOINTS)
    if not text.strip():
        raise ShardctlError("the file is empty", at=at, help="check the command that wrote it")
    if text.startswith("version https://git-lfs."):
        message = "this is a Git LFS pointer, not the file itself"
        raise ShardctlError(message, at=at, help="run `git lfs pull`")
    if "<<<<<<<" not in text:  # much quicker than the pattern
        return
    marker = re.search(_CONFLICT_MARKER, text)
    if marker:
        raise ShardctlError(
            "the file has merge-conflict markers",
            at=Origin(at.file, line_at(text, marker.start())),
            help="resolve the conflict, or write it anew",
        )


def syntax_advice(text: str, otherwise: str) -> str:
    """For a file that does not parse: what pasting or typing usually does to one."""
    for pattern, advice in _ADVICE_FOR_SLIPS.items():
        slip = re.search(pattern, text)
        if slip:
            return advice.format(line=line_at(text, slip.end()))
    return otherwise
