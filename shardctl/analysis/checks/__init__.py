"""Each check is one function. Its docstring is what `shardctl list checks` and the docs say."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

# Importing a module registers its checks, and the docs list them in this order.
from shardctl.analysis.checks import (
    compiled,
    copies,
    devices,
    launch,
    names,
    restoring,
    rules,
    specs,
    steps,
)  # isort: skip
from shardctl.analysis.checks.causes import traced_to_causes
from shardctl.analysis.checks.finding import CHECKS, Finding
from shardctl.analysis.checks.ignoring import ignoring
from shardctl.analysis.subject import Subject
from shardctl.core.dump import Dump
from shardctl.core.errors import Note, ShardctlError
from shardctl.core.request import Request
from shardctl.core.wording import listed

__all__ = [
    "CHECKS",
    "Finding",
    "compiled",
    "copies",
    "coverage",
    "devices",
    "ignoring",
    "launch",
    "launch_errors",
    "launch_warnings",
    "may_restore",
    "names",
    "restoring",
    "rules",
    "run_checks",
    "specs",
    "steps",
    "unchecked",
]


def run_checks(dump: Dump, codes: Collection[str] | None = None) -> list[Finding]:
    """Errors first, causes before their effects, then by cost."""
    subject = Subject(dump)
    findings = []
    for code, check in CHECKS.items():
        if codes is None or code in codes:
            findings += check.findings(subject)
    return sorted(traced_to_causes(dump, findings), key=_importance)


def may_restore(dump: Dump, request: Request) -> bool:
    """Whether the launch names a checkpoint, or a folder that may hold one."""
    return request.restore is not None or bool(dump.loader and dump.loader.wishes(None))


def _importance(finding: Finding) -> tuple[bool, bool, int]:
    return finding.severity != "error", bool(finding.cause), -finding.bytes_per_device


def launch_errors(dump: Dump) -> list[Finding]:
    """The errors alone, with no search for their fixes."""
    subject = Subject(dump, wants_advice=False)
    findings = []
    for check in CHECKS.values():
        if check.can_fail_a_launch:
            findings += check.findings(subject)
    return [finding for finding in findings if finding.severity == "error"]


def launch_warnings(dump: Dump, findings: Iterable[Finding] | None = None) -> list[Note]:
    """What `dump` and `show` warn of: the errors, and an axis that is dropped in silence."""
    if findings is None:
        codes = [code for code, check in CHECKS.items() if check.can_fail_a_launch]
        findings = run_checks(dump, codes)
    notes: dict[str, Note] = {}  # many rules may name one unknown axis
    for finding in findings:
        if finding.severity == "error" or finding.code == "unknown-axis":
            at = finding.origins[0] if finding.origins else None
            message = f"{finding.message} [{finding.code}]"
            notes.setdefault(message, Note(message, at, finding.help))
    return list(notes.values())


class Coverage(NamedTuple):
    checked: list[str]
    left: list[str]


def coverage(dump: Dump) -> Coverage:
    """What "no findings" does and does not say of this source."""
    checked = ["the state", "the mesh"]
    if dump.step:
        checked += [
            "the batch",
            "the activations",
            f"{dump.layout.habits.title}'s launch conditions",
        ]
        return Coverage(checked, dump.step.unjudged(dump))
    if dump.activations:
        checked += ["the batch", "the activations"]
        return Coverage(checked, ["the launch conditions, which need the config"])
    return Coverage(checked, ["the batch", "the activations"])


def unchecked(dump: Dump) -> list[Note]:
    """What the source does not say enough to check. With no mesh that is everything."""
    if not dump.mesh.sizes:
        raise ShardctlError(
            "this source has no mesh, so nothing can be checked", help="add -t, --mesh and --rules"
        )
    missing = []
    if any(array.shape is None for array in dump.arrays.values()):
        missing.append("shapes")
    if any(array.dtype is None for array in dump.arrays.values()):
        missing.append("dtypes")
    if dump.topology is None:
        missing.append("topology")
    notes = []
    if missing:
        message = f"the source has no {listed(missing, 'or')}; checks that need them are skipped"
        notes.append(Note(message, level="note"))
    return notes
