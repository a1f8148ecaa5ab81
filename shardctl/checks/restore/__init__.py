"""Will it restore? The launch's own loader says what it asks for, and this holds that up."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardctl.checks.restore import problems
from shardctl.checks.restore.plain import PlainLoader
from shardctl.checks.restore.summary import Summary, summary_of
from shardctl.checks.restoring import restore_fails, restore_partial
from shardctl.core.checkpoint import Checkpoint, Loader, NoCheckpoint, Wish
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.io.paths import expanded
from shardctl.sources.checkpoints.finding import Nothing, find
from shardctl.sources.checkpoints.stores import is_remote


class Restore(NamedTuple):
    findings: list[Diagnostic]
    notes: list[Diagnostic]
    summary: Summary | None = None  # where it would go through
    is_resumed: bool = False  # from the run's own folder, so that no other path is read


def check_restore(dump: Dump, request: Request) -> Restore:
    loader: Loader = dump.loader or PlainLoader()
    wishes = loader.wishes(request.restore)
    restore = _first_read(wishes, dump, loader, request)
    refused = [_finding(wish.refusal, wish) for wish in wishes if wish.refusal]
    if refused and not restore.is_resumed:
        return Restore([*refused, *restore.findings], restore.notes)
    return restore


def _first_read(wishes: list[Wish], dump: Dump, loader: Loader, request: Request) -> Restore:
    is_named = any(not wish.is_its_own for wish in wishes)
    notes: list[Diagnostic] = []
    for position, wish in enumerate(wishes):
        problem = _absent_step(wish, request)
        if problem:
            return Restore([_finding(problem, wish)], notes)
        reason = _why_unread(wish, request)
        if reason:
            if not wish.is_its_own or (is_named and is_remote(wish.path)):
                notes.append(reason)
            continue
        try:
            checkpoint = find(expanded(wish.path), request)
        except NoCheckpoint as error:
            if wish.is_its_own and isinstance(error, Nothing):
                continue
            message = f"{error.at or wish.path}: {error.message}"
            return Restore([_finding(Diagnostic(message, error.help), wish)], notes)
        restore = _with(checkpoint, wish, dump, loader)
        ignored = list(_passed_over(wishes[position + 1 :], checkpoint))
        findings = restore.findings + ignored
        return restore._replace(findings=findings, notes=notes, is_resumed=wish.is_its_own)
    return Restore([], notes[-1:])


def _absent_step(wish: Wish, request: Request) -> Diagnostic | None:
    """A path that is not here may be on the launch's machine, but not if its run is here."""
    path = Path(expanded(wish.path))
    if wish.is_its_own or is_remote(wish.path) or os.path.exists(path):
        return None
    above = next((folder for folder in path.parents[:2] if os.path.isdir(folder)), None)
    if above is None or above == Path():
        return None
    try:
        newest = find(str(above), request)
    except ShardctlError:
        return None
    if newest.format != "Orbax":
        return None
    found = os.path.join(newest.location, *newest.items[:1])
    return Diagnostic(f"{above} is here, and has no {path.relative_to(above)}", f"it has {found}")


def _why_unread(wish: Wish, request: Request) -> Diagnostic | None:
    if wish.path == request.restore:
        return None
    what = wish.path
    if wish.is_its_own:
        what = f"{wish.path}, where a checkpoint of this run would win,"
    if is_remote(wish.path) and not request.remote:
        message = f"{what} is remote, so the restore was not checked"
        return Diagnostic.note(message, wish.origin, "--remote reads its metadata")
    if not is_remote(wish.path) and not os.path.exists(expanded(wish.path)):
        message = f"{what} is not on this machine, so the restore was not checked"
        return Diagnostic.note(message, wish.origin, "--restore names a copy of it")
    return None


def _with(checkpoint: Checkpoint, wish: Wish, dump: Dump, loader: Loader) -> Restore:
    pairing = loader.pair(dump, wish, checkpoint)
    found = problems.of(pairing, problems.Attempt(loader, wish, checkpoint))
    if wish.is_its_own:
        lead = f"the run resumes from {checkpoint.location}, and "
        found = [problem._replace(message=lead + problem.message) for problem in found]
    findings = [_finding(problem, wish) for problem in found]
    if any(problem.severity == "error" for problem in found):
        return Restore(findings, [])
    return Restore(findings, [], summary_of(pairing, checkpoint, dump))


def _finding(problem: Diagnostic, wish: Wish) -> Diagnostic:
    make = restore_fails if problem.severity == "error" else restore_partial
    return make(problem, wish.origin)


def _passed_over(wishes: list[Wish], checkpoint: Checkpoint) -> Iterator[Diagnostic]:
    for wish in wishes:
        message = f"the run resumes from its own {checkpoint.location}, so {wish.path} is not read"
        advice = "to start from it, give the run another name; to resume, leave the path out"
        yield _finding(Diagnostic(message, advice, severity="warning"), wish)
