import re
from collections.abc import Sequence
from typing import Annotated

import typer

from shardctl.checks.run import CheckResult, Ignores, check
from shardctl.cli import status
from shardctl.cli.options import CaseFilter, Config, Ignore, running, with_request
from shardctl.cli.output import FailOnFinding, Format, ReportFormat, Severity, print_report
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.report import findings as render
from shardctl.report import terminal
from shardctl.sources.load import is_a_setting
from shardctl.sources.project import find_project

_NAMES_A_MODEL = r"(model_name|base_\w+_(dim|heads|layers)|global_parameter_scale)="

RestorePath = Annotated[
    str | None,
    typer.Option("--restore", metavar="PATH", help="Check the launch against this checkpoint."),
]
Remote = Annotated[
    bool, typer.Option("--remote", help="Also read the gs:// checkpoints that the config names.")
]


def ignores_of(ignore: Sequence[str] | None, config: str | None) -> Ignores:
    """Those of `--ignore`, and of the nearest shardctl.toml."""
    entries = []
    for text in ignore or ():
        entries += text.split(",")
    return Ignores(entries, find_project(config))


def exit_status(findings: Sequence[Diagnostic], fail_on: Severity) -> typer.Exit:
    return status.exit_with(failed=CheckResult("", findings=findings).fails(fail_on))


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
    """Check that a launch starts and fits in memory.

    Exit status 0 says that it does. What shardctl cannot vouch for is the error `unverified`.
    With no MODEL, it checks every case of the matrix in shardctl.toml.
    `shardctl list checks` describes each check.

    \b
    Examples:
      shardctl check llama3.1-8b -t v5e-16 ici_tensor_parallelism=16
      shardctl check qwen3-14b -t v5p-64 per_device_batch_size=4 --fail-on warning
      shardctl check qwen3-14b -t v5p-64 --ignore replicated:token_embedder
      shardctl check -k llama --format github
      shardctl check model.py:state -t 32xH100 --mesh fsdp=-1 --restore ckpt
    """
    request = request._replace(restore=restore, remote=remote)
    if restore == "":  # a script's unset variable must not pass for no checkpoint
        raise ShardctlError("--restore is empty", help="name a checkpoint, or leave it out")
    ignores = ignores_of(ignore, config)
    if not request.model:
        from shardctl.cli import check_matrix  # one model starts sooner without it

        raise check_matrix.run(request, pattern, ignores, fail_on, format)
    words = [request.model, *request.overrides]
    if is_a_setting(request.model) and not any(re.match(_NAMES_A_MODEL, word) for word in words):
        raise ShardctlError(  # as where a script's variable is unset
            "there are settings, and no MODEL to check",
            help="name a model before them; those of a matrix go into shardctl.toml",
        )
    if pattern:
        raise ShardctlError(
            "-k selects cases of the matrix in shardctl.toml, so it does not apply to a MODEL",
            help="leave out one of the two",
        )

    with running(request):
        result = check(request, ignores)
    terminal.show_notes(result.notes)
    print_report(format, build=lambda: render.report(result), as_json=lambda: render.data(result))
    raise status.exit_with(failed=result.fails(fail_on))
