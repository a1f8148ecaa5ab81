"""Writes a result in the format that was asked for."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from shardctl.core import jsontext, secrets
from shardctl.io.writing import STDOUT, write_files
from shardctl.report import streams, terminal, text
from shardctl.report.document import Document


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


Format = Annotated[
    ReportFormat,
    typer.Option(
        "--format", help="markdown is for a pull request, github for GitHub Actions annotations."
    ),
]
FailOnDiff = Annotated[
    DiffThreshold, typer.Option("--fail-on", help="Which differences give exit status 1.")
]
FailOnFinding = Annotated[
    Severity, typer.Option("--fail-on", help="Which findings give exit status 1.")
]


def write_document(document: Document, format: str, output: str | None = None) -> None:
    if format == "markdown":
        from shardctl.report import markdown

        write_page(markdown.write(document), output)
    elif format == "github":
        from shardctl.report import github

        write_page(github.write(document), output)
    elif output is None:
        terminal.show(text.lines(document, terminal.columns()))
    else:
        write_page(text.write(document), output)


def write_json(data: Any, output: str | None = None) -> None:
    write_page(jsontext.indented(data) + "\n", output)


def write_page(page: str, output: str | None) -> None:
    """Write to standard output, or to the file that `-o` names."""
    if output is None or output == STDOUT:
        streams.output().write_utf8(page)
    else:
        write_files({output: secrets.without_known_values(page).encode(errors="replace")})
