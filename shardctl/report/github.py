"""Writes a document as the workflow commands from which GitHub Actions makes annotations."""

from itertools import chain

from shardctl.io.reading import within_repository
from shardctl.report.document import Document, Item, Items, Paragraph
from shardctl.report.spans import plain


def write(document: Document) -> str:
    lines = []
    for section in (*document.body, [Items(document.notes)]):
        for block in section:
            if isinstance(block, Items):
                lines += [_annotation(item, document.command) for item in block.items]
    for block in chain(*document.conclusion):
        if isinstance(block, Paragraph):
            closing = " ".join(plain(block.text).split())  # a new line could start a command
            lines.append(f"shardctl {document.command}: {closing}")
    return "\n".join(lines) + "\n"


def _annotation(item: Item, command: str) -> str:
    level = "notice" if item.level == "note" else item.level
    properties = []
    for key, value in _properties(item, command).items():
        properties.append(f"{key}={_escape_property(value)}")
    return f"::{level} {','.join(properties)}::{_escape(_body(item))}"


def _properties(item: Item, command: str) -> dict[str, str]:
    properties = {}
    if item.at:
        file = within_repository(item.at.file)
        if file:
            properties["file"] = str(file)
            if item.at.line:
                properties["line"] = str(item.at.line)
    properties["title"] = f"shardctl {command}: {item.label}"
    return properties


def _body(item: Item) -> str:
    lines = [plain(item.title)]
    for label, detail in item.details:
        if label:
            lines.append(f"{label}: {plain(detail)}")
        else:
            lines.append(plain(detail))
    return "\n".join(lines)


def _escape(words: str) -> str:
    return words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escape_property(words: str) -> str:
    return _escape(words).replace(":", "%3A").replace(",", "%2C")
