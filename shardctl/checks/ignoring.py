"""`--ignore`, and `ignore` in shardctl.toml."""

from collections.abc import Iterable

from shardctl.checks.finding import CHECKS
from shardctl.core.arrays import owners, path_matcher
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.wording import did_you_mean


def ignoring(
    findings: Iterable[Diagnostic], ignores: Iterable[str], at: Origin | None = None
) -> list[Diagnostic]:
    """Drop what `CODE`, `CODE:PATTERN` or `*:PATTERN` covers. A finding keeps its other paths."""
    kept = list(findings)
    for ignore in ignores:
        code, _, pattern = ignore.partition(":")
        if code != "*" and code not in CHECKS:
            how = "write CODE, CODE:PATTERN or *:PATTERN; see `shardctl list checks`"
            advice = did_you_mean(code, CHECKS, how)
            raise ShardctlError(f"there is no check {code!r} to ignore", at=at, help=advice)
        kept = _without(kept, code, pattern)
    return kept


def _without(findings: list[Diagnostic], code: str, pattern: str) -> list[Diagnostic]:
    kept = []
    for finding in findings:
        if code not in (finding.code, "*"):
            kept.append(finding)
        elif pattern:
            paths = _unmatched_paths(finding, pattern)
            if paths or not finding.paths:
                kept.append(finding._replace(paths=paths))
    return kept


def _unmatched_paths(finding: Diagnostic, pattern: str) -> tuple[str, ...]:
    """A pattern that covers a parameter covers its optimizer slots."""
    matches = path_matcher(pattern)
    owner = owners(finding.paths)
    paths = []
    for path in finding.paths:
        if not matches(path) and not matches(owner.get(path, "")):
            paths.append(path)
    return tuple(paths)
