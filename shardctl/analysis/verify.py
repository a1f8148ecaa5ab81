"""Holds a set of cases against their snapshots, or one tree of dumps against another."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from shardctl.analysis.diff import Diff, FailOn, compare
from shardctl.core.dump import Dump
from shardctl.core.dumpfile import encode
from shardctl.core.errors import Note, Origin, ShardctlError
from shardctl.core.writing import write_files
from shardctl.sources import dumps, trees
from shardctl.sources.documents import read_table
from shardctl.sources.load import load
from shardctl.sources.project import Case, Project
from shardctl.sources.request import Request

Status = Literal["same", "changed", "missing", "orphaned", "broken", "written", "deleted"]


class Outcome(NamedTuple):
    """`missing` is a case with no snapshot, and `orphaned` a snapshot with no case."""

    case: str
    status: Status
    diff: Diff | None = None
    error: ShardctlError | None = None
    file: Path | None = None
    notes: tuple[Note, ...] = ()
    folder: Path = Path()  # which the origins of the new side are relative to

    def fails(self, on: FailOn = "any") -> bool:
        if self.status == "changed" and self.diff:
            return self.diff.fails(on)
        return self.status in ("missing", "orphaned") and on != "memory"


def compared(case: str, before: Dump, after: Dump) -> Outcome:
    diff = compare(before, after)
    return Outcome(case, "changed" if diff.changes else "same", diff, notes=before.notes + after.notes)


def compare_trees(before: Request, after: Request) -> list[Outcome]:
    old, new = trees.cases(Path(before.model)), trees.cases(Path(after.model))
    for side, found in ((before, old), (after, new)):
        if not found:
            raise ShardctlError("the folder holds no dumps", at=Origin(side.model), help="check the path")
    outcomes = []
    for name in sorted(old.keys() | new.keys()):
        if name not in old or name not in new:
            outcomes.append(Outcome(name, "missing" if name in new else "orphaned", file=new.get(name)))
            continue
        try:
            sides = load(before._replace(model=str(old[name]))), load(after._replace(model=str(new[name])))
            outcomes.append(compared(name, *sides)._replace(file=new[name]))
        except ShardctlError as error:
            outcomes.append(Outcome(name, "broken", error=error))
    return outcomes


def verify(
    project: Project, cases: Sequence[Case], selected: Callable[[str], object], update: bool
) -> Iterator[Outcome]:
    may_delete = update
    for case in cases:
        if selected(case.name):
            file = project.snapshots / f"{case.name}.json"
            try:
                with contextlib.chdir(project.file.parent):
                    dump = load(case.request)
                outcome = _against_snapshot(case.name, dump, file, update)
                yield outcome._replace(file=file, notes=dump.notes, folder=project.file.parent)
            except ShardctlError as error:
                may_delete = False  # a misspelt model or topology would orphan its own good snapshots
                yield Outcome(case.name, "broken", error=error, file=file)
    known = {case.name for case in cases}
    for name, file in trees.cases(project.snapshots).items() if project.snapshots.is_dir() else ():
        if name not in known and selected(name) and (stamp := _stamp(file)) is not None:
            yield (
                _delete(name, file, project.snapshots)
                if may_delete and stamp == name
                else Outcome(name, "orphaned", file=file)
            )


def _against_snapshot(name: str, dump: Dump, file: Path, update: bool) -> Outcome:
    # The snapshot names its own place. That is how --update knows which files are its own to delete.
    data = encode(dump, snapshot=name)
    with contextlib.suppress(OSError):
        if file.stat().st_size == len(data) and file.read_bytes() == data:
            return Outcome(name, "same")
    outcome = Outcome(name, "missing")
    if file.exists():
        try:
            outcome = compared(name, _read_snapshot(file), dump)
        except ShardctlError as error:
            if not update or "upgrade" in error.help:
                raise
    if not update:
        return outcome
    write_files({file: data})
    return outcome._replace(status="written")


def _read_snapshot(file: Path) -> Dump:
    if not dumps.is_stored(document := read_table(str(file), "a snapshot")):
        raise ShardctlError("this is not a snapshot", at=document.origin(), help="run `shardctl verify --update`")
    return dumps.read_stored(document)


def _stamp(file: Path) -> str | None:
    """The name that `verify` gave this file; "" for a dump from elsewhere, and None for any other file."""
    try:
        document = read_table(str(file), "a snapshot")
    except ShardctlError:
        return None
    return str(document.get("snapshot", "")) if dumps.is_stored(document) else None


def _delete(name: str, file: Path, root: Path) -> Outcome:
    try:
        file.unlink()
    except OSError as error:
        return Outcome(name, "broken", error=ShardctlError(f"cannot delete: {error.strerror}", at=Origin(str(file))))
    for folder in file.relative_to(root).parents[:-1]:
        with contextlib.suppress(OSError):  # it stays if anything else is in it
            os.rmdir(root / folder)
    return Outcome(name, "deleted", file=file)
