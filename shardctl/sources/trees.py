"""Folders of dumps, on disk or in a git revision."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardctl.core.errors import Origin, ShardctlError
from shardctl.sources.maxtext.goldens import LOGICAL, NAMED
from shardctl.sources.reading import read_text

_DUMP_ENDINGS = (".json", ".json.gz")


def _is_case(folder: Path) -> bool:
    return any((folder / name).exists() for name in (NAMED, LOGICAL))


def is_tree(path: str) -> bool:
    return os.path.isdir(path) and not _is_case(Path(path)) and not Path(path, "config.json").exists()


def cases(root: Path) -> dict[str, Path]:
    """Each dump and each folder of MaxText's files, by its path under `root`. A file that cannot be read counts."""
    found = {}
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if _is_case(Path(folder)):
            found[Path(folder).relative_to(root).as_posix()] = Path(folder)
            continue
        for path in (Path(folder, name) for name in names if name.endswith(_DUMP_ENDINGS)):
            if _may_be_a_dump(path):
                found[path.relative_to(root).as_posix().removesuffix(".gz").removesuffix(".json")] = path
    return dict(sorted(found.items()))


def _may_be_a_dump(path: Path) -> bool:
    try:
        return '"shardctl/' in read_text(str(path))
    except ShardctlError:
        return True


def _git(*arguments: str, stdin: bytes = b"") -> bytes | None:
    try:
        done = subprocess.run(["git", *arguments], input=stdin, capture_output=True)
    except (OSError, ValueError):
        return None
    return done.stdout if done.returncode == 0 else None


def is_revision(side: str) -> bool:
    """Whether a side is `REV:path`. A revision that git knows beats a Python module of the same name."""
    revision, colon, _ = side.partition(":")
    if not colon or not revision or revision.startswith("-") or revision.endswith(".py") or os.path.exists(side):
        return False
    if _git("rev-parse", "--verify", "--quiet", f"{revision}^{{tree}}") is not None:
        return True
    if revision != "axlearn" and (revision.startswith("HEAD") or not revision.replace(".", "_").isidentifier()):
        advice = "run inside the repository; in CI, fetch that branch first"
        raise ShardctlError(f"git does not know the revision {revision!r}", help=advice)
    return False


@contextmanager
def checked_out(side: str) -> Iterator[str]:
    """Copies `REV:path` to a scratch folder. Errors name the revision, not that folder."""
    revision, _, path = side.partition(":")
    listing = _git("ls-tree", "-r", "-z", "--full-tree", revision) or b""
    entries = (entry.split(b"\t", 1) for entry in listing.split(b"\0") if entry)
    blobs = {os.fsdecode(name): info.split()[2] for info, name in entries if info.startswith(b"100")}
    here = os.fsdecode(_git("rev-parse", "--show-prefix") or b"").rstrip("\n")
    # As in git, the path starts at the repository's root. One from the working folder is understood too.
    for wanted in map(os.path.normpath, [here + path] if path.startswith(("./", "../")) else [path, here + path]):
        if names := [name for name in blobs if wanted in (name, ".") or name.startswith(wanted + "/")]:
            break
    else:
        raise ShardctlError(f"{revision} has no {path}", at=Origin(side), help=f"see `git ls-tree -r {revision}`")
    if wanted.endswith((".yml", ".yaml")):  # a config needs its parents and model files
        names = [name for name in blobs if name.endswith((".yml", ".yaml"))]
    names = [name for name in names if name == wanted or name.endswith((".yml", ".yaml", *_DUMP_ENDINGS))]
    contents = _git("cat-file", "--batch", stdin=b"".join(blobs[name] + b"\n" for name in names)) or b""
    with tempfile.TemporaryDirectory() as scratch:
        position = 0
        for name in names:
            start = contents.find(b"\n", position) + 1
            if not contents[position:start].split()[-1:] or contents[position:start].endswith(b"missing\n"):
                raise ShardctlError(f"git cannot read {name} in {revision}", help="fetch that revision in full")
            end = start + int(contents[position:start].split()[-1])
            if ".." not in Path(name).parts:
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_bytes(contents[start:end])
            position = end + 1
        try:
            yield os.path.join(scratch, wanted)
        except ShardctlError as error:
            error.at = error.at and error.at._replace(file=error.at.file.replace(scratch + os.sep, f"{revision}:"))
            raise
