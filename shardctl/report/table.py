"""Lays a table out as text, for any width, with nothing cut off.

Where room is short, columns give way as each allows. A path that is still too long gets a line of
its own.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardctl.report.document import Column, Row, Table
from shardctl.report.paths import arrange, elide_end, elide_folders, elide_middle
from shardctl.report.spans import (
    BAR,
    GUTTER,
    TIE,
    Line,
    bold,
    dim,
    joined,
    line,
    padded,
    plain,
    strip_end,
    width,
    wrapped,
)

_EIGHTHS = " ▏▎▍▌▋▊▉"
_FOOTNOTES = "¹²³⁴⁵⁶⁷⁸⁹"
_INDENT = "  "
_DEEPEST_INDENT = 8
_NARROWEST_ABBREVIATED = 26  # for the paths, with their indent and the column that they share
_NARROWEST_PATHS = 28  # they give way to a column that wraps down to this width
_UNLIMITED = 10**6


class _Style(NamedTuple):
    bar: int
    drops_columns: bool = True
    elides_paths: bool = False
    longest_cell: int = _UNLIMITED


# From the one that says the most to the one that needs the least room.
_STYLES = (
    _Style(bar=10, drops_columns=False),
    _Style(bar=5),
    _Style(bar=5, elides_paths=True),
    _Style(bar=5, elides_paths=True, longest_cell=12),
    _Style(bar=5, elides_paths=True, longest_cell=8),
    _Style(bar=0, elides_paths=True, longest_cell=8),
)


class _Entry(NamedTuple):
    """A row or a folder, with the first cell as it stands in the tree."""

    margin: Line
    name: Line
    row: Row | None  # None for a folder


class _Layout(NamedTuple):
    style: _Style
    entries: list[_Entry]
    first_width: int
    widths: dict[int, int]  # of the other columns that stand beside the first, by index
    overlong: int  # how many paths need a line of their own
    is_cramped: bool


def table_lines(table: Table, columns: int) -> Iterator[Line]:
    grid = _Grid(table, columns)
    if table.spelt_out is None:
        return grid.draw(grid.measure(_STYLES[0]))
    if len(grid.tags) > len(_FOOTNOTES):
        return table_lines(table.spelt_out, columns)

    layouts = []
    for layout in map(grid.measure, _STYLES):
        if layout.is_cramped:
            continue
        if not layout.overlong:
            return grid.draw(layout)
        layouts.append(layout)
    if not layouts:
        return table_lines(table.spelt_out, columns)
    return grid.draw(min(layouts, key=lambda layout: layout.overlong))


class _Grid:
    """A table on a line of some width."""

    def __init__(self, table: Table, columns: int) -> None:
        self.table = table
        self.columns = columns
        self.heading = Row([column.title for column in table.columns])
        self.heaviest = max((row.weight for row in table.rows), default=0)
        kinds = [column.when_narrow for column in table.columns]
        self.wrapping = kinds.index("wrap") if "wrap" in kinds else None

        # Remarks follow the column that wraps. With no such column, tags become footnotes.
        rows = table.rows
        if self.wrapping is not None:
            rows = [_append_remarks(row, self.wrapping) for row in rows]
        self.tags = list(dict.fromkeys(text for row in rows for text, _ in row.tags))
        self.most_tags = max((len(row.tags) for row in rows), default=0)
        self.entries = _entries(table, self.heading, rows)
        # Most cells repeat another's, so each is measured once.
        self.cells = [{tuple(row.cells[index]) for row in rows} for index in range(len(kinds))]

    def measure(self, style: _Style) -> _Layout:
        widths = self._widths(style)
        room = self.columns - sum(len(GUTTER) + each for each in widths.values())
        if style.bar and any(column.has_bars for column in self.table.columns):
            room -= 1 + style.bar
        if self.most_tags:
            room -= 1 + self.most_tags
        if self.wrapping in widths:
            room = self._fit_wrapping_column(widths, room)

        taken = [width(entry.margin) - self._spare(entry, widths) for entry in self.entries]
        entries = self.entries
        if style.elides_paths:
            entries = _elide_paths(entries, [room - each for each in taken])
        needed = [
            each + width(entry.name)
            for each, entry in zip(taken, entries, strict=True)
            if entry.row
        ]
        is_beside = self.wrapping is None or self.wrapping in widths
        first_width = max(needed, default=0)
        if self.table.paths:
            first_width = min(first_width, room) if is_beside else room

        shared = room + len(GUTTER) + next(iter(widths.values()), 0)
        deepest = max(each for each, entry in zip(taken, entries, strict=True) if entry.row)
        return _Layout(
            style=style,
            entries=entries,
            first_width=first_width,
            widths=widths,
            overlong=sum(each > room for each in needed),
            is_cramped=shared < _NARROWEST_ABBREVIATED or room < deepest,
        )

    def _widths(self, style: _Style) -> dict[int, int]:
        """Measure each column after the first. Those that are empty or dropped are left out."""
        widths = {}
        for index, column in enumerate(self.table.columns[1:], start=1):
            cells = [_abbreviate(list(cell), column, style) for cell in self.cells[index]]
            widest = max(map(width, [column.title, *cells]))
            if widest and not (style.drops_columns and column.when_narrow == "drop"):
                widths[index] = widest
        return widths

    def _fit_wrapping_column(self, widths: dict[int, int], room: int) -> int:
        """Narrow the column that wraps, or take it out, and return the room of the first."""
        assert self.wrapping is not None
        first = max(width(entry.margin + entry.name) for entry in self.entries if entry.row)
        if self.table.paths:
            first = min(first, max(room, _NARROWEST_PATHS))
        wanted = widths[self.wrapping]
        left = wanted + room - first
        narrowest = self.table.columns[self.wrapping].narrowest
        if narrowest and left < min(wanted, narrowest):
            del widths[self.wrapping]
            return room + len(GUTTER) + wanted
        widths[self.wrapping] = min(wanted, left)
        return first

    def _spare(self, entry: _Entry, widths: dict[int, int]) -> int:
        """Count the blanks of a right-aligned second column, into which a path may run."""
        second = next(iter(widths), None)
        if not self.table.paths or entry.row is None or second is None:
            return 0
        if self.table.columns[second].align == "<":
            return 0
        return widths[second] - width(entry.row.cells[second])

    def draw(self, layout: _Layout) -> Iterator[Line]:
        for entry in layout.entries:
            if entry.row is None:
                yield from wrapped(entry.name, self.columns, entry.margin)
            elif entry.row is not self.heading or any(map(plain, entry.row.cells)):
                yield from self._draw_row(entry, entry.row, layout)
        legend = self._legend(layout)
        if legend:
            yield from wrapped(legend, self.columns, line(_INDENT))

    def _draw_row(self, entry: _Entry, row: Row, layout: _Layout) -> Iterator[Line]:
        room = layout.first_width + self._spare(entry, layout.widths)
        start = entry.margin + entry.name
        below: list[Line] = []
        if self.wrapping is not None and self.wrapping not in layout.widths:
            moved = self.table.columns[self.wrapping]
            longer = line(start, dim(", then "), moved.title)
            if row is not self.heading:
                below = self._draw_below(row.cells[self.wrapping], moved, entry.margin)
            elif not moved.label_below and width(longer) <= room:
                start = longer

        if width(start) > room:
            yield from wrapped(entry.name, self.columns, entry.margin)
            start = []
        if room < 0:  # there is no room to align the figures
            yield joined(" ", [row.cells[index] for index in layout.widths])
        else:
            start = padded(start, room, right=self.table.columns[0].align == ">")
            yield from self._draw_cells(start, row, layout)
        yield from below

    def _draw_cells(self, start: Line, row: Row, layout: _Layout) -> list[Line]:
        """Put a row's other cells after its first, with more lines for one that wraps."""
        text = start
        more: list[Line] = []
        end = layout.first_width
        for index, column_width in layout.widths.items():
            column = self.table.columns[index]
            cell = row.cells[index]
            if row is not self.heading:
                cell = _abbreviate(cell, column, layout.style)
            text = line(text, GUTTER)
            end += len(GUTTER) + column_width
            if index == self.wrapping:
                text, *more = wrapped(cell, end, text)
                text = padded(strip_end(text), end)
            else:
                text += padded(cell, end - width(text), right=column.align == ">")
            if column.has_bars and layout.style.bar:
                text += line(" ", self._bar(row.weight, layout.style.bar))
                end += 1 + layout.style.bar
        own = {tag for tag, _ in row.tags}
        marks = "".join(mark for tag, mark in self._footnotes() if tag in own)
        return [line(text, " ", marks), *more]

    def _draw_below(self, cell: Line, column: Column, margin: Line) -> list[Line]:
        if not plain(cell):
            return []
        if column.label_below:
            cell = [dim(f"{column.label_below} {plain(cell)}")]
        indent = line(" " * width(margin), _INDENT)
        return list(wrapped(cell, self.columns, indent, hang=len(_INDENT)))

    def _bar(self, weight: int, length: int) -> Line:
        eighths = round(8 * length * weight / max(self.heaviest, 1))
        whole, rest = divmod(eighths, 8)
        bar = "█" * whole + _EIGHTHS[rest].strip()
        return line((bar, BAR), " " * (length - len(bar)))

    def _footnotes(self) -> Iterable[tuple[str, str]]:
        return zip(self.tags, _FOOTNOTES, strict=False)

    def _legend(self, layout: _Layout) -> Line:
        parts = list(self.table.legend)
        if self._is_abbreviated(layout):
            parts.append("* is spelt out by --wide")
        parts += [f"{mark} {tag}" for tag, mark in self._footnotes()]
        return joined("   ", [[dim(part.replace(" ", TIE))] for part in parts])

    def _is_abbreviated(self, layout: _Layout) -> bool:
        for column, cells in zip(self.table.columns, self.cells, strict=True):
            if any(_abbreviate(cell, column, layout.style) != cell for cell in map(list, cells)):
                return True
        return layout.entries != self.entries


