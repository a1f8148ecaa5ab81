"""A report is a list of items and a closing line. Diffs, findings and snapshots all become one.

This module draws it as text. `markdown` and `github` draw it in the other formats.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardctl.core.origin import Origin
from shardctl.report.spans import GUTTER, Line, dim, line, wrapped

Detail = tuple[str, Line]  # a label and its text; with no label it continues the one before

_INDENT = "  "


class Item(NamedTuple):
    level: str  # error, warning or note
    label: str
    title: Line
    details: Sequence[Detail] = ()
    at: Origin | None = None


class Report(NamedTuple):
    command: str
    items: Sequence[Item]
    closing: Line
    notes: Sequence[Item] = ()  # as text they go to standard error, so `text` leaves them out


def under_label(label: str, rows: Iterable[Line]) -> list[Detail]:
    """Several rows as details, of which only the first has the label."""
    details = []
    for row in rows:
        details.append((label, row))
        label = ""
    return details


def text(report: Report, columns: int) -> Iterator[Line]:
    label_width = _longest_label(report) + len(GUTTER)
    for item in report.items:
        heading = line((item.label, item.level), ": ", item.title)
        first, *others = wrapped(heading, columns - len(_INDENT))
        yield first
        for other in others:
            yield line(_INDENT, other)
        for label, detail in item.details:
            yield from wrapped(detail, columns, line(_INDENT, dim(label.ljust(label_width))))
        yield []
    yield from wrapped(report.closing, columns)


def _longest_label(report: Report) -> int:
    longest = 0
    for item in report.items:
        for label, _ in item.details:
            longest = max(longest, len(label))
    return longest
