"""A report as the workflow commands from which GitHub Actions makes annotations."""

from shardctl.io.paths import within_repository
from shardctl.report.report import Item, Report
from shardctl.report.spans import plain


def annotations(report: Report) -> str:
    lines = [_annotation(item, report.command) for item in (*report.items, *report.notes)]
    closing = " ".join(plain(report.closing).split())  # a new line could start a command
    lines.append(f"shardctl {report.command}: {closing}")
    return "\n".join(lines) + "\n"


def _annotation(item: Item, command: str) -> str:
    level = "notice" if item.level == "note" else item.level
    properties = []
    for key, value in _properties(item, command).items():
        properties.append(f"{key}={_escaped_property(value)}")
    return f"::{level} {','.join(properties)}::{_escaped(_body(item))}"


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


def _escaped(words: str) -> str:
    return words.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _escaped_property(words: str) -> str:
    return _escaped(words).replace(":", "%3A").replace(",", "%2C")
