"""A whole page, to standard output or to the file that `-o` names."""

from collections.abc import Iterable

from shardctl.core import secrets
from shardctl.io.writing import STDOUT, write_files
from shardctl.report import streams
from shardctl.report.spans import Line, plain


def as_text(lines: Iterable[Line]) -> str:
    return "".join(plain(line).rstrip() + "\n" for line in lines)


def write_page(page: str, output: str | None) -> None:
    if output is None or output == STDOUT:
        streams.output().write_utf8(page)
    else:
        write_files({output: secrets.without_known_values(page).encode(errors="replace")})
