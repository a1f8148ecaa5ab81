"""A group of changes with one cause, as an item."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardctl.core.arrays import BATCH, is_per_layer, title_of
from shardctl.core.dump import Dump
from shardctl.core.mesh import Mesh
from shardctl.core.rules import Axes, spell_spec
from shardctl.core.wording import listed, plural, quantity, signed_size, size
from shardctl.diffing.activations import Effect, Mention, find_cause
from shardctl.diffing.causes import Group, axes_moved, renamed
from shardctl.diffing.comparison import MOVING, PATH_RULES, RULE_ORDER, Change, Diff, Unit
from shardctl.diffing.outcomes import FailOn
from shardctl.report import notation
from shardctl.report.document import Fact, Item, under_label
from shardctl.report.findings import path_details
from shardctl.report.spans import GUTTER, TIE, Line, Span, dim, joined, line

_MOST_RULES = 6
_MOST_LISTED_IN_A_RULE = 4
_MOST_PATHS = 3
_MOST_NAMES = 3


def change_item(group: Group, fail_on: FailOn) -> Item:
    if group.kind == "activation":
        return _activation_item(group, fail_on)
    return Item(
        level=_level(group, fail_on),
        label=group.kind,
        title=line(_title(group), _cost(group)),
        details=_details(group),
        at=group.origin,
    )


def spell_amount(count: int, unit: Unit) -> str:
    if unit == "bytes":
        return size(count)
    return f"{quantity(count)} values"


def spell_growth(count: int, unit: Unit | None) -> Span:
    """An amount with its sign: red for more memory, and green for less."""
    style = "before" if count > 0 else "after"
    if unit == "bytes":
        return signed_size(count), style
    sign = "-" if count < 0 else "+"
    return f"{sign}{quantity(abs(count))} values", style


def _level(group: Group, fail_on: FailOn) -> str:
    """Grade a group: a note if it passes, and an error if it fails and moves an array."""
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
    return line(lead, spell_growth(group.largest_growth, group.diff.unit), " per device")


def _details(group: Group) -> list[Fact]:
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


def _example_details(group: Group) -> list[Fact]:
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


def _mesh_details(diff: Diff) -> list[Fact]:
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


def _rule_details(change: Change) -> list[Fact]:
    keys = list(change.before)
    rows = [_rule_row(key, change.before[key], change.after[key]) for key in keys[:_MOST_RULES]]
    return under_label("rules", rows, left_out=len(keys) - _MOST_RULES)


def _rule_row(key: str, old: Any, new: Any) -> Line:
    """Describe the change under one key: a logical name, RULE_ORDER or PATH_RULES."""
    if key == RULE_ORDER:
        return _transition(key, _spell_order(old), _spell_order(new))
    if key == PATH_RULES:
        return _transition(key, _spell_path_rules(old), _spell_path_rules(new))
    if old and new:
        lost = _extra_alternatives(old, beyond=new)
        if lost:
            return line(f"{key} lost ", (_spell_alternatives(lost), "before"))
        gained = _extra_alternatives(new, beyond=old)
        if gained:
            return line(f"{key} gained ", (_spell_alternatives(gained), "after"))
    return _transition(key, _spell_alternatives(old), _spell_alternatives(new))


def _transition(key: str, old: str, new: str) -> Line:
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


def _activation_item(group: Group, fail_on: FailOn) -> Item:
    """Describe one activation, and list the others with the same cause in the details."""
    lead, *others = group.effects
    passes = fail_on == "memory" and not lead.has_larger_share
    details = [
        *_activation_paths(group),
        ("expected", notation.placement(lead.old, lead.diff.before.mesh)),
        ("actual", notation.placement(lead.new, lead.diff.after.mesh)),
        *_cause_details(group),
    ]
    varies_by_case = any(
        other.new.path == lead.new.path and other.growth != lead.growth for other in others
    )
    return Item(
        level="note" if passes else "error",
        label=group.kind,
        title=line(
            title_of(lead.new.path), " ", _new_state(lead), _activation_cost(lead, varies_by_case)
        ),
        details=details,
        at=group.origin,
    )


def _cause_details(group: Group) -> list[Fact]:
    """Name the rules behind a group. A change of the mesh has an item of its own."""
    causes = [find_cause(effect) for effect in group.effects]
    names = listed(dict.fromkeys(cause.name for cause in causes), most=_MOST_NAMES)
    if causes[0].kind == "rule":
        return [("cause", line(f"the rule for {names}"))]
    if causes[0].kind == "lost rule":
        return [("cause", line(f"no rule is left for {names}"))]
    return []


def _new_state(effect: Effect) -> str:
    old_mesh = effect.diff.before.mesh
    new_mesh = effect.diff.after.mesh
    old_copies = effect.diff.before.copies(effect.old)
    new_copies = effect.diff.after.copies(effect.new)
    if new_copies != old_copies:
        if new_copies == 1:
            return "is no longer replicated"
        if old_copies == 1:
            return f"is now replicated {new_copies:,} times"
        return f"is now replicated {new_copies:,} times, not {old_copies:,}"

    old_ways = old_mesh.devices // old_copies
    new_ways = new_mesh.devices // new_copies
    if new_ways == old_ways:
        return f"is still split {new_ways:,} ways, in another layout"
    if new_ways == 1:
        return "is no longer split"
    return f"is now split {new_ways:,} ways, not {old_ways:,}"


def _activation_cost(effect: Effect, varies_by_case: bool) -> Line:
    if not effect.growth:
        return []
    lead = ", up to " if varies_by_case else ", "
    unit = f" a{TIE}layer" if is_per_layer(effect.new.path) else " per device"
    return line(lead, spell_growth(effect.growth, "bytes"), unit)


def _activation_paths(group: Group) -> list[Fact]:
    """List the activation in the title, then the costliest of the others in its case."""
    lead, *others = group.effects
    others = [effect for effect in others if effect.diff is lead.diff]
    others.sort(key=lambda effect: -abs(effect.growth))
    shown = [lead, *others]
    if len(group.paths) > _MOST_PATHS + 1:  # "and 1 more" would take as much room as the path
        shown = shown[:_MOST_PATHS]

    return under_label("arrays", _path_rows(shown), left_out=len(group.paths) - len(shown))


def _path_rows(effects: Sequence[Effect]) -> list[Line]:
    path_width = max(len(effect.new.path) for effect in effects)
    rows = []
    for effect in effects:
        if effect.growth and len(effects) > 1:
            rows.append(
                line(
                    effect.new.path.ljust(path_width), GUTTER, spell_growth(effect.growth, "bytes")
                )
            )
        else:
            rows.append(line(effect.new.path))
    return rows


def mention_item(mention: Mention, diff: Diff) -> Item:
    count = plural(len(mention.paths), "activation")
    details = path_details(mention.paths)
    if mention.kind == "batch":
        title = "the batch has another size or length, which alone is no difference"
        details = _batch_details(diff)
    elif mention.kind == "resized":
        title = f"{count} with another size or dtype, which alone is no difference"
    elif mention.kind == "only before":
        title = f"{count} on the expected side only, which is no difference"
    else:
        title = f"{count} on the actual side only, which is no difference"
    return Item(level="note", label="note", title=line(title), details=details)


def _batch_details(diff: Diff) -> list[Fact]:
    details = []
    for label, dump in (("expected", diff.before), ("actual", diff.after)):
        assert dump.activations is not None
        details.append((label, line(notation.batch_size(dump.activations[BATCH]))))
    return details
