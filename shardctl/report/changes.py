"""A group of changes with one cause, as an item of a report."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes, spell_spec
from shardctl.core.units import quantity, signed_size, size
from shardctl.core.wording import listed, plural
from shardctl.diffing import Change, Diff, FailOn
from shardctl.diffing.causes import Group, axes_moved, renamed
from shardctl.diffing.changes import MOVING, PATH_RULES, RULE_ORDER, Unit
from shardctl.report import activation_changes, notation
from shardctl.report.findings import path_details
from shardctl.report.report import Detail, Item, under_label
from shardctl.report.spans import Line, Span, dim, joined, line

_MOST_RULES = 6
_MOST_LISTED_IN_A_RULE = 4


def item(group: Group, fail_on: FailOn) -> Item:
    if group.kind == "activation":
        return activation_changes.item(group, fail_on)
    return Item(
        level=_level(group, fail_on),
        label=group.kind,
        title=line(_title(group), _cost(group)),
        details=_details(group),
        at=group.origin,
    )


def amount(count: int, unit: Unit) -> str:
    if unit == "bytes":
        return size(count)
    return f"{quantity(count)} values"


def growth(count: int, unit: Unit | None) -> Span:
    """An amount with its sign: red for more memory, and green for less."""
    style = "before" if count > 0 else "after"
    if unit == "bytes":
        return signed_size(count), style
    sign = "-" if count < 0 else "+"
    return f"{sign}{quantity(abs(count))} values", style


def _level(group: Group, fail_on: FailOn) -> str:
    """What passes the threshold is a note. What fails it is an error if it moves an array."""
    if group.kind not in MOVING:
        return "warning" if fail_on == "any" else "note"
    if fail_on == "memory" and group.largest_growth <= 0:
        return "note"
    return "error"


def _title(group: Group) -> Line:
    change = group.example
    arrays = plural(len(group.paths), "array")
    if group.kind == "mesh":
        return _mesh_title(group.diff)
    if group.kind == "rule":
        return line(f"{plural(len(change.before), 'rule')} changed")
    if group.kind == "latent":
        moved = axes_moved(change.before, change.after)
        what = _lost_and_gained(moved.lost, moved.gained) or line("reordered their axes")
        return line(f"{arrays} ", what, dim("; nothing moves on this mesh"))
    if group.kind == "logical":
        names = [f"{old} → {new}" for old, new in renamed(change.before, change.after)]
        return line(f"{arrays}: {', '.join(names)}")
    if group.kind == "dtype":
        return line(f"{arrays}: {change.before} → {change.after}")
    if group.kind == "placement":
        return line(f"{arrays} moved")
    if group.kind == "shape":
        return line(f"{arrays} changed shape")
    return line(arrays)


def _cost(group: Group) -> Line:
    if not group.largest_growth:
        return []
    varies_by_case = len(set(group.growth.values())) > 1
    lead = ", up to " if varies_by_case else ", "
    return line(lead, growth(group.largest_growth, group.diff.unit), " per device")


def _details(group: Group) -> list[Detail]:
    if group.kind == "mesh":
        return _mesh_details(group.diff)
    if group.kind == "rule":
        return _rule_details(group.example)
    if group.kind == "latent":
        return []
    if group.kind == "logical":
        return path_details(group.paths, most=1)
    if group.kind == "dtype":
        return path_details(group.paths)
    return path_details(group.paths) + _example_details(group)


def _lost_and_gained(lost: Sequence[str], gained: Sequence[str]) -> Line:
    parts = []
    if lost:
        parts.append(line("lost ", notation.axes(lost)))
    if gained:
        parts.append(line("gained ", notation.axes(gained)))
    return joined(" and ", parts)


def _example_details(group: Group) -> list[Detail]:
    """How the group's first array is sharded, on each side that has it."""
    path = group.paths[0]
    details = []
    for label, dump in (("expected", group.diff.before), ("actual", group.diff.after)):
        if path in dump.arrays:
            details.append((label, notation.placement(dump.arrays[path], dump.mesh)))
    return details


def _mesh_title(diff: Diff) -> Line:
    """Names the axes of size 1 that came or went, since the details leave those out."""
    lost = _size_one_axes(diff.before.mesh, absent_from=diff.after.mesh)
    gained = _size_one_axes(diff.after.mesh, absent_from=diff.before.mesh)
    if lost or gained:
        return line(_lost_and_gained(lost, gained), dim(" (size 1)"))
    return line("the devices are arranged differently")


def _size_one_axes(mesh: Mesh, absent_from: Mesh) -> list[str]:
    own_axes = [axis for axis in mesh.sizes if axis not in absent_from.sizes]
    return [axis for axis in own_axes if mesh.sizes[axis] == 1]


def _mesh_details(diff: Diff) -> list[Detail]:
    expected = _topology_and_mesh(diff.before)
    actual = _topology_and_mesh(diff.after)
    if expected == actual:
        return []
    return [("expected", expected), ("actual", actual)]


def _topology_and_mesh(dump: Dump) -> Line:
    topology = ""
    if dump.topology:
        topology = f"{dump.topology} · "
    splitting = ""
    if dump.layout.allow_split_physical_axes:
        splitting = " · physical axes may be split"
    return line(topology, notation.mesh_line(dump), splitting)


def _rule_details(change: Change) -> list[Detail]:
    keys = list(change.before)
    rows = [_rule_row(key, change.before[key], change.after[key]) for key in keys[:_MOST_RULES]]
    if len(keys) > _MOST_RULES:
        rows.append([dim(f"and {len(keys) - _MOST_RULES} more")])
    return under_label("rules", rows)


def _rule_row(key: str, old: Any, new: Any) -> Line:
    """`key` is a logical name, RULE_ORDER or PATH_RULES, and decides what `old` and `new` are."""
    if key == RULE_ORDER:
        return _from_to(key, _spell_order(old), _spell_order(new))
    if key == PATH_RULES:
        return _from_to(key, _spell_path_rules(old), _spell_path_rules(new))
    if old and new:
        lost = _extra_alternatives(old, beyond=new)
        if lost:
            return line(f"{key} lost ", (_spell_alternatives(lost), "before"))
        gained = _extra_alternatives(new, beyond=old)
        if gained:
            return line(f"{key} gained ", (_spell_alternatives(gained), "after"))
    return _from_to(key, _spell_alternatives(old), _spell_alternatives(new))


def _from_to(key: str, old: str, new: str) -> Line:
    return line(key, ": ", (old, "before"), " → ", (new, "after"))


def _extra_alternatives(alternatives: list[Axes], beyond: list[Axes]) -> list[Axes]:
    """What one list has beyond the other, if they differ in nothing else."""
    shared = [axes for axes in alternatives if axes in beyond]
    if shared != beyond:
        return []
    return [axes for axes in alternatives if axes not in beyond]


def _spell_alternatives(alternatives: list[Axes] | None) -> str:
    if alternatives is None:
        return "no rule"
    return " or ".join(f"[{', '.join(axes)}]" for axes in alternatives)


def _spell_order(claims: Mapping[str, list[str]]) -> str:
    parts = []
    for axis, names in claims.items():
        in_order = listed(dict.fromkeys(names), "then", _MOST_LISTED_IN_A_RULE)
        parts.append(f"{axis} goes first to {in_order}")
    return "; ".join(parts)


def _spell_path_rules(rules: Sequence[tuple[str, tuple[Axes, ...]]]) -> str:
    if not rules:
        return "none"
    spelt = [f"{pattern!r} {spell_spec(spec)}" for pattern, spec in rules]
    return listed(spelt, most=_MOST_LISTED_IN_A_RULE)