def _entries(table: Table, heading: Row, rows: Sequence[Row]) -> list[_Entry]:
    if table.paths is None:
        has_margin = any(row.is_current for row in rows)
        return [
            _Entry(_margin(row) if has_margin else [], row.cells[0], row)
            for row in (heading, *rows)
        ]

    entries = [_Entry(_margin(heading), heading.cells[0], heading)]
    paths = ["".join(text for text, _ in row.cells[0]) for row in rows]
    for node in arrange(paths, table.paths):
        if node.position is None:
            entries.append(_Entry(_margin(heading, node.depth), [dim(_folder(node.name))], None))
        else:
            row = rows[node.position]
            entries.append(_Entry(_margin(row, node.depth), [bold(node.name)], row))
    return entries


def _margin(row: Row, depth: int = 0) -> Line:
    mark = (" ", "")
    if row.is_current:
        mark = bold("→")
    elif any(severity == "error" for _, severity in row.findings):
        mark = ("✗", "error")
    elif row.findings:
        mark = ("!", "warning")
    return line(mark, " " + _INDENT * min(depth, _DEEPEST_INDENT))


def _folder(name: str) -> str:
    """Drop the slash of a folder that stacks layers, since it ends in their number."""
    if f"{TIE}×" in name.removesuffix("/").rpartition("/")[2]:
        return name.removesuffix("/")
    return name


