"""`check` with no MODEL: every case of the matrix in shardctl.toml."""

from collections.abc import Sequence

import typer

from shardctl.checks.run import CheckResult, Ignores, check_case
from shardctl.cli import matrix, status
from shardctl.cli.output import ReportFormat, Severity, print_report
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.request import Request
from shardctl.report import matrix_findings, terminal
from shardctl.sources.matrix import Case
from shardctl.sources.project import Project

_OPTIONS_FOR_ALL_CASES = ("python", "verbose", "remote")
_MODEL_OR_MATRIX = (
    "name one, as in `shardctl check llama3.1-8b -t v5e-16`, or write a [[matrix]] in "
    'shardctl.toml with models = ["llama3.1-8b"] and topologies = ["v5e-16"]'
)


def run(
    request: Request,
    pattern: str,
    ignores: Ignores,
    fail_on: Severity,
    format: ReportFormat,
) -> typer.Exit:
    """Prints the notes and the report, and gives the exit to raise."""
    _refuse_options_of_a_model(request)
    project = _with_a_matrix(ignores.project)
    ignores.kept([])  # a misspelt code is refused before any case runs
    cases = matrix.cases_of(project, request)
    is_selected = matrix.selector(pattern)
    selected = [case for case in cases if is_selected(case.name)]
    if not selected:
        raise matrix.nothing_selected(pattern, cases)

    results = _check_with_progress(selected, project, ignores, request.verbose)
    notes: list[Diagnostic] = []
    for checked in results:
        notes += checked.notes
    terminal.show_notes(notes)
    print_report(
        format,
        build=lambda: matrix_findings.report(results),
        as_json=lambda: matrix_findings.as_json(results, fail_on.value),
    )
    if any(checked.error for checked in results):
        return typer.Exit(status.COULD_NOT_RUN)
    return status.exit_with(failed=any(checked.fails(fail_on.value) for checked in results))


def _refuse_options_of_a_model(request: Request) -> None:
    for name, default in Request._field_defaults.items():
        if name in _OPTIONS_FOR_ALL_CASES or getattr(request, name) == default:
            continue
        flag = "--" + name.replace("_", "-")
        raise ShardctlError(
            f"{flag} needs a MODEL",
            help=f"name one, or leave {flag} out to check the matrix in shardctl.toml as it is",
        )


def _with_a_matrix(project: Project | None) -> Project:
    if project is None:
        message = "there is no MODEL to check, and no shardctl.toml in this folder or above it"
        raise ShardctlError(message, help=_MODEL_OR_MATRIX)
    if not project.settings.get("matrix"):
        message = "there is no MODEL to check, and no [[matrix]]"
        raise ShardctlError(message, at=Origin(str(project.file)), help=_MODEL_OR_MATRIX)
    return project


def _check_with_progress(
    cases: Sequence[Case], project: Project, ignores: Ignores, verbose: bool
) -> list[CheckResult]:
    results = []
    with terminal.spinner(f"0 of {len(cases)} cases", wanted=not verbose) as progress:
        for case in cases:
            results.append(check_case(case, project.file.parent, ignores))
            progress(f"{len(results)} of {len(cases)} cases: {case.name}")
    return results
