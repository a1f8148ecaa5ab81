"""Rules that do not do what they were written for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardctl.checks.advice import wasteful, with_rules_pasted
from shardctl.checks.context import CheckContext
from shardctl.checks.finding import check, finding, saving
from shardctl.checks.waste import Dimension, dividing_axes, idle_axes, large_arrays
from shardctl.core import patterns
from shardctl.core.arrays import Array
from shardctl.core.diagnostics import Diagnostic, Fix
from shardctl.core.dump import Dump
from shardctl.core.rules import Axes, Choice, PathRule, Rule, each_name
from shardctl.core.units import size
from shardctl.core.wording import nearest

_MOST_PATHS_COMPARED = 2000


def _unsettled(dump: Dump, blocked: bool) -> Iterator[tuple[Array, Choice]]:
    """The names of large arrays that no rule settled, while some axis leaves the array copied."""

    def open_names(array: Array) -> list[Choice]:
        rank = len(array.shape or ())
        choices = []
        for choice in array.choices:
            if not choice.winner and bool(choice.blocked) == blocked and choice.dimension < rank:
                choices.append(choice)
        return choices

    suspects = []
    for array in dump.arrays.values():
        if open_names(array) and idle_axes(dump, array, dump.mesh.sizes):
            suspects.append(array)
    for array in large_arrays(dump, suspects):
        for choice in open_names(array):
            yield array, choice


def _adding(dump: Dump, rule: Rule) -> Fix:
    rules = dump.layout.rules or ()
    return Fix(rules=(*rules, rule))


def _is_stack(name: str) -> bool:
    """Whether this dimension counts layers or fused branches, which nobody means to split."""
    return "layer" in name or name in ("num_activations", "circular_repeats", "qkv", "stack")


@check("no-rule", "warning")
def no_rule(context: CheckContext) -> Iterator[Diagnostic]:
    """A large array has a logical name that no rule mentions, and an axis could split it.

    The usual cause is a model that renamed an axis while the rules stayed as they were. To leave a
    name whole on purpose, give it an empty rule.
    """
    dump = context.dump
    rules = dump.layout.rules or ()
    unruled: dict[str, list[Dimension]] = defaultdict(list)
    for array, choice in _unsettled(dump, blocked=False):
        if not _is_stack(choice.name):
            unruled[choice.name].append(Dimension(array, choice.dimension))

    for name, dimensions in unruled.items():
        arrays = [dimension.array for dimension in dimensions]
        similar = _similar_rule(name, rules)
        axes: Axes = ()
        if similar:
            axes = dividing_axes(dump, dimensions, idle_axes(dump, arrays[0], similar.axes))
        if not axes:
            axes = dividing_axes(dump, dimensions, idle_axes(dump, arrays[0], dump.mesh.sizes))
        if not axes:
            continue
        rule = Rule(name, axes)
        fix = _adding(dump, rule)
        cost = saving(dump, arrays, fix)
        message = (
            f"no rule mentions {name}, so that dimension stays whole; "
            f"that costs {size(cost)} per device"
        )
        advice = f"add the rule {rule}"
        if similar and axes[0] in similar.axes:
            advice += f", like that of {similar.name}"
        advice, fix = with_rules_pasted(context, advice, fix, [rule])
        at = (similar or rules[-1]).origin if rules else None
        yield finding(message, advice, arrays, at, arrays[0].origin, cost=cost, fix=fix)


def _similar_rule(name: str, rules: Sequence[Rule]) -> Rule | None:
    """That of `embed` for `embed_attn`, or else that of the nearest name."""
    splitting = {rule.name for rule in rules if rule.axes}
    stems = [other for other in splitting if name.startswith(f"{other}_")]
    similar = [max(stems, key=len)] if stems else nearest(name, splitting, count=1)
    for rule in rules:
        if rule.name in similar:
            return rule
    return None


@check("blocked-rule", "warning")
def blocked_rule(context: CheckContext) -> Iterator[Diagnostic]:
    """A large array loses a split, because every rule for one of its names is blocked.

    A rule is taken whole or not at all. If another dimension already has one of its axes, even an
    axis of size 1, the others are lost too. A second rule without that axis is the fallback.
    """
    dump = context.dump
    losses: dict[tuple[str, Axes], list[tuple[Array, Choice]]] = defaultdict(list)
    for array, choice in _unsettled(dump, blocked=True):
        wanted: list[str] = []
        for blocked in choice.blocked:
            wanted += blocked.rule.axes
        losses[choice.name, idle_axes(dump, array, wanted)].append((array, choice))

    for (name, lost), members in losses.items():
        dimensions = [Dimension(array, choice.dimension) for array, choice in members]
        axes = dividing_axes(dump, dimensions, tuple(dict.fromkeys(lost)))
        if not axes:
            continue
        arrays = [array for array, _ in members]
        _, first_choice = members[0]
        blocked = first_choice.blocked[-1]
        fallback = Rule(name, axes)
        fix = _adding(dump, fallback)
        cost = saving(dump, arrays, fix)
        message = (
            f"{name} is not split over {', '.join(axes)}, "
            f"because {blocked.holder} has taken {blocked.axis}"
        )
        if not dump.mesh.splitting([blocked.axis]):
            message += " (although its size is 1)"
        message += f"; that costs {size(cost)} per device"
        advice = f"add the fallback rule {fallback} after the others"
        own = [rule for rule in dump.layout.rules or () if rule.name == name]
        rules_setting = context.framework.rules_setting([*own, fallback])
        if context.framework.has_train_step:
            advice, fix = with_rules_pasted(context, advice, fix, [*own, fallback])
        elif rules_setting:
            advice += f": `{rules_setting}`"
        yield finding(message, advice, arrays, blocked.rule.origin, cost=cost, fix=fix)


@check("unused-rule", "warning")
def unused_rule(context: CheckContext) -> Iterator[Diagnostic]:
    """A path rule decides nothing, or a rule's name is a near miss of one that arrays have.

    Other unused logical rules are not reported, since they may be for another model.
    """
    yield from _unused_path_rules(context.dump)
    yield from _misspelt_names(context.dump)
    yield from wasteful(context, "unused-rule")


def _unused_path_rules(dump: Dump) -> Iterator[Diagnostic]:
    layout = dump.layout
    used = {array.path_rule for array in dump.arrays.values()}
    for rule in layout.path_rules:
        if rule in used:
            continue
        found = patterns.matching(rule.pattern, list(dump.arrays), rule.origin)
        earlier = _first_path_rule(dump, found)
        if earlier:
            problem = f"matches only paths that {earlier.pattern!r} took first"
            advice = "move it up, or remove it"
        elif not found:
            problem = "matches no path"
            advice = f"correct or remove it; the nearest path is {_nearest_path(dump, rule)}"
        else:
            continue  # those arrays have specs of their own
        others = tuple(other for other in layout.path_rules if other is not rule)
        fix = Fix(path_rules=others)
        yield finding(f"the pattern {rule.pattern!r} {problem}", advice, (), rule.origin, fix=fix)


def _first_path_rule(dump: Dump, paths: list[str]) -> PathRule | None:
    for path in paths:
        if dump.arrays[path].path_rule:
            return dump.arrays[path].path_rule
    return None


def _nearest_path(dump: Dump, rule: PathRule) -> str:
    """Of the parameters that no rule has taken, if there are any."""
    free = []
    for path, array in dump.arrays.items():
        if array.is_parameter and not array.path_rule:
            free.append(path)
    paths = free or list(dump.arrays)
    return nearest(rule.pattern, paths[:_MOST_PATHS_COMPARED], count=1, cutoff=0)[0]


def _misspelt_names(dump: Dump) -> Iterator[Diagnostic]:
    rules = dump.layout.rules or ()
    names = _logical_names(dump)
    unused: dict[str, Rule] = {}
    for rule in rules:
        if rule.name not in names:
            unused.setdefault(rule.name, rule)
    for name in sorted(names - {rule.name for rule in rules}):
        typo = _typo_of(name, list(unused))
        if typo is None:
            continue
        renamed = [rule._replace(name=name) if rule.name == typo else rule for rule in rules]
        fix = Fix(rules=tuple(renamed))
        cost = saving(dump, dump.arrays.values(), fix)
        message = f"no array has a dimension {typo}, and {name} has no rule"
        if cost:
            message += f"; that costs {size(cost)} per device"
        advice = f"rename the rule to {name}"
        yield finding(message, advice, (), unused[typo].origin, cost=cost, fix=fix)


def _logical_names(dump: Dump) -> set[str]:
    names: set[str] = set()
    for logical in {array.logical for array in dump.arrays.values()}:
        for entry in logical or ():
            names.update(each_name(entry))
    return names


def _typo_of(name: str, written: list[str]) -> str | None:
    """`embd` is a typo of `embed`. `embed_attn` is not, nor is `kv_lora` one of `q_lora`."""
    words = name.split("_")
    candidates = []
    for other in written:
        if len(other.split("_")) == len(words) or other.replace("_", "") == "".join(words):
            candidates.append(other)
    for typo in nearest(name, candidates, count=1, cutoff=0.8):
        typed_words = typo.split("_")
        if len(typed_words) != len(words):  # only the underscores differ
            return typo
        if all(nearest(typed, [word]) for typed, word in zip(typed_words, words, strict=True)):
            return typo
    return None
