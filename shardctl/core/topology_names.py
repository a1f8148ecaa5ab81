"""From a name such as `v5p-128` or `8xH100` to a topology, or to the nearest names that exist."""

import math
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from shardctl.core import limits
from shardctl.core.chips import ALIASES, CHIPS, MACHINES, Chip
from shardctl.core.errors import ShardctlError
from shardctl.core.origin import Origin
from shardctl.core.topology import CUBE_SIDE, GPUS_PER_NODE, Topology, default_shape, slices_of
from shardctl.core.wording import listed, nearest

_LONGEST_NAME = 100
_GPUS_PER_RACK_HOST = 4
_SUGGESTED_COUNT = 8  # of chips, where a name gives none

_TIMES_SIGN = r"[×✕*]"
_SPACED_X = r"(?<=\d)\s*x\s+|\s+x\s*"  # 8 x H100
_CHIP_ENDING_IN_X = r"7x|mi3\d\dx"  # tpu7x and MI300X
_SEPARATORS = r"[\s_–—]+"
_VENDOR_PREFIX = r"^(tpu|gpu|nvidia)(-|(?=v\d))"  # but not the start of tpu7x
_TPU_WITHOUT_HYPHEN = r"^(v\d[ep]|v4|tpu7x)(?=\d)"  # v5e256

_NAME_AND_SIZE = r"(?P<hardware>.+)[-:](?P<size>\d+(?:x\d+)*)"  # v5e-16, v5e:4x4
_NAME_TIMES_COUNT = r"(?P<hardware>.+)x(?P<size>\d+)"  # h100x8
_NAME_SIZE_AND_SLICES = _NAME_AND_SIZE + r"-(?P<slices>\d+)"  # v5e-256-4
_COUNT_TIMES_NAME = r"(?P<count>\d+)x-?(?P<rest>.+)"  # 8xh100, 32xa3, 4xv5e-256


def _chips_by_spelling() -> dict[str, Chip]:
    chips = {name.lower(): chip for name, chip in CHIPS.items()}
    for name, aliases in ALIASES.items():
        for alias in aliases:
            chips[alias] = CHIPS[name]
    return chips


_CHIP_BY_SPELLING = _chips_by_spelling()


class _Reading(NamedTuple):
    """One way to cut a name into its parts."""

    hardware: str  # a chip or a machine, which may be unknown
    size: tuple[int, ...]  # a count, or the sides of a shape
    slices: int | None = None

    @property
    def is_plain_count(self) -> bool:
        return len(self.size) == 1 and self.slices is None


def parse_topology(text: str, at: Origin | None = None) -> Topology:
    try:
        return _parse(text)
    except ShardctlError as error:
        error.at = at
        raise


@cache
def _parse(text: str) -> Topology:
    name = _normalized(text)
    if name in MACHINES:
        machine = MACHINES[name]
        return _gpus(text, CHIPS[machine.chip], machine.gpus, machine=name)
    if name in _CHIP_BY_SPELLING:
        chip = _CHIP_BY_SPELLING[name]
        raise ShardctlError(
            f"{text!r} names the {chip.name} chip but not how many",
            help=_size_advice(chip, _SUGGESTED_COUNT),
        )
    for reading in _readings(name):
        topology = _topology_of(text, reading)
        if topology is not None:
            return topology
    raise _unknown(text, name)


def _normalized(text: str) -> str:
    """In lower case, with `x` for times, hyphens between words, and no vendor in front."""
    name = text[:_LONGEST_NAME].strip().lower()
    name = re.sub(_TIMES_SIGN, "x", name)
    name = _strip_spaces_around_times(name)
    name = re.sub(_SEPARATORS, "-", name)
    return re.sub(_VENDOR_PREFIX, "", name)


def _strip_spaces_around_times(name: str) -> str:
    if re.search(_CHIP_ENDING_IN_X, name):
        # The x of `tpu7x 128` does not mean times, so only one that stands alone counts.
        return name.replace(" x ", "x")
    return re.sub(_SPACED_X, "x", name)


def _readings(name: str) -> Iterator[_Reading]:
    """Names hold hyphens, digits and x themselves, so there can be several ways to cut one."""
    match = re.fullmatch(_NAME_AND_SIZE, name) or re.fullmatch(_NAME_TIMES_COUNT, name)
    if match:
        yield _Reading(match["hardware"], _numbers(match["size"]))

    match = re.fullmatch(_NAME_SIZE_AND_SLICES, name)
    if match:
        yield _Reading(match["hardware"], _numbers(match["size"]), slices=int(match["slices"]))

    match = re.fullmatch(_COUNT_TIMES_NAME, name)
    if match:
        yield from _readings_of_multiple(int(match["count"]), match["rest"])


def _readings_of_multiple(count: int, name: str) -> Iterator[_Reading]:
    """The number in front counts machines, chips or slices."""
    if name in MACHINES:
        yield _Reading(name, size=(count * MACHINES[name].gpus,))
    else:
        yield _Reading(name, size=(count,))

    one_slice = re.fullmatch(_NAME_AND_SIZE, name)
    if one_slice:
        yield _Reading(one_slice["hardware"], _numbers(one_slice["size"]), slices=count)


def _numbers(size: str) -> tuple[int, ...]:
    return tuple(int(number) for number in size.split("x"))


def _topology_of(text: str, reading: _Reading) -> Topology | None:
    """None if this reading makes no sense, so that the next can be tried."""
    if reading.hardware in MACHINES and reading.is_plain_count:
        machine = MACHINES[reading.hardware]
        return _gpus(text, CHIPS[machine.chip], reading.size[0], machine=reading.hardware)

    chip = _CHIP_BY_SPELLING.get(reading.hardware)
    if chip is None:
        return None
    if chip.platform == "tpu":
        one_slice = _tpu_slice(text, chip, reading.size)
        return one_slice.times(1 if reading.slices is None else reading.slices)
    if reading.is_plain_count:
        return _gpus(text, chip, reading.size[0])
    return None


