"""Trying a state on other meshes, without placing every array each time."""

from collections.abc import Hashable

from shardctl.core.arrays import Array
from shardctl.core.dump import Dump, place
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes


class Sample:
    """One array of each layout in a dump, and how many it stands for."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.counts: dict[str, int] = {}
        first_alike: dict[Hashable, Array] = {}
        for array in dump.arrays.values():
            first = first_alike.setdefault(array.likeness, array)
            self.counts[first.path] = self.counts.get(first.path, 0) + 1
        self.arrays = list(first_alike.values())

    def on(self, mesh: Mesh) -> Dump:
        return self.dump._replace(mesh=mesh, arrays=place(self.arrays, self.dump.layout, mesh))

    def bytes_per_device(self, placed: Dump) -> int:
        """Of the whole state, given the sample on some mesh."""
        total = 0
        for path, array in placed.arrays.items():
            total += array.device_bytes * self.counts[path]
        return total

    def uneven(self, mesh: Mesh) -> dict[tuple[int, Axes], None]:
        """Each size that the axes which split it do not divide, in order."""
        found: dict[tuple[int, Axes], None] = {}
        for array in self.on(mesh).arrays.values():
            for size, axes in zip(array.shape or (), array.spec or (), strict=False):
                if size % mesh.ways(axes):
                    found[size, mesh.splitting(axes)] = None
        return found
