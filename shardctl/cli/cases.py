"""Ends a command that compares many cases: `verify`, or a `diff` of two folders."""

from collections.abc import Sequence

import typer

from shardctl.cli import status
from shardctl.cli.output import DiffThreshold, ReportFormat, print_report
from shardctl.core.diagnostics import Diagnostic
from shardctl.diffing.outcomes import Outcome
from shardctl.report import cases, terminal


def finish(
    command: cases.Command,
    outcomes: Sequence[Outcome],
    fail_on: DiffThreshold,
    format: ReportFormat,
    updated: bool = False,
) -> typer.Exit:
    """Prints the notes and the report, and gives the exit to raise."""
    failed = any(outcome.fails(fail_on.value) for outcome in outcomes)
    notes: list[Diagnostic] = []
    for outcome in outcomes:
        notes += outcome.notes
    terminal.show_notes(notes)
    print_report(
        format,
        build=lambda: cases.report(command, outcomes, fail_on.value, updated),
        as_json=lambda: cases.as_json(outcomes),
    )
    if any(outcome.error for outcome in outcomes):
        return typer.Exit(status.COULD_NOT_RUN)
    return status.exit_with(failed)
