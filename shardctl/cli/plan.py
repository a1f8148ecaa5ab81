from enum import StrEnum
from typing import Annotated

import typer

from shardctl.checks.run import load_or_advise
from shardctl.cli import invocation, status
from shardctl.cli.check import ignores_of
from shardctl.cli.options import Config, Output, running, with_request
from shardctl.cli.pages import as_text, write_page
from shardctl.core import jsontext
from shardctl.core.request import Request
from shardctl.planning import Plan, plan
from shardctl.report import terminal
from shardctl.report.spans import FILE_COLUMNS


class PlanFormat(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"


GlobalBatch = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        min=1,
        help="Hold a step to N sequences, and spread them over devices and accumulation.",
    ),
]
Compile = Annotated[
    bool,
    typer.Option(
        "--compile", help="Ask the real compiler about the configured launch and the best one."
    ),
]
IgnoreUnverified = Annotated[
    list[str] | None,
    typer.Option(
        "--ignore", metavar="unverified", help="Go on where shardctl cannot vouch for the launch."
    ),
]
Format = Annotated[
    PlanFormat,
    typer.Option(
        "--format", help="json is for scripts, markdown for a pull request, html for a review."
    ),
]


@with_request()
def command(
    request: Request,
    global_batch: GlobalBatch = None,
    compile: Compile = False,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many launches to show.")] = 5,
    ignore: IgnoreUnverified = None,
    config: Config = None,
    format: Format = PlanFormat.text,
    output: Output = None,
) -> None:
    """Estimate a train step's memory and time, and find what to launch.

    Exit status 1 means that the configured launch would be refused, does not fit, holds
    something that the estimate cannot count, or is unverified.

    \b
    Examples:
      shardctl plan llama3.1-70b -t v5p-128 per_device_batch_size=2 max_target_length=8192
      shardctl plan llama3.1-70b -t v6e-256 max_target_length=8192 --global-batch 2048
      shardctl plan mixtral-8x7b -t v6e-64 --slices 2 per_device_batch_size=4 remat_policy=minimal
      shardctl plan llama3.1-70b -t v5p-128 --compile --python ~/envs/maxtext
    """
    with running(request):
        launch = load_or_advise(request)
    terminal.show_notes(launch.dump.other_notes)
    result = plan(launch, global_batch, ignores_of(ignore, config))
    if compile:
        from shardctl.planning.confirm import confirmed
        from shardctl.report.progress import stages

        with stages("Compiling", request.verbose, is_logged=True) as tell:
            result = confirmed(result, request, tell)
    if format == "text" and output is None:
        from shardctl.report.plan.text import text

        terminal.show(text(result, top, terminal.columns()))
    else:
        write_page(_page(format, result, top), output)
    raise status.exit_with(failed=not result.would_run)


def _page(format: PlanFormat, result: Plan, top: int) -> str:
    if format == "json":
        from shardctl.report.plan.data import as_json

        return jsontext.indented(as_json(result, top)) + "\n"
    if format == "markdown":
        from shardctl.report.plan.markdown import document

        return document(result, top)
    if format == "html":
        from shardctl.report.html.plan import page

        return page(result, top, invocation.as_typed())
    from shardctl.report.plan.text import text

    return as_text(text(result, top, FILE_COLUMNS))
