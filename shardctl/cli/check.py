import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shardctl.checking import CheckResult, Ignores, check, check_case
from shardctl.cli import COULD_NOT_RUN, exit_status
from shardctl.cli.options import (
    CaseFilter,
    Config,
    Ignore,
    loading_spinner,
    read_ignores,
    takes_request,
)
from shardctl.cli.output import (
    FailOnFinding,
    Format,
    ReportFormat,
    Severity,
    write_document,
    write_json,
)
from shardctl.core.diagnostics import Origin, ShardctlError
from shardctl.core.request import Request, flag
from shardctl.report import check as report
from shardctl.report import terminal
from shardctl.sources import launches
from shardctl.sources.load import is_setting
from shardctl.sources.project import Project

if TYPE_CHECKING:
    from shardctl.sources.matrix import Case

_NAMES_A_MODEL = r"(model_name|base_\w+_(dim|heads|layers)|global_parameter_scale)="

RestorePath = Annotated[
    str | None,
    typer.Option("--restore", metavar="PATH", help="Check the launch against this checkpoint."),
]
_OPTIONS_FOR_ALL_CASES = ("python", "verbose", "remote")
_MODEL_OR_MATRIX = (
    "name one, as in `shardctl check llama3.1-8b -t v5e-16`, or write a [[matrix]] in "
    'shardctl.toml with models = ["llama3.1-8b"] and topologies = ["v5e-16"]'
)


@takes_request(needs_model=False)
def command(
    request: Request,
    pattern: CaseFilter = "",
    restore: RestorePath = None,
    ignore: Ignore = None,
    config: Config = None,
    fail_on: FailOnFinding = Severity.error,
    format: Format = ReportFormat.text,
) -> None:
    """Check that a launch starts and fits in memory.

    Exit status 0 says that it does. What shardctl cannot vouch for is the error `unverified`.
    With no MODEL, it checks every case of the matrix in shardctl.toml.
    `shardctl list checks` describes each check.

    \b
    Examples:
      shardctl check llama3.1-8b -t v5e-16 ici_tensor_parallelism=16
      shardctl check qwen3-14b -t v5p-64 per_device_batch_size=4 --fail-on warning
      shardctl check qwen3-14b -t v5p-64 --ignore replicated:token_embedder
      shardctl check -t 32xH100 --live -- python -m mylab.train --batch 512
      shardctl check run_recipe.sh jobset.yaml
      shardctl check -k llama --format github
      shardctl check model.py:state -t 32xH100 --mesh fsdp=-1 --restore ckpt
    """
    request = request._replace(restore=restore)
    if restore == "":  # a script's unset variable must not pass for no checkpoint
        raise ShardctlError("--restore is empty", help="name a checkpoint, or leave it out")
    ignores = read_ignores(ignore, config)
    if not request.model:
        raise _check_matrix(request, pattern, ignores, fail_on, format)
    if cases := _launch_cases(request):
        raise _check_cases(cases, Path(), request, ignores, fail_on, format)
    words = [request.model, *request.overrides]
    if is_setting(request.model) and not any(re.match(_NAMES_A_MODEL, word) for word in words):
        raise ShardctlError(  # as where a script's variable is unset
            "there are settings, and no MODEL to check",
            help="name a model before them; those of a matrix go into shardctl.toml",
        )
    if pattern:
        raise ShardctlError(
            "-k selects cases of the matrix in shardctl.toml, so it does not apply to a MODEL",
            help="leave out one of the two",
        )

    with loading_spinner(request):
        result = check(request, ignores)
    terminal.show_notes(result.notes)
    if format == "json":
        write_json(report.to_json(result, _largest_batch(result)))
    else:
        write_document(report.document(result), format)
    raise exit_status(failed=result.fails(fail_on))


def _largest_batch(result: CheckResult) -> float | None:
    """Search for the largest batch that fits, which only JSON shows."""
    if result.usage is None:
        return None
    return result.usage.candidate.variant.largest_batch(result.usage.candidate)


def _check_matrix(
    request: Request, pattern: str, ignores: Ignores, fail_on: Severity, format: ReportFormat
) -> typer.Exit:
    from shardctl.sources import matrix  # one model starts sooner without it

    _refuse_model_options(request)
    project = _require_matrix(ignores.project)
    ignores.kept([])  # a misspelt code is refused before any case runs
    cases = [matrix.apply_options(case, request) for case in matrix.cases(project)]
    is_selected = matrix.selector(pattern)
    selected = [case for case in cases if is_selected(case.name)]
    if not selected:
        raise matrix.nothing_selected(pattern, cases)
    return _check_cases(selected, project.file.parent, request, ignores, fail_on, format)


def _launch_cases(request: Request) -> "list[Case]":
    """A case for each launch, where there are several: in one file, or as a hook gives files."""
    files = [
        word for word in request.overrides if "=" not in word and launches.is_launch_file(word)
    ]
    if not request.pasted and (request.command or not launches.is_launch_file(request.model)):
        return []
    from shardctl.sources.matrix import Case, launches_of

    shared = request._replace(
        overrides=tuple(each for each in request.overrides if each not in files)
    )
    cases = []
    for file in dict.fromkeys([request.model, *files]):
        cases += launches_of(Case(file, shared._replace(model=file), Origin(file)))
    return cases if len(cases) > 1 else []


def _check_cases(
    selected: "list[Case]",
    folder: Path,
    request: Request,
    ignores: Ignores,
    fail_on: Severity,
    format: ReportFormat,
) -> typer.Exit:
    checks = ((case.name, check_case(case, folder, ignores)) for case in selected)
    results = terminal.collect_with_progress(checks, len(selected), request.verbose)
    terminal.show_notes(note for result in results for note in result.notes)
    if format == "json":
        write_json(report.matrix_json(results, list(map(_largest_batch, results)), fail_on))
    else:
        write_document(report.matrix_document(results), format)
    if any(result.error for result in results):
        return typer.Exit(COULD_NOT_RUN)
    return exit_status(failed=any(result.fails(fail_on) for result in results))


def _refuse_model_options(request: Request) -> None:
    for name in request.options_given():
        if name not in _OPTIONS_FOR_ALL_CASES:
            advice = (
                f"name one, or leave {flag(name)} out to check the matrix in shardctl.toml as it is"
            )
            raise ShardctlError(f"{flag(name)} needs a MODEL", help=advice)


def _require_matrix(project: Project | None) -> Project:
    if project is None:
        message = "there is no MODEL to check, and no shardctl.toml in this folder or above it"
        raise ShardctlError(message, help=_MODEL_OR_MATRIX)
    if not project.settings.get("matrix"):
        message = "there is no MODEL to check, and no [[matrix]]"
        raise ShardctlError(message, at=Origin(str(project.file)), help=_MODEL_OR_MATRIX)
    return project
