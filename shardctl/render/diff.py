"""Differences as a report and as JSON, for one pair of dumps or for many cases."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardctl.analysis.diff import MOVING, Change, Diff, FailOn, Group, axes_moved, group, renamed
from shardctl.analysis.verify import Outcome
from shardctl.core.dump import Dump
from shardctl.core.errors import Origin, ShardctlError, listed
from shardctl.core.rules import spell_spec
from shardctl.core.units import plural, quantity, signed_size, size
from shardctl.render import notation
from shardctl.render.findings import path_details
from shardctl.render.report import Item, Report
from shardctl.render.spans import TIE, Line, dim, joined, line

Details = list[tuple[str, Line]]
_MOST_RULES = 6
_UNMOVED = {"mesh": "the mesh", "rule": "the rules", "latent": "idle axes of {}", "logical": "names of {}"}


def _amount(count: int, unit: str | None) -> str:
    return size(count) if unit == "bytes" else f"{quantity(count)} values"


def _growth(count: int, unit: str | None) -> Line:
    text = signed_size(count) if unit == "bytes" else f"{'-' if count < 0 else '+'}{quantity(abs(count))} values"
    return [(text, "before" if count > 0 else "after")]


def _target(dump: Dump, size_one: bool) -> Line:
    allows = " · physical axes may be split" * dump.layout.allow_split_physical_axes
    return line(f"{dump.topology} · " if dump.topology else "", notation.mesh_line(dump, size_one), allows)


def _mesh(diff: Diff) -> tuple[Line, Details]:
    old, new = diff.before.mesh, diff.after.mesh
    lost, gained = (
        [axis for axis in a.sizes if axis not in b.sizes and a.sizes[axis] == 1] for a, b in ((old, new), (new, old))
    )
    said = [line(verb, notation.axes(names)) for verb, names in (("lost ", lost), ("gained ", gained)) if names]
    title = line(joined(" and ", said), dim(" (size 1)")) if said else line("the devices are arranged differently")
    sides = [("expected", _target(diff.before, False)), ("actual", _target(diff.after, False))]
    return title, [] if sides[0][1] == sides[1][1] else sides


def _alternatives(name: str, value: Any) -> str:
    if name == "(order)":
        return "; ".join(
            f"{axis} goes first to {listed(dict.fromkeys(names), 'then', 4)}" for axis, names in value.items()
        )
    if name == "(path rules)":
        return listed((f"{pattern!r} {spell_spec(spec)}" for pattern, spec in value), most=4) or "none"
    return "no rule" if value is None else " or ".join(f"[{', '.join(axes)}]" for axes in value)


def _rules(change: Change) -> tuple[Line, Details]:
    rows = [
        line(
            name, ": ", (_alternatives(name, old), "before"), " → ", (_alternatives(name, change.after[name]), "after")
        )
        for name, old in change.before.items()
    ]
    rows[_MOST_RULES:] = [[dim(f"and {len(rows) - _MOST_RULES} more")]] * (len(rows) > _MOST_RULES)
    return line(plural(len(change.before), "rule"), " changed"), [
        ("" if index else "rules", row) for index, row in enumerate(rows)
    ]


def _arrays(each: Group) -> tuple[Line, Details]:
    kind, path, before, after = each.example
    count = plural(len(each.paths), "array")
    if kind == "latent":
        lost, gained = axes_moved(before, after)
        said = [line(verb, notation.axes(names)) for verb, names in ((" lost ", lost), (" gained ", gained)) if names]
        return line(count, joined(" and", said) or " reordered their axes", dim("; nothing moves on this mesh")), []
    if kind == "logical":
        return line(f"{count}: ", ", ".join(f"{old} → {new}" for old, new in renamed(before, after))), []
    if kind == "dtype":
        return line(f"{count}: {before} → {after}"), []
    details: Details = []
    for label, dump in (("expected", each.diff.before), ("actual", each.diff.after)):
        if array := dump.arrays.get(path or ""):
            shard = f"  shard{TIE}{notation.shape(array.shard_shape)}" if array.shard_shape else ""
            details.append((label, line(notation.sharding(array, dump.mesh), dim(shard), " on host" * array.host)))
    return line(count, " moved" * (kind == "placement"), " changed shape" * (kind == "shape")), details


def _origin(change: Change, dump: Dump) -> Origin | None:
    if change.kind == "rule":
        return next((rule.origin for rule in dump.layout.rules or () if rule.name in change.after), None)
    if (array := dump.arrays.get(change.path or "")) is None:
        return dump.layout.mesh_plan.origin if change.kind == "mesh" and dump.layout.mesh_plan else None
    return array.origin or next((choice.winner.origin for choice in array.choices if choice.winner), None)


def _item(each: Group, fail_on: FailOn, many: bool) -> Item:
    kind = each.kind
    title, details = _mesh(each.diff) if kind == "mesh" else _rules(each.example) if kind == "rule" else _arrays(each)
    if growth := max(each.growth.values(), key=abs, default=0):
        varies = len(set(each.growth.values())) > 1
        title = line(title, ", up to " if varies else ", ", _growth(growth, each.diff.unit), " per device")
    if kind in MOVING or kind == "logical":
        details = [*path_details(each.paths, 3 if kind in MOVING else 1), *details]
    if many:
        details.append(("cases", line(f"{len(each.cases)}: " * (len(each.cases) > 1), listed(each.cases, most=3))))
    fails = fail_on == "any" or (kind in MOVING and (fail_on == "placement" or growth > 0))
    at = _origin(each.example, each.diff.after)
    return Item("error" if kind in MOVING and fails else "warning" if fails else "note", kind, title, details, at)


def _closing(diff: Diff) -> Line:
    if not diff.changes:
        return line(("No differences", "good"), f" in {plural(len(diff.after.arrays), 'array')}.")
    paths = {change.path for change in diff.changes if change.kind in MOVING}
    total = len(diff.before.arrays.keys() | diff.after.arrays.keys())
    said = (
        line((f"{len(paths):,} of {plural(total, 'array')} changed", "error"))
        if paths
        else line(("No array moved", "good"))
    )
    if not paths and not (diff.before.mesh.sizes and diff.after.mesh.sizes):
        said = line("Placement is not known")
    counts = Counter(change.kind for change in diff.changes if change.kind not in MOVING)
    if counts and not paths:
        others = (_UNMOVED[kind].format(plural(count, "array")) for kind, count in counts.items())
        said += line(f"; what differs is {listed(others)}")
    if paths and (held := diff.per_device):
        old, new = (_amount(count, diff.unit) for count in held)
        same = line(f"; still {new} per device")
        said += (
            same
            if held[0] == held[1]
            else line(f"; {old} → {new} per device (", _growth(held[1] - held[0], diff.unit), ")")
        )
    return line(said, ".")


def report(diff: Diff, fail_on: FailOn) -> Report:
    return Report("diff", [_item(each, fail_on, False) for each in group({"": diff})], _closing(diff))


def _errors(outcomes: Sequence[Outcome]) -> Iterator[Item]:
    causes: dict[str, tuple[ShardctlError, list[str]]] = {}
    for outcome in outcomes:
        if outcome.error:
            causes.setdefault(str(outcome.error), (outcome.error, []))[1].append(outcome.case)
    for error, cases in causes.values():
        facts = {"cases": listed(cases, most=3), "at": error.at, "help": error.help}
        details = [(label, line(str(fact))) for label, fact in facts.items() if fact]
        yield Item(
            "error",
            "broken",
            line(error.message),
            [*details, *(("", line(text)) for text in error.detail.splitlines())],
            error.at,
        )


_WORDS = {
    "verify": {
        "missing": "with no snapshot",
        "orphaned": "in no [[matrix]]",
        "written": "written",
        "deleted": "deleted",
    },
    "diff": {"missing": "only on the second side", "orphaned": "only on the first side"},
}


def cases_report(command: str, outcomes: Sequence[Outcome], fail_on: FailOn, updated: bool = False) -> Report:
    diffs: Mapping[str, Diff] = {each.case: each.diff for each in outcomes if each.diff and each.diff.changes}
    files = {each.case: each.file for each in outcomes}
    items = []
    for each in group(diffs):
        item = _item(each, fail_on, True)
        file = files[each.cases[0]]
        at = _origin(each.example, each.diff.before) if command == "verify" else item.at
        items.append(
            item._replace(at=at or (Origin(str(file)) if file else None), level="note" if updated else item.level)
        )
    for status in ("missing", "orphaned", "deleted"):
        if cases := [each.case for each in outcomes if each.status == status]:
            details = [("cases", line(listed(cases, most=6)))]
            if status == "orphaned" and updated:
                details.append(
                    ("help", line("verify did not write these, so it leaves them; move or delete them yourself"))
                )
            label = status if command == "verify" else {"missing": "added", "orphaned": "removed"}[status]
            title = line(
                plural(len(cases), "case" if status == "missing" or command == "diff" else "snapshot"),
                " ",
                _WORDS[command][status],
            )
            items.append(Item("note" if status == "deleted" else "error", label, title, details))
    counts = Counter(each.status for each in outcomes)
    names = {"missing": "added", "orphaned": "removed"} if command == "diff" else {}
    styles = {"same": "good", "written": "good", "deleted": "good"}
    said = (
        [(f"{count:,} {names.get(status, status)}", styles.get(status, "error"))] for status, count in counts.items()
    )
    closing = line(f"{plural(len(outcomes), 'case')}: ", joined(", ", said), ".")
    if command == "verify" and not updated and any(each.fails() for each in outcomes):
        closing += line(" If that is meant, run `shardctl verify --update`.")
    return Report(command, [*items, *_errors(outcomes)], closing)


def as_json(diff: Diff) -> dict[str, Any]:
    held = diff.per_device
    per_device = held and {"unit": diff.unit, "before": held[0], "after": held[1]}
    return {"changes": [change._asdict() for change in diff.changes], "per_device": per_device}


def cases_as_json(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """`changes` has those of every case, each naming its case. A case on one side only is added or removed."""
    changes = []
    for each in outcomes:
        whole = [Change("added" if each.status == "missing" else "removed", None, None, None)] * (
            each.status in ("missing", "orphaned")
        )
        changes += [change._asdict() | {"case": each.case} for change in (each.diff.changes if each.diff else whole)]
    cases = [
        {"case": each.case, "status": each.status, "error": each.error and each.error.message} for each in outcomes
    ]
    return {"changes": changes, "cases": cases}
