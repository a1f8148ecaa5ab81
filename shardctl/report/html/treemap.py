"""One device's memory as rectangles, whose areas are in proportion to their bytes."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from shardctl.cost import memory
from shardctl.planning import largest
from shardctl.search.candidates import Candidate

_ASPECT = 3  # of the whole, on a desktop
_LEAST_SHARE = 0.006  # what is smaller joins the rest of its part
# A part has the same colour on every page: page.css has one for each place here.
_PARTS = ("parameters", "optimizer state", *memory.PARTS[1:], "KV cache")


class Item(NamedTuple):
    title: str
    size: int
    row: str = ""  # of the page's table


class Part(NamedTuple):
    name: str
    size: int
    items: Sequence[Item] = ()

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
    item: Item
    box: Box


def parts_of(candidate: Candidate) -> list[Part]:
    """The state, and what the step holds beside it at its peak."""
    held: list[largest.Item] = []
    if candidate.estimate.options is not None:
        _, held = largest.items(candidate)
    parts = []
    for name, size in candidate.model.estimator.breakdown(candidate.estimate).items():
        items = [Item(item.title, item.size) for item in held if item.part == name]
        if size > 0:
            parts.append(Part(name, size, items))
    return parts


def tiles(parts: Sequence[Part]) -> Iterator[Tile]:
    parts = sorted((part for part in parts if part.size), key=lambda part: -part.size)
    total = sum(part.size for part in parts)
    for part, region in zip(parts, _divided([part.size for part in parts], Box()), strict=True):
        items = _worth_a_tile(part, total)
        for item, box in zip(items, _divided([item.size for item in items], region), strict=True):
            yield Tile(part, item, box)


def _worth_a_tile(part: Part, total: int) -> list[Item]:
    items = [item for item in part.items if item.size >= _LEAST_SHARE * total]
    items.sort(key=lambda item: -item.size)
    rest = part.size - sum(item.size for item in items)
    if not items:
        return [Item(part.name, rest)]
    if rest > _LEAST_SHARE * total / 100:  # and not what rounding has left
        items.append(Item(f"the rest of the {part.name}", rest))
    return items


def _divided(sizes: Sequence[int], box: Box) -> Iterator[Box]:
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
    yield from _divided(sizes[:count], first)
    yield from _divided(sizes[count:], second)
