"""The differences between two traces, as a report and as JSON."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shardctl.core.units import size
from shardctl.core.wording import listed, plural
from shardctl.diffing import FailOn
from shardctl.diffing.traces import (
    ArrayChange,
    MemoryChange,
    TraceDiff,
    Traffic,
    TrafficChange,
    is_comparable,
)
from shardctl.report import changes, notation
from shardctl.report.report import Detail, Item, Report, under_label
from shardctl.report.spans import Line, dim, line
from shardctl.sources.traces import StoredArray

_MOST_BUFFERS = 3
_MOST_PATHS = 3


def report(diff: TraceDiff, fail_on: FailOn) -> Report:
    items = [_of_an_error(code, diff) for code in diff.new_errors]
    items += [_of_memory(change, fail_on) for change in diff.memory]
    items += [_of_traffic(change, fail_on) for change in diff.traffic]
    items += _of_arrays(diff.arrays, fail_on)
    if items and diff.before.jax != diff.after.jax:
        title = f"{diff.before.jax} → {diff.after.jax}, and another compiler may be the cause"
        items.append(Item("note", "jax", line(title)))
    return Report("diff", items, _closing(diff))


def _level(is_worse: bool, own_threshold: FailOn, fail_on: FailOn) -> str:
    """What passes the threshold is a note. What fails it is an error if it is for the worse."""
    if is_worse and fail_on in ("any", own_threshold):
        return "error"
    return "warning" if fail_on == "any" else "note"


def _of_an_error(code: str, diff: TraceDiff) -> Item:
    return Item("error", "finding", line(f"{diff.after.file} has a new error: {code}"))


def _of_memory(change: MemoryChange, fail_on: FailOn) -> Item:
    sizes = f"{size(change.before)} → {size(change.after)} per device ("
    rows = []
    for title, growth in change.buffers[:_MOST_BUFFERS]:
        rows.append(line(changes.growth(growth, "bytes"), f" {title}"))
    return Item(
        level=_level(change.growth > 0, "memory", fail_on),
        label=change.where,
        title=line(sizes, changes.growth(change.growth, "bytes"), ")"),
        details=under_label("from", rows),
    )


def _amount(traffic: Traffic) -> str:
    return f"{size(traffic.bytes)} in {plural(traffic.calls, 'call')}"


def _of_traffic(change: TrafficChange, fail_on: FailOn) -> Item:
    route = change.route
    title = line(f"{route.kind} over ", notation.axes(route.axes))
    if route.crosses_slices:
        title = line(title, ", across slices")

    amounts = " → ".join(_amount(each) for each in (change.before, change.after) if each)
    details: list[Detail] = [("per step", line(amounts))]
    if change.at is not None:
        details.append(("at", line(str(change.at))))
    level = _level(change.growth > 0, "placement", fail_on)
    return Item(level, _traffic_label(change), title, details, change.at)


def _traffic_label(change: TrafficChange) -> str:
    if change.before is None:
        return "new"
    if change.after is None:
        return "gone"
    if change.growth > 0:
        return "more"
    if change.growth < 0:
        return "less"
    return "regrouped"


def _of_arrays(found: list[ArrayChange], fail_on: FailOn) -> Iterator[Item]:
    alike = defaultdict(list)
    for change in found:
        alike[change.before, change.after].append(change.path)
    for (before, after), paths in alike.items():
        details = []
        if before is not None:
            details.append(("before", _array(before)))
        if after is not None:
            details.append(("after", _array(after)))
        title = line(listed(paths, most=_MOST_PATHS))
        yield Item(_level(True, "placement", fail_on), _array_label(before, after), title, details)


def _array_label(before: StoredArray | None, after: StoredArray | None) -> str:
    if before is None:
        return "added"
    if after is None:
        return "removed"
    if before.shape != after.shape:
        return "shape"
    if before.dtype != after.dtype:
        return "dtype"
    return "resharded"


def _array(array: StoredArray) -> Line:
    whole = f"{array.dtype} {notation.shape(array.shape)}"
    if array.shard_shape is None:
        return line(whole)
    held = f"{notation.shape(array.shard_shape)} on a device"
    splitting = tuple(axis for axes in array.spec or () for axis in axes)
    if array.shard_shape == array.shape:
        return line(whole, dim(", whole on every device"))
    return line(whole, dim(", over "), notation.axes(splitting), dim(": "), held)


def _closing(diff: TraceDiff) -> Line:
    if not is_comparable(diff):
        return line((f"The step of {diff.after.file} does not compile", "error"), ".")
    compared = ["the arguments"]
    if diff.after.collectives is not None:
        compared.append("the collectives")
    if diff.has_both_peaks:
        compared.append("the peak")
    count = len(diff.new_errors) + len(diff.memory) + len(diff.traffic) + len(diff.arrays)
    if not count:
        return line(("No differences", "good"), f" in {listed(compared, 'or')}.")
    return line((plural(count, "difference"), "error"), f" in {listed(compared)}.")


def as_json(diff: TraceDiff) -> dict[str, Any]:
    return {
        "new_errors": diff.new_errors,
        "memory": [_memory_json(change) for change in diff.memory],
        "collectives": [_traffic_json(change) for change in diff.traffic],
        "arrays": [_array_json(change) for change in diff.arrays],
    }


def _memory_json(change: MemoryChange) -> dict[str, Any]:
    return {"kind": change.where, "before": change.before, "after": change.after}


def _traffic_json(change: TrafficChange) -> dict[str, Any]:
    return {
        **change.route._asdict(),
        "before": change.before._asdict() if change.before else None,
        "after": change.after._asdict() if change.after else None,
        "at": change.at._asdict() if change.at else None,
    }


def _array_json(change: ArrayChange) -> dict[str, Any]:
    return {
        "path": change.path,
        "before": change.before._asdict() if change.before else None,
        "after": change.after._asdict() if change.after else None,
    }
