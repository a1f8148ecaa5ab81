"""Which devices hold which shard.

A device's number is its place in the mesh: `mesh.devices.flat[number]`.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from shardctl.core.arrays import Array
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes

_MOST_PANELS = 2


class Split(NamedTuple):
    """A dimension that is cut into `parts`."""

    dimension: int
    axes: Axes
    parts: int
    length: int | None

    def span(self, part: int) -> str:
        """The indices in this part, written as a slice."""
        if self.length is None:
            return f"part {part}"
        step = -(-self.length // self.parts)  # rounded up, so the last parts may be short or empty
        start = min(part * step, self.length)
        stop = min((part + 1) * step, self.length)
        return f"{start}:{stop}"

    def coordinates(self, part: int, mesh: Mesh) -> dict[str, int]:
        """Where this part is along each of the axes. The last axis varies fastest."""
        found = {}
        for axis in reversed(self.axes):
            part, found[axis] = divmod(part, mesh.sizes[axis])
        return dict(reversed(found.items()))


def splits(array: Array, mesh: Mesh) -> list[Split]:
    lengths = dict(enumerate(array.shape or ()))
    found = []
    for dimension, entry in enumerate(array.spec or ()):
        axes = mesh.splitting(entry)
        if axes:
            found.append(Split(dimension, axes, mesh.ways(axes), lengths.get(dimension)))
    return found


def devices_at(mesh: Mesh, coordinates: Mapping[str, int]) -> Iterator[int]:
    """The devices with these coordinates, in order. Take only the few that you need."""
    choices: list[Sequence[int]] = []
    for axis, size in mesh.active.items():
        if axis in coordinates:
            choices.append([coordinates[axis]])
        else:
            choices.append(range(size))
    return _numbered(list(mesh.active.values()), choices, 0)


def _numbered(sizes: list[int], choices: list[Sequence[int]], number: int) -> Iterator[int]:
    # itertools.product would first copy every range, and an axis can have millions of devices.
    if not sizes:
        yield number
        return
    for coordinate in choices[0]:
        yield from _numbered(sizes[1:], choices[1:], number * sizes[0] + coordinate)


def holders(mesh: Mesh, coordinates: Mapping[str, int], most: int) -> tuple[list[int], int]:
    """The first few devices that hold a shard, and the last."""
    first = list(islice(devices_at(mesh, coordinates), most))
    far_corner = {axis: size - 1 for axis, size in mesh.sizes.items()}
    last = next(devices_at(mesh, {**far_corner, **coordinates}))
    return first, last


def ends(count: int, most: int) -> list[int | None]:
    """All of `range(count)`, or its first few and its last with None for the gap."""
    if count <= most:
        return list(range(count))
    leading = max(most - 2, 1)  # the gap and the last take a place each
    return [*range(leading), None, count - 1]


def panels(outer: Sequence[Split]) -> list[tuple[int, ...]]:
    """The parts to draw of the dimensions that a grid has no room for.

    That is all of them if they are few, and otherwise the first and the last.
    """
    too_many = _MOST_PANELS + 1
    ranges = [range(min(split.parts, too_many)) for split in outer]
    some = list(islice(product(*ranges), too_many))
    if len(some) <= _MOST_PANELS:
        return some
    last = tuple(split.parts - 1 for split in outer)
    return [some[0], last]
