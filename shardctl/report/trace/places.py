"""A source line, short enough for a table."""

import os

from shardctl.hlo.lines import Source


def short(source: Source) -> str:
    """The JSON has the whole path."""
    place = source.telling
    if place is None:
        return source.scope
    if os.path.isabs(place.file) or "-packages/" in place.file:
        place = place._replace(file=os.path.basename(place.file))
    return str(place)
