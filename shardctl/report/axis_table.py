"""Lays out the table of arrays against mesh axes, with one line for each array."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardctl.core.mesh import Mesh
from shardctl.report import by_axis, shortening
from shardctl.report.palette import BAR
from shardctl.report.spans import (
    GUTTER,
    TIE,
    Line,
    Span,
    bold,
    dim,
    joined,
    line,
    padded,
    width,
    wrapped,
)
from shardctl.report.table import margin
from shardctl.report.tree import Arrangement, Node

_EIGHTHS = " ▏▎▍▌▋▊▉"
_FOOTNOTES = "¹²³⁴⁵⁶⁷⁸⁹"
_NARROWEST_NAMES = 26  # with the indent and the shape
_WHOLE = 10**6


class Row(NamedTuple):
    name: str
    shape: Line
    dimensions: tuple[str, ...]  # that each axis splits
    bytes: int
    size: str
    optimizer: str
    tags: list[Span]
    severity: str


class _Style(NamedTuple):
    bar: int
    has_optimizer: bool = False
    shortens_names: bool = False
    longest_dimension: int = _WHOLE


# From the one that says the most to the one that needs the least room.
_STYLES = (
    _Style(bar=10, has_optimizer=True),
    _Style(bar=5),
    _Style(bar=5, shortens_names=True),
    _Style(bar=5, shortens_names=True, longest_dimension=12),
    _Style(bar=5, shortens_names=True, longest_dimension=8),
    _Style(bar=0, shortens_names=True, longest_dimension=8),
)


class _Layout(NamedTuple):
    style: _Style
    left: int  # the names and the shapes share it, so a long name may stand by a short shape
    axes: list[int]
    optimizer: int
    names: list[str]  # of each node
    overlong: int  # how many of them need a line of their own


class AxisTable:
    def __init__(
        self,
        rows: Sequence[Row],
        mesh: Mesh,
        axes: Sequence[str],
        arrange: Arrangement,
        titles: tuple[str, str],
    ) -> None:
        """`titles` are those of the names and of the sizes."""
        self.rows = rows
        self.mesh = mesh
        self.axes = axes
        self.noun, self.size_title = titles
        self.nodes = arrange([row.name for row in rows])
        self.largest = max((row.bytes for row in rows), default=0)
        self.size_width = max(len(self.size_title), *(len(row.size) for row in rows), 0)
        self.tags = list(dict.fromkeys(text for row in rows for text, _ in row.tags))
        self.footnotes = dict(zip(self.tags, _FOOTNOTES, strict=False))
        self.notes_width = max((len(row.tags) for row in rows), default=0)
        self.beside_names = [self._beside_the_name(node) for node in self.nodes]

    def lines(self, columns: int) -> Iterator[Line] | None:
        """None where so many axes, or so many kinds of remark, leave no room for it."""
        if len(self.tags) > len(_FOOTNOTES):
            return None
        layouts = []
        for style in _STYLES:
            layout = self._layout(style, columns)
            if layout is not None and not layout.overlong:
                return self._drawn(layout, columns)
            if layout is not None:
                layouts.append(layout)
        if not layouts:
            return None
        return self._drawn(min(layouts, key=lambda layout: layout.overlong), columns)

    def _beside_the_name(self, node: Node) -> int:
        if node.position is None:
            return 0
        return width(margin(node.depth)) + len(GUTTER) + width(self.rows[node.position].shape)

    def _layout(self, style: _Style, columns: int) -> _Layout | None:
        axes = [self._axis_width(index, style) for index in range(len(self.axes))]
        optimizer = 0
        if style.has_optimizer and any(row.optimizer for row in self.rows):
            optimizer = max(len("optimizer"), *(len(row.optimizer) for row in self.rows))
        spaced = [*axes, self.size_width, optimizer]
        right = sum(len(GUTTER) + each for each in spaced if each)
        right += sum(1 + each for each in (style.bar, self.notes_width) if each)
        room = columns - right
        if room < max(_NARROWEST_NAMES, *self.beside_names, 0):
            return None

        names = self._names(style, room)
        needed = [width(margin(0)) + len(f"{self.noun}{GUTTER}shape")]
        for name, beside in zip(names, self.beside_names, strict=True):
            if beside:
                needed.append(beside + width(line(name)))
        overlong = sum(each > room for each in needed)
        return _Layout(style, min(max(needed), room), axes, optimizer, names, overlong)

    def _axis_width(self, index: int, style: _Style) -> int:
        widths = [width(by_axis.heading(self.axes[index], self.mesh))]
        for dimension in {row.dimensions[index] for row in self.rows}:
            widths.append(width(line(shortening.without_end(dimension, style.longest_dimension))))
        return max(widths)

    def _names(self, style: _Style, room: int) -> list[str]:
        """A name is shortened only if no other in its folder would then look the same."""
        names = [node.name for node in self.nodes]
        if not style.shortens_names:
            return names
        for shorten in (shortening.without_middle, shortening.without_folders):
            tried = []
            folder = 0
            for node, name, beside in zip(self.nodes, names, self.beside_names, strict=True):
                if node.position is None:
                    folder += 1
                else:
                    name = shorten(name, room - beside)
                tried.append((folder, name))
            counts = Counter(tried)
            for index, (folder, name) in enumerate(tried):
                if counts[folder, name] == 1:
                    names[index] = name
        return names

    def _drawn(self, layout: _Layout, columns: int) -> Iterator[Line]:
        yield self._heading(layout)
        for node, name in zip(self.nodes, layout.names, strict=True):
            if node.position is None:
                yield from wrapped([dim(_folder(name))], columns, margin(node.depth))
                continue
            row = self.rows[node.position]
            start = line(margin(node.depth, row.severity), bold(name))
            if width(start) + len(GUTTER) + width(row.shape) > layout.left:
                yield from wrapped([bold(name)], columns, margin(node.depth, row.severity))
                start = []
            yield line(_sharing(start, row.shape, layout.left), self._right_part(row, layout))
        legend = self._legend(layout)
        if legend:
            yield from wrapped(legend, columns, margin(0))

    def _heading(self, layout: _Layout) -> Line:
        noun = line(margin(0), (self.noun, "heading"))
        cells = [_sharing(noun, [("shape", "heading")], layout.left)]
        for axis, axis_width in zip(self.axes, layout.axes, strict=True):
            cells.append(padded(by_axis.heading(axis, self.mesh), axis_width))
        cells.append(padded([(self.size_title, "heading")], self.size_width, right=True))
        heading = joined(GUTTER, cells)
        if layout.optimizer:
            title = padded([("optimizer", "heading")], layout.optimizer, right=True)
            heading += line(" " * (1 + layout.style.bar), GUTTER, title)
        return heading

    def _right_part(self, row: Row, layout: _Layout) -> Line:
        spans: Line = []
        for axis, dimension, axis_width in zip(self.axes, row.dimensions, layout.axes, strict=True):
            shown = shortening.without_end(dimension, layout.style.longest_dimension)
            spans += line(GUTTER, padded(by_axis.cell(axis, shown), axis_width))
        spans += line(GUTTER, row.size.rjust(self.size_width))
        if layout.style.bar:
            spans += line(" ", padded([self._bar(row.bytes, layout.style.bar)], layout.style.bar))
        if layout.optimizer:
            spans += line(GUTTER, row.optimizer.rjust(layout.optimizer))
        if row.tags:
            spans += line(" ", self._marks(row))
        return spans

    def _marks(self, row: Row) -> str:
        own = {text for text, _ in row.tags}
        return "".join(mark for text, mark in self.footnotes.items() if text in own)

    def _bar(self, count: int, length: int) -> Span:
        eighths = round(8 * length * count / max(self.largest, 1))
        whole, rest = divmod(eighths, 8)
        return "█" * whole + _EIGHTHS[rest].strip(), BAR

    def _legend(self, layout: _Layout) -> Line:
        parts = []
        if any("" in row.dimensions for row in self.rows):
            parts.append([dim(f"{by_axis.COPIED}{TIE}is copied along that axis")])
        if self._has_shortened(layout):
            parts.append([dim(f"*{TIE}is spelt out by --wide")])
        for text, mark in self.footnotes.items():
            parts.append([dim(f"{mark}{TIE}{text}")])
        return joined("   ", parts)

    def _has_shortened(self, layout: _Layout) -> bool:
        if layout.names != [node.name for node in self.nodes]:
            return True
        dimensions = {dimension for row in self.rows for dimension in row.dimensions}
        longest = layout.style.longest_dimension
        return any(shortening.without_end(each, longest) != each for each in dimensions)


def _sharing(start: Line, end: Line, columns: int) -> Line:
    return line(padded(start, columns - width(end)), end)


def _folder(name: str) -> str:
    """One that stacks layers ends in their number."""
    if f"{TIE}×" in name.removesuffix("/").rpartition("/")[2]:
        return name.removesuffix("/")
    return name
