"""From a path to text, however the file was saved. Every reader starts here."""

import io
import json
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.limits import FILE_BYTES
from shardctl.core.wording import did_you_mean, size
from shardctl.io import inputs

STDIN = "-"

_MOST_SIBLINGS = 5000  # that are searched for a similar name
_NOT_FOR_CHECKPOINTS = "for a checkpoint, name its folder or its .safetensors file"

_GZIP_START = b"\x1f\x8b"
_DOS_END_OF_FILE = "\x1a"

_NO_BREAK_SPACE = r"(?m)^[^#\n]*\u00a0"  # outside a comment
_CODE_FENCE = r"(?m)^```"
_JAVASCRIPT_COMMENT = r"(?m)^ *(//|/\*)"
_CONFLICT_MARKER = r"(?m)^<{7}( |$)"

_ADVICE_FOR_SLIPS = {
    _CODE_FENCE: "remove the ``` lines around it",
    _NO_BREAK_SPACE: "replace the no-break space on line {line} with a plain one",
    _JAVASCRIPT_COMMENT: "remove the comment on line {line}",
}


def expanded(path: str) -> str:
    """The path with `~` replaced, since no shell does that in a file or after `--output=`."""
    if path.startswith("~") and not os.path.lexists(path):
        return os.path.expanduser(path)
    return path


def is_remote(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9]+://", path) is not None


def working_folder() -> Path | None:
    """None if it has been deleted."""
    try:
        return Path.cwd()
    except OSError:
        return None


def repository_root(folder: Path) -> Path | None:
    """The top of the git checkout that holds this absolute path."""
    for candidate in (folder, *folder.parents):
        if os.path.exists(candidate / ".git"):
            return candidate
    return None


def within_repository(file: str) -> str | None:
    """A file's path as GitHub wants it: from the top of the checkout. None if it is outside."""
    here = working_folder()
    if here is None or not os.path.isfile(file):
        return None
    root = repository_root(here) or Path(os.environ.get("GITHUB_WORKSPACE") or here)
    real_path = Path(os.path.realpath(file))
    if not real_path.is_relative_to(root.resolve()):
        return None
    return real_path.relative_to(root.resolve()).as_posix()


def label(path: str) -> str:
    """Name an input for a message."""
    if path == STDIN:
        return "standard input"
    return path


def read_text(path: str, errors: str = "strict") -> str:
    """Read a file or standard input, gzipped or not. `errors` is as for `bytes.decode`."""
    at = Origin(label(path))
    try:
        return _decode(_read_bytes(path, at), at, errors)
    except FileNotFoundError:
        raise no_such_file(path) from None
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", error)).lower()
        raise ShardctlError(f"cannot read: {reason}", at=at) from None


def _read_bytes(path: str, at: Origin) -> bytes:
    if path != STDIN:
        inputs.remember(path)
        with open(path, "rb") as file:
            return _read_within_limit(file, at)
    if sys.stdin is None or sys.stdin.isatty():
        advice = "pipe a dump in, or name a file"
        raise ShardctlError("nothing is piped to standard input", help=advice)
    inputs.remember("/dev/stdin")  # the file behind it, if the shell opened one
    return inputs.once_a_run(_read_within_limit, sys.stdin.buffer, at)  # its kind is told first


def _read_within_limit(file: BinaryIO | io.BufferedIOBase, at: Origin) -> bytes:
    data = file.read(FILE_BYTES + 1)
    if len(data) > FILE_BYTES:
        message = f"the file is over the limit of {size(FILE_BYTES)}"
        raise ShardctlError(message, at=at, help=_NOT_FOR_CHECKPOINTS)
    return data


def _decode(data: bytes, at: Origin, errors: str = "strict") -> str:
    if data.startswith(_GZIP_START):
        data = _gunzip(data, at)
    try:
        # JSON's rule for telling UTF-8, UTF-16 and UTF-32 apart is YAML's too.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()
    except UnicodeDecodeError as error:
        at = Origin(at.file, data.count(b"\n", 0, error.start) + 1)
        raise ShardctlError("this is not UTF-8 text", at=at, help="save it as UTF-8") from None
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


def no_such_file(path: str) -> ShardctlError:
    try:
        siblings = [str(sibling) for sibling in Path(path).parent.iterdir()]
    except (OSError, ValueError):
        siblings = []
    advice = did_you_mean(path, siblings[:_MOST_SIBLINGS], "check the path")
    return ShardctlError("no such file", at=Origin(path), help=advice)


def syntax_advice(text: str, otherwise: str) -> str:
    """For a file that does not parse: what pasting or typing usually does to one."""
    for pattern, advice in _ADVICE_FOR_SLIPS.items():
        slip = re.search(pattern, text)
        if slip:
            return advice.format(line=line_at(text, slip.end()))
    return otherwise


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
