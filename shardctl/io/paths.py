"""Paths as people write them."""

import os
from pathlib import Path


def expanded(path: str) -> str:
    """The path with `~` replaced, since no shell does that in a file or after `--output=`."""
    if path.startswith("~") and not os.path.lexists(path):
        return os.path.expanduser(path)
    return path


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
