"""A wrong rule also leaves arrays replicated and the device full. Those findings point at it."""

from collections.abc import Sequence

from shardctl.checks.context import CheckContext
from shardctl.checks.finding import CHECKS
from shardctl.checks.fix import apply_fix
from shardctl.core.diagnostics import Diagnostic

# Each can bring about those after it.
WASTEFUL = ["shifted-names", "unknown-axis", "unused-rule", "blocked-rule", "no-rule", "replicated"]
_CHAIN = [*WASTEFUL, "sharding-tolerance", "exceeds-memory", "tight-memory"]
_MOST_TRIED = 4  # each try places every array again


def traced_to_causes(context: CheckContext, findings: Sequence[Diagnostic]) -> list[Diagnostic]:
    """A finding that another's fix clears takes that fix for its own."""
    traced = list(findings)
    causes = []
    for code in WASTEFUL:
        for position, finding in enumerate(findings):
            if finding.code == code and finding.bytes_per_device:
                causes.append(position)
    for position in causes[:_MOST_TRIED]:
        cause = traced[position]
        if cause.follows_from:
            continue
        for effect in _cleared_by(cause, context, traced):
            traced[effect] = traced[effect]._replace(
                help=f"this follows from {cause.code}; {cause.help}",
                origins=cause.origins,
                fixes=cause.fixes,
                follows_from=cause.code,
            )
    return traced


def _cleared_by(
    cause: Diagnostic, context: CheckContext, findings: Sequence[Diagnostic]
) -> list[int]:
    """The positions of the findings that are gone once this one is fixed."""
    later_codes = _CHAIN[_CHAIN.index(cause.code) + 1 :]
    later = {}
    for position, finding in enumerate(findings):
        if finding.code in later_codes and not finding.follows_from:
            later[position] = finding
    if not later or cause.fix is None:
        return []
    fixed = CheckContext(
        apply_fix(cause.fix, context.launch), wants_advice=False, must_fit=context.must_fit
    )
    still_found: dict[str, set[str]] = {finding.code: set() for finding in later.values()}
    for code, paths in still_found.items():
        for finding in CHECKS[code].findings(fixed):
            paths.update(_subjects(finding))
    cleared = []
    for position, finding in later.items():
        if still_found[finding.code].isdisjoint(_subjects(finding)):
            cleared.append(position)
    return cleared


def _subjects(finding: Diagnostic) -> tuple[str, ...]:
    """A finding without paths is about the whole dump."""
    return finding.paths or ("",)
