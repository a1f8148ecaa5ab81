"""The one place that decides how an output path is written.

A regular file is replaced whole or not at all. A stream is written to, and never replaced. An
input, a read-only file, a folder and a disk are refused.
"""

import os
import re
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress

from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.io import inputs
from shardctl.io.reading import expanded

STDOUT = "-"
_MOST_LINKS = 40  # as in Linux
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
_ANY_WRITE_PERMISSION = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_KEPT_OF_A_NAME = 50  # so that a temporary file's name is never too long
# /dev/fd/3, /proc/812/fd/3 or /proc/812/task/815/fd/3
_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")


def write_files(contents: Mapping[str, bytes], are_dumps: bool = False) -> None:
    """Writes all the files or none. An input is replaced only if both old and new are dumps."""
    staged: dict[str, str] = {}  # from a temporary file to its target
    path = ""  # the one being worked on, which an error names
    try:
        streams = {}
        for written_as, data in contents.items():
            path = expanded(written_as)
            _refuse_unsuitable(path, are_dumps)
            if _is_stream(path):
                streams[path] = data
            else:
                _stage(path, data, staged)
        for path, data in streams.items():
            _write_to_stream(path, data)
        for temporary, path in staged.items():
            os.replace(temporary, path)
    except OSError as error:
        reason = (error.strerror or str(error)).lower()
        raise _refusal(path, reason, "any file that was there is untouched") from None
    except ValueError:
        raise _refusal(path, "no file can have this name", "choose another") from None
    finally:
        for temporary in staged:
            with suppress(OSError):
                os.unlink(temporary)


def _refusal(path: str, reason: str, advice: str) -> ShardctlError:
    return ShardctlError(f"cannot write: {reason}", at=Origin(path), help=advice)


def _refuse_unsuitable(path: str, is_dump: bool) -> None:
    if not path:
        raise ShardctlError(
            "the output path is empty", help="name a file, or - for standard output"
        )
    if path == STDOUT:
        return
    if os.path.basename(path) in ("", ".", "..") or os.path.isdir(path):
        advice = f"name a file in it, such as {os.path.join(path, 'NAME')}"
        raise _refusal(path, "this names a folder", advice)
    if inputs.was_read(path, besides_dumps=is_dump):
        raise _refusal(path, "this file is one of the inputs", "choose another name for the output")
    if _own_descriptor(path) is not None:
        return
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return
    if not (stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)):
        raise _refusal(path, "this is a disk or a socket", "name a file")
    # A rename needs no permission on the file, and root has them all, so look at the mode too.
    if not mode & _ANY_WRITE_PERMISSION or not os.access(path, os.W_OK):
        raise _refusal(path, "the file is read-only", "make it writable, or choose another name")


def _descriptor_named(path: str) -> re.Match[str] | None:
    """Follows links as far as /dev/fd/N, behind which the file that it is open on would show."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
        match = _DESCRIPTOR.fullmatch(path)
        if match:
            return match
        if not os.path.islink(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None


def _own_descriptor(path: str) -> int | None:
    """The descriptor of this process that the path stands for, as /dev/stdout does."""
    if path == STDOUT:
        return _STDOUT_DESCRIPTOR
    match = _descriptor_named(path)
    if match and match["process"] in (None, str(os.getpid())):
        return int(match["number"])
    for descriptor in (_STDOUT_DESCRIPTOR, _STDERR_DESCRIPTOR):  # as in `-o log >> log`
        with suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def _is_stream(path: str) -> bool:
    if _own_descriptor(path) is not None or _descriptor_named(path):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def _write_to_stream(path: str, data: bytes) -> None:
    descriptor = _own_descriptor(path)
    # Opening our own descriptor again would lose its place in the file.
    target = path if descriptor is None else os.dup(descriptor)
    with suppress(BrokenPipeError), open(target, "ab") as stream:
        stream.write(data)


def _stage(path: str, data: bytes, staged: dict[str, str]) -> None:
    """Writes beside the target, so that a full disk or Ctrl-C leaves the old file as it was."""
    target = os.path.realpath(path)  # a link stays a link
    folder, name = os.path.split(target)
    os.makedirs(folder, exist_ok=True)
    unique = os.urandom(4).hex()
    temporary = os.path.join(folder, f".{name[:_KEPT_OF_A_NAME]}.{unique}.tmp")
    staged[temporary] = target
    with open(temporary, "xb") as file:
        file.write(_packed(path, data))
        file.flush()
        os.fsync(file.fileno())
    if os.path.exists(target):
        shutil.copymode(target, temporary)


def _packed(path: str, data: bytes) -> bytes:
    if not path.endswith(".gz"):
        return data
    import gzip

    return gzip.compress(data, mtime=0)
