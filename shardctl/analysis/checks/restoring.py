"""The findings on a checkpoint that the launch would load."""

from typing import TYPE_CHECKING

from shardctl.analysis.checks.finding import Finding, described
from shardctl.core.origin import Origin

if TYPE_CHECKING:
    from shardctl.core.checkpoint import Problem


def _finding(problem: "Problem", at: Origin | None) -> Finding:
    return Finding(problem.message, problem.help, problem.paths, (at,) if at else ())


@described("restore-fails", "error")
def restore_fails(problem: "Problem", at: Origin | None) -> Finding:
    """The launch's loader would raise on this checkpoint.

    The usual causes are layers that only one side stacks, a size that has changed, another
    optimizer, the wrong level of folder, and steps that are done already.
    """
    return _finding(problem, at)


@described("restore-partial", "warning")
def restore_partial(problem: "Problem", at: Origin | None) -> Finding:
    """The loader would go on, with arrays dropped, repeated or left at their initial values.

    It is also given where the run has a checkpoint of its own, which wins over the one named.
    """
    return _finding(problem, at)
