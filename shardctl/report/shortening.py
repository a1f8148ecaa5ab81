"""Shortens a name with a `*`, so that it is still a pattern that finds it."""

import re
from functools import cache

_WORD = re.compile(r"[^_/]*[_/]|[^_/]+")  # with what ends it


@cache
def without_middle(name: str, room: int) -> str:
    """The first word, and as many of the last as fit. It stays whole if even one does not."""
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


def without_folders(name: str, room: int) -> str:
    """For names that differ in the middle of their last module."""
    *folders, module, leaf = ["", *name.split("/")]
    if len(name) <= room or not any(folders):
        return name
    shortened = "*/" + without_middle(f"{module}/{leaf}", room - len("*/"))
    return shortened if len(shortened) <= room else name


@cache
def without_end(name: str, room: int) -> str:
    """As many of the first words as fit, and at least one."""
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
