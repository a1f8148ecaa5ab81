"""Writes HTML: a page that makes no request, or the lines of a terminal for a notebook.

The macros in templates/blocks.html write the blocks of a document.
"""

import colorsys
from html import escape
from itertools import starmap
from typing import Any, NamedTuple

from shardctl import __version__
from shardctl.core.secrets import redact
from shardctl.core.units import size
from shardctl.report import text
from shardctl.report.document import Document
from shardctl.report.spans import AXIS_COLOURS, TIE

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
Rgb = tuple[float, ...]

# The backgrounds of page.css that are nearest to the middle, and so the hardest to read on.
_LIGHT = "#eef1f4"
_DARK = "#21262d"
_LEAST_CONTRAST = 4.6  # WCAG asks for 4.5, and a colour is rounded after this
_STEP = 0.01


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
    environment.globals.update(
        size=size,
        redact=redact,
        css_class=css_class,
        axis_colours=_axis_colours(),
        version=__version__,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    return environment.get_template(template).render(values) + "\n"


class _ThemedColour(NamedTuple):
    name: str  # of its class
    light: str
    dark: str


def css_class(style: str) -> str:
    """Name the class for a span's style, which is a name or a colour."""
    return style.replace("#", "axis c")


def _axis_colours() -> list[_ThemedColour]:
    """Make each axis's colour darker or lighter until it can be read on each theme."""
    found = []
    for colour in AXIS_COLOURS:
        light = _readable(colour, _LIGHT, -_STEP)
        dark = _readable(colour, _DARK, _STEP)
        found.append(_ThemedColour(colour.replace("#", "c"), light, dark))
    return found


def _readable(colour: str, background: str, step: float) -> str:
    rgb = _parse_colour(colour)
    hue, lightness, saturation = colorsys.rgb_to_hls(*rgb)
    while _contrast(rgb, _parse_colour(background)) < _LEAST_CONTRAST:
        lightness += step
        rgb = colorsys.hls_to_rgb(hue, lightness, saturation)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def _parse_colour(colour: str) -> Rgb:
    return tuple(channel / 255 for channel in bytes.fromhex(colour[1:]))


def _contrast(one: Rgb, other: Rgb) -> float:
    darker, lighter = sorted([_luminance(one), _luminance(other)])
    return (lighter + 0.05) / (darker + 0.05)


def _luminance(colour: Rgb) -> float:
    red, green, blue = map(_linear, colour)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def _linear(channel: float) -> float:
    if channel <= 0.04045:
        return channel / 12.92
    return float(((channel + 0.055) / 1.055) ** 2.4)
