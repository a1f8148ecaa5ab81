"""Memory set against a device's limit."""

from collections.abc import Iterator, Sequence

from shardctl.core.arrays import Array, Role
from shardctl.core.dump import Dump
from shardctl.core.units import size
from shardctl.report.palette import BAR
from shardctl.report.spans import Line, bold, dim, line, table

Part = tuple[str, int]  # a name, and its bytes per device

_SECOND_MODELS = ("reference", "teacher")

_FILLED = ("█", BAR)
_EMPTY = dim("·")
_LIMIT = bold("│")
_FILLED_PAST_LIMIT = ("█", "before")
_EMPTY_PAST_LIMIT = (" ", "")

_COLUMNS_BESIDE_A_BAR = 36  # for the part's name and size
_SHORTEST_BAR = 10
_LONGEST_BAR = 56


def usable_bytes(dump: Dump) -> int | None:
    return dump.topology.chip.memory if dump.topology else None


def state_parts(dump: Dump) -> list[Part]:
    """The parameters, and each other part of the state that takes any memory."""
    parts = dict.fromkeys(
        ["parameters", "optimizer state", "KV cache", *_SECOND_MODELS, "other state"], 0
    )
    for array in dump.arrays.values():
        parts[part_of(array)] += array.device_bytes
    return [(name, count) for name, count in parts.items() if count or name == "parameters"]


def part_of(array: Array) -> str:
    if array.is_parameter:
        return "parameters"
    if array.is_optimizer_state or array.path == "step":
        return "optimizer state"
    if array.role is Role.CACHE:
        return "KV cache"
    first = array.path.partition("/")[0]
    return first if first in _SECOND_MODELS else "other state"


def verdict(total: int, usable: int, limit: str = "usable") -> Line:
    share = f"{total / usable:.0%} of {size(usable)} {limit}"
    if total > usable:
        return [(f"{share}: {size(total - usable)} over", "error")]
    return line(share)


def on_the_host(count: int, limit: int | None) -> list[list[Line]]:
    """One row to go below the bars, or none where nothing is offloaded."""
    if not count:
        return []
    share = line("for each device; the host's memory is not known")
    if limit:
        words = f"{count / limit:.0%} of the {size(limit)} that it has for each device"
        share = line((words, "error" if count > limit else ""))
    return [[line(bold("on the host")), line(bold(size(count))), share]]


def bars(
    parts: Sequence[Part],
    usable: int | None,
    columns: int,
    limit: str = "usable",
    below: Sequence[list[Line]] = (),
) -> Iterator[Line]:
    """One row per part. Each bar starts where the one before ends, and `│` is the limit."""
    total = sum(count for _, count in parts)
    length = min(max(columns - _COLUMNS_BESIDE_A_BAR, _SHORTEST_BAR), _LONGEST_BAR)
    cells_per_byte = length / max(total, usable or 0, 1)

    rows: list[list[Line]] = []
    start = 0
    for name, count in parts:
        end = start + count
        filled = range(round(start * cells_per_byte), round(end * cells_per_byte))
        bar = [_FILLED if cell in filled else _EMPTY for cell in range(length)]
        if usable:
            bar = _with_limit(bar, round(usable * cells_per_byte))
        rows.append([line(name), line(size(count)), bar])
        start = end

    share = verdict(total, usable, limit) if usable else []
    rows.append([[bold("per device")], [bold(size(total))], share])
    return table([*rows, *below], "<><", columns)


def _with_limit(bar: Line, limit: int) -> Line:
    marked = [*bar[:limit], _LIMIT]
    for cell in bar[limit:]:
        if cell == _FILLED:
            marked.append(_FILLED_PAST_LIMIT)
        else:
            marked.append(_EMPTY_PAST_LIMIT)
    return marked
