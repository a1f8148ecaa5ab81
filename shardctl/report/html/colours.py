"""The axes' colours, made darker or lighter until they can be read on each theme."""

import colorsys
from typing import NamedTuple

from shardctl.report.palette import AXIS_COLOURS

Rgb = tuple[float, ...]

# The backgrounds of page.css that are nearest to the middle, and so the hardest to read on.
_LIGHT = "#eef1f4"
_DARK = "#21262d"
_LEAST_CONTRAST = 4.6  # WCAG asks for 4.5, and a colour is rounded after this
_STEP = 0.01


class Themed(NamedTuple):
    name: str  # of its class
    light: str
    dark: str


def class_of(style: str) -> str:
    """For the style of a span, which is a name or a colour."""
    return style.replace("#", "axis c")


def of_axes() -> list[Themed]:
    found = []
    for colour in AXIS_COLOURS:
        light = _readable(colour, _LIGHT, -_STEP)
        dark = _readable(colour, _DARK, _STEP)
        found.append(Themed(colour.replace("#", "c"), light, dark))
    return found


def _readable(colour: str, background: str, step: float) -> str:
    rgb = _parsed(colour)
    hue, lightness, saturation = colorsys.rgb_to_hls(*rgb)
    while _contrast(rgb, _parsed(background)) < _LEAST_CONTRAST:
        lightness += step
        rgb = colorsys.hls_to_rgb(hue, lightness, saturation)
    return "#" + bytes(round(255 * channel) for channel in rgb).hex()


def _parsed(colour: str) -> Rgb:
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
