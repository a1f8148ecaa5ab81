"""`diff`, where a side is the JSON of `trace`."""

import typer

from shardctl.cli import status
from shardctl.cli.output import DiffThreshold, ReportFormat, print_report
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.diffing.traces import compare, fails
from shardctl.io.documents import Table
from shardctl.report.trace import diff
from shardctl.sources import traces


def finish(
    before: Dump | Table, after: Dump | Table, fail_on: DiffThreshold, format: ReportFormat
) -> typer.Exit:
    if isinstance(before, Dump) or isinstance(after, Dump):
        raise ShardctlError(
            "one side is a trace, and the other a model",
            help="make a trace of that too: shardctl trace MODEL -o FILE",
        )
    result = compare(traces.read(before), traces.read(after))
    failed = fails(result, fail_on.value)
    print_report(
        format,
        build=lambda: diff.report(result, fail_on.value),
        as_json=lambda: diff.as_json(result),
    )
    return status.exit_with(failed)
