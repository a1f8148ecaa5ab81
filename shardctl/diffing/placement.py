"""Which device holds which shard, in a form that does not depend on the names of mesh axes.

A mesh axis is a walk over the devices: so many of them, so far apart. Two specs place an array
alike if they walk each dimension alike, whatever the axes are called.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from shardctl.core.mesh import Mesh, Sizes
from shardctl.core.rules import Axes, Spec

Entry = TypeVar("Entry")


class Walk(NamedTuple):
    network: str
    stride: int  # the distance between neighbours on that network
    length: int


def trimmed(entries: Sequence[Entry]) -> Sequence[Entry]:
    """Drop the empty entries at the end, since `P("x")` means the same as `P("x", None)`."""
    while entries and not entries[-1]:
        entries = entries[:-1]
    return entries


class Placements:
    """The placement of each spec on one mesh. Many arrays share a spec, so each is kept."""

    def __init__(self, mesh: Mesh, by_slice: bool) -> None:
        self._walks = _walks_by_axis(mesh, by_slice)
        self._known: dict[Spec, Sequence[list[Walk]]] = {}

    def walks(self, spec: Spec) -> Sequence[list[Walk]]:
        if spec not in self._known:
            self._known[spec] = trimmed([self._dimension_walks(axes) for axes in spec])
        return self._known[spec]

    def _dimension_walks(self, axes: Axes) -> list[Walk]:
        walks: list[Walk] = []
        for axis in axes:
            for walk in self._walks.get(axis, ()):
                # Neighbouring axes of 2 and 4 split a dimension just as one axis of 8 does.
                if walks and _encloses(walks[-1], walk):
                    outer = walks.pop()
                    walk = walk._replace(length=outer.length * walk.length)
                walks.append(walk)
        return walks


def _encloses(outer: Walk, inner: Walk) -> bool:
    """Whether one step of the outer walk goes exactly as far as the whole inner one."""
    return outer.network == inner.network and outer.stride == inner.stride * inner.length


def _sizes_by_network(mesh: Mesh, by_slice: bool) -> dict[str, Sizes]:
    if not by_slice:
        return {"all": mesh.sizes}
    return {
        "dcn": {axis: mesh.dcn(axis) for axis in mesh.sizes},
        "ici": {axis: mesh.ici(axis) for axis in mesh.sizes},
    }


def _walks_by_axis(mesh: Mesh, by_slice: bool) -> dict[str, list[Walk]]:
    walks: dict[str, list[Walk]] = {axis: [] for axis in mesh.sizes}
    for network, sizes in _sizes_by_network(mesh, by_slice).items():
        stride = 1
        for axis in reversed(list(sizes)):  # the last axis varies fastest
            size = sizes[axis]
            if size > 1:
                walks[axis].append(Walk(network=network, stride=stride, length=size))
                stride *= size
    return walks
