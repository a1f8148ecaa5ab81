"""Prints a report in the format that was asked for."""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from shardctl.core import jsontext
from shardctl.report import report, streams, terminal


class ReportFormat(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"
    github = "github"


class DiffThreshold(StrEnum):
    any = "any"
    placement = "placement"
    memory = "memory"


class Severity(StrEnum):
    error = "error"
    warning = "warning"


class DataFormat(StrEnum):
    text = "text"
    json = "json"


Format = Annotated[
    ReportFormat,
    typer.Option(
        "--format", help="markdown is for a pull request, github for GitHub Actions annotations."
    ),
]
TextOrJson = Annotated[DataFormat, typer.Option("--format", help="json is for scripts.")]
FailOnDiff = Annotated[
    DiffThreshold, typer.Option("--fail-on", help="Which differences give exit status 1.")
]
FailOnFinding = Annotated[
    Severity, typer.Option("--fail-on", help="Which findings give exit status 1.")
]


def print_json(data: Any) -> None:
    streams.output().write_utf8(jsontext.indented(data) + "\n")


def print_report(
    format: ReportFormat, build: Callable[[], report.Report], as_json: Callable[[], Any]
) -> None:
    """Takes functions, so that only what this format needs is worked out."""
    if format == "json":
        print_json(as_json())
    elif format == "text":
        terminal.show(report.text(build(), terminal.columns()))
    elif format == "markdown":
        from shardctl.report import markdown

        streams.output().write_utf8(markdown.document(build()))
    else:
        from shardctl.report import github

        streams.output().write_utf8(github.annotations(build()))
