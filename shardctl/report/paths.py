"""Arranges paths as a tree of folders, and shortens names so that they are still patterns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, groupby
from typing import NamedTuple

from shardctl.report.document import Arrangement

_MOST_LEVELS = 32  # what is deeper stays in one name, which bounds the recursion
_MOST_IN_A_SMALL_FOLDER = 2  # a kernel and its bias

_Member = tuple[list[str], int]  # what is left of a path, and that path's position
_WORD = re.compile(r"[^_/]*[_/]|[^_/]+")  # with what ends it


class Node(NamedTuple):
    depth: int
    name: str
    position: int | None  # among the paths; None for a folder


def arrange(paths: Sequence[str], arrangement: Arrangement) -> list[Node]:
    if arrangement == "flat":
        return [Node(0, path, position) for position, path in enumerate(paths)]
    members = [(path.split("/", _MOST_LEVELS), position) for position, path in enumerate(paths)]
    return list(_nodes(members, depth=0, prefix="", keeps_order=arrangement == "tree in order"))


def _nodes(
    members: Sequence[_Member], depth: int, prefix: str, keeps_order: bool
) -> Iterator[Node]:
    """Walk one folder. With `keeps_order`, a folder opens again if the paths come back to it."""
    if not keeps_order:
        members = _leaves_first(members)
    for folder, run in groupby(members, key=_first_folder):
        if not folder:
            yield from (Node(depth, prefix + parts[0], position) for parts, position in run)
            continue
        inside = [(parts[1:], position) for parts, position in run]
        if _needs_own_line(inside):
            yield Node(depth, prefix + folder, None)
            yield from _nodes(inside, depth + 1, "", keeps_order)
        else:
            yield from _nodes(inside, depth, prefix + folder, keeps_order)


def _leaves_first(members: Sequence[_Member]) -> list[_Member]:
    """Put leaves, then small folders, then large ones, so that none is lost below a long list."""
    folders: dict[str, list[_Member]] = defaultdict(list)
    for member in members:
        folders[_first_folder(member)].append(member)
    leaves = folders.pop("", [])
    small_first = sorted(folders.values(), key=lambda inside: len(inside) > _MOST_IN_A_SMALL_FOLDER)
    return list(chain(leaves, *small_first))


def _first_folder(member: _Member) -> str:
    """Return the folder that a path starts with, slash included, or nothing for a leaf."""
    parts, _ = member
    if len(parts) == 1:
        return ""
    return parts[0] + "/"


def _needs_own_line(members: Sequence[_Member]) -> bool:
    """Whether a folder gets a line. With one child or a couple of leaves, it joins their names."""
    is_small = len(members) <= _MOST_IN_A_SMALL_FOLDER
    if is_small and all(len(parts) == 1 for parts, _ in members):
        return False
    children = {parts[0] for parts, _ in members}
    return len(children) > 1


@cache
def elide_middle(name: str, room: int) -> str:
    """Keep the first word, and as many of the last as fit, or all if even one does not."""
    if len(name) <= room:
        return name
    folders, slash, leaf = name.rpartition("/")
    first, *others = _WORD.findall(name)
    if slash:  # the last part of a path says the most
        first, *others = [*_WORD.findall(folders + slash), leaf]
    for count in range(1, len(others)):
        separator = others[count - 1][-1]
        shortened = f"{first}*{separator}{''.join(others[count:])}"
        if len(shortened) <= room:
            return shortened
    return name


def elide_folders(name: str, room: int) -> str:
    """Keep only the last module and the leaf, for names that differ there."""
    *folders, module, leaf = ["", *name.split("/")]
    if len(name) <= room or not any(folders):
        return name
    shortened = "*/" + elide_middle(f"{module}/{leaf}", room - len("*/"))
    return shortened if len(shortened) <= room else name


@cache
def elide_end(name: str, room: int) -> str:
    """Keep as many of the first words as fit, and at least one."""
    words = _WORD.findall(name)
    if len(name) <= room or len(words) == 1:
        return name
    if name.endswith("_batch"):  # what stands before that says only where it is used
        return "*_batch"
    kept: str = words[0]
    for word in words[1:]:
        if len(kept + word) >= room:
            break
        kept += word
    return kept + "*"
