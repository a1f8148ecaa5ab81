"""Styles.

An axis has the same colour in every command and format, and no meaning rests on colour alone.
"""

import zlib

# Middle tones, which read on both dark and light backgrounds.
_BLUE = "#0087ff"
_ORANGE = "#d75f00"
_GREEN = "#00875f"
_PURPLE = "#af5fd7"
_TEAL = "#008787"
_PINK = "#d75f87"
_OLIVE = "#878700"
_SLATE = "#8787d7"
_GOLD = "#af8700"
_LIME = "#5f8700"
_BROWN = "#af5f5f"
_MAGENTA = "#d700d7"

BAR = "#5f87af"

# Axes that mean the same share a colour, as do some that seldom meet in one mesh.
_KNOWN_AXES = {
    **dict.fromkeys(["fsdp"], _BLUE),
    **dict.fromkeys(["tensor", "model", "tp", "mp"], _ORANGE),
    **dict.fromkeys(["data", "dp", "batch"], _GREEN),
    **dict.fromkeys(["expert", "ep"], _PURPLE),
    **dict.fromkeys(["context", "seq", "cp"], _TEAL),
    **dict.fromkeys(["stage", "pipeline", "pp"], _PINK),
    **dict.fromkeys(["fsdp_transpose"], _SLATE),
    **dict.fromkeys(["tensor_sequence", "y", "b"], _GOLD),
    **dict.fromkeys(["sequence", "context_usp_ulysses", "z", "c"], _OLIVE),
    **dict.fromkeys(["autoregressive", "x", "a"], _MAGENTA),
    **dict.fromkeys(["diloco", "replica"], _LIME),
    **dict.fromkeys(["tensor_transpose", "context_autoregressive"], _BROWN),
}
_OTHER_AXES = [_OLIVE, _SLATE, _GOLD, _LIME, _BROWN, _MAGENTA, _TEAL, _PINK]
AXIS_COLOURS = sorted({*_KNOWN_AXES.values(), *_OTHER_AXES})

TERMINAL = {
    "bold": "bold",
    "dim": "dim",
    "heading": "dim underline",
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "good": "bold green",
    "before": "red",
    "after": "green",
}


def axis_colour(axis: str) -> str:
    if axis in _KNOWN_AXES:
        return _KNOWN_AXES[axis]
    checksum = zlib.crc32(axis.encode())  # hash() differs from run to run
    return _OTHER_AXES[checksum % len(_OTHER_AXES)]
