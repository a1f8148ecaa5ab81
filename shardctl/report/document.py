"""The tree that every report is built as, whichever format it is then written in.

A document has sections, and a section has blocks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from shardctl.core.diagnostics import Origin
from shardctl.report.spans import Line, Span, dim

Fact = tuple[str, Line]  # a label and its text; with no label it continues the one before
Arrangement = Literal["tree", "tree in order", "flat"]


class Heading(NamedTuple):
    text: Line


class Paragraph(NamedTuple):
    text: Line  # what stands in backticks is code
    arguments: str = ""  # to be pasted, so they are never wrapped
    lead: Line | None = None  # an indent or a label, beside which the text hangs


class Facts(NamedTuple):
    facts: Sequence[Fact]


class Item(NamedTuple):
    """A finding, a difference or a note."""

    level: str  # error, warning or note
    label: str
    title: Line
    details: Sequence[Fact] = ()
    at: Origin | None = None


class Items(NamedTuple):
    items: Sequence[Item]
    summary: Line | None = None  # stands for them where room is short, as in a terminal


class Column(NamedTuple):
    title: Line
    align: str = "<"
    when_narrow: Literal["keep", "wrap", "abbreviate", "drop"] = "keep"
    narrowest: int = 0  # with less room than this to wrap in, its cells go under their rows
    label_below: str = ""  # what introduces a cell there
    is_code: bool = False
    has_bars: bool = False  # for the `weight` of each row


class Row(NamedTuple):
    cells: Sequence[Line]
    tags: Sequence[Span] = ()  # what sets it apart from the others
    findings: Sequence[Span] = ()  # the code of each, with its severity for a style
    is_current: bool = False
    weight: int = 0


class Table(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Row]
    paths: Arrangement | None = None  # how the first column is arranged, if it has paths
    legend: Sequence[str] = ()
    spelt_out: "Table | None" = None  # only a table with this to fall back on is abbreviated


class Memory(NamedTuple):
    """The parts of one device's memory, set against its limit."""

    parts: Mapping[str, int]
    limit: int | None
    totals: Sequence[Row]  # each has a name, a size and a remark


class Drawing(NamedTuple):
    """A picture in characters."""

    draw: Callable[[int], Iterable[Line]]  # for a number of columns


Block = Heading | Paragraph | Facts | Items | Table | Memory | Drawing
Section = Sequence[Block]


class Document(NamedTuple):
    command: str
    body: Sequence[Section]
    # The weightiest section is the last. A terminal ends with it, and a page starts with it.
    conclusion: Sequence[Section] = ()
    notes: Sequence[Item] = ()  # beside text they go to standard error
    subject: str = ""


def item_document(
    command: str, items: Sequence[Item], closing: Line, notes: Sequence[Item] = ()
) -> Document:
    """Build a document of items and a closing line, as findings and differences are."""
    return Document(command, [[Items(items)]], [[Paragraph(closing)]], notes)


def caveat(*sentences: str) -> Paragraph:
    return Paragraph([dim(" ".join(sentences))])


def column(title: str, align: str = "<") -> Column:
    return Column([(title, "heading")], align)


def simple_table(titles: Sequence[str], alignment: str, rows: Sequence[Row]) -> Table:
    """Build a table with `<` or `>` for each column. The last wraps, if it is aligned left."""
    columns = list(map(column, titles, alignment))
    if alignment.endswith("<"):
        columns[-1] = columns[-1]._replace(when_narrow="wrap")
    return Table(columns, rows)


def under_label(label: str, rows: Iterable[Line], left_out: int = 0) -> list[Fact]:
    """Turn several rows into facts, of which only the first has the label."""
    facts = []
    for row in rows:
        facts.append((label, row))
        label = ""
    if left_out > 0:
        facts.append(("", [dim(f"and {left_out:,} more")]))
    return facts
