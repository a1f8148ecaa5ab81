"""The terminal's lines as HTML, for a notebook, whose theme may be light or dark."""

from collections.abc import Iterable
from html import escape

from shardctl.checks import run_checks
from shardctl.core.framework import Launch
from shardctl.report import show
from shardctl.report.spans import FILE_COLUMNS, TIE, Line

_STYLES = {
    "bold": "font-weight:bold",
    "dim": "opacity:.7",
    "heading": "opacity:.7;text-decoration:underline",
    "error": "font-weight:bold;color:#e5484d",
    "warning": "font-weight:bold;color:#b8860b",
    "note": "font-weight:bold;color:#0a96a0",
    "good": "font-weight:bold;color:#2a9d55",
    "before": "color:#e5484d",
    "after": "color:#2a9d55",
}


def html(lines: Iterable[Line]) -> str:
    rows = ["".join(_span(text, style) for text, style in line) for line in lines]
    body = "\n".join(rows)
    return f'<pre style="line-height:1.25;white-space:pre;overflow-x:auto">{body}</pre>'


def table_of(launch: Launch) -> str:
    dump = launch.dump
    view = show.View(list(dump.arrays.values()))
    return html(show.text(dump, view, run_checks(launch), FILE_COLUMNS))


def _span(text: str, style: str) -> str:
    shown = escape(text.replace(TIE, " "))
    if not style:
        return shown
    css = _STYLES.get(style, f"color:{style}")  # what is not named is a colour itself
    return f'<span style="{css}">{shown}</span>'
