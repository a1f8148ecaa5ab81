"""A report as Markdown, for a pull request. A user's text never becomes markup."""

import re
from collections.abc import Iterator, Sequence

from shardctl.report.report import Detail, Item, Report
from shardctl.report.spans import plain

# GitHub cuts a comment off at 65,536 characters.
_MOST_ITEMS = 40
_LONGEST_TEXT = 400

_ZERO_WIDTH_SPACE = "&#8203;"
_PUNCTUATION = r"[\\`*_{}\[\]()#|~!$]"
_IN_BACKTICKS = r"(?<!\S)`([^`]+)`(?![^\s.,;:])"  # as a word of its own
_SPACE_BEFORE_PUNCTUATION = r"(?<=`) (?=[.,;:])"


def document(report: Report) -> str:
    lines = [
        f"### shardctl {report.command}",
        "",
        prose(plain(report.closing)),
        "",
        *bullets(report.items),
        *bullets(report.notes),
    ]
    return "\n".join(lines).rstrip() + "\n"


def bullets(items: Sequence[Item]) -> Iterator[str]:
    for item in items[:_MOST_ITEMS]:
        title = plain(item.title)[:_LONGEST_TEXT]
        yield f"- **{escaped(item.label)}**: {escaped(title)}"
        yield from _details(item.details)
    if len(items) > _MOST_ITEMS:
        yield f"- and {len(items) - _MOST_ITEMS:,} more"


def _details(details: Sequence[Detail]) -> Iterator[str]:
    """A label with several rows heads a list of them."""
    for index, (label, detail) in enumerate(details):
        words = plain(detail)[:_LONGEST_TEXT]
        is_prose = label == "help" or all(style == "dim" for _, style in detail)
        shown = prose(words) if is_prose else code(words)
        if not label:
            yield f"    - {shown}"
        elif _is_continued(details, index):
            yield f"  - {label}:"
            yield f"    - {shown}"
        else:
            yield f"  - {label}: {shown}"


def _is_continued(details: Sequence[Detail], index: int) -> bool:
    if index + 1 == len(details):
        return False
    next_label, _ = details[index + 1]
    return not next_label


def escaped(words: str) -> str:
    """Markdown that shows as these words, and mentions and links nothing."""
    words = _on_one_line(words).replace("&", "&amp;")
    words = re.sub(_PUNCTUATION, r"\\\g<0>", words)
    words = words.replace("<", "&lt;").replace(">", "&gt;")
    words = words.replace("@", f"@{_ZERO_WIDTH_SPACE}")
    return words.replace("://", f":{_ZERO_WIDTH_SPACE}//")


def code(words: str) -> str:
    words = _on_one_line(words)
    if not words:
        return ""
    if "`" not in words:
        return f"`{words}`"
    # The fence must be longer than any run of backticks inside, and must not touch one.
    longest_run = max(len(run) for run in re.findall(r"`+", words))
    fence = "`" * (longest_run + 1)
    return f"{fence} {words} {fence}"


def prose(words: str) -> str:
    """What stands in backticks is set as code."""
    parts = []
    for index, part in enumerate(re.split(_IN_BACKTICKS, words)):
        was_in_backticks = index % 2 == 1
        shown = code(part) if was_in_backticks else escaped(part)
        if shown:
            parts.append(shown)
    return re.sub(_SPACE_BEFORE_PUNCTUATION, "", " ".join(parts))


def _on_one_line(words: str) -> str:
    return " ".join(words.split())
