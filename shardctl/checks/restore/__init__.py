"""Will it restore? Compares what the launch's loader asks for with what the checkpoint holds."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardctl.checks.launching import restore_fails, restore_partial
from shardctl.checks.restore import causes
from shardctl.core.arrays import Array
from shardctl.core.checkpoint import Checkpoint, NoCheckpoint, Pairing, RestoreRequest
from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.dump import Dump, shard_shape
from shardctl.core.framework import Launch
from shardctl.core.mesh import Mesh
from shardctl.core.request import Request
from shardctl.io.reading import expanded, is_remote
from shardctl.sources.checkpoints import NoFinishedStep, find


class Summary(NamedTuple):
    location: str
    arrays: int
    bytes: int  # as they are stored
    casts: dict[tuple[str, str], int]  # how many go from one dtype to another
    resharded: int
    host_bytes: int | None  # the most that one host can have to read
    remarks: Sequence[str]


class Restore(NamedTuple):
    findings: list[Diagnostic]
    notes: list[Diagnostic]
    summary: Summary | None = None  # where it would go through
    is_resumed: bool = False  # from the run's own folder, so that no other path is read


def check_restore(launch: Launch, request: Request) -> Restore:
    all_asked = launch.framework.restore_requests(request.restore)
    restore = _first_read(all_asked, launch, request)
    refused = [_finding(asked.refusal, asked) for asked in all_asked if asked.refusal]
    if refused and not restore.is_resumed:
        return Restore([*refused, *restore.findings], restore.notes)
    return restore


def _first_read(all_asked: list[RestoreRequest], launch: Launch, request: Request) -> Restore:
    is_named = any(not asked.is_resume for asked in all_asked)
    notes: list[Diagnostic] = []
    for position, asked in enumerate(all_asked):
        problem = _absent_step(asked, request)
        if problem:
            return Restore([_finding(problem, asked)], notes)
        reason = _why_unread(asked, request)
        if reason:
            if not asked.is_resume or (is_named and is_remote(asked.path)):
                notes.append(reason)
            continue
        try:
            checkpoint = find(expanded(asked.path), request)
        except NoCheckpoint as error:
            if asked.is_resume and isinstance(error, NoFinishedStep):
                continue
            message = f"{error.at or asked.path}: {error.message}"
            return Restore([_finding(Diagnostic(message, error.help), asked)], notes)
        restore = _check_checkpoint(checkpoint, asked, launch)
        ignored = [_passed_over(later, checkpoint) for later in all_asked[position + 1 :]]
        findings = restore.findings + ignored
        return restore._replace(findings=findings, notes=notes, is_resumed=asked.is_resume)
    return Restore([], notes[-1:])


def _absent_step(asked: RestoreRequest, request: Request) -> Diagnostic | None:
    """A path that is not here may be on the launch's machine, but not if its run is here."""
    path = Path(expanded(asked.path))
    if asked.is_resume or is_remote(asked.path) or os.path.exists(path):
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


def _why_unread(asked: RestoreRequest, request: Request) -> Diagnostic | None:
    if asked.path == request.restore:
        return None
    what = asked.path
    if asked.is_resume:
        what = f"{asked.path}, where a checkpoint of this run would win,"
    if is_remote(asked.path) and not request.remote:
        message = f"{what} is remote, so the restore was not checked"
        return Diagnostic.note(message, asked.origin, "--remote reads its metadata")
    if not is_remote(asked.path) and not os.path.exists(expanded(asked.path)):
        message = f"{what} is not on this machine, so the restore was not checked"
        return Diagnostic.note(message, asked.origin, "--restore names a copy of it")
    return None


def _check_checkpoint(checkpoint: Checkpoint, asked: RestoreRequest, launch: Launch) -> Restore:
    dump, framework = launch
    pairing = framework.pair(dump, asked, checkpoint)
    found = causes.diagnose_pairing(pairing, framework, asked, checkpoint)
    if asked.is_resume:
        lead = f"the run resumes from {checkpoint.location}, and "
        found = [problem._replace(message=lead + problem.message) for problem in found]
    findings = [_finding(problem, asked) for problem in found]
    if any(problem.severity == "error" for problem in found):
        return Restore(findings, [])
    return Restore(findings, [], _summarize(pairing, checkpoint, dump))


def _finding(problem: Diagnostic, asked: RestoreRequest) -> Diagnostic:
    make = restore_fails if problem.severity == "error" else restore_partial
    return make(problem, asked.origin)


def _passed_over(asked: RestoreRequest, checkpoint: Checkpoint) -> Diagnostic:
    message = f"the run resumes from its own {checkpoint.location}, so {asked.path} is not read"
    advice = "to start from it, give the run another name; to resume, leave the path out"
    return _finding(Diagnostic(message, advice, severity="warning"), asked)


def _summarize(pairing: Pairing, checkpoint: Checkpoint, dump: Dump) -> Summary | None:
    offered = pairing.offered
    pairs = [(array, offered[path]) for path, array in pairing.wanted.items() if path in offered]
    if not pairs and not pairing.remarks:
        return None
    saved_on = Mesh(dict(checkpoint.mesh))
    casts: Counter[tuple[str, str]] = Counter()
    for wanted, stored in pairs:
        if wanted.shape and wanted.dtype and stored.dtype and wanted.dtype != stored.dtype:
            casts[stored.dtype, wanted.dtype] += 1

    host_bytes = None
    if dump.topology is not None:
        host_bytes = sum(_host_read_bytes(*pair, dump.topology.host_devices) for pair in pairs)
    return Summary(
        location=checkpoint.location,
        arrays=len(pairs),
        bytes=sum(stored.nbytes or 0 for _wanted, stored in pairs),
        casts=dict(casts),
        resharded=sum(_is_resharded(*pair, saved_on) for pair in pairs),
        host_bytes=host_bytes,
        remarks=pairing.remarks,
    )


def _is_resharded(wanted: Array, stored: Array, saved_on: Mesh) -> bool:
    if wanted.shard_shape is None or stored.shape is None:
        return False
    spec = (*(stored.declared or ()), *[()] * len(stored.shape))
    return shard_shape(stored.shape, spec, saved_on) != wanted.shard_shape


def _host_read_bytes(wanted: Array, stored: Array, devices: int) -> int:
    """A shard for each of its devices, or less where those hold the same one."""
    shard = wanted._replace(dtype=stored.dtype).bytes_per_device
    whole = stored.nbytes or 0
    return whole if shard is None else min(shard * devices, whole)
