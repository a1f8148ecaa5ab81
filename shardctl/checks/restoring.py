"""The findings on a checkpoint that the launch would load."""

from shardctl.checks.finding import described
from shardctl.core.diagnostics import Diagnostic, distinct_origins
from shardctl.core.origin import Origin


@described("restore-fails", "error")
def restore_fails(problem: Diagnostic, at: Origin | None) -> Diagnostic:
    """The launch's loader would raise on this checkpoint.

    The usual causes are layers that only one side stacks, a size that has changed, another
    optimizer, the wrong level of folder, and steps that are done already.
    """
    return problem._replace(origins=distinct_origins(at))


@described("restore-partial", "warning")
def restore_partial(problem: Diagnostic, at: Origin | None) -> Diagnostic:
    """The loader would go on, with arrays dropped, repeated or left at their initial values.

    It is also given where the run has a checkpoint of its own, which wins over the one named.
    """
    return problem._replace(origins=distinct_origins(at))
