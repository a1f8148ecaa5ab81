"""Reads where the compiler puts each buffer, and finds the moment at which most is alive."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shardctl.hlo.devices import integers
from shardctl.hlo.flow import Value
from shardctl.probe.protocol import Backend

_DEVICE_SPACE = 0
_HOST_SPACE = 5
_TOTAL = re.compile(r"(?:\(color=(\d+)\)\n)?Total bytes[^:]*: (\d+)")
# As in `allocation 2: size 4608, color 6, page 0, preallocated-temp:`.
_ALLOCATION = re.compile(
    r"^allocation (?P<number>\d+): (?:0x\w+, )?size (?P<size>\d+),(?P<rest>.*)", re.MULTILINE
)
# As in ` value: <746 copy-start.1{0} (phi) @1> (size=2048,offset=512): s8[16]{0}`.
_VALUE = re.compile(
    r" value: <\d+ (?P<name>[^ {]+)(?:\{(?P<members>[\d,]*)\})?[^>]*> "
    r"\(size=(?P<size>\d+),offset=(?P<offset>\d+)\): (?P<type>.*)"
)
# As in `    slice.225{}:220-304`, and `    220:slice.225`.
_LIFETIME = re.compile(r"^ +(\S+)\{([\d,]*)\}:(\d+)-(\d+)", re.MULTILINE)
_MOMENT = re.compile(r"^ +\d+:(\S+)$", re.MULTILINE)


class Totals(NamedTuple):
    device: int
    host: int


class Life(NamedTuple):
    value: Value
    type: str
    start: int
    end: int  # the last moment at which it is needed


class Slot(NamedTuple):
    """A piece of memory. A value and its aliases share one, and so do values at other times."""

    allocation: int
    offset: int
    size: int


class Occupancy(NamedTuple):
    """A buffer: the values that are in one slot at one time."""

    size: int
    aliases: list[Life]

    @property
    def start(self) -> int:
        return self.aliases[0].start

    @property
    def end(self) -> int:
        return max(life.end for life in self.aliases)


class Assignment(NamedTuple):
    arguments: int  # bytes; they are alive throughout
    buffers: list[Occupancy]
    schedule: list[str]  # the instruction at each time

    def peak(self) -> "Assignment":
        """Keep the buffers that are alive when most is.

        XLA lists a peak of its own, but counts aliases and host memory in it.
        """
        time = _fullest_time(self.buffers)
        return self._replace(
            buffers=[each for each in self.buffers if each.start <= time <= each.end]
        )

    @property
    def temporaries(self) -> int:
        return sum(each.size for each in self.buffers)


def _is_device_memory(space: int, backend: Backend | None) -> bool:
    """A TPU's other spaces are on the chip. A GPU's are all in device memory."""
    if backend == "tpu":
        return space == _DEVICE_SPACE
    return space != _HOST_SPACE


def _space_of(allocation: re.Match[str]) -> int:
    space = re.search(r" color (\d+)", allocation["rest"])
    return int(space[1]) if space else _DEVICE_SPACE


def totals(report: str, buffers: str, backend: Backend | None) -> Totals | None:
    sizes = _sizes_by_space(report, buffers)
    if not sizes:
        return None
    device = sum(size for space, size in sizes.items() if _is_device_memory(space, backend))
    return Totals(device, host=sizes[_HOST_SPACE])


def _sizes_by_space(report: str, buffers: str) -> Counter[int]:
    found = _TOTAL.findall(report)
    sizes: Counter[int] = Counter()
    for space, total in found:
        sizes[int(space or _DEVICE_SPACE)] += int(total)
    if not found or any(space for space, _total in found):
        return sizes

    # An older report has one total for all spaces, the host's too.
    for allocation in _ALLOCATION.finditer(buffers):
        sizes[_DEVICE_SPACE] -= int(allocation["size"])
        sizes[_space_of(allocation)] += int(allocation["size"])
    return sizes


def read(buffers: str, lifetimes: str, backend: Backend | None) -> Assignment:
    spans = {}
    for name, members, start, end in _LIFETIME.findall(lifetimes):
        spans[Value(name, tuple(integers(members)))] = (int(start), int(end))

    arguments = 0
    lives: dict[Slot, list[Life]] = defaultdict(list)
    allocation = None
    for line in buffers.splitlines():
        if match := _ALLOCATION.match(line):
            allocation = None
            if not _is_device_memory(_space_of(match), backend):
                continue
            if " parameter " in match["rest"]:
                arguments += int(match["size"])
            else:
                allocation = int(match["number"])
        elif allocation is not None and (match := _VALUE.match(line)):
            value = Value(match["name"], tuple(integers(match["members"] or "")))
            if value in spans:
                slot = Slot(allocation, int(match["offset"]), int(match["size"]))
                lives[slot].append(Life(value, match["type"], *spans[value]))

    occupancies = [
        Occupancy(slot.size, run) for slot, all_lives in lives.items() for run in _runs(all_lives)
    ]
    return Assignment(arguments, occupancies, _MOMENT.findall(lifetimes))


def _runs(lives: list[Life]) -> Iterator[list[Life]]:
    """Values that are in one slot at one time are one buffer."""
    run: list[Life] = []
    end = -1
    for life in sorted(lives, key=lambda life: life.start):
        if run and life.start > end:
            yield run
            run = []
        run.append(life)
        end = max(end, life.end)
    yield run


def _fullest_time(occupancies: list[Occupancy]) -> int:
    growth: dict[int, int] = defaultdict(int)
    for each in occupancies:
        growth[each.start] += each.size
        growth[each.end + 1] -= each.size
    fullest = 0
    most = 0
    size = 0
    for time in sorted(growth):
        size += growth[time]
        if size > most:
            fullest = time
            most = size
    return fullest
