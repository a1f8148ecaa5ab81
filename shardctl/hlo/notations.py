"""The several notations in which XLA names devices. A device's number is its place in the mesh."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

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


def _in_order(position: int) -> int:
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
        return _NamedMesh(sizes, _in_order)
    return _NamedMesh(sizes, _numbering(device_ids[1]))


def groups(attributes: str, devices: int) -> list[list[int]]:
    """The devices that talk to each other in a collective.

    For a permutation that is every pair. Otherwise it is one group, since the groups are alike.
    """
    start = attributes.find("source_target_pairs={")
    if start != -1:
        pairs = braced(attributes, attributes.index("{", start))
        return [integers(pair) for pair in split(pairs)]
    return [_first_group(attributes.partition("replica_groups=")[2], devices)]


def _first_group(text: str, devices: int) -> list[int]:
    if text.startswith("mesh["):
        start = text.index("{")
        return _named_mesh(text[:start]).along(braced(text, start))

    iota = _IOTA_GROUPS.match(text)
    if iota:
        device_at = _numbering(iota["devices"])
        return [device_at(position) for position in range(int(iota["size"]))]

    first = integers(split(braced(text, 0))[0])
    if not first:  # `{}` is one group of all
        return list(range(devices))
    return first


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
