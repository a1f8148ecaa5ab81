"""What the readers of all formats have in common: a file of a checkpoint may be anything."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson

from shardctl.core.arrays import Shape
from shardctl.core.checkpoint import NoCheckpoint
from shardctl.core.origin import Origin
from shardctl.io import fields

LFS_POINTER = b"version https://git-lfs."


def lfs_pointer(path: str) -> NoCheckpoint:
    message = "this is a Git LFS pointer, not the file itself"
    return NoCheckpoint(message, at=Origin(path), help="run `git lfs pull`")


def damaged(path: str, how: str = "is cut off or damaged") -> NoCheckpoint:
    return NoCheckpoint(f"the file {how}", at=Origin(path), help="copy or download it again")


def parsed(content: bytes, path: str) -> Any:
    if content.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    try:
        return orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        raise damaged(path) from None


@contextmanager
def understood(path: str) -> Iterator[None]:
    """In here, JSON that lacks a key or has a value of another type means a damaged file."""
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError):
        raise damaged(path, "is not laid out as a checkpoint's is") from None


def shape(sizes: Any, path: str) -> Shape:
    return fields.shape(list(sizes), Origin(path))


def printable(key: object) -> str:
    """A key can hold anything, a terminal's control codes included."""
    text = str(key)
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def joined(folder: str, *names: str) -> str:
    return (
        "/".join([folder.rstrip("/"), *filter(None, names)])
        if folder
        else "/".join(filter(None, names))
    )
