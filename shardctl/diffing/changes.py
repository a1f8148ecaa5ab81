"""The result of a comparison, and what it means for a device's memory."""

import math
from typing import Any, Literal, NamedTuple, get_args

from shardctl.core.arrays import Array
from shardctl.core.dump import Dump

# `latent` is a changed spec that moves nothing on this mesh, as when an axis of size 1 joins it.
Kind = Literal[
    "mesh", "added", "removed", "shape", "dtype", "placement", "activation", "latent", "logical",
    "rule",
]  # fmt: skip
KINDS: tuple[Kind, ...] = get_args(Kind)  # in the order of a report
# The kinds that change what some device holds of the state.
MOVING = frozenset({"added", "removed", "shape", "dtype", "placement"})

# A `rule` change is keyed by logical name, and by these two.
RULE_ORDER = "(order)"
PATH_RULES = "(path rules)"

Unit = Literal["bytes", "values"]


class Change(NamedTuple):
    """One difference.

    `path` is None for `mesh` and `rule`. `before` and `after` are as in the JSON.
    """

    kind: Kind
    path: str | None
    before: Any
    after: Any


class PerDevice(NamedTuple):
    """How much one device holds, before and after."""

    unit: Unit
    before: int
    after: int

    @property
    def growth(self) -> int:
        return self.after - self.before


class Diff(NamedTuple):
    before: Dump
    after: Dump
    changes: tuple[Change, ...]

    @property
    def has_both_meshes(self) -> bool:
        """Without a mesh a side has logical names only, and nothing is known of its placement."""
        return bool(self.before.mesh.sizes and self.after.mesh.sizes)

    @property
    def unit(self) -> Unit | None:
        """What memory can be measured in: nothing without shards, and values without dtypes."""
        arrays = [*self.before.arrays.values(), *self.after.arrays.values()]
        if any(array.shard_shape is None for array in arrays):
            return None
        if any(array.dtype is None for array in arrays):
            return "values"
        return "bytes"

    @property
    def per_device(self) -> PerDevice | None:
        unit = self.unit
        if unit is None:
            return None
        return PerDevice(
            unit=unit,
            before=sum(held(array, unit) for array in self.before.arrays.values()),
            after=sum(held(array, unit) for array in self.after.arrays.values()),
        )

    @property
    def overflows(self) -> bool:
        """Whether the state fitted in a device's memory before, and does not after."""
        if not _exceeds_memory(self.after):
            return False
        return self.before.bytes_per_device is not None and not _exceeds_memory(self.before)


def _exceeds_memory(dump: Dump) -> bool:
    if dump.topology is None:
        return False
    needed = dump.bytes_per_device
    return needed is not None and needed > dump.topology.chip.memory


def held(array: Array | None, unit: Unit | None) -> int:
    """How much of this array is in one device's memory."""
    if array is None or array.host or unit is None:
        return 0
    if unit == "bytes":
        return array.device_bytes
    return math.prod(array.shard_shape or ())
