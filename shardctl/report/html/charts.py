"""Where things stand in a page's charts, in per cent of their width and height.

A treemap has one device's memory as rectangles, and a scatter plot each launch's memory and time.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from shardctl.cost import memory
from shardctl.planning.usage import Peak
from shardctl.search.candidates import Candidate

_ASPECT = 3  # of the whole, on a desktop
_LEAST_SHARE = 0.006  # what is smaller joins the rest of its part
# A part has the same colour on every page: page.css has one for each place here.
_PARTS = ("parameters", "optimizer state", *memory.PARTS[1:], "KV cache")
_GIBIBYTE = 2**30
_TICKS = 5
_HEADROOM = 1.06


class Piece(NamedTuple):
    title: str
    size: int
    row: str = ""  # of the page's table


class Part(NamedTuple):
    name: str
    size: int
    pieces: Sequence[Piece] = ()

    @property
    def colour(self) -> str:
        if self.name == memory.STATE:
            return "part0"
        if self.name in _PARTS:
            return f"part{_PARTS.index(self.name)}"
        return "other"


class Box(NamedTuple):
    """In per cent of the whole."""

    left: float = 0
    top: float = 0
    width: float = 100
    height: float = 100


class Tile(NamedTuple):
    part: Part
    piece: Piece
    box: Box


def peak_parts(peak: Peak) -> list[Part]:
    """List the state, and what the step holds beside it at its peak."""
    parts = []
    for name, size in peak.parts.items():
        pieces = [Piece(each.title, each.size) for each in peak.buffers if each.part == name]
        if size > 0:
            parts.append(Part(name, size, pieces))
    return parts


def tiles(parts: Sequence[Part]) -> Iterator[Tile]:
    parts = sorted((part for part in parts if part.size), key=lambda part: -part.size)
    total = sum(part.size for part in parts)
    for part, region in zip(parts, _divide([part.size for part in parts], Box()), strict=True):
        pieces = _large_pieces(part, total)
        for piece, box in zip(
            pieces, _divide([piece.size for piece in pieces], region), strict=True
        ):
            yield Tile(part, piece, box)


def _large_pieces(part: Part, total: int) -> list[Piece]:
    pieces = [piece for piece in part.pieces if piece.size >= _LEAST_SHARE * total]
    pieces.sort(key=lambda piece: -piece.size)
    rest = part.size - sum(piece.size for piece in pieces)
    if not pieces:
        return [Piece(part.name, rest)]
    if rest > _LEAST_SHARE * total / 100:  # and not what rounding has left
        pieces.append(Piece(f"the rest of the {part.name}", rest))
    return pieces


def _divide(sizes: Sequence[int], box: Box) -> Iterator[Box]:
    """Cuts across the longer side, as near to the middle as the sizes allow, and again."""
    if len(sizes) <= 1:
        yield from [box for _ in sizes]
        return
    *sums, total = accumulate(sizes)
    before = min(sums, key=lambda each: abs(2 * each - total))
    count = sums.index(before) + 1
    if box.width * _ASPECT > box.height:
        first = box._replace(width=box.width * before / total)
        second = box._replace(left=box.left + first.width, width=box.width - first.width)
    else:
        first = box._replace(height=box.height * before / total)
        second = box._replace(top=box.top + first.height, height=box.height - first.height)
    yield from _divide(sizes[:count], first)
    yield from _divide(sizes[count:], second)


class Tick(NamedTuple):
    place: float  # in per cent, from the left or the bottom
    label: str


class Scatter(NamedTuple):
    points: list[tuple[float, float]]
    limit: float
    times: list[Tick]
    memories: list[Tick]


def scatter(candidates: Sequence[Candidate], limit: int) -> Scatter:
    """Plot launches. Memory starts at zero, and time does not, since they differ by little."""
    slowest = _HEADROOM * max(candidate.seconds for candidate in candidates)
    fastest = min(candidate.seconds for candidate in candidates) / _HEADROOM
    most = _HEADROOM * max(limit, *(candidate.needed for candidate in candidates))
    points = []
    for candidate in candidates:
        across = 100 * (candidate.seconds - fastest) / (slowest - fastest)
        points.append((across, 100 * candidate.needed / most))
    return Scatter(
        points=points,
        limit=100 * limit / most,
        times=_ticks(fastest, slowest, "s"),
        memories=_ticks(0, most / _GIBIBYTE, "GiB"),
    )


def _ticks(low: float, high: float, unit: str) -> list[Tick]:
    least_step = (high - low) / _TICKS
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    ticks = []
    for count in range(math.ceil(low / step), math.floor(high / step) + 1):
        value = count * step
        ticks.append(Tick(100 * (value - low) / (high - low), f"{value:g} {unit}"))
    return ticks
