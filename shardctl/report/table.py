"""Lays out the table of `show --wide` for any width, with nothing cut off.

The dimensions get a column where there is room for one, and otherwise a line under each name.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardctl.report.notation import TIMES
from shardctl.report.spans import (
    GUTTER,
    NARROWEST_TEXT,
    Line,
    Span,
    bold,
    column_widths,
    dim,
    filled,
    headings,
    line,
    padded,
    plain,
    table_row,
    width,
    words,
    wrapped,
)
from shardctl.report.tree import Arrangement, Node


class Figures(NamedTuple):
    """The columns at the right of a row."""

    shard: str
    copies: str
    per_device: str
    optimizer: str


class Row(NamedTuple):
    name: str
    dimensions: list[Line]
    tags: list[Span]
    figures: Figures
    severity: str = ""


class _Layout(NamedTuple):
    """The widths of a table's parts."""

    columns: int  # the whole line
    names: int  # with the mark and the indent before them
    left: int  # all that comes before the figures
    figures: list[int]
    has_dimensions_column: bool


DIMENSIONS_HEADING = "size name/axes"
FIGURE_HEADINGS = Figures(
    shard="shard", copies="copies", per_device="per device", optimizer="optimizer"
)

_MARKS = {"error": "✗", "warning": "!"}
_MARK_WIDTH = 2  # with the space after it
_INDENT = "  "
_DEEPEST_INDENT = 8
_GUTTER_WIDTH = len(GUTTER)

# Names give way to the dimensions down to this width; a longer name then gets a line of its own.
_NARROWEST_NAMES = 28
# With less room than this for a column, the dimensions go under the names.
_NARROWEST_DIMENSIONS = 44
# Where they do, the table is kept this much wider than the names, and than the dimensions.
_ROOM_AFTER_NAMES = 14
_ROOM_AROUND_DIMENSIONS = 10


def table(rows: Sequence[Row], columns: int, arrange: Arrangement, noun: str) -> Iterator[Line]:
    nodes = arrange([row.name for row in rows])
    figure_headings = _figure_headings(rows)
    layout = _layout(
        columns,
        names=_names_width(nodes, noun),
        dimensions=_dimensions_width(rows),
        figures=_figure_widths(rows, figure_headings),
    )

    yield _heading(noun, figure_headings, layout)
    for node in nodes:
        if node.position is None:
            yield from wrapped([dim(node.name)], columns, margin(node.depth))
        else:
            yield from _row_lines(node, rows[node.position], layout)


def _figure_headings(rows: Sequence[Row]) -> list[Line]:
    if any(row.figures.optimizer for row in rows):
        return headings(*FIGURE_HEADINGS)
    return headings(*FIGURE_HEADINGS._replace(optimizer=""))  # a column of no width is left out


def _figure_widths(rows: Sequence[Row], figure_headings: list[Line]) -> list[int]:
    cells = [figure_headings]
    for figures in {row.figures for row in rows}:  # most rows repeat another's
        cells.append([line(text) for text in figures])
    return column_widths(cells)


def _names_width(nodes: Sequence[Node], noun: str) -> int:
    widest = len(noun)
    for node in nodes:
        if node.position is not None:
            widest = max(widest, len(_indent(node.depth)) + width(line(node.name)))
    return _MARK_WIDTH + widest


def _dimensions_width(rows: Sequence[Row]) -> int:
    widest = len(DIMENSIONS_HEADING)
    for row in rows:
        widest = max(widest, width(line(*_pieces(row))))
    return widest


def _layout(columns: int, names: int, dimensions: int, figures: list[int]) -> _Layout:
    """Shares out the line, given the widths that each part would like."""
    all_figures = sum(_GUTTER_WIDTH + figure for figure in figures if figure)
    room = columns - all_figures
    room_for_names = room - _GUTTER_WIDTH - dimensions
    names = min(names, max(room_for_names, _NARROWEST_NAMES))

    room_for_dimensions = room - _GUTTER_WIDTH - names
    has_dimensions_column = room_for_dimensions >= min(dimensions, _NARROWEST_DIMENSIONS)
    if has_dimensions_column:
        left = names + _GUTTER_WIDTH + dimensions
    else:
        # A line of dimensions may run on under the figures.
        left_of_figures = dimensions + _ROOM_AROUND_DIMENSIONS - all_figures
        left = max(names + _ROOM_AFTER_NAMES, left_of_figures)
    return _Layout(
        columns=columns,
        names=names,
        left=min(left, room),
        figures=figures,
        has_dimensions_column=has_dimensions_column,
    )


