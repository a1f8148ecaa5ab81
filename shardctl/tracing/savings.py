"""Compiles the user's step again with each mistake fixed, and says what that saves."""

from shardctl import tracing
from shardctl.core.diagnostics import Diagnostic, ShardctlError
from shardctl.core.request import Request
from shardctl.core.wording import seconds, size
from shardctl.probe.protocol import Depth
from shardctl.sources.live.child import Progress, no_progress
from shardctl.sources.steps import tried_step
from shardctl.tracing import Trace
from shardctl.tracing.mistakes import Mistake

_WORTH_SAYING = 0.97  # of the peak or the time


def trace_with_savings(request: Request, depth: Depth, progress: Progress = no_progress) -> Trace:
    traced = tracing.trace(request, depth, progress)
    findings = traced.findings
    for mistake in traced.mistakes if traced.memory else ():
        progress(f"trying the fix of {mistake.finding.code}")
        fixed = _tried(request, mistake)
        if fixed is not None:
            findings = [_told(each, mistake.finding.code, traced, fixed) for each in findings]
    return traced._replace(findings=findings)


def _tried(request: Request, mistake: Mistake) -> Trace | None:
    """None if the fix cannot be made in this step, or does not clear its finding."""
    try:
        fixed = tracing.analysed(tried_step(request, mistake.trial, no_progress), request.model)
    except ShardctlError:
        return None
    is_left = any(finding.code == mistake.finding.code for finding in fixed.findings)
    return None if is_left or tracing.verdict(fixed) not in ("fits", "over") else fixed


def _told(finding: Diagnostic, code: str, before: Trace, after: Trace) -> Diagnostic:
    """The finding, with what the fix of `code` does for it."""
    assert before.memory and after.memory
    peak = size(after.memory.peak)
    if finding.code == "exceeds-memory" and tracing.verdict(after) == "fits":
        return finding._replace(help=f"the fix of {code} brings the peak down to {peak}")
    if finding.code != code:
        return finding

    gains = []
    if after.memory.peak < _WORTH_SAYING * before.memory.peak:
        gains.append(f"peaks at {peak}, not {size(before.memory.peak)}")
    if before.timing and after.timing and after.timing.step < _WORTH_SAYING * before.timing.step:
        times = seconds(after.timing.step), seconds(before.timing.step)
        if times[0] != times[1]:
            gains.append(f"takes {times[0]}, not {times[1]}")
    if not gains:
        return finding
    return finding._replace(help=f"{finding.help}; the step then {', and '.join(gains)}")
