from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from shardctl.checking import load_or_advise
from shardctl.cli import exit_status, invocation
from shardctl.cli.options import Config, Output, loading_spinner, read_ignores, takes_request
from shardctl.cli.output import write_document, write_json, write_page
from shardctl.core.request import Request
from shardctl.planning import DEFAULT_TOP, Detail, plan
from shardctl.planning.meshes import Search
from shardctl.report import terminal
from shardctl.report.plan import document, to_json
from shardctl.sources.load import runs_step
from shardctl.sources.source import OwnCode

_DETAILS: dict[str, Detail] = {"json": "survey", "html": "chart"}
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


class PlanFormat(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"


Format = Annotated[
    PlanFormat,
    typer.Option(
        "--format", help="json is for scripts, markdown for a pull request, html for a review."
    ),
]


@takes_request()
def command(
    request: Request,
    global_batch: GlobalBatch = None,
    compile: Compile = False,
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many launches to show.")
    ] = DEFAULT_TOP,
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
    with loading_spinner(request):
        launch = load_or_advise(request)
    terminal.show_notes(launch.dump.other_notes)
    detail = _DETAILS.get(format, "summary")
    is_confirmed = compile or (runs_step(request) and request.script is None)
    confirm = partial(_confirm, request) if is_confirmed else None
    ignores = read_ignores(ignore, config)
    if isinstance(launch.framework, OwnCode):
        with terminal.stages("Planning", request.verbose, is_logged=False) as tell:
            result = plan(launch, ignores, global_batch, top, detail, confirm, tell)
    else:
        result = plan(launch, ignores, global_batch, top, detail, confirm)
    if format == "json":
        write_json(to_json(result), output)
    elif format == "html":
        from shardctl.report.html.pages import plan_page

        write_page(plan_page(result, invocation.typed_command()), output)
    else:
        write_document(document(result), format, output)
    raise exit_status(failed=not result.search.would_run)


def _confirm(request: Request, search: Search) -> Search:
    from shardctl.planning.confirm import confirm  # it brings all that `trace` needs

    with terminal.stages("Compiling", request.verbose, is_logged=True) as tell:
        return confirm(search, request, tell)