def _tpu_slice(text: str, chip: Chip, size: tuple[int, ...]) -> Topology:
    if len(size) == 1:
        chips, spare_cores = divmod(size[0], chip.counted_per_chip)
        shape = None if spare_cores else default_shape(chip, chips)
    else:
        chips = math.prod(size)
        shape = _valid_shape(chip, size)
    if shape is None:
        raise ShardctlError(
            f"there is no {chip.name} slice {text!r}", help=_size_advice(chip, chips)
        )
    return Topology(chip, slice_devices=chips * chip.devices_per_chip, shape=shape)


def _valid_shape(chip: Chip, sides: tuple[int, ...]) -> tuple[int, ...] | None:
    if chip.torus == 2 and sides[2:] == (1,):  # 4x4x1 is 4x4
        sides = sides[:2]
    if _is_made_of_cubes(chip, sides) or sides == default_shape(chip, math.prod(sides)):
        return sides
    return None


def _is_made_of_cubes(chip: Chip, sides: tuple[int, ...]) -> bool:
    if chip.torus != 3 or len(sides) != 3:
        return False
    if any(side % CUBE_SIDE for side in sides):
        return False
    if not 0 < math.prod(sides) <= chip.most:
        return False
    # Only v4 takes its sides in any order.
    return chip.name == "v4" or sides == tuple(sorted(sides))


def _gpus(text: str, chip: Chip, gpus: int, machine: str = "") -> Topology:
    limits.require_within(gpus, limits.DEVICES, "devices")
    per_host = _gpus_per_host(chip, machine)
    if gpus == 0 or (gpus > per_host and gpus % per_host):
        fewer = gpus // per_host * per_host
        more = fewer + per_host
        options = [f"{count}x{chip.name}" for count in (fewer, more) if count]
        raise ShardctlError(
            f"{text!r} is not a whole number of {per_host}-GPU hosts",
            help=f"try {listed(options, 'or')}",
        )
    if machine and MACHINES[machine].network:
        chip = chip._replace(network=MACHINES[machine].network)
    per_domain = _gpus_per_domain(chip, gpus, per_host)
    return Topology(chip, slice_devices=per_domain, slices=gpus // per_domain, machine=machine)


def _gpus_per_host(chip: Chip, machine: str) -> int:
    if machine and "nvl" not in machine:  # a name such as gb200-nvl72 is a whole rack
        return MACHINES[machine].gpus
    if chip.most == GPUS_PER_NODE:
        return GPUS_PER_NODE
    return _GPUS_PER_RACK_HOST


def _gpus_per_domain(chip: Chip, gpus: int, per_host: int) -> int:
    """How many of the GPUs share one NVLink domain."""
    if chip.most <= GPUS_PER_NODE:
        return min(gpus, per_host)
    # Racks are filled evenly: 128 GB200s are two domains of 64.
    for per_rack in range(chip.most, 0, -per_host):
        if gpus % per_rack == 0:
            return per_rack
    return gpus


def _size_advice(chip: Chip, chips: int) -> str:
    """The slices that come nearest to this many chips."""
    wanted_devices = max(chips, 1) * chip.devices_per_chip

    def distance(topology: Topology) -> float:
        return abs(math.log(topology.devices) - math.log(wanted_devices))

    closest = sorted(slices_of(chip), key=distance)[:3]
    if chips > chip.most and chip.platform == "tpu":
        slices = (chips + chip.most - 1) // chip.most
        return f"the largest slice is {closest[0].name}; for more chips add --slices {slices}"
    closest.sort(key=lambda topology: topology.devices)
    names = [topology.name for topology in closest]
    return f"try {listed(names, 'or')}"


def _unknown(text: str, name: str) -> ShardctlError:
    hyphenated = re.sub(_TPU_WITHOUT_HYPHEN, r"\1-", name)
    reading = next(_readings(hyphenated), _Reading(name, size=(_SUGGESTED_COUNT,)))
    count = math.prod(reading.size)
    if reading.hardware == "a100":
        return ShardctlError(
            f"{text!r} is ambiguous: the A100 comes with 40 or 80 GB",
            help=f"try {count}xA100-40GB or {count}xA100-80GB",
        )

    guesses = nearest(name, MACHINES, count=2, cutoff=0.8)
    for spelling in _similar_chips(reading.hardware):
        guess = _nearest_name(_CHIP_BY_SPELLING[spelling], count)
        if guess not in guesses:
            guesses.append(guess)

    advice = "`shardctl list topologies` shows the chips and their sizes"
    if guesses:
        advice = f"did you mean {listed(guesses, 'or')}? {advice}"
    return ShardctlError(f"unknown topology {text[:_LONGEST_NAME]!r}", help=advice)


def _similar_chips(spelling: str) -> list[str]:
    if spelling in _CHIP_BY_SPELLING:
        return [spelling]
    if re.match(r"v\d", spelling):  # so short a name that one wrong letter is a large part of it
        return nearest(spelling, _CHIP_BY_SPELLING, cutoff=0.3)
    return nearest(spelling, _CHIP_BY_SPELLING, cutoff=0.5)


def _nearest_name(chip: Chip, count: int) -> str:
    """The name for this chip whose number is nearest to the one that was typed."""
    if chip.platform == "gpu":
        return f"{count}x{chip.name}"

    def distance(topology: Topology) -> int:
        return abs(math.prod(topology.shape) * chip.counted_per_chip - count)

    return min(slices_of(chip), key=distance).name
