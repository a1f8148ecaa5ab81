"""Writes a document as lines of a given width, for a terminal, a file or a notebook."""

from collections.abc import Iterator, Sequence

from shardctl.core.wording import size
from shardctl.report.document import (
    Block,
    Document,
    Drawing,
    Fact,
    Facts,
    Heading,
    Item,
    Items,
    Memory,
    Paragraph,
    Row,
    Table,
    simple_table,
)
from shardctl.report.spans import (
    BAR,
    FILE_COLUMNS,
    GUTTER,
    Line,
    bold,
    dim,
    line,
    plain,
    strip_end,
    wrapped,
)

_INDENT = "  "
_LABEL_WIDTH = 10
_FILLED = ("█", BAR)
_EMPTY = dim("·")
_LIMIT = bold("│")
_FILLED_PAST_LIMIT = ("█", "before")
_EMPTY_PAST_LIMIT = (" ", "")

_COLUMNS_BESIDE_A_BAR = 36  # for the part's name and size
_SHORTEST_BAR = 10
_LONGEST_BAR = 56


def lines(document: Document, columns: int = FILE_COLUMNS) -> list[Line]:
    written: list[Line] = []
    for section in (*document.body, *document.conclusion):
        own = [strip_end(text) for block in section for text in _block(block, columns)]
        if written and own:
            written.append([])
        written += own
    return written


def write(document: Document) -> str:
    """Write a document with no colour, at the width of a file."""
    return "".join(plain(text) + "\n" for text in lines(document))


def _block(block: Block, columns: int) -> Iterator[Line]:
    match block:
        case Heading():
            yield from wrapped(block.text, columns)
        case Paragraph():
            yield from wrapped(block.text, columns, block.lead)
            if block.arguments:
                yield line(_INDENT, bold(block.arguments))
        case Facts():
            yield from _facts(block.facts, columns, _LABEL_WIDTH)
        case Items() if block.summary:
            yield from wrapped(block.summary, columns)
        case Items():
            yield from _items(block.items, columns)
        case Table():
            yield from _table(block, columns)
        case Memory():
            yield from _table(_bars(block, columns), columns)
        case Drawing():
            yield from block.draw(columns)


def _facts(
    facts: Sequence[Fact], columns: int, label_width: int, indent: str = ""
) -> Iterator[Line]:
    for label, text in facts:
        yield from wrapped(text, columns, line(indent, dim(label.ljust(label_width))))


def _items(items: Sequence[Item], columns: int) -> Iterator[Line]:
    labels = [label for item in items for label, _ in item.details]
    label_width = max(map(len, labels), default=0) + len(GUTTER)
    for index, item in enumerate(items):
        if index > 0:
            yield []
        heading = line((item.label, item.level), ": ", item.title)
        first, *others = wrapped(heading, columns - len(_INDENT))
        yield first
        for other in others:
            yield line(_INDENT, other)
        yield from _facts(item.details, columns, label_width, _INDENT)


def _table(table: Table, columns: int) -> Iterator[Line]:
    from shardctl.report.table import table_lines  # `check` and `verify` have no table

    return table_lines(table, columns)


def _bars(memory: Memory, columns: int) -> Table:
    """Give each part a bar that starts where the one before ends. `│` is the limit."""
    length = min(max(columns - _COLUMNS_BESIDE_A_BAR, _SHORTEST_BAR), _LONGEST_BAR)
    cells_per_byte = length / max(sum(memory.parts.values()), memory.limit or 0, 1)
    rows = []
    start = 0
    for name, count in memory.parts.items():
        end = start + count
        filled = range(round(start * cells_per_byte), round(end * cells_per_byte))
        bar = [_FILLED if cell in filled else _EMPTY for cell in range(length)]
        if memory.limit:
            bar = _mark_limit(bar, round(memory.limit * cells_per_byte))
        rows.append(Row([line(name), line(size(count)), bar]))
        start = end
    return simple_table(["", "", ""], "<><", [*rows, *memory.totals])


def _mark_limit(bar: Line, limit: int) -> Line:
    marked = [*bar[:limit], _LIMIT]
    for cell in bar[limit:]:
        if cell == _FILLED:
            marked.append(_FILLED_PAST_LIMIT)
        else:
            marked.append(_EMPTY_PAST_LIMIT)
    return marked
