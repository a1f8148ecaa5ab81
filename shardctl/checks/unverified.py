"""What shardctl cannot vouch for."""

from collections.abc import Iterator

from shardctl.checks.context import CheckContext
from shardctl.checks.finding import check, finding
from shardctl.core.diagnostics import Diagnostic, Fix

_WITHOUT = "or pass --ignore unverified"


@check("unverified", "error", stops_a_launch=False)
def unverified(context: CheckContext) -> Iterator[Diagnostic]:
    """shardctl cannot vouch for this launch, which may well be sound.

    The framework at hand is not the built-in release, the config is for another, a setting or a
    trainer has not been compared with the real one, or the estimate cannot tell whether the step
    fits. The finding names which, and the command that would tell.
    """
    program = context.dump.program
    if program is None:
        return
    for note in program.unverified:
        yield finding(note.message, f"{note.help}; {_WITHOUT}", (), note.at)

    if context.usage is None:
        return
    candidate = context.usage.candidate
    launches = not context.faults(Fix())  # if not, a fix will change the estimate
    outlasts_a_fix = candidate.variant.work is not None and candidate.variant.work.missing
    reason = ""
    if outlasts_a_fix or (launches and candidate.verdict == "unknown"):
        reason = candidate.doubt
    elif launches and candidate.may_yet_fit:
        reason = "its estimate is over the limit, by less than the estimate's error"
    if reason:
        message = f"shardctl cannot tell whether the step fits: {reason}"
        yield finding(message, f"{program.how_to_measure}; {_WITHOUT}", ())
