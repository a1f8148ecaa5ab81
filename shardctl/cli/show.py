from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import typer

from shardctl.checks import launch_warnings, run_checks
from shardctl.checks.run import check_launch
from shardctl.cli import invocation
from shardctl.cli.activations import require_activations
from shardctl.cli.check import ignores_of
from shardctl.cli.options import Config, Ignore, Output, loaded, with_request
from shardctl.cli.pages import as_text, write_page
from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.core.matching import matching_activations, matching_arrays
from shardctl.core.request import Request
from shardctl.report import show, terminal
from shardctl.report.spans import FILE_COLUMNS


class ShowFormat(StrEnum):
    text = "text"
    markdown = "markdown"
    html = "html"


class Sort(StrEnum):
    path = "path"
    bytes = "bytes"
    copies = "copies"


Filter = Annotated[
    str | None,
    typer.Option(
        "-k", "--filter", metavar="PATTERN", help="Show only the arrays whose path contains this."
    ),
]
SortBy = Annotated[
    Sort, typer.Option(help="The order of the rows. bytes and copies put the largest first.")
]
Activations = Annotated[
    bool,
    typer.Option(
        "--activations", help="Show the batch and one layer's activations, not the parameters."
    ),
]
Layers = Annotated[bool, typer.Option("--layers", help="Give each repeated layer its own rows.")]
Slots = Annotated[
    bool, typer.Option("--slots", help="Give each array of the optimizer state its own row.")
]
AllAxes = Annotated[bool, typer.Option("--all-axes", help="Also show mesh axes of size 1.")]
Wide = Annotated[
    bool, typer.Option("--wide", help="Spell out every dimension, with its shard and its copies.")
]
Everything = Annotated[
    bool, typer.Option("-a", "--all", help="The same as --layers --slots --all-axes.")
]
Format = Annotated[ShowFormat, typer.Option(help="html is one self-contained page.")]


@with_request()
def command(
    request: Request,
    pattern: Filter = None,
    sort: SortBy = Sort.path,
    activations: Activations = False,
    layers: Layers = False,
    slots: Slots = False,
    all_axes: AllAxes = False,
    everything: Everything = False,
    wide: Wide = False,
    ignore: Ignore = None,
    config: Config = None,
    output: Output = None,
    format: Format = ShowFormat.text,
) -> None:
    """Show how each parameter is sharded, and the memory per device.

    Each mesh axis has a column, which names the dimension that it splits. A dot means that the
    parameter is copied along that axis.

    \b
    Examples:
      shardctl show llama3.1-70b -t v5e-256
      shardctl show llama3.1-70b -t 8xH100 --mesh fsdp=-1,tensor=4
      shardctl show deepseek3-671b -t v5p-512 --sort bytes -k moe_layers
      shardctl show mixtral-8x7b -t v5p-32 --activations
      shardctl show qwen3-32b -t v6e-64 --format html -o sharding.html
    """
    if activations and (layers or slots):
        raise ShardctlError(
            "--layers and --slots do not apply to --activations",
            help="leave them out: the table has one layer of each kind, and no optimizer",
        )
    launch = loaded(request)
    dump = launch.dump
    if activations:
        require_activations(launch, request)
    view = show.View(
        arrays=_chosen_arrays(dump, pattern, activations),
        layers=layers or everything,
        slots=slots or everything,
        size_one=all_axes or everything,
        sort=sort.value,
        activations=activations,
        wide=wide,
    )
    ignores = ignores_of(ignore, config)
    findings = ignores.kept(run_checks(launch))
    if format == "html":
        from shardctl.report.html.show import page

        # The page has a verdict, so it is that of `check`.
        result = check_launch(launch, request, ignores) if dump.mesh.sizes else None
        write_page(page(launch, view, result, invocation.as_typed(), pattern), output)
    elif format == "text" and output is None:
        terminal.show(show.text(dump, view, findings, terminal.columns()))
    else:
        write_page(_page(format, dump, view, findings), output)
    terminal.show_notes(launch_warnings(launch, findings))


def _chosen_arrays(dump: Dump, pattern: str | None, activations: bool) -> list[Array]:
    if activations:
        return matching_activations(dump, pattern or "*")
    if pattern:
        return matching_arrays(dump, pattern)
    return list(dump.arrays.values())


def _page(format: ShowFormat, dump: Dump, view: show.View, findings: Sequence[Diagnostic]) -> str:
    if format == "markdown":
        from shardctl.report.show_markdown import document

        return document(dump, view, findings)
    lines = show.text(dump, view, findings, FILE_COLUMNS)
    return as_text(lines)
