"""Runs the checks on the cases of a matrix."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from shardctl.analysis.checks import Finding, ignoring, may_restore, run_checks, unchecked
from shardctl.core.dump import Dump
from shardctl.core.errors import Note, ShardctlError
from shardctl.core.origin import Origin
from shardctl.sources.load import load
from shardctl.sources.matrix import Case
from shardctl.sources.project import Project


class Checked(NamedTuple):
    """One case: its dump and findings, or the error that kept it from being checked."""

    case: str
    dump: Dump | None = None
    findings: Sequence[Finding] = ()
    ignored: int = 0
    notes: Sequence[Note] = ()
    error: ShardctlError | None = None

    def fails(self, fail_on: str) -> bool:
        """A broken case is no failure but an error, which has another exit status."""
        if fail_on == "warning":
            return bool(self.findings)
        return any(finding.severity == "error" for finding in self.findings)


def not_ignored(
    findings: Sequence[Finding], ignores: Sequence[str], project: Project
) -> list[Finding]:
    return ignoring(ignoring(findings, ignores), project.ignore, project.origin("ignore"))


def check_case(case: Case, project: Project, ignores: Sequence[str]) -> Checked:
    folder = project.file.parent
    try:
        with contextlib.chdir(folder):  # the paths in a config are relative to it
            dump = load(case.request)
            notes = [*dump.notes, *unchecked(dump)]
            findings = run_checks(dump)
            if may_restore(dump, case.request):
                from shardctl.analysis.restore import check_restore

                restore = check_restore(dump, case.request)
                findings += restore.findings
                notes += restore.notes
    except ShardctlError as error:
        _relocate_error(error, folder)
        return Checked(case.name, error=error)

    kept = not_ignored(findings, ignores, project)
    return Checked(
        case=case.name,
        dump=dump,
        findings=[_relocated_finding(finding, folder) for finding in kept],
        ignored=len(findings) - len(kept),
        notes=[_relocated_note(note, folder) for note in notes],
    )


def _relocated(origin: Origin, folder: Path) -> Origin:
    """A place in the config's folder, as it is reached from the working folder."""
    file = folder / origin.file
    if not os.path.isfile(file):  # a built-in preset is no file of the user's
        return origin
    return Origin.of_code(str(file), origin.line)


def _relocated_finding(finding: Finding, folder: Path) -> Finding:
    origins = tuple(_relocated(origin, folder) for origin in finding.origins)
    return finding._replace(origins=origins)


def _relocated_note(note: Note, folder: Path) -> Note:
    if note.at is None:
        return note
    return note._replace(at=_relocated(note.at, folder))


def _relocate_error(error: ShardctlError, folder: Path) -> None:
    if error.at:
        error.at = _relocated(error.at, folder)
    for other in error.others:
        _relocate_error(other, folder)