def _heading(noun: str, figures: list[Line], layout: _Layout) -> Line:
    """As much of the heading as fits on one line."""
    noun_heading, dimensions_heading = headings(noun, DIMENSIONS_HEADING)
    short = line(margin(depth=0), noun_heading)
    if layout.has_dimensions_column:
        full = line(padded(short, layout.names + _GUTTER_WIDTH), dimensions_heading)
    else:
        full = line(short, dim(", then "), dimensions_heading)

    for start in (full, short):
        heading = _with_figures(start, figures, layout)
        if heading is not None:
            return heading
    unaligned = table_row(figures, [width(figure) for figure in figures], "<<<<")
    return line(short, GUTTER, unaligned)


def _row_lines(node: Node, row: Row, layout: _Layout) -> Iterator[Line]:
    start = margin(node.depth, row.severity)
    text = [bold(node.name)]
    if layout.has_dimensions_column:
        below = _dimensions_in_column(row, layout)
        name_width = width(start + text)
        column_start = layout.names + _GUTTER_WIDTH
        if name_width < column_start:  # one space between them is enough
            _indent_span, *first_dimensions = below.pop(0)
            text = line(text, " " * (column_start - name_width), first_dimensions)
    else:
        below = _dimensions_under_name(row, start, layout)

    figures = [line(figure) for figure in row.figures]
    whole = _with_figures(start + text, figures, layout)
    if whole is None:  # the figures go on a line of their own
        yield from wrapped(text, layout.columns, start)
        whole = _with_figures([], figures, layout)
    if whole is None:  # even so there is no room to align them
        whole = line(" ".join(map(plain, figures)))
    yield whole
    yield from below


def _with_figures(start: Line, figures: Sequence[Line], layout: _Layout) -> Line | None:
    """The figures after `start`, or None if that is too long.

    It may run into the blank part of the shard column.
    """
    shard, *others = figures
    shard_width, *other_widths = layout.figures
    room = layout.left + shard_width - width(shard)
    if width(start) > room:
        return None
    return line(padded(start, room), GUTTER, shard, GUTTER, table_row(others, other_widths, ">>>"))


def _dimensions_in_column(row: Row, layout: _Layout) -> list[Line]:
    """Each line begins with one span of spaces, as wide as the column of names."""
    column_start = layout.names + _GUTTER_WIDTH
    indent = line(" " * column_start)
    pieces = _pieces_that_fit(row, layout.left - column_start)
    return list(filled(pieces, layout.left, first=indent, rest=indent))


def _dimensions_under_name(row: Row, start: Line, layout: _Layout) -> list[Line]:
    first = line(" " * width(start), _INDENT)
    rest = line(first, _INDENT)
    pieces = _pieces_that_fit(row, layout.columns - width(rest))
    return list(filled(pieces, layout.columns, first=first, rest=rest))


def _pieces(row: Row) -> list[Line]:
    """The dimensions and tags, in the pieces between which a line may break."""
    *leading, last = row.dimensions
    pieces = [line(dimension, TIMES) for dimension in leading]
    pieces.append(last)
    for tag in row.tags:
        pieces.append(line(GUTTER, tag))
    return pieces


def _pieces_that_fit(row: Row, room: int) -> list[Line]:
    longest = max(room, NARROWEST_TEXT)
    pieces = []
    for piece in _pieces(row):
        if width(piece) <= longest:
            pieces.append(piece)
        else:
            pieces.extend(words(piece, longest))
    return pieces


def _indent(depth: int) -> str:
    return _INDENT * min(depth, _DEEPEST_INDENT)


def margin(depth: int, severity: str = "") -> Line:
    mark = (_MARKS.get(severity, " "), severity)
    return line(mark, " " + _indent(depth))
