from contextlib import ExitStack
from typing import Annotated

import typer

from shardctl.cli import sides, status
from shardctl.cli.cases import finish
from shardctl.cli.options import loaded, with_request
from shardctl.cli.output import DiffThreshold, FailOnDiff, Format, ReportFormat, print_report
from shardctl.core.diagnostics import Diagnostic
from shardctl.core.dump import Dump
from shardctl.core.errors import ShardctlError
from shardctl.core.request import Request
from shardctl.diffing import compare, fails
from shardctl.diffing.folders import compare_folders
from shardctl.io.documents import Table
from shardctl.report import diff, terminal
from shardctl.sources import revisions
from shardctl.sources.load import IsATrace

Expected = Annotated[
    str,
    typer.Argument(
        metavar="A",
        help="The expected sharding. Any MODEL, quoted with arguments of its own if it has any; "
        "a folder of dumps; the JSON of `trace`; or REV:path in git.",
    ),
]
Actual = Annotated[
    str, typer.Argument(metavar="B", help="The actual sharding, given in the same way.")
]


@with_request(
    "overrides",
    "topology",
    "slices",
    "mesh",
    "rules",
    "optimizer",
    "accumulate",
    "maxtext",
    "serve",
    "job",
    "live",
    "explicit",
    "python",
    "timeout",
    "verbose",
    once=True,
)
def command(
    shared: Request,
    expected: Expected,
    actual: Actual,
    fail_on: FailOnDiff = DiffThreshold.any,
    format: Format = ReportFormat.text,
) -> None:
    """Compare two shardings by what each device holds, not by their text.

    Options and settings outside the quotes apply to both sides.

    \b
    Examples:
      shardctl diff a.json b.json
      shardctl diff "llama3.1-70b -t v5e-256" "llama3.1-70b -t v5p-256"
      shardctl diff HEAD:shardings shardings --format markdown
      shardctl diff main:trace.json trace.json --fail-on memory
    """
    sides.refuse_a_setting_as_a_side(expected, actual)
    with ExitStack() as scratch:
        after = sides.request_for(actual, shared, scratch)
        try:
            before = sides.request_for(expected, shared, scratch)
        except revisions.NotInRevision:
            if not sides.is_the_same_folder(expected, actual):
                raise
            # The folder is new since that revision, so all its cases are added.
            raise finish("diff", compare_folders(None, after), fail_on, format) from None
        _check_sides(before, after, shared)
        if sides.is_folder_of_dumps(before) and sides.is_folder_of_dumps(after):
            raise finish("diff", compare_folders(before, after), fail_on, format)
        first = _model_or_trace(before)
        second = _model_or_trace(after)

    if not isinstance(first, Dump) or not isinstance(second, Dump):
        from shardctl.cli import diff_traces

        raise diff_traces.finish(first, second, fail_on, format)

    result = compare(first, second)
    failed = fails(result, fail_on.value)  # first, since it may find that it cannot tell
    print_report(
        format,
        build=lambda: diff.report(result, fail_on.value),
        as_json=lambda: diff.as_json(result),
    )
    raise status.exit_with(failed)


def _model_or_trace(side: Request) -> Dump | Table:
    try:
        return loaded(side).dump
    except IsATrace as trace:
        side.reject("a trace", *side.options_given())
        return trace.document


def _check_sides(before: Request, after: Request, shared: Request) -> None:
    if before.model == "-" and after.model == "-":
        raise ShardctlError("only one side can be standard input", help="put the other in a file")
    has_shared_options = shared != Request(model="")
    if before == after and has_shared_options:
        note = Diagnostic.warning(
            "both sides are the same: options outside quotes apply to both",
            help='to give one side its own, quote it: "MODEL -t v5e-16"',
        )
        terminal.show_notes([note])
