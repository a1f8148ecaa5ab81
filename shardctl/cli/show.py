from enum import StrEnum
from typing import Annotated

import typer

from shardctl.cli import invocation
from shardctl.cli.options import (
    Config,
    Ignore,
    Output,
    load_interactively,
    read_ignores,
    takes_request,
)
from shardctl.cli.output import format_for, write_document, write_page
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.request import Request
from shardctl.inspecting import View, show
from shardctl.report import terminal
from shardctl.report.show import document

Filter = Annotated[
    str | None,
    typer.Option(
        "-k", "--filter", metavar="PATTERN", help="Show only the arrays whose path contains this."
    ),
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


class ShowFormat(StrEnum):
    text = "text"
    markdown = "markdown"
    html = "html"


class Sort(StrEnum):
    path = "path"
    bytes = "bytes"
    copies = "copies"


SortBy = Annotated[
    Sort, typer.Option(help="The order of the rows. bytes and copies put the largest first.")
]
Format = Annotated[
    ShowFormat | None,
    typer.Option("--format", help="html is one page. By default text, or what -o's ending says."),
]


@takes_request()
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
    given_format: Format = None,
) -> None:
    """Show how each parameter is sharded, and the memory per device.

    Each mesh axis has a column, which names the dimension that it splits. A dot means that the
    parameter is replicated along that axis.

    \b
    Examples:
      shardctl show llama3.1-70b -t v5e-256
      shardctl show llama3.1-70b -t 8xH100 --mesh fsdp=-1,tensor=4
      shardctl show deepseek3-671b -t v5p-512 --sort bytes -k moe_layers
      shardctl show mixtral-8x7b -t v5p-32 --activations
      shardctl show qwen3-32b -t v6e-64 -o sharding.html
    """
    format = format_for(output, given_format, ShowFormat)
    if activations and (layers or slots):
        raise ShardctlError(
            "--layers and --slots do not apply to --activations",
            help="leave them out: the table has one layer of each kind, and no optimizer",
        )
    view = View(
        pattern=pattern,
        layers=layers or everything,
        slots=slots or everything,
        size_one=all_axes or everything,
        sort=sort.value,
        activations=activations,
        wide=wide,
    )
    launch = load_interactively(request)
    result = show(launch, request, view, read_ignores(ignore, config), is_reviewed=format == "html")
    if format == "html":
        from shardctl.report.html.pages import show_page

        write_page(show_page(result, invocation.typed_command()), output)
    else:
        write_document(document(result), format, output)
    terminal.show_notes(result.warnings)
