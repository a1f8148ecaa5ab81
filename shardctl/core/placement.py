"""Whether JAX's `create_device_mesh` can lay a mesh on a slice without splitting physical axes."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations

from shardctl.core.topology import Topology

_CORE_AXIS = 3  # after the three sides of the torus


def physical_axes(topology: Topology) -> tuple[int, ...]:
    """The torus as JAX sees it: a chip's two devices are one more axis."""
    cores = topology.chip.devices_per_chip
    if cores > 1:
        return (*topology.shape, cores)
    return topology.shape


def unplaceable_axis(topology: Topology, sizes: Sequence[int]) -> int | None:
    """The index of the mesh axis that JAX fails on."""
    if _takes_any_mesh(topology, sizes):
        return None
    given = assignment(topology, sizes)
    for index in _placing_order(sizes):
        if index not in given:
            return index
    return None


def sides_of(topology: Topology, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]] | None:
    """The physical axes of each mesh axis. None unless JAX places the mesh on whole sides."""
    lengths = list(sizes.values())
    if _takes_any_mesh(topology, lengths) or unplaceable_axis(topology, lengths) is not None:
        return None
    names = list(sizes)
    return {names[index]: group for index, group in assignment(topology, lengths).items()}


def assignment(topology: Topology, sizes: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """The physical axes that JAX gives each mesh axis, by index, as far as it gets.

    Sizes are those within a slice.
    """
    free = dict(enumerate(physical_axes(topology)))
    given = {}
    for index in _placing_order(sizes):
        group = _best_group(topology, free, sizes[index])
        if group is None:
            break
        given[index] = group
        for axis in group:
            del free[axis]
    return given


def _takes_any_mesh(topology: Topology, sizes: Sequence[int]) -> bool:
    chip = topology.chip.name
    devices = topology.slice_devices
    if not topology.shape or chip in ("v2", "v3"):
        return True
    # JAX orders the devices of these small slices in a ring and reshapes that freely.
    if chip in ("v5e", "v6e"):
        is_one_axis = max(sizes, default=1) == devices
        return devices in (4, 8) or (devices == 16 and is_one_axis)
    if chip in ("tpu7", "tpu7x"):
        return devices in (8, 16, 32)
    return chip == "v5p" and devices == 8


def _placing_order(sizes: Sequence[int]) -> list[int]:
    """JAX starts with the last mesh axis, which it takes to have the most traffic."""
    return [index for index in reversed(range(len(sizes))) if sizes[index] > 1]


def _best_group(topology: Topology, free: Mapping[int, int], size: int) -> tuple[int, ...] | None:
    """Free physical axes whose sides multiply to this size. More axes give more bandwidth."""
    groups: list[tuple[int, ...]] = []
    for count in range(len(free), 0, -1):
        groups.extend(combinations(free, count))
    if topology.chip.devices_per_chip == 2:
        groups.sort(key=_cores_first)
    for group in groups:
        sides = [free[axis] for axis in group]
        if math.prod(sides) == size:
            return group
    return None


def _cores_first(group: tuple[int, ...]) -> tuple[int, int, int]:
    """Larger groups still come first. Among equals, the link within a chip is the fastest."""
    ranks = [0 if axis == _CORE_AXIS else axis + 1 for axis in group]
    return -len(group), min(ranks), sum(ranks)
