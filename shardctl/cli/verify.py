from collections.abc import Sequence
from typing import Annotated

import typer

from shardctl.cli import COULD_NOT_RUN, exit_with
from shardctl.cli.options import CaseFilter, Config, takes_request
from shardctl.cli.output import (
    DiffThreshold,
    FailOnDiff,
    Format,
    ReportFormat,
    write_document,
    write_json,
)
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.diffing.outcomes import Outcome
from shardctl.diffing.verify import verify
from shardctl.io.writing import write_files
from shardctl.report import cases, terminal
from shardctl.sources import matrix
from shardctl.sources.project import find_project

Update = Annotated[
    bool,
    typer.Option(
        "--update", help="Rewrite the snapshots, and delete those that this config no longer needs."
    ),
]
JUnit = Annotated[str | None, typer.Option(metavar="PATH", help="Also write JUnit XML here.")]


@takes_request("python", "verbose")
def command(
    request: Request,
    update: Update = False,
    pattern: CaseFilter = "",
    junit: JUnit = None,
    config: Config = None,
    fail_on: FailOnDiff = DiffThreshold.any,
    format: Format = ReportFormat.text,
) -> None:
    """Compare every model and topology in shardctl.toml with its committed snapshot.

    A case is one model on one topology. Exit status 1 means that a snapshot is missing, has
    changed, or no longer has a case. 2 means that a case could not run; the others still run.

    \b
    Examples:
      shardctl verify --update
      shardctl verify -k llama --junit report.xml
    """
    project = find_project(config)
    if project is None:
        advice = 'write one with [[matrix]], models = ["llama3.1-8b"] and topologies = ["v5e-16"]'
        raise ShardctlError("there is no shardctl.toml in this folder or above it", help=advice)
    terminal.show_notes(project.notes)

    every_case = [matrix.apply_options(case, request) for case in matrix.cases(project)]
    is_selected = matrix.selector(pattern)
    total = sum(is_selected(case.name) for case in every_case)
    named = ((each.case, each) for each in verify(project, every_case, is_selected, update))
    outcomes = terminal.collect_with_progress(named, total, request.verbose)
    if not outcomes:
        raise matrix.nothing_selected(pattern, every_case)

    if junit is not None:
        from shardctl.report.junit import junit as as_xml  # only this needs the XML library

        write_files({junit: as_xml(outcomes, fail_on.value)})
    raise write_outcomes("verify", outcomes, fail_on, format, updated=update)


def write_outcomes(
    command: cases.Command,
    outcomes: Sequence[Outcome],
    fail_on: DiffThreshold,
    format: ReportFormat,
    updated: bool = False,
) -> typer.Exit:
    """Write what became of many cases, and return the exit to raise."""
    failed = any(outcome.fails(fail_on.value) for outcome in outcomes)
    terminal.show_notes(note for outcome in outcomes for note in outcome.notes)
    if format == "json":
        write_json(cases.to_json(outcomes))
    else:
        write_document(cases.document(command, outcomes, fail_on.value, updated), format)
    if any(outcome.error for outcome in outcomes):
        return typer.Exit(COULD_NOT_RUN)
    return exit_with(failed)
