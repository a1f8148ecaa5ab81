"""Styled text as plain data. Nothing here parses markup, so a user's text can only ever be text."""

import re
from collections.abc import Iterable, Iterator, Sequence

Span = tuple[str, str]  # text, and a style from render/palette.py
Line = list[Span]
TIE = "\u00a0"  # a space at which no line breaks
GUTTER = "  "  # between the columns of a table
NARROWEST_TEXT = 16  # a deep indent overflows the line rather than leave less than this
FILE_COLUMNS = 120  # the width of text that goes to a file

_FIRST_COMBINING_CHARACTER = "\u0300"  # every character before it takes one cell
_WORD = re.compile(r"[^ ]* +|[^ ]+")  # with the spaces after it


def line(*parts: str | Span | Line) -> Line:
    """The parts one after another. A bare string has no style."""
    spans: Line = []
    for part in parts:
        if isinstance(part, list):
            spans += part
        elif isinstance(part, str):
            spans.append((part, ""))
        else:
            spans.append(part)
    return spans


def dim(text: str) -> Span:
    return text, "dim"


def bold(text: str) -> Span:
    return text, "bold"


def plain(spans: Line) -> str:
    return "".join([text for text, _ in spans]).replace(TIE, " ")


def width(spans: Line) -> int:
    """How many cells of a terminal these spans take."""
    text = plain(spans)
    if max(text, default=" ") < _FIRST_COMBINING_CHARACTER:
        return len(text)
    from rich.cells import cell_len  # slow to import, and seldom needed

    return cell_len(text)


def joined(separator: str | Span, parts: Iterable[Line]) -> Line:
    between = line(separator)
    spans: Line = []
    for part in parts:
        if spans:
            spans += between
        spans += part
    return spans


def padded(spans: Line, columns: int, right: bool = False) -> Line:
    """Made `columns` wide with spaces, and aligned left unless `right`."""
    gap = (" " * (columns - width(spans)), "")
    if right:
        return [gap, *spans]
    return [*spans, gap]


def _visible_width(spans: Line) -> int:
    """A space at the end may hang over the edge."""
    if plain(spans).endswith(" "):
        return width(spans) - 1
    return width(spans)


def filled(pieces: Iterable[Line], columns: int, first: Line, rest: Line) -> Iterator[Line]:
    """Lines of as many whole pieces as fit, after the prefix `first` and then `rest`."""
    current = list(first)
    used = width(first)
    for index, piece in enumerate(pieces):
        needed = width(piece)
        is_tight = index > 0 and used + needed > columns
        if is_tight and used + _visible_width(piece) > columns:
            yield current
            current = list(rest)
            used = width(rest)
        current += piece
        used += needed
    yield current


def words(spans: Line, longest: int) -> Iterator[Line]:
    """Pieces that end after a space. A word that is longer than `longest` is cut."""
    word: Line = []
    for text, style in spans:
        for part in _WORD.findall(text):
            word.append((part, style))
            if part.endswith(" "):
                yield from _cut(word, longest)
                word = []
    if word:
        yield from _cut(word, longest)


def _cut(word: Line, longest: int) -> Iterator[Line]:
    """Cuts after a slash or a comma, or else anywhere."""
    is_to_paste = "='" in plain(word)  # a quoted KEY=VALUE, which a line break would spoil
    if is_to_paste or _visible_width(word) <= longest:
        yield word
        return
    up_to_separator = rf"[^/,]{{0,{longest - 1}}}[/,] *"
    anything = rf".{{1,{longest}}}"
    for text, style in word:
        for part in re.findall(f"{up_to_separator}|{anything}", text):
            yield [(part, style)]


def wrapped(spans: Line, columns: int, first: Line | None = None) -> Iterator[Line]:
    """Word wrap, with later lines indented as far as the prefix `first`."""
    prefix = first or []
    indent = width(prefix)
    if indent + width(spans) <= columns:
        return iter([prefix + spans])
    longest = max(columns - indent, NARROWEST_TEXT)
    return filled(words(spans, longest), columns, first=prefix, rest=line(" " * indent))


def column_widths(rows: Sequence[Sequence[Line]]) -> list[int]:
    return [max(map(width, column)) for column in zip(*rows, strict=True)]


def table_row(cells: Sequence[Line], widths: Sequence[int], align: str) -> Line:
    """`align` has `<` or `>` for each column. Columns of no width are left out."""
    shown = []
    for cell, column_width, side in zip(cells, widths, align, strict=True):
        if column_width:
            shown.append(padded(cell, column_width, right=side == ">"))
    return joined(GUTTER, shown)


def table(rows: Sequence[Sequence[Line]], align: str, columns: int) -> Iterator[Line]:
    """The last column wraps, unless it is aligned right."""
    widths = column_widths(rows)
    for cells in rows:
        if align.endswith(">"):
            yield table_row(cells, widths, align)
        else:
            leading = table_row(cells[:-1], widths[:-1], align[:-1])
            yield from wrapped(cells[-1], columns, line(leading, GUTTER))


def headings(*names: str) -> list[Line]:
    return [[(name, "heading")] for name in names]
