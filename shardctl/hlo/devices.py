"""Turns the notations in which XLA names devices back into mesh axes.

A device's number is its place in the mesh.
"""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes, Spec
from shardctl.hlo.parser import braced, split

Numbering = Callable[[int], int]  # from a position in a list of devices to the device

# `[4,2]T(1,0)`: count up, reshape, transpose, flatten.
_IOTA = re.compile(r"(?:<=)?\[(?P<shape>[\d,]+)\](?:T\((?P<order>[\d,]+)\))?")
# `[2,4]<=[8]`: two groups of four, cut from that list.
_IOTA_GROUPS = re.compile(r"\[\d+,(?P<size>\d+)\](?P<devices><=.*)")
# `devices=[2,4]<=[8]`: the number of tiles along each dimension, and who holds them.
_TILES = re.compile(r"devices=\[(?P<counts>[\d,]+)\](?P<devices>.*)")
# `[{'a'},{}]` after a named mesh: the axes of each dimension. An iota's brackets are not these.
_NAMED_TILES = re.compile(r"\[(?P<dimensions>\{.*?\})?\](?!T|\))")
# `'b'` is a whole axis. `'b':(2)4` is a factor 4 of it, inside a factor 2.
_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")


def integers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def unravel(number: int, sizes: Sequence[int]) -> list[int]:
    """The coordinates of a position in a grid. The last one changes fastest."""
    coordinates = []
    for size in reversed(sizes):
        number, coordinate = divmod(number, size)
        coordinates.append(coordinate)
    coordinates.reverse()
    return coordinates


def _strides(sizes: Sequence[int]) -> list[int]:
    """How far one step along each dimension of a grid moves in its flat order."""
    return [math.prod(sizes[index + 1 :]) for index in range(len(sizes))]


def _identity_order(position: int) -> int:
    return position


def _numbering(text: str) -> Numbering:
    """From the list of devices, or the iota, that the text begins with."""
    iota = _IOTA.match(text)
    if iota is None:
        listed = integers(re.split(r"[^\d, ]", text)[0])
        return lambda position: listed[position]

    shape = integers(iota["shape"])
    strides = _strides(shape)
    if iota["order"]:
        order = integers(iota["order"])
        shape = [shape[dimension] for dimension in order]
        strides = [strides[dimension] for dimension in order]

    def device_at(position: int) -> int:
        device = 0
        for coordinate, stride in zip(unravel(position, shape), strides, strict=True):
            device += coordinate * stride
        return device

    return device_at


class _NamedMesh(NamedTuple):
    """As in `mesh['a'=4,'b'=2]`. Its axes are XLA's own, and need not be the user's."""

    sizes: dict[str, int]
    device_at: Numbering

    def along(self, axes: str) -> list[int]:
        """The devices along axes such as `'a','b':(1)2`, from the first device."""
        stride_of = dict(zip(self.sizes, _strides(list(self.sizes.values())), strict=True))
        offsets = []
        for name, outer_factor, factor in _AXIS.findall(axes):
            size = int(factor or self.sizes[name])
            whole_length = stride_of[name] * self.sizes[name]
            stride = whole_length // (int(outer_factor or 1) * size)
            offsets.append(range(0, size * stride, stride))
        return [self.device_at(sum(steps)) for steps in product(*offsets)]


def _named_mesh(text: str) -> _NamedMesh:
    axes = text[text.index("[") : text.index("]")]
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    device_ids = re.search(r"device_ids=\((.*)", text)
    if device_ids is None:
        return _NamedMesh(sizes, _identity_order)
    return _NamedMesh(sizes, _numbering(device_ids[1]))


def groups(attributes: str, devices: int) -> list[list[int]]:
    """The devices that talk to each other in a collective.

    For a permutation that is every pair. Otherwise it is the largest group.
    """
    start = attributes.find("source_target_pairs={")
    if start != -1:
        pairs = braced(attributes, attributes.index("{", start))
        return [integers(pair) for pair in split(pairs)]
    return [_largest_group(attributes.partition("replica_groups=")[2], devices)]


