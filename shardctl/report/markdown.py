"""Writes a document as Markdown, for a pull request. A user's text never becomes markup."""

import re
from collections.abc import Iterable, Iterator, Sequence

from shardctl.core.wording import size
from shardctl.report.document import (
    Block,
    Column,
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
from shardctl.report.spans import FILE_COLUMNS, joined, line, plain

# GitHub cuts a comment off at 65,536 characters.
_MOST_ITEMS = 40
_LONGEST_TEXT = 400

_ZERO_WIDTH_SPACE = "&#8203;"
_PUNCTUATION = r"[\\`*_{}\[\]()#|~!$]"
_IN_BACKTICKS = r"(?<!\S)`([^`]+)`(?![^\s.,;:])"  # as a word of its own
_SPACE_BEFORE_PUNCTUATION = r"(?<=`) (?=[.,;:])"
_RULES = {"<": ":--", ">": "--:"}


def write(document: Document) -> str:
    paragraphs = []
    depth = 3
    if document.conclusion:
        subject = f": {document.subject}" if document.subject else ""
        paragraphs.append(f"### shardctl {document.command}{_escape(subject)}")
        depth = 4
    for section in (*reversed(document.conclusion), *document.body, [Items(document.notes)]):
        paragraphs += ["\n".join(_block(block, depth)) for block in section]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _block(block: Block, heading_depth: int) -> Iterator[str]:
    match block:
        case Heading():
            yield f"{'#' * heading_depth} {_escape(plain(block.text))}"
        case Paragraph():
            text = plain(line(block.lead or [], block.text))
            yield f"{_prose(text)} {_code(block.arguments)}".rstrip()
        case Facts():
            for label, fact in block.facts:
                yield f"- **{label}**: {_escape(plain(fact))}"
        case Items():
            yield from _bullets(block.items)
        case Table():
            yield from _table(block)
        case Memory():
            yield from _table(_memory_table(block))
        case Drawing():  # indented, it is a block of code
            yield from ("    " + plain(each).rstrip() for each in block.draw(FILE_COLUMNS))


def _table(table: Table) -> Iterator[str]:
    yield _table_line(_escape(plain(column.title)) for column in table.columns)
    yield _table_line(_RULES[column.align] for column in table.columns)
    for row in table.rows:
        yield _table_line(_cells(row, table.columns))
    for sentence in table.legend:
        yield ""
        yield _escape(sentence) + "."


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cells(row: Row, columns: Sequence[Column]) -> list[str]:
    """Write a row's cells. Its remarks follow the last that is code."""
    cells = []
    last_code = 0
    for index, (cell, column) in enumerate(zip(row.cells, columns, strict=True)):
        if column.is_code:
            # A bar ends the cell, even inside backticks.
            cells.append(_code(plain(cell)).replace("|", "\\|"))
            last_code = index
        else:
            cells.append(_escape(plain(cell)))
    for tag, _ in row.tags:
        cells[last_code] += f" {_escape(tag)}"
    for code, _ in row.findings:
        cells[last_code] += f" **{_escape(code)}**"
    if row.is_current:
        cells[0] = f"→ {cells[0]}"
    return cells


def _memory_table(memory: Memory) -> Table:
    rows = [Row([line(name), line(size(count))]) for name, count in memory.parts.items()]
    for total in memory.totals:
        name, *figures = total.cells
        rows.append(Row([name, joined(", ", filter(None, figures))]))
    return simple_table(["memory", "size"], "<>", rows)


def _bullets(items: Sequence[Item]) -> Iterator[str]:
    for item in items[:_MOST_ITEMS]:
        title = plain(item.title)[:_LONGEST_TEXT]
        yield f"- **{_escape(item.label)}**: {_escape(title)}"
        yield from _details(item.details)
    if len(items) > _MOST_ITEMS:
        yield f"- and {len(items) - _MOST_ITEMS:,} more"


def _details(details: Sequence[Fact]) -> Iterator[str]:
    """Write an item's details. A label with several rows heads a list of them."""
    for index, (label, detail) in enumerate(details):
        words = plain(detail)[:_LONGEST_TEXT]
        is_prose = label == "help" or all(style == "dim" for _, style in detail)
        shown = _prose(words) if is_prose else _code(words)
        if not label:
            yield f"    - {shown}"
        elif _is_continued(details, index):
            yield f"  - {label}:"
            yield f"    - {shown}"
        else:
            yield f"  - {label}: {shown}"


def _is_continued(details: Sequence[Fact], index: int) -> bool:
    if index + 1 == len(details):
        return False
    next_label, _ = details[index + 1]
    return not next_label


def _escape(words: str) -> str:
    """Markdown that shows as these words, and mentions and links nothing."""
    words = _collapse_spaces(words).replace("&", "&amp;")
    words = re.sub(_PUNCTUATION, r"\\\g<0>", words)
    words = words.replace("<", "&lt;").replace(">", "&gt;")
    words = words.replace("@", f"@{_ZERO_WIDTH_SPACE}")
    return words.replace("://", f":{_ZERO_WIDTH_SPACE}//")


def _code(words: str) -> str:
    words = _collapse_spaces(words)
    if not words:
        return ""
    if "`" not in words:
        return f"`{words}`"
    # The fence must be longer than any run of backticks inside, and must not touch one.
    longest_run = max(len(run) for run in re.findall(r"`+", words))
    fence = "`" * (longest_run + 1)
    return f"{fence} {words} {fence}"


def _prose(words: str) -> str:
    """Escape a sentence, and set what stands in backticks as code."""
    parts = []
    for index, part in enumerate(re.split(_IN_BACKTICKS, words)):
        was_in_backticks = index % 2 == 1
        shown = _code(part) if was_in_backticks else _escape(part)
        if shown:
            parts.append(shown)
    return re.sub(_SPACE_BEFORE_PUNCTUATION, "", " ".join(parts))


def _collapse_spaces(words: str) -> str:
    return " ".join(words.split())
