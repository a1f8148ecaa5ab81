from collections.abc import Sequence
from typing import Annotated

import typer

from shardctl.analysis.checks import Finding, compiled, ignoring, may_restore, run_checks, unchecked
from shardctl.cli import status
from shardctl.cli.options import CaseFilter, Config, Ignore, loaded, with_request
from shardctl.cli.output import FailOnFinding, Format, ReportFormat, Severity, print_report
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError, ShardingTypeError
from shardctl.core.request import Request
from shardctl.files.reading import STDIN
from shardctl.render import findings as render
from shardctl.render import terminal
from shardctl.sources.project import find_project

RestorePath = Annotated[
    str | None,
    typer.Option("--restore", metavar="PATH", help="Check the launch against this checkpoint."),
]
Remote = Annotated[
    bool, typer.Option("--remote", help="Also read the gs:// checkpoints that the config names.")
]


def _entries(ignore: Sequence[str] | None) -> list[str]:
    entries = []
    for text in ignore or ():
        entries += text.split(",")
    return entries


def not_ignored(
    findings: list[Finding], ignore: Sequence[str] | None, config: str | None
) -> tuple[list[Finding], int]:
    """The findings that stand, and how many were ignored."""
    kept = ignoring(findings, _entries(ignore))
    project = find_project(config)
    if project:
        kept = ignoring(kept, project.ignore, project.origin("ignore"))
    return kept, len(findings) - len(kept)


def findings_of(
    dump: Dump, ignore: Sequence[str] | None, config: str | None
) -> tuple[list[Finding], int]:
    return not_ignored(run_checks(dump), ignore, config)


def exit_status(findings: Sequence[Finding], fail_on: Severity) -> typer.Exit:
    if fail_on == Severity.warning:
        return status.exit_with(failed=bool(findings))
    has_errors = any(finding.severity == "error" for finding in findings)
    return status.exit_with(failed=has_errors)


def _loaded_or_refused(request: Request) -> Dump:
    try:
        return loaded(request)
    except ShardctlError as error:
        if not error.guess or request.live or request.model == STDIN:
            raise
        from shardctl.analysis.refusals import with_all_faults

        raise with_all_faults(error, request) from None


def _report_alone(fault: ShardingTypeError, request: Request, format: ReportFormat) -> typer.Exit:
    """It cannot be ignored, since nothing else could be checked."""
    findings = [compiled.sharding_type(fault.message, fault.at)]
    print_report(
        format,
        build=lambda: render.report_without_a_dump(request.model, findings),
        as_json=lambda: {"findings": render.as_json(findings)},
    )
    return status.exit_with(failed=True)


@with_request(needs_model=False)
def command(
    request: Request,
    pattern: CaseFilter = "",
    restore: RestorePath = None,
    remote: Remote = False,
    ignore: Ignore = None,
    config: Config = None,
    fail_on: FailOnFinding = Severity.error,
    format: Format = ReportFormat.text,
) -> None:
    """Find what would fail at launch, or waste memory.

    With no MODEL, it checks every case of the matrix in shardctl.toml.
    `shardctl list checks` describes each check.

    \b
    Examples:
      shardctl check llama3.1-8b -t v5e-16 ici_tensor_parallelism=16
      shardctl check qwen3-14b -t v5p-64 --fail-on warning
      shardctl check qwen3-14b -t v5p-64 --ignore replicated:token_embedder
      shardctl check -k llama --format github
      shardctl check model.py:state -t 32xH100 --mesh fsdp=-1 --restore ckpt
    """
    request = request._replace(restore=restore, remote=remote)
    if restore == "":  # a script's unset variable must not pass for no checkpoint
        raise ShardctlError("--restore is empty", help="name a checkpoint, or leave it out")
    if not request.model:
        from shardctl.cli import check_matrix  # one model starts sooner without it

        raise check_matrix.run(request, pattern, _entries(ignore), config, fail_on, format)
    if pattern:
        raise ShardctlError(
            "-k selects cases of the matrix in shardctl.toml, so it does not apply to a MODEL",
            help="leave out one of the two",
        )

    try:
        dump = _loaded_or_refused(request)
    except ShardingTypeError as fault:
        raise _report_alone(fault, request, format) from None
    terminal.show_notes(unchecked(dump))
    found = run_checks(dump)
    summary = None
    if may_restore(dump, request):
        from shardctl.analysis.restore import check_restore  # it is slow to import

        with terminal.spinner("Reading the checkpoint", wanted=bool(remote or restore)):
            restoring = check_restore(dump, request)
        terminal.show_notes(restoring.notes)
        found = sorted([*restoring.findings, *found], key=lambda finding: finding.severity)
        summary = restoring.summary

    findings, ignored = not_ignored(found, ignore, config)
    print_report(
        format,
        build=lambda: render.report(dump, findings, ignored, summary),
        as_json=lambda: render.report_as_json(findings, summary),
    )
    raise exit_status(findings, fail_on)
