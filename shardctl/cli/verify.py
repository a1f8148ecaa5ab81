from collections.abc import Sequence
from typing import Annotated

import typer

from shardctl.cli import matrix
from shardctl.cli.cases import finish
from shardctl.cli.options import CaseFilter, Config, with_request
from shardctl.cli.output import DiffThreshold, FailOnDiff, Format, ReportFormat
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.diffing.outcomes import Outcome
from shardctl.diffing.verify import verify
from shardctl.io.writing import write_files
from shardctl.report import terminal
from shardctl.sources import project as projects
from shardctl.sources.matrix import Case
from shardctl.sources.project import Project

Update = Annotated[
    bool,
    typer.Option(
        "--update", help="Rewrite the snapshots, and delete those that this config no longer needs."
    ),
]
JUnit = Annotated[str | None, typer.Option(metavar="PATH", help="Also write JUnit XML here.")]


@with_request("python", "verbose")
def command(
    request: Request,
    update: Update = False,
    pattern: CaseFilter = "",
    junit: JUnit = None,
    config: Config = None,
    fail_on: FailOnDiff = DiffThreshold.any,
    format: Format = ReportFormat.text,
) -> None:
    """Check that every model and topology in shardctl.toml still matches its snapshot.

    A case is one model on one topology. Exit status 1 means that a snapshot is missing, has
    changed, or no longer has a case. 2 means that a case could not run; the others still run.

    \b
    Examples:
      shardctl verify --update
      shardctl verify -k llama --junit report.xml
    """
    project = projects.find_project(config)
    if project is None:
        advice = 'write one with [[matrix]], models = ["llama3.1-8b"] and topologies = ["v5e-16"]'
        raise ShardctlError("there is no shardctl.toml in this folder or above it", help=advice)
    terminal.show_notes(project.notes)

    cases = matrix.cases_of(project, request)
    outcomes = _verify_with_progress(project, cases, pattern, update, request.verbose)
    if not outcomes:
        raise matrix.nothing_selected(pattern, cases)

    if junit is not None:
        from shardctl.report.junit import junit as as_xml  # only this needs the XML library

        write_files({junit: as_xml(outcomes, fail_on.value)})
    raise finish("verify", outcomes, fail_on, format, updated=update)


def _verify_with_progress(
    project: Project, cases: Sequence[Case], pattern: str, update: bool, verbose: bool
) -> list[Outcome]:
    is_selected = matrix.selector(pattern)
    total = sum(is_selected(case.name) for case in cases)
    outcomes = []
    with terminal.spinner(f"0 of {total} cases", wanted=not verbose) as progress:
        for outcome in verify(project, cases, is_selected, update):
            outcomes.append(outcome)
            done = min(len(outcomes), total)  # orphaned snapshots come after the cases
            progress(f"{done} of {total} cases: {outcome.case}")
    return outcomes
