"""What the checks on wasted memory share: which arrays matter, and what could split them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardctl.core import fold
from shardctl.core.arrays import Array
from shardctl.core.dump import Dump
from shardctl.core.rules import Axes
from shardctl.core.units import MIB
from shardctl.search.axes import holds_copies

LARGE = 32 * MIB
LARGE_OVER_LAYERS = 128 * MIB


class Dimension(NamedTuple):
    array: Array
    position: int


def large_arrays(dump: Dump, suspects: Iterable[Array]) -> list[Array]:
    """Those that are large alone, or together with their repeats in other layers."""
    on_device = (array for array in suspects if not array.host)
    large: list[Array] = []
    for row in fold.rows(dump, on_device, slots=False):
        each = row.first.nbytes or 0
        if each >= LARGE or each * len(row.arrays) >= LARGE_OVER_LAYERS:
            large += row.arrays
    return large


def idle_axes(dump: Dump, array: Array, axes: Iterable[str]) -> Axes:
    """Of these axes, those that could split weights and leave this array copied."""
    used = array.axes
    idle = []
    for axis in dump.mesh.splitting(axes):
        if axis not in used and not holds_copies(axis):
            idle.append(axis)
    return tuple(idle)


def dividing_axes(dump: Dump, dimensions: Sequence[Dimension], axes: Axes) -> Axes:
    """As many of the axes as can still split all these dimensions."""
    kept: Axes = ()
    for axis in axes:
        ways = dump.mesh.ways((*kept, axis))
        if all(_can_take(dimension, axis, ways) for dimension in dimensions):
            kept = (*kept, axis)
    return kept


def _can_take(dimension: Dimension, axis: str, ways: int) -> bool:
    shard = dimension.array.shard_shape or ()
    return axis not in dimension.array.axes and shard[dimension.position] % ways == 0
