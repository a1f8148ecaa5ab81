"""Remembers which files a run has read, so that no output replaces one of them."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

# Recordings nest: a whole command has one, and so has each model that it loads.
_recordings: ContextVar[tuple[dict[str, bool], ...]] = ContextVar("recordings", default=())
_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("answers", default=None)

Answer = TypeVar("Answer")


@contextmanager
def recording(earlier: Iterable[tuple[str, bool]] = ()) -> Iterator[dict[str, bool]]:
    """Collects the real path of each file that is read in this block, and whether it is a dump."""
    files = dict(earlier)
    token = _recordings.set((*_recordings.get(), files))
    answers = _answers.get()
    outermost = _answers.set({} if answers is None else answers)
    try:
        yield files
    finally:
        _answers.reset(outermost)
        _recordings.reset(token)


def once_a_run(look: Callable[..., Answer], *arguments: Hashable) -> Answer:
    """Cache a call that reads many files, which each case of a matrix would otherwise repeat."""
    answers = _answers.get()
    if answers is None:
        return look(*arguments)
    key = (look, *arguments)
    if key not in answers:
        answers[key] = look(*arguments)
    return cast(Answer, answers[key])


def remember(path: str, is_dump: bool = False) -> None:
    if not os.path.isfile(path):
        return
    try:
        real_path = os.path.realpath(path)
    except OSError:  # a relative path, under a working folder that has been deleted
        return
    for files in _recordings.get():
        files[real_path] = is_dump or files.get(real_path, False)


def was_read(path: str | os.PathLike[str], besides_dumps: bool = False) -> bool:
    """Whether this file is an input, under this name or through any link."""
    recordings = _recordings.get()
    if not recordings or not os.path.isfile(path):
        return False
    real_path = os.path.realpath(path)
    has_other_names = os.stat(path).st_nlink > 1
    for files in recordings:
        names = files.keys() & {real_path}
        if has_other_names:
            names = {name for name in files if _is_same_file(name, real_path)}
        for name in names:
            is_dump = files[name]
            if not (besides_dumps and is_dump):
                return True
    return False


def _is_same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except OSError:
        return False