def _largest_group(text: str, devices: int) -> list[int]:
    if text.startswith("mesh["):
        start = text.index("{")
        return _named_mesh(text[:start]).along(braced(text, start))

    iota = _IOTA_GROUPS.match(text)
    if iota:
        device_at = _numbering(iota["devices"])
        return [device_at(position) for position in range(int(iota["size"]))]

    largest = max(map(integers, split(braced(text, 0))), key=len)
    if not largest:  # `{}` is one group of all
        return list(range(devices))
    return largest


def holders(sharding: str) -> list[list[int]] | None:
    """For each dimension of an array, the devices that hold its shards in turn.

    None for a sharding that has no tiles, such as `replicated`.
    """
    if sharding.startswith("mesh["):
        tiles = _NAMED_TILES.search(sharding, sharding.index("]"))
        if tiles is None:
            return None
        mesh = _named_mesh(sharding[: tiles.start()])
        return [mesh.along(axes) for axes in split(tiles["dimensions"] or "") if axes]

    tiles = _TILES.match(sharding)
    if tiles is None:
        return None
    counts = integers(tiles["counts"])
    strides = _strides(counts)
    device_at = _numbering(tiles["devices"])
    found = []
    for dimension in range(len(counts) - _extra_dimensions(sharding)):
        positions = [shard * strides[dimension] for shard in range(counts[dimension])]
        found.append([device_at(position) for position in positions])
    return found


def _extra_dimensions(sharding: str) -> int:
    """How many of a tiling's last dimensions count copies, and are not the array's."""
    if "last_tile_dims" in sharding:  # as in last_tile_dims={manual, replicated}
        kinds = sharding.partition("last_tile_dims=")[2]
        return len(split(kinds[1:-1]))
    if "last_tile" in sharding:  # last_tile_dim_replicate
        return 1
    return 0


# Between TPU slices, 200003 is device 3 of the second slice.
_NUMBERS_PER_SLICE = 100_000


class GroupAxes(NamedTuple):
    """How far a collective goes."""

    axes: Axes
    crosses_slices: bool


def _coordinates(devices: Sequence[int], mesh: Mesh) -> dict[str, tuple[int, ...]]:
    """For each axis, where along it each of these devices is."""
    sizes = list(mesh.sizes.values())
    places = [unravel(device, sizes) for device in devices]
    columns = zip(*places, strict=True)
    return dict(zip(mesh.sizes, columns, strict=False))  # no devices, no columns


def axes_of_groups(groups: Iterable[Sequence[int]], mesh: Mesh) -> GroupAxes:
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
    return GroupAxes(axes, crosses_slices)


def axes_of_transfer(target: str, mesh: Mesh) -> GroupAxes:
    """Of a transfer between TPU slices, which XLA numbers from 1.

    Its target is groups of devices, or else whole slices in one group.
    """
    slices = Mesh({axis: mesh.dcn(axis) for axis in mesh.sizes})
    if target.startswith("{{"):
        groups = []
        for group in re.findall(r"\{([\d,>-]+)\}", target):
            devices = integers(group)
            groups.append([device // _NUMBERS_PER_SLICE - 1 for device in devices])
        axes = axes_of_groups(groups, slices).axes
    else:
        numbers = integers(target.partition("x")[0])
        axes = axes_of_groups([[number - 1 for number in numbers]], slices).axes
        if not axes:
            axes = tuple(slices.active)
    return GroupAxes(axes, crosses_slices=True)


def spec_of(sharding: str, mesh: Mesh) -> Spec | None:
    """None where the tiling is not one of whole mesh axes."""
    tiles = holders(sharding)
    if tiles is None:
        if "replicated" in sharding:
            return ()
        return None

    spec = []
    for devices in tiles:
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
