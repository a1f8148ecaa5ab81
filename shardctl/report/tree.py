"""Arranges paths as a tree of folders, no deeper than it needs to be."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

_MOST_LEVELS = 32  # what is deeper stays in one name, which bounds the recursion
_MOST_IN_A_SMALL_FOLDER = 2  # a kernel and its bias

_Member = tuple[list[str], int]  # what is left of a path, and that path's position


class Node(NamedTuple):
    depth: int
    name: str
    position: int | None  # among the paths; None for a folder


Arrangement = Callable[[Sequence[str]], list[Node]]


def tree(paths: Sequence[str]) -> list[Node]:
    return list(_nodes(_members(paths), depth=0, prefix=""))


def tree_in_order(paths: Sequence[str]) -> list[Node]:
    """For paths whose order means something. A folder opens again if they come back to it."""
    return list(_nodes_in_order(_members(paths), depth=0, prefix=""))


def flat(paths: Sequence[str]) -> list[Node]:
    return [Node(0, path, position) for position, path in enumerate(paths)]


def _members(paths: Sequence[str]) -> list[_Member]:
    return [(path.split("/", _MOST_LEVELS), position) for position, path in enumerate(paths)]


def _nodes(members: Sequence[_Member], depth: int, prefix: str) -> Iterator[Node]:
    """Leaves, then small folders, then large ones, so that nothing is lost below a long list."""
    folders: dict[str, list[_Member]] = {}
    for parts, position in members:
        if len(parts) == 1:
            yield Node(depth, prefix + parts[0], position)
        else:
            folders.setdefault(parts[0], []).append((parts[1:], position))

    for name in sorted(folders, key=lambda name: len(folders[name]) > _MOST_IN_A_SMALL_FOLDER):
        folder = f"{prefix}{name}/"
        if _needs_its_own_line(folders[name]):
            yield Node(depth, folder, None)
            yield from _nodes(folders[name], depth + 1, prefix="")
        else:
            yield from _nodes(folders[name], depth, prefix=folder)


def _nodes_in_order(members: Sequence[_Member], depth: int, prefix: str) -> Iterator[Node]:
    for folder, run in groupby(members, key=_first_folder):
        if not folder:
            for parts, position in run:
                yield Node(depth, prefix + parts[0], position)
            continue
        inside = [(parts[1:], position) for parts, position in run]
        if _needs_its_own_line(inside):
            yield Node(depth, prefix + folder, None)
            yield from _nodes_in_order(inside, depth + 1, prefix="")
        else:
            yield from _nodes_in_order(inside, depth, prefix + folder)


def _first_folder(member: _Member) -> str:
    """With its slash. Empty for a leaf."""
    parts, _ = member
    if len(parts) == 1:
        return ""
    return parts[0] + "/"


def _needs_its_own_line(members: Sequence[_Member]) -> bool:
    """A folder that holds one thing, or only a couple of leaves, joins their names instead."""
    is_small = len(members) <= _MOST_IN_A_SMALL_FOLDER
    if is_small and all(len(parts) == 1 for parts, _ in members):
        return False
    children = {parts[0] for parts, _ in members}
    return len(children) > 1
