"""A topology: a kind of chip, the shape of one slice, and the number of slices."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from shardctl.core import limits
from shardctl.core.chips import Chip
from shardctl.core.errors import ShardctlError

GPUS_PER_NODE = 8  # a larger NVLink domain is a rack
CUBE_SIDE = 4  # a large slice of a 3D torus is put together from cubes of 4x4x4 chips
_CUBE_CHIPS = CUBE_SIDE**3

_FLAT_SHAPES = [
    (1, 1),
    (2, 2),
    (2, 4),
    (4, 4),
    (4, 8),
    (8, 8),
    (8, 16),
    (16, 16),
    (16, 32),
    (32, 32),
]
_CHIP_COUNTS_NOT_OFFERED = {"v2": {1, 8, 32}, "v3": {1, 8}}
_PARTS_OF_A_CUBE = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]


class Topology(NamedTuple):
    """`slices` equal slices joined by the slow network. For GPUs a slice is one NVLink domain."""

    chip: Chip
    slice_devices: int
    shape: tuple[int, ...] = ()  # of one slice, in chips
    slices: int = 1
    machine: str = ""  # the cloud's name for a GPU host, where one was given

    @property
    def devices(self) -> int:
        return self.slice_devices * self.slices

    @property
    def name(self) -> str:
        """The plain name of one slice."""
        chip = self.chip
        if chip.platform == "gpu":
            if self.slice_devices > chip.most:  # 16xA100-40GB would read back as two nodes
                return self.machine
            return f"{self.slice_devices}x{chip.name}"
        chips = self.slice_devices // chip.devices_per_chip
        if self.shape and self.shape != default_shape(chip, chips):
            sides = "x".join(str(side) for side in self.shape)
            return f"{chip.name}-{sides}"
        return f"{chip.name}-{chips * chip.counted_per_chip}"

    @property
    def host_devices(self) -> int:
        """On Google Cloud's machines. A v5e or v6e slice of eight chips is one host."""
        if self.chip.platform == "gpu":
            return min(self.slice_devices, 4 if self.chip.name.startswith("GB") else 8)
        if self.chip.name in ("v5e", "v6e") and self.slice_devices == 8:
            return 8
        return min(self.slice_devices, 4 * self.chip.devices_per_chip)

    @property
    def slice_word(self) -> str:
        if self.chip.platform == "tpu":
            return "slice"
        if self.chip.most <= GPUS_PER_NODE:
            return "node"
        return "rack"

    def __str__(self) -> str:
        if self.chip.platform == "gpu":
            return f"{self.devices}×{self.chip.name}"
        if self.slices == 1:
            return self.name
        return f"{self.slices} × {self.name}"

    def times(self, count: int) -> "Topology":
        if count < 1:
            raise ShardctlError(f"the number of slices must be 1 or more, not {count}")
        limits.require_within(self.devices * count, limits.DEVICES, "devices")
        return self._replace(slices=self.slices * count)


@cache
def default_shape(chip: Chip, chips: int) -> tuple[int, ...] | None:
    """The slice that a numbered name stands for: the most compact valid one."""
    if chips == 0 or chips > chip.most:
        return None
    if chips in _CHIP_COUNTS_NOT_OFFERED.get(chip.name, ()):
        return None
    if chip.torus == 0:
        return ()
    shapes = [shape for shape in _candidate_shapes(chip, chips) if math.prod(shape) == chips]
    return min(shapes, key=sum, default=None)


def _candidate_shapes(chip: Chip, chips: int) -> Iterator[tuple[int, ...]]:
    """Valid shapes, among which are all those that have this many chips."""
    if chip.torus == 2:
        yield from _FLAT_SHAPES
        return
    yield from _PARTS_OF_A_CUBE
    if chip.devices_per_chip == 2:
        yield (1, 1, 1)
    # Whole cubes, with the sides in ascending order.
    longest_x = round(chips ** (1 / 3))
    for x in range(CUBE_SIDE, longest_x + 1, CUBE_SIDE):
        longest_y = math.isqrt(chips // x)
        for y in range(x, longest_y + 1, CUBE_SIDE):
            cubes_deep = chips // (x * y * CUBE_SIDE)
            yield (x, y, cubes_deep * CUBE_SIDE)


def slices_of(chip: Chip) -> Iterator[Topology]:
    """Every size of a single slice of this chip, smallest first."""
    if chip.platform == "gpu":
        for gpus in range(1, chip.most + 1):
            if gpus in (1, 2) or gpus % 4 == 0:
                yield Topology(chip, slice_devices=gpus)
        return
    whole_cubes = range(_CUBE_CHIPS, chip.most + 1, _CUBE_CHIPS)
    for chips in (1, 4, 8, 16, 32, *whole_cubes):
        shape = default_shape(chip, chips)
        if shape is not None:
            yield Topology(chip, slice_devices=chips * chip.devices_per_chip, shape=shape)