def _append_remarks(row: Row, index: int) -> Row:
    cells = list(row.cells)
    for text, style in (*row.tags, *row.findings):
        cells[index] = line(cells[index], GUTTER, (text.replace(" ", TIE), style))
    return row._replace(cells=cells, tags=())


def _abbreviate(cell: Line, column: Column, style: _Style) -> Line:
    if column.when_narrow != "abbreviate":
        return cell
    return [(elide_end(text, style.longest_cell), colour) for text, colour in cell]


def _elide_paths(entries: Sequence[_Entry], rooms: Sequence[int]) -> list[_Entry]:
    """Shorten each path to its room, unless another in its folder would then look the same."""
    heading, *others = entries
    names = [entry.name[0][0] for entry in others]
    for elide in (elide_middle, elide_folders):
        tried = []
        folder = 0
        for entry, name, room in zip(others, names, rooms[1:], strict=True):
            if entry.row is None:
                folder += 1
            else:
                name = elide(name, room)
            tried.append((folder, name))
        counts = Counter(tried)
        for index, (folder, name) in enumerate(tried):
            if counts[folder, name] == 1:
                names[index] = name

    elided = [heading]
    for entry, name in zip(others, names, strict=True):
        elided.append(entry._replace(name=[bold(name)]) if entry.row else entry)
    return elided
