"""Activations that are split otherwise, and what else differs in the step, as items of a report."""

from collections.abc import Sequence

from shardctl.core.step import BATCH, is_per_layer, title_of
from shardctl.core.units import signed_size
from shardctl.core.wording import listed, plural
from shardctl.diffing import Diff, FailOn
from shardctl.diffing.activations import Effect, Mention, cause_of
from shardctl.diffing.causes import Group
from shardctl.report import notation, step
from shardctl.report.findings import path_details
from shardctl.report.report import Detail, Item, under_label
from shardctl.report.spans import GUTTER, TIE, Line, Span, dim, line

_MOST_PATHS = 3
_MOST_NAMES = 3


def item(group: Group, fail_on: FailOn) -> Item:
    """The title speaks of one activation, and the details list the others with the same cause."""
    lead, *others = group.effects
    passes = fail_on == "memory" and not lead.has_larger_share
    details = [
        *_path_details(group),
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
        title=line(title_of(lead.new.path), " ", _new_state(lead), _cost(lead, varies_by_case)),
        details=details,
        at=group.origin,
    )


def _cause_details(group: Group) -> list[Detail]:
    """A change of the mesh has an item of its own."""
    causes = [cause_of(effect) for effect in group.effects]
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
            return "is no longer copied"
        if old_copies == 1:
            return f"is now copied {new_copies:,} times"
        return f"is now copied {new_copies:,} times, not {old_copies:,}"

    old_ways = old_mesh.devices // old_copies
    new_ways = new_mesh.devices // new_copies
    if new_ways == old_ways:
        return f"is still split {new_ways:,} ways, in another layout"
    if new_ways == 1:
        return "is no longer split"
    return f"is now split {new_ways:,} ways, not {old_ways:,}"


def _cost(effect: Effect, varies_by_case: bool) -> Line:
    if not effect.growth:
        return []
    lead = ", up to " if varies_by_case else ", "
    unit = f" a{TIE}layer" if is_per_layer(effect.new.path) else " per device"
    return line(lead, _growth(effect), unit)


def _growth(effect: Effect) -> Span:
    style = "before" if effect.growth > 0 else "after"
    return signed_size(effect.growth), style


def _path_details(group: Group) -> list[Detail]:
    """The one in the title, then the costliest of the others in its case."""
    lead, *others = group.effects
    others = [effect for effect in others if effect.diff is lead.diff]
    others.sort(key=lambda effect: -abs(effect.growth))
    shown = [lead, *others]
    if len(group.paths) > _MOST_PATHS + 1:  # "and 1 more" would take as much room as the path
        shown = shown[:_MOST_PATHS]

    rows = _path_rows(shown)
    left_out = len(group.paths) - len(shown)
    if left_out:
        rows.append([dim(f"and {left_out:,} more")])
    return under_label("arrays", rows)


def _path_rows(effects: Sequence[Effect]) -> list[Line]:
    path_width = max(len(effect.new.path) for effect in effects)
    rows = []
    for effect in effects:
        if effect.growth and len(effects) > 1:
            rows.append(line(effect.new.path.ljust(path_width), GUTTER, _growth(effect)))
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


def _batch_details(diff: Diff) -> list[Detail]:
    details = []
    for label, dump in (("expected", diff.before), ("actual", diff.after)):
        assert dump.activations is not None
        details.append((label, line(step.batch_size(dump.activations[BATCH]))))
    return details
