"""The differences between two dumps or two traces."""

from collections import Counter
from typing import Any

from shardctl.core.arrays import Array
from shardctl.core.wording import listed, plural, size
from shardctl.diffing.activations import mentions
from shardctl.diffing.causes import Group, group
from shardctl.diffing.comparison import MOVING, Diff
from shardctl.diffing.outcomes import FailOn
from shardctl.diffing.traces import MemoryChange, TraceDiff, Traffic, TrafficChange
from shardctl.report import notation
from shardctl.report.changes import change_item, mention_item, spell_amount, spell_growth
from shardctl.report.document import Document, Fact, Item, item_document, under_label
from shardctl.report.spans import Line, line

# How the closing line names each kind of change that moves no array.
_UNMOVED = {
    "mesh": "the mesh",
    "rule": "the rules",
    "latent": "the size-1 mesh axes of {arrays}",
    "logical": "the logical axis names of {arrays}",
}
_MOST_BUFFERS = 3


def document(diff: Diff, fail_on: FailOn) -> Document:
    groups = group({"": diff})  # one case, which needs no name
    items = [_item(found, fail_on) for found in groups]
    items += [mention_item(mention, diff) for mention in mentions(diff)]
    return item_document("diff", items, _closing(diff))


def _item(found: Group, fail_on: FailOn) -> Item:
    item = change_item(found, fail_on)
    is_from_a_config = found.diff.after.program is not None  # nobody edits the lines of a dump
    if found.kind == "activation" and is_from_a_config and item.at:
        return item._replace(details=[*item.details, ("at", line(str(item.at)))])
    return item


def _closing(diff: Diff) -> Line:
    if not diff.changes:
        return line(("No differences", "good"), f" in {plural(len(diff.after.arrays), 'array')}.")

    moved = {change.path for change in diff.changes if change.kind in MOVING}
    activations = _moved_activations(diff)
    if moved:
        total = len(diff.before.arrays.keys() | diff.after.arrays.keys())
        count = f"{len(moved):,} of {plural(total, 'array')} changed"
        closing = line((count, "error"), _memory_change(diff))
    elif activations:
        closing = line("The state did not move")
    elif diff.has_both_meshes:
        closing = line(("No array moved", "good"), _what_else_differs(diff))
    else:
        closing = line("Placement is not known", _what_else_differs(diff))

    if diff.overflows:
        closing.append((", more than a device holds", "error"))
    if activations:
        closing += line("; ", activations)
    return line(closing, ".")


def _moved_activations(diff: Diff) -> Line:
    count = sum(change.kind == "activation" for change in diff.changes)
    if not count:
        return []
    total = plural(len(diff.after.activations or {}), "activation")
    verb = "is" if count == 1 else "are"
    return [(f"{count:,} of {total} {verb} split otherwise", "error")]


def _memory_change(diff: Diff) -> Line:
    per_device = diff.per_device
    if per_device is None:
        return []
    before = spell_amount(per_device.before, per_device.unit)
    after = spell_amount(per_device.after, per_device.unit)
    if not per_device.growth:
        return line(f"; still {after} per device")
    growth = spell_growth(per_device.growth, per_device.unit)
    return line(f"; {before} → {after} per device (", growth, ")")


def _what_else_differs(diff: Diff) -> str:
    parts = []
    for kind, count in Counter(change.kind for change in diff.changes).items():
        parts.append(_UNMOVED[kind].format(arrays=plural(count, "array")))
    return f"; what differs is {listed(parts)}"


def to_json(diff: Diff) -> dict[str, Any]:
    per_device = diff.per_device
    return {
        "changes": [change._asdict() for change in diff.changes],
        "per_device": per_device._asdict() if per_device else None,
    }


def trace_document(diff: TraceDiff, fail_on: FailOn) -> Document:
    items = []
    for code in diff.new_errors:
        items.append(Item("error", "finding", line(f"{diff.after.file} has a new error: {code}")))
    items += [_memory_item(change, fail_on) for change in diff.memory]
    items += [_traffic_item(change, fail_on) for change in diff.traffic]
    for found in group({"": diff.arrays}):
        level = _level(True, "placement", fail_on)
        items.append(change_item(found, fail_on)._replace(level=level))
    if items and diff.before.jax != diff.after.jax:
        title = f"{diff.before.jax} → {diff.after.jax}, and another compiler may be the cause"
        items.append(Item("note", "jax", line(title)))
    return item_document("diff", items, _trace_closing(diff))


def _level(is_worse: bool, own_threshold: FailOn, fail_on: FailOn) -> str:
    """Grade a change: a note if it passes, and an error if it fails and is for the worse."""
    if is_worse and fail_on in ("any", own_threshold):
        return "error"
    return "warning" if fail_on == "any" else "note"


def _memory_item(change: MemoryChange, fail_on: FailOn) -> Item:
    sizes = f"{size(change.before)} → {size(change.after)} per device ("
    rows = []
    for title, growth in change.buffers[:_MOST_BUFFERS]:
        rows.append(line(spell_growth(growth, "bytes"), f" {title}"))
    return Item(
        level=_level(change.growth > 0, "memory", fail_on),
        label=change.where,
        title=line(sizes, spell_growth(change.growth, "bytes"), ")"),
        details=under_label("from", rows),
    )


def _amount(traffic: Traffic) -> str:
    return f"{size(traffic.bytes)} in {plural(traffic.calls, 'call')}"


def _traffic_item(change: TrafficChange, fail_on: FailOn) -> Item:
    route = change.route
    title = line(f"{route.kind} over ", notation.axes(route.axes))
    if route.crosses_slices:
        title = line(title, ", across slices")

    amounts = " → ".join(_amount(each) for each in (change.before, change.after) if each)
    details: list[Fact] = [("per step", line(amounts))]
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


def _trace_closing(diff: TraceDiff) -> Line:
    if diff.before.was_stopped or diff.after.was_stopped:
        return line((f"The step of {diff.after.file} does not compile", "error"), ".")
    compared = ["the arguments"]
    if diff.after.collectives is not None:
        compared.append("the collectives")
    if diff.has_both_peaks:
        compared.append("the peak")
    count = len(diff.new_errors) + len(diff.memory) + len(diff.traffic) + len(diff.changed_paths)
    if not count:
        return line(("No differences", "good"), f" in {listed(compared, 'or')}.")
    return line((plural(count, "difference"), "error"), f" in {listed(compared)}.")


def trace_json(diff: TraceDiff) -> dict[str, Any]:
    return {
        "new_errors": diff.new_errors,
        "memory": [
            {"kind": change.where, "before": change.before, "after": change.after}
            for change in diff.memory
        ],
        "collectives": [_traffic_json(change) for change in diff.traffic],
        "arrays": [
            {
                "path": path,
                "before": _array_json(diff.before.dump.arrays.get(path)),
                "after": _array_json(diff.after.dump.arrays.get(path)),
            }
            for path in diff.changed_paths
        ],
    }


def _traffic_json(change: TrafficChange) -> dict[str, Any]:
    return {
        **change.route._asdict(),
        "before": change.before._asdict() if change.before else None,
        "after": change.after._asdict() if change.after else None,
        "at": change.at._asdict() if change.at else None,
    }


def _array_json(array: Array | None) -> dict[str, Any] | None:
    if array is None:
        return None
    return {key: getattr(array, key) for key in ("shape", "dtype", "spec", "shard_shape")}
