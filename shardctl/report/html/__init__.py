"""Writes HTML: a page that makes no request, or the lines of a terminal for a notebook.

The macros in templates/blocks.html write the blocks of a document.
"""

from html import escape
from itertools import starmap
from typing import Any

from shardctl import __version__
from shardctl.core.secrets import redact
from shardctl.core.wording import size
from shardctl.report import text
from shardctl.report.document import Document
from shardctl.report.spans import TIE

_NOTEBOOK_STYLES = {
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


def write_notebook(document: Document) -> str:
    """Write a document as the terminal shows it, in colours for a light or a dark theme."""
    rows = ["".join(starmap(_styled_span, spans)) for spans in text.lines(document)]
    body = "\n".join(rows)
    return f'<pre style="line-height:1.25;white-space:pre;overflow-x:auto">{body}</pre>'


def _styled_span(words: str, style: str) -> str:
    shown = escape(words.replace(TIE, " "))
    if not style:
        return shown
    css = _NOTEBOOK_STYLES.get(style, f"color:{style}")  # what is not named is a colour itself
    return f'<span style="{css}">{shown}</span>'


def render_page(template: str, **values: Any) -> str:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # a notebook needs none

    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(size=size, redact=redact, css_class=css_class, version=__version__)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.get_template(template).render(values) + "\n"


def css_class(style: str) -> str:
    """Name the class for a span's style, which is a name or a colour."""
    return style.replace("#", "axis c")
