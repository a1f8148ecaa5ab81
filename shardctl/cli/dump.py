from enum import StrEnum
from typing import Annotated

import typer

from shardctl.checks import launch_warnings
from shardctl.cli.options import Output, load_interactively, takes_request
from shardctl.core.diagnostics import ShardctlError
from shardctl.core.dumpfile import encode
from shardctl.core.request import Request
from shardctl.io.writing import STDOUT, write_files
from shardctl.maxtext import goldens
from shardctl.report import streams, terminal


class DumpFormat(StrEnum):
    json = "json"
    maxtext = "maxtext"


Format = Annotated[
    DumpFormat, typer.Option(help="maxtext writes MaxText's two golden sharding files.")
]


@takes_request()
def command(
    request: Request,
    output: Output = None,
    format: Format = DumpFormat.json,
) -> None:
    """Write every array's sharding as JSON.

    The same input gives the same bytes, with one line per array, so that a dump reads well in a
    pull request.

    \b
    Examples:
      shardctl dump llama3.1-70b -t v5e-256 -o a.json
      shardctl dump a.json -t v5p-128 --mesh fsdp=-1,tensor=4
      shardctl dump qwen3-8b -t v6e-16 --format maxtext -o goldens/
    """
    path = None if output == STDOUT else output
    if format == "maxtext" and path is None:
        raise ShardctlError("--format maxtext writes two files", help="name their folder with -o")
    if (path or "").lower().endswith((".html", ".htm", ".md")):
        raise ShardctlError(
            "dump writes only JSON", help=f"for a report, use `shardctl show -o {path}`"
        )
    launch = load_interactively(request)
    dump = launch.dump
    terminal.show_notes(launch_warnings(launch))
    if path is None:
        streams.output().write_dump(encode(dump))
    elif format == "maxtext":
        write_files(goldens.files(dump, path), are_dumps=True)
    else:
        write_files({path: encode(dump)}, are_dumps=True)
