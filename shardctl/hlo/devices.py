"""Turns XLA's numbered devices back into mesh axes."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes, Spec
from shardctl.hlo import notations

# Between TPU slices, 200003 is device 3 of the second slice.
_NUMBERS_PER_SLICE = 100_000


class Reach(NamedTuple):
    """How far a collective goes."""

    axes: Axes
    crosses_slices: bool


def _coordinates(devices: Sequence[int], mesh: Mesh) -> dict[str, tuple[int, ...]]:
    """For each axis, where along it each of these devices is."""
    sizes = list(mesh.sizes.values())
    places = [notations.unravel(device, sizes) for device in devices]
    columns = zip(*places, strict=True)
    return dict(zip(mesh.sizes, columns, strict=False))  # no devices, no columns


def reach_of_groups(groups: Iterable[Sequence[int]], mesh: Mesh) -> Reach:
    """The axes along which the devices of a group differ."""
    differing = set()
    crosses_slices = False
    for group in groups:
        for axis, coordinates in _coordinates(group, mesh).items():
            if len(set(coordinates)) == 1:
                continue
            differing.add(axis)
            slices = {coordinate // mesh.ici(axis) for coordinate in coordinates}
            if len(slices) > 1:
                crosses_slices = True
    axes = tuple(axis for axis in mesh.sizes if axis in differing)
    return Reach(axes, crosses_slices)


def reach_of_transfer(target: str, mesh: Mesh) -> Reach:
    """Of a transfer between TPU slices, which XLA numbers from 1.

    Its target is groups of devices, or else whole slices in one group.
    """
    slices = Mesh({axis: mesh.dcn(axis) for axis in mesh.sizes})
    if target.startswith("{{"):
        groups = []
        for group in re.findall(r"\{([\d,>-]+)\}", target):
            devices = notations.integers(group)
            groups.append([device // _NUMBERS_PER_SLICE - 1 for device in devices])
        axes = reach_of_groups(groups, slices).axes
    else:
        numbers = notations.integers(target.partition("x")[0])
        axes = reach_of_groups([[number - 1 for number in numbers]], slices).axes
        if not axes:
            axes = tuple(slices.active)
    return Reach(axes, crosses_slices=True)


def spec_of(sharding: str, mesh: Mesh) -> Spec | None:
    """None where the tiling is not one of whole mesh axes."""
    holders = notations.holders(sharding)
    if holders is None:
        if "replicated" in sharding:
            return ()
        return None

    spec = []
    for devices in holders:
        axes = _axes_in_order(devices, mesh)
        if mesh.ways(axes) != len(devices):
            return None
        spec.append(axes)
    return tuple(spec)


def _axes_in_order(devices: list[int], mesh: Mesh) -> Axes:
    """The axes along a dimension's shards. The one that changes last is the outermost."""
    first_change = {}
    for axis, coordinates in _coordinates(devices, mesh).items():
        for shard, coordinate in enumerate(coordinates):
            if coordinate != coordinates[0]:
                first_change[axis] = shard
                break
    return tuple(sorted(first_change, key=lambda axis: first_change[axis], reverse=True))
