"""The differences between two dumps, as a report and as JSON."""

from collections import Counter
from typing import Any

from shardctl.core.wording import listed, plural
from shardctl.diffing import Diff, FailOn
from shardctl.diffing.activations import mentions
from shardctl.diffing.causes import Group, group
from shardctl.diffing.changes import MOVING
from shardctl.report import activation_changes, changes
from shardctl.report.report import Item, Report
from shardctl.report.spans import Line, line

# How the closing line names each kind of change that moves no array.
_UNMOVED = {
    "mesh": "the mesh",
    "rule": "the rules",
    "latent": "the size-1 mesh axes of {arrays}",
    "logical": "the logical axis names of {arrays}",
}


def report(diff: Diff, fail_on: FailOn) -> Report:
    groups = group({"": diff})  # one case, which needs no name
    items = [_item(found, fail_on) for found in groups]
    items += [activation_changes.mention_item(mention, diff) for mention in mentions(diff)]
    return Report(command="diff", items=items, closing=_closing(diff))


def _item(found: Group, fail_on: FailOn) -> Item:
    item = changes.item(found, fail_on)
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
    before = changes.amount(per_device.before, per_device.unit)
    after = changes.amount(per_device.after, per_device.unit)
    if not per_device.growth:
        return line(f"; still {after} per device")
    growth = changes.growth(per_device.growth, per_device.unit)
    return line(f"; {before} → {after} per device (", growth, ")")


def _what_else_differs(diff: Diff) -> str:
    parts = []
    for kind, count in Counter(change.kind for change in diff.changes).items():
        parts.append(_UNMOVED[kind].format(arrays=plural(count, "array")))
    return f"; what differs is {listed(parts)}"


def as_json(diff: Diff) -> dict[str, Any]:
    per_device = diff.per_device
    return {
        "changes": [change._asdict() for change in diff.changes],
        "per_device": per_device._asdict() if per_device else None,
    }
