"""A source line, short enough for a table."""

import os

from shardctl.core.origin import Origin


def short(place: Origin | None) -> str:
    """The JSON has the whole path."""
    if place is None:
        return ""
    if os.path.isabs(place.file) or "-packages/" in place.file:
        place = place._replace(file=os.path.basename(place.file))
    return str(place)
