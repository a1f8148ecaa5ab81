"""Turns the pieces of the probe's answers into shardctl's own records."""

from shardctl.core.arrays import Array
from shardctl.core.origin import Origin
from shardctl.core.units import parse_dtype
from shardctl.probe.protocol import ArrayEntry, Place


def array(entry: ArrayEntry) -> Array:
    """An array with its spec as declared. The caller settles its names."""
    declared = None
    if entry["spec"] is not None:
        declared = tuple(tuple(axes) for axes in entry["spec"])
    return Array(
        path=_printable(entry["path"]),
        shape=tuple(entry["shape"]),
        dtype=parse_dtype(entry["dtype"]),
        declared=declared,
        trainable=entry["trainable"],
        host=entry["host"],
    )


def _printable(path: str) -> str:
    """Masks what cannot be printed, since a dictionary's key can hold control codes."""
    for character in set(path):
        if not character.isprintable():
            path = path.replace(character, "?")
    return path


def origin(place: Place | None) -> Origin | None:
    if place is None:
        return None
    return Origin.of_code(place["file"], place["line"])
